//! Follows an exporter's clock when it jumps ahead, and when it is corrected.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::time::MAX_AHEAD;

use super::card::Card;
use super::card_line::CardLine;
use super::clock::Now;
use super::history::History;

/// How far a clock may be ahead of gpupipe's and still count as right.
pub(super) const CLOCK_TOLERANCE: Duration = Duration::from_secs(1);

/// How much further ahead than its card's last scrape a scrape may be, and be believed at once.
const MAX_JUMP: Duration = Duration::from_secs(60);

impl Card {
    /// Whether to believe a `time` that is newer than the card's scrape. A jump ahead is believed
    /// only at its second scrape, since a backend refuses what is older than a series' last point.
    pub(super) fn believes(&mut self, time: Timestamp, now: Now) -> bool {
        let ahead = time.since(now.wall);
        if ahead > MAX_AHEAD {
            return false;
        }
        if ahead <= self.scrape.ahead + MAX_JUMP || self.scrape.time == Timestamp(0) {
            return true;
        }
        *self.jumped_to.get_or_insert(time) != time
    }

    /// Whether a line's point at `time`, which is older than the card's scrape, shows that the
    /// exporter's clock was ahead and has been corrected.
    pub(super) fn shows_correction(&self, line: &CardLine, time: Timestamp, now: Now) -> bool {
        let was_ahead = self.scrape.ahead > CLOCK_TOLERANCE;
        let is_nearer = time.since(now.wall) < self.scrape.ahead / 2;
        if !was_ahead || !is_nearer || self.late_scrapes.contains_key(&time) {
            return false;
        }
        match self.history.gap_at(time) {
            Some(gap) if gap.start > Timestamp(0) => gap.is_clock_jump,
            _ => {
                let is_repeat = self.history.has_recent_scrape(time, self.scrape.time);
                line.last_time > time && !is_repeat && !now.is_old(time)
            }
        }
    }

    /// Moves all of the card's timestamps back, so that its newest scrape is at `time`. Nothing of
    /// the card may be waiting.
    pub(super) fn rewind(&mut self, time: Timestamp) {
        let by = self.scrape.time.since(time);
        self.scrape.rewind(by);
        self.xids.rewind(by);
        self.history = History::default();
        self.forgotten_until = Timestamp(0);
        self.derived.time = self.derived.time.min(time);
        for line in &mut self.lines {
            line.last_time = line.last_time - by;
        }
        for output in &mut self.outputs {
            output.rewind(by);
        }
        for holder in &mut self.holders {
            holder.presence.rewind(by);
            for usage in holder.usage.iter_mut().flatten() {
                usage.time = usage.time - by;
            }
        }
        for partition in &mut self.partitions {
            partition.presence.rewind(by);
        }
    }
}
