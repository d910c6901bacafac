//! Remembers which scrapes a card has had, so as to tell a late scrape from a repeated one.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::store::SeriesId;
use serde::{Deserialize, Serialize};

use crate::stored::is_default;

/// How far back gaps are remembered. Any older scrape is taken to be missing.
const HORIZON: Duration = Duration::from_hours(2);

/// The most gaps of one card. Past that the two oldest become one.
const MAX_GAPS: usize = 32;

/// The time between two of a card's scrapes, in which others seem to be missing.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Gap {
    /// The timestamp of the scrape before the gap. 0 if there was none.
    pub start: Timestamp,
    /// The timestamp of the scrape after the gap.
    pub end: Timestamp,
    /// The derived series that have a value at `start`, other than the XID counters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub series_at_start: Vec<SeriesId>,
    /// The derived series that have a value or a stale marker at `end`, other than the XID counters.
    /// `None` until that scrape has closed.
    pub series_at_end: Option<Vec<SeriesId>>,
    /// Each XID code whose count is above 0 at `start`, with that count.
    #[serde(default, skip_serializing_if = "is_default")]
    pub xids_at_start: Vec<(u16, f64)>,
    /// Whether the exporter's clock got further ahead of gpupipe's across the gap.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_clock_jump: bool,
}

/// The times of a card's last few scrapes, and the gaps between all of its scrapes.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct History {
    /// The milliseconds from each of the last scrapes to the one before, newest first. 0 for none.
    steps: [u32; 8],
    /// The gaps, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    gaps: Vec<Gap>,
}

impl History {
    /// Whether a scrape could be missing between two times. That is so until the card's interval is
    /// known.
    pub(super) fn has_room_between(&self, start: Timestamp, end: Timestamp) -> bool {
        let interval = self.steps.into_iter().filter(|&step| step > 0).min().unwrap_or_default();
        self.steps[1] == 0 || 2 * end.since(start).as_millis() > 3 * u128::from(interval)
    }

    /// Records that the card has gone from its scrape at `previous` to one at `time`.
    pub(super) fn add_step(&mut self, previous: Timestamp, time: Timestamp) {
        if previous > Timestamp(0) {
            self.steps.rotate_right(1);
            self.steps[0] = u32::try_from(time.millis() - previous.millis()).unwrap_or(u32::MAX);
        }
    }

    pub(super) fn add_gap(&mut self, gap: Gap) {
        let position = self.gaps.partition_point(|other| other.start < gap.start);
        self.gaps.reserve_exact(1);
        self.gaps.insert(position, gap);
        if self.gaps.len() > MAX_GAPS {
            let second = self.gaps.remove(1);
            self.gaps[0].end = second.end;
            self.gaps[0].series_at_end = second.series_at_end;
        }
    }

    pub(super) fn gap_at(&self, time: Timestamp) -> Option<&Gap> {
        self.gaps.iter().find(|gap| gap.start < time && time < gap.end)
    }

    /// Removes and returns the gap that `time` is in.
    pub(super) fn take_gap_at(&mut self, time: Timestamp) -> Option<Gap> {
        let position = self.gaps.iter().position(|gap| gap.start < time && time < gap.end)?;
        Some(self.gaps.remove(position))
    }

    /// The gap that ends at the card's `newest` scrape.
    pub(super) fn gap_before(&mut self, newest: Timestamp) -> Option<&mut Gap> {
        self.gaps.last_mut().filter(|gap| gap.end == newest)
    }

    /// The times in milliseconds of the scrapes before the `newest`, going back.
    fn recent_millis(&self, newest: Timestamp) -> impl Iterator<Item = u64> {
        self.steps.into_iter().scan(newest.millis(), |millis, step| {
            *millis = millis.saturating_sub(step.into());
            Some(*millis)
        })
    }

    /// Whether one of the last few scrapes before the `newest` was at `time`.
    pub(super) fn has_recent_scrape(&self, time: Timestamp, newest: Timestamp) -> bool {
        self.recent_millis(newest).any(|millis| millis == time.millis())
    }

    /// Whether the card may have had no scrape at `time`, which is before its `newest` scrape.
    pub(super) fn is_missing(&self, time: Timestamp, newest: Timestamp) -> bool {
        if self.has_recent_scrape(time, newest) {
            return false;
        }
        let is_recent = self.recent_millis(newest).any(|millis| millis < time.millis());
        is_recent || self.gap_at(time).is_some() || newest.since(time) > HORIZON
    }

    /// Forgets the gaps that are past the [`HORIZON`], or have turned out to be no longer than usual.
    pub(super) fn prune(&mut self, newest: Timestamp) {
        let mut gaps = std::mem::take(&mut self.gaps);
        gaps.retain(|gap| {
            newest.since(gap.end) <= HORIZON && self.has_room_between(gap.start, gap.end)
        });
        if !gaps.is_empty() {
            self.gaps = gaps;
        }
    }

    /// Every series that a gap names.
    pub(super) fn series(&self) -> impl Iterator<Item = SeriesId> {
        let at_start = self.gaps.iter().flat_map(|gap| &gap.series_at_start);
        at_start.chain(self.gaps.iter().flat_map(|gap| &gap.series_at_end).flatten()).copied()
    }
}
