//! Joins the points of one replica to those of another, so that the change reads as no counter
//! reset, and no delta counts twice.

use std::time::Duration;

use gpupipe_model::store::{SeriesView, Store};
use gpupipe_model::{Number, Point, Timestamp, Value};
use serde::{Deserialize, Serialize};

use crate::stored::is_default;
use crate::value_type::ValueType;

/// For how long after a change of replica a counter is kept from falling. It falls if the new
/// replica's clock is ahead of the old one's, or if the old one's last scrape was slow.
const FLOOR_TIME: Duration = Duration::from_secs(60);

/// The number that shows whether a point's series has been reset: its value, or its count.
pub(super) fn level_of(point: Point<'_>) -> f64 {
    match point.value {
        Value::None => 0.0,
        Value::Number(number) => number.as_f64(),
        Value::Histogram(histogram) => histogram.stats.count as f64,
        Value::Exponential(histogram) => histogram.stats.count as f64,
        Value::Summary(summary) => summary.count as f64,
    }
}

/// What a merged series' next point must be consistent with.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Splice {
    /// The level of the last forwarded point.
    pub level: f64,
    /// The start time that is forwarded, and the one that the replica gave.
    #[serde(default, skip_serializing_if = "is_default")]
    start: Timestamp,
    #[serde(default, skip_serializing_if = "is_default")]
    replica_start: Timestamp,
    /// Until this time a lower level is no reset, unless the replica has seen it fall.
    #[serde(default, skip_serializing_if = "is_default")]
    floor_until: Timestamp,
}

/// How a point follows the last forwarded one.
#[derive(Clone, Copy)]
pub(super) struct Step {
    /// The time of the last forwarded point. `None` if the series begins with this point.
    pub last: Option<Timestamp>,
    pub interval: Duration,
    pub is_new_replica: bool,
    /// Whether the point is lower than the previous one of its own replica.
    pub has_fallen: bool,
}

impl Splice {
    /// Adjusts the next point of a series that is not made of deltas. `None` if it must be left out.
    pub(super) fn next_total<'a>(
        &mut self,
        mut point: Point<'a>,
        step: Step,
        store: &Store,
    ) -> Option<Point<'a>> {
        let level = level_of(point);
        if let Some(last) = step.last
            && step.is_new_replica
            && is_cumulative(store.view(point.series))
        {
            self.floor_until = last + FLOOR_TIME;
        }
        let is_lower = level < self.level;
        if is_lower && !step.has_fallen && step.last.is_some() && point.time <= self.floor_until {
            self.replica_start = point.start;
            let number = match point.value {
                Value::Number(Number::Int(_)) => Number::Int(self.level as i64),
                Value::Number(Number::Double(_)) => Number::Double(self.level),
                _ => return None,
            };
            return Some(Point { value: Value::Number(number), start: self.start, ..point });
        }
        // Each replica may give a start time of its own, and a change of it reads as a reset.
        let has_restarted = !step.is_new_replica && point.start != self.replica_start;
        if step.last.is_none() || has_restarted || is_lower {
            self.start = point.start;
        }
        (self.level, self.replica_start, self.floor_until) = (level, point.start, Timestamp(0));
        point.start = self.start;
        Some(point)
    }

    /// Adjusts the next point of a series of deltas, so that it starts where the last one ended.
    /// `None` if it must be left out.
    pub(super) fn next_delta<'a>(&mut self, point: Point<'a>, step: Step) -> Option<Point<'a>> {
        let was_left_out = std::mem::take(&mut self.floor_until) != Timestamp(0);
        let Some(last) = step.last else { return Some(point) };
        let has_start = point.start != Timestamp(0) && point.start < point.time;
        let joined = Point { start: if has_start { last } else { point.start }, ..point };
        let start = if has_start { point.start } else { point.time - step.interval };
        if !step.is_new_replica || start >= last {
            return Some(if was_left_out { joined } else { point });
        }
        let share = point.time.since(last).div_duration_f64(point.time.since(start));
        let number = match point.value {
            Value::Number(Number::Double(value)) => Number::Double(value * share),
            Value::Number(Number::Int(value)) => Number::Int((value as f64 * share).round() as i64),
            // A histogram cannot be divided, so it counts whole if most of it is new.
            _ if share >= 0.5 => return Some(joined),
            _ => {
                self.floor_until = point.time;
                return None;
            }
        };
        Some(Point { value: Value::Number(number), ..joined })
    }
}

/// Whether a series falls only when it is reset.
fn is_cumulative(series: SeriesView<'_>) -> bool {
    use ValueType::{Counter, Histogram, HistogramPart, Summary};
    matches!(ValueType::of(series.metric), Counter | Histogram | HistogramPart | Summary)
}
