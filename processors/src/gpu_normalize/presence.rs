//! Whether a holder or an instance is still on the page.
//!
//! A sender with a backlog can have some of a card's lines many scrapes ahead of the others, so a
//! round without its lines does not show that it has gone.

use std::time::Duration;

use gpupipe_model::Timestamp;

#[derive(Default)]
pub(super) struct Presence {
    /// As of the last [`review`](Self::review).
    pub is_live: bool,
    /// When one of its lines last had a value.
    pub seen: Timestamp,
    /// When a marker, or a line that could not be there beside it, last showed that it had gone.
    ended: Timestamp,
    /// It only seemed to have gone, which any line of its own undoes.
    is_presumed_gone: bool,
}

impl Presence {
    pub(super) fn see(&mut self, time: Timestamp) {
        (self.seen, self.is_presumed_gone) = (self.seen.max(time), false);
    }

    pub(super) fn end(&mut self, time: Timestamp) {
        self.ended = self.ended.max(time);
    }

    /// Unless it has been seen at `time`.
    pub(super) fn presume_gone(&mut self, time: Timestamp) {
        self.is_presumed_gone |= self.seen < time;
    }

    /// Whether it is there at `time`, if that may be `patience` after its last line.
    pub(super) fn stands(&self, time: Timestamp, patience: Duration) -> bool {
        let is_known = self.seen > Timestamp(0) && time.since(self.seen) <= patience;
        is_known && self.seen >= self.ended && !self.is_presumed_gone
    }

    pub(super) fn review(&mut self, time: Timestamp, patience: Duration) {
        self.is_live = self.stands(time, patience);
    }
}
