//! After an outage, each of a sender's shards replays its own series, and one may be done before
//! another begins. A card that is known has its holders already. One that is first seen in a backlog
//! would be given to whichever came first, so its lines wait until all shards have had time.

use std::collections::VecDeque;
use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Point, Timestamp};

use super::WAITS;

/// A line that is older than this when it comes is part of one.
const AGE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Backlog {
    /// By their card's anchor.
    lines: HashMap<SeriesId, Vec<Point<'static>>>,
    /// The cards, and since when they wait, oldest first.
    order: VecDeque<(SeriesId, Timestamp)>,
    count: usize,
    /// Some line has come after a newer one of its card.
    pub has_lagged: bool,
}

impl Backlog {
    /// Offers a line of a card that has had no round yet. True if it is kept.
    pub(super) fn keep(&mut self, card: SeriesId, line: Point<'_>, now: Timestamp) -> bool {
        if !self.lines.contains_key(&card) {
            if now.since(line.time) < AGE {
                return false;
            }
            self.order.push_back((card, now));
        }
        let Point { series, time, start, .. } = line;
        let own = line
            .number()
            .map_or(Point::stale(series, time), |value| Point::sample(series, time, value));
        let lines = self.lines.entry(card).or_default();
        self.has_lagged |= lines.last().is_some_and(|last| time < last.time);
        lines.push(Point { start, ..own });
        self.count += 1;
        true
    }

    /// The lines of a card that has waited long enough, or of any while they take over `max_bytes`,
    /// oldest first.
    pub(super) fn next(&mut self, now: Timestamp, max_bytes: usize) -> Option<Vec<Point<'static>>> {
        let is_full = self.count * size_of::<Point<'_>>() > max_bytes;
        let (card, _) =
            self.order.pop_front_if(|(_, since)| is_full || now.since(*since) >= WAITS[1])?;
        let mut lines = self.lines.remove(&card)?;
        self.count -= lines.len();
        lines.sort_by_key(|line| line.time);
        Some(lines)
    }

    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.lines.values().flatten().for_each(|line| keep(line.series));
    }
}
