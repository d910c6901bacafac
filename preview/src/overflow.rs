//! Adds up the points that budgets had no room for, over the whole input.
//!
//! A budget removes an overflow counter once it has been quiet for a while, so one reading at the
//! end would miss some. The counters are read regularly, and their increases are summed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpupipe_model::counter::increase;
use gpupipe_pipeline::metrics::Reading;
use serde::Serialize;

use crate::counters;

const OVERFLOW_POINTS: &str = "gpupipe_budget_overflow_points_total";

/// A row of the report: the points of one tenant and metric that were over a budget's limit.
#[derive(Serialize)]
pub(crate) struct Overflow {
    pub processor: String,
    pub tenant: String,
    pub metric: String,
    /// The label that the budget reports as the cause of the metric's many series.
    pub label: String,
    pub points: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    processor: String,
    tenant: String,
    metric: String,
}

#[derive(Default)]
struct Total {
    /// The label that the budget last reported as the cause of the metric's many series.
    label: String,
    points: f64,
    /// The budget's counter at the previous reading, or 0 if the counter was absent.
    previous: f64,
}

/// The running totals of all budgets' overflow counters.
#[derive(Default)]
pub(crate) struct OverflowTotals {
    totals: BTreeMap<Key, Total>,
}

impl OverflowTotals {
    /// Adds each overflow counter's increase since the previous call.
    pub(crate) fn update(&mut self, readings: &[Reading]) {
        let mut current = BTreeMap::new();
        for reading in counters::nonzero(readings, OVERFLOW_POINTS) {
            let key = Key {
                processor: reading.label("processor").into(),
                tenant: reading.label("tenant").into(),
                metric: reading.label("metric").into(),
            };
            current.insert(key, reading);
        }
        for (key, total) in &mut self.totals {
            if !current.contains_key(key) {
                total.previous = 0.0;
            }
        }
        for (key, reading) in current {
            let total = self.totals.entry(key).or_default();
            total.label = reading.label("label").into();
            total.points += increase(total.previous, reading.value);
            total.previous = reading.value;
        }
    }

    /// The report's rows, with most points first.
    pub(crate) fn rows(&self) -> Vec<Overflow> {
        let mut rows = Vec::new();
        for (key, total) in &self.totals {
            rows.push(Overflow {
                processor: key.processor.clone(),
                tenant: key.tenant.clone(),
                metric: key.metric.clone(),
                label: total.label.clone(),
                points: total.points as u64,
            });
        }
        rows.sort_by_key(|row| Reverse(row.points));
        rows
    }
}

#[cfg(test)]
mod tests {
    use gpupipe_model::FamilyType;

    use super::*;

    #[test]
    fn points_add_up_when_a_counter_falls_or_is_removed_and_comes_back() {
        let mut totals = OverflowTotals::default();
        for value in [Some(5.0), Some(8.0), Some(2.0), None, Some(3.0)] {
            let reading = value.map(|value| Reading {
                name: OVERFLOW_POINTS,
                help: "",
                family: FamilyType::Counter,
                labels: vec![("tenant", "red".into())],
                value,
            });
            totals.update(reading.as_slice());
        }
        assert_eq!(totals.rows()[0].points, 8 + 2 + 3);
    }
}
