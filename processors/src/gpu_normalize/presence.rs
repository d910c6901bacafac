//! Tracks whether a holder or a partition is still on its exporter's page.
//!
//! A sender with a backlog can have some of a card's lines many scrapes ahead of the others. So one
//! scrape without a holder's lines does not show that the holder has gone.

use std::time::Duration;

use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

use crate::stored::is_default;

/// The evidence for whether one holder or partition still exists.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Presence {
    /// Whether the holder or partition was present at the last call of [`update`](Self::update).
    pub is_live: bool,
    /// The newest timestamp at which a line of the holder or partition had a value.
    pub last_seen: Timestamp,
    /// The newest timestamp at which the holder had certainly gone, as shown by a stale marker or
    /// by a line that only a free device has.
    #[serde(default, skip_serializing_if = "is_default")]
    ended: Timestamp,
    /// Whether the holder or partition only seems to have gone. Any value from its lines undoes that.
    #[serde(default, skip_serializing_if = "is_default")]
    is_presumed_gone: bool,
}

impl Presence {
    pub(super) fn mark_seen(&mut self, time: Timestamp) {
        self.last_seen = self.last_seen.max(time);
        self.is_presumed_gone = false;
    }

    pub(super) fn mark_ended(&mut self, time: Timestamp) {
        self.ended = self.ended.max(time);
    }

    /// Presumes that the holder or partition has gone, unless it has been seen at `time` or later.
    pub(super) fn presume_gone(&mut self, time: Timestamp) {
        self.is_presumed_gone |= self.last_seen < time;
    }

    /// Whether the holder or partition exists at `time`, at most `timeout` after its last line.
    pub(super) fn is_present(&self, time: Timestamp, timeout: Duration) -> bool {
        let is_recent = self.last_seen > Timestamp(0) && time.since(self.last_seen) <= timeout;
        is_recent && self.last_seen >= self.ended && !self.is_presumed_gone
    }

    /// Moves all timestamps back, after a correction of the exporter's clock.
    pub(super) fn rewind(&mut self, by: Duration) {
        self.last_seen = self.last_seen - by;
        self.ended = self.ended - by;
    }

    pub(super) fn update(&mut self, time: Timestamp, timeout: Duration) {
        self.is_live = self.is_present(time, timeout);
    }
}
