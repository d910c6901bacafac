//! One usage counter: its published value, and the usage that waits for its point.

use std::collections::VecDeque;
use std::time::Duration;

use gpupipe_model::store::SeriesId;
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::progress::Progress;

/// The longest time without samples that gets a point at each interval. Backends refuse points that
/// are much older than an hour.
const MAX_FILLED_GAP: Duration = Duration::from_secs(3900);
/// The most points for one time without samples.
const MAX_FILLED_POINTS: u32 = 4096;

/// The sample time in which some usage occurred.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct TimeRange {
    pub start: Timestamp,
    pub end: Timestamp,
}

/// The times of the counters' points: the multiples of an interval of whole milliseconds.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    interval: Duration,
    nanos: u64,
    /// The longest time without samples that gets a point at each interval.
    longest_filled: Duration,
}

impl Default for Grid {
    fn default() -> Self {
        Self::new(MILLISECOND)
    }
}

impl Grid {
    pub(super) fn new(interval: Duration) -> Self {
        let nanos = (Timestamp(0) + interval.max(MILLISECOND)).whole_millis().0;
        let interval = Duration::from_nanos(nanos);
        let longest_filled = MAX_FILLED_GAP.min(interval * MAX_FILLED_POINTS).max(interval);
        Self { interval, nanos, longest_filled }
    }

    fn at_or_before(self, time: Timestamp) -> Timestamp {
        Timestamp(time.0 - time.0 % self.nanos)
    }

    fn after(self, time: Timestamp) -> Timestamp {
        self.at_or_before(time) + self.interval
    }
}

/// Usage that waits to be published, and the time of the first point that includes it.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Pending(Timestamp, f64);

/// The count of all counters' [`Pending`] entries, and its limit.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Backlog {
    entries: usize,
    #[serde(skip)]
    pub max_entries: usize,
    /// How many amounts were moved to a later point because of the limit.
    #[serde(skip)]
    pub postponed: u64,
}

/// One counter of one account.
#[derive(Deserialize, Serialize)]
pub(super) struct Total {
    /// The value and the time of the last point. Before the first, they are 0 and `start`.
    value: f64,
    pub published: Timestamp,
    /// The time of the counter's first point, whose value is 0.
    start: Timestamp,
    has_begun: bool,
    /// The usage that has not been published, in the order of its times.
    pending: VecDeque<Pending>,
    /// The end of the latest usage.
    used_until: Timestamp,
    pub series: Option<SeriesId>,
}

impl Total {
    /// Creates a counter with no usage. Its first usage decides when it starts.
    pub(super) fn new() -> Self {
        Self { has_begun: false, ..Self::resume(0.0, Timestamp(u64::MAX), Timestamp(u64::MAX)) }
    }

    /// Creates a counter that another process began at `start`, and published up to `published`.
    pub(super) fn resume(value: f64, start: Timestamp, published: Timestamp) -> Self {
        Self {
            value,
            published: published.whole_millis(),
            start,
            has_begun: true,
            pending: VecDeque::new(),
            used_until: Timestamp(0),
            series: None,
        }
    }

    pub(super) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Spreads `amount` evenly over the intervals of `range`. The part from before the last point
    /// goes to the next. A new counter begins no earlier than `earliest`.
    pub(super) fn add(
        &mut self,
        mut amount: f64,
        range: TimeRange,
        earliest: Timestamp,
        grid: Grid,
        backlog: &mut Backlog,
    ) {
        let TimeRange { mut start, end } = range;
        if end.since(start) > grid.longest_filled {
            start = end - MILLISECOND;
        }
        if !self.has_begun {
            self.start = self.start.min(start.whole_millis().max(earliest));
            self.published = self.start;
        }
        self.used_until = self.used_until.max(end);
        let mut point = grid.after(start.max(self.published));
        while point < end {
            let part = amount * (point.0 - start.0) as f64 / (end.0 - start.0) as f64;
            self.add_at(point, part, backlog);
            amount = (amount - part).max(0.0);
            start = point;
            point = point + grid.interval;
        }
        self.add_at(point, amount, backlog);
    }

    /// Adds `amount` to the point at `time`, or to a later point if too many are waiting.
    fn add_at(&mut self, time: Timestamp, amount: f64, backlog: &mut Backlog) {
        let position = self.pending.partition_point(|pending| pending.0 < time);
        let is_known = self.pending.get(position).is_some_and(|pending| pending.0 == time);
        if !is_known && (backlog.entries < backlog.max_entries || self.pending.is_empty()) {
            self.pending.insert(position, Pending(time, amount));
            backlog.entries += 1;
            return;
        }
        backlog.postponed += u64::from(!is_known);
        let position = position.min(self.pending.len() - 1);
        let Pending(known_time, sum) = self.pending[position];
        self.pending[position] = Pending(known_time.max(time), sum + amount);
    }

    /// The time of the counter's next point, given the progress of the cards that may add to it.
    /// No point is after `latest` unless an earlier one was. `None` if no point is due.
    pub(super) fn next_point(
        &self,
        progress: Progress,
        latest: Timestamp,
        grid: Grid,
    ) -> Option<NextPoint> {
        let limit = progress.awaited.or(progress.live);
        let limit = limit.unwrap_or(progress.latest.max(self.used_until)).min(latest);
        let time = grid.after(self.published);
        if time <= limit {
            let last = grid.at_or_before(limit);
            let change = self.pending.front().map_or(last, |pending| pending.0.min(last));
            let is_long_gap = change.since(self.published) > grid.longest_filled;
            return Some(NextPoint {
                time: if is_long_gap { change } else { time },
                takes_all: false,
            });
        }
        // Usage does not wait for the end of its interval if no card is on its way there.
        if self.has_pending() && progress.live.is_none_or(|live| live < self.published) {
            let time = self.used_until.min(latest).whole_millis().max(self.published + MILLISECOND);
            return Some(NextPoint { time, takes_all: true });
        }
        None
    }

    /// Writes the next point to `out`.
    pub(super) fn publish(
        &mut self,
        next: NextPoint,
        series: SeriesId,
        backlog: &mut Backlog,
        out: &mut Batch,
    ) {
        let start = self.start;
        let point = |time, value| Point { start, ..Point::sample(series, time, value) };
        if !std::mem::replace(&mut self.has_begun, true) {
            // Without a first point of 0, PromQL's `increase()` would miss the first amount.
            out.push(point(start, 0.0));
        }
        while let Some(&Pending(time, amount)) = self.pending.front()
            && (next.takes_all || time <= next.time)
        {
            self.value += amount;
            self.pending.pop_front();
            backlog.entries = backlog.entries.saturating_sub(1);
        }
        if self.pending.capacity() > 4 * self.pending.len().max(2) {
            self.pending.shrink_to(2 * self.pending.len());
        }
        self.published = next.time;
        out.push(point(next.time, self.value));
    }
}

/// A point that is due.
#[derive(Clone, Copy)]
pub(super) struct NextPoint {
    time: Timestamp,
    /// Whether the point includes all pending usage, and not only that of complete intervals.
    takes_all: bool,
}
