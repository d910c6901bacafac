//! Tells when all of a card's lines for one timestamp have arrived. A sender may split those lines
//! over several requests.

use std::time::Duration;

use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

use crate::stored::is_default;

/// How long an incomplete scrape waits for more lines, for as long as no line has arrived late.
pub(super) const SHORT_WAIT: Duration = Duration::from_secs(1);

/// How long an incomplete scrape waits for more lines, once any line has arrived late. Prometheus
/// spreads a page over its shards, and each shard may keep its part for five seconds.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(6);

/// The progress of a card's newest scrape.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Scrape {
    /// The timestamp that the scrape's lines share. 0 before the card's first scrape.
    pub time: Timestamp,
    pub previous_time: Timestamp,
    /// The number of lines that have given a value in this scrape.
    lines: u32,
    previous_lines: u32,
    /// The number of the previous scrape's lines that have given a value or a stale marker.
    returned_lines: u32,
    /// Whether the scrape's lines differ from the previous scrape's. That is so for a card's first
    /// scrape, and after a stale marker or a new line.
    #[serde(default, skip_serializing_if = "is_default")]
    has_changed: bool,
    /// Whether the scrape was closed because the wait for more lines ran out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timed_out: bool,
    /// Whether the scrape came in a batch of entire pages.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_whole: bool,
    /// How far the scrape's timestamp was ahead of gpupipe's clock when the scrape began.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ahead: Duration,
}

impl Scrape {
    /// Moves on to the scrape at `time`. The current scrape must have been closed.
    pub(super) fn begin_next(&mut self, time: Timestamp, now: Timestamp) {
        *self = Self {
            time,
            previous_time: self.time,
            previous_lines: self.lines,
            ahead: time.since(now),
            ..Self::default()
        };
    }

    /// Moves all timestamps back, after a correction of the exporter's clock.
    pub(super) fn rewind(&mut self, by: Duration) {
        self.time = self.time - by;
        self.previous_time = self.previous_time - by;
        self.ahead = Duration::ZERO;
    }

    /// Counts a line's point at `time`, unless the point is a straggler. `last_time` is the
    /// timestamp of the line's previous point, or 0 if that had no value. `has_value` is false for a
    /// stale marker.
    pub(super) fn count_line(&mut self, time: Timestamp, last_time: Timestamp, has_value: bool) {
        if time == self.time {
            self.returned_lines += u32::from(last_time == self.previous_time);
            self.lines += u32::from(has_value);
            self.has_changed |=
                !has_value || self.previous_lines == 0 || last_time != self.previous_time;
        }
    }

    /// Whether this scrape has had exactly the lines that the previous scrape had.
    pub(super) fn is_complete(&self) -> bool {
        !self.has_changed && self.lines >= self.previous_lines
    }

    /// Whether this scrape has fewer lines than the previous, and stale markers do not explain that.
    pub(super) fn lacks_lines(&self) -> bool {
        self.lines.max(self.returned_lines) < self.previous_lines
    }

    /// The number of lines that one of the card's scrapes is expected to have.
    pub(super) fn expected_lines(&self) -> usize {
        self.lines.max(self.previous_lines) as usize
    }

    /// Whether any line has given a value in this scrape.
    pub(super) fn has_lines(&self) -> bool {
        self.lines > 0
    }

    /// Whether the card has had a scrape before this scrape.
    pub(super) fn has_previous(&self) -> bool {
        self.previous_time > Timestamp(0)
    }
}
