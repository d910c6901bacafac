//! Holds back the points of a card that is first seen while a sender catches up after an outage.
//!
//! Each of a sender's shards replays its own series, and one shard may finish before another
//! begins. A known card has its holders already. A new card would be credited to whichever holder's
//! lines came first, so its points wait until every shard has had time to send.

use std::collections::VecDeque;
use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Point, Timestamp};

use super::scrape::LONG_WAIT;

/// A point that is at least this old when it arrives is taken to be part of a sender's backlog.
const MIN_AGE: Duration = Duration::from_secs(30);

/// The old points of new cards, waiting to be converted in the order of their timestamps.
#[derive(Default)]
pub(super) struct Backlog {
    /// The waiting points, by their card's `gpu_up` series.
    points: HashMap<SeriesId, Vec<Point<'static>>>,
    /// The waiting cards, each with the time when it began to wait. The oldest is first.
    queue: VecDeque<(SeriesId, Timestamp)>,
    point_count: usize,
    /// Whether any point has arrived after a newer point of the same card.
    pub has_seen_late_lines: bool,
}

impl Backlog {
    /// Keeps a point of a card that has had no scrape yet, if the point is old or the card is
    /// already waiting. Returns whether the point was kept.
    pub(super) fn try_add(&mut self, card: SeriesId, point: Point<'_>, now: Timestamp) -> bool {
        if !self.points.contains_key(&card) {
            if now.since(point.time) < MIN_AGE {
                return false;
            }
            self.queue.push_back((card, now));
        }
        let copy = match point.number() {
            Some(value) => Point::sample(point.series, point.time, value),
            None => Point::stale(point.series, point.time),
        };
        let points = self.points.entry(card).or_default();
        self.has_seen_late_lines |= points.last().is_some_and(|last| point.time < last.time);
        points.push(Point { start: point.start, ..copy });
        self.point_count += 1;
        true
    }

    /// Removes the points of the card that has waited longest, and returns them oldest first.
    /// `None` if that card must still wait, which no card does while the backlog exceeds `max_bytes`.
    pub(super) fn pop_due(
        &mut self,
        now: Timestamp,
        max_bytes: usize,
    ) -> Option<Vec<Point<'static>>> {
        let is_full = self.point_count * size_of::<Point<'_>>() > max_bytes;
        let (card, _) =
            self.queue.pop_front_if(|(_, since)| is_full || now.since(*since) >= LONG_WAIT)?;
        let mut points = self.points.remove(&card)?;
        self.point_count -= points.len();
        points.sort_by_key(|point| point.time);
        Some(points)
    }

    /// Calls `keep` with the series of every waiting point, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for point in self.points.values().flatten() {
            keep(point.series);
        }
    }
}
