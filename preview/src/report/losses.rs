//! The report's sections on series that collided, and on points that the processors dropped.

use std::collections::BTreeMap;

use gpupipe_model::store::Store;
use gpupipe_pipeline::metrics::Reading;
use serde::Serialize;

use crate::counters::{self, POINTS_DROPPED};
use crate::replay::Replay;
use crate::tracker::SeriesTracker;

/// Series of one metric that the config made identical.
#[derive(Serialize)]
pub(super) struct Collision {
    /// The processor that detected the collision. `None` if no processor did, so that the result has
    /// two values for one timestamp.
    pub processor: Option<String>,
    /// The name of the metric. `None` if the processor's counter does not give it.
    pub metric: Option<String>,
    pub series: u64,
}

/// The points that one processor did not pass on as they came, for one reason.
#[derive(Serialize)]
pub(super) struct Dropped {
    pub processor: String,
    pub reason: String,
    pub points: u64,
}

/// Finds the collisions that processors counted, and those that reached the output unnoticed.
pub(super) fn collisions(readings: &[Reading], replay: &Replay, store: &Store) -> Vec<Collision> {
    let mut collisions = Vec::new();
    for name in ["gpupipe_relabel_collisions_total", "gpupipe_aggregate_collisions_total"] {
        for reading in counters::nonzero(readings, name) {
            let metric = reading.label("metric");
            collisions.push(Collision {
                processor: Some(reading.label("processor").into()),
                metric: (!metric.is_empty()).then(|| metric.into()),
                series: reading.value as u64,
            });
        }
    }
    // Repeated timestamps are blamed on the config only if the output has more than the input.
    let repeats = |tracker: &SeriesTracker| tracker.repeats.values().sum::<u64>();
    if repeats(&replay.after) > repeats(&replay.before) {
        let mut by_metric = BTreeMap::<&str, u64>::new();
        for &series in replay.after.repeats.keys() {
            *by_metric.entry(&store.view(series).metric.name).or_default() += 1;
        }
        for (metric, series) in by_metric {
            collisions.push(Collision { processor: None, metric: Some(metric.into()), series });
        }
    }
    collisions
}

/// Reads the processors' counters of dropped points, with most points first.
pub(super) fn dropped(readings: &[Reading]) -> Vec<Dropped> {
    let mut rows = Vec::new();
    for reading in counters::nonzero(readings, POINTS_DROPPED) {
        rows.push(Dropped {
            processor: reading.label("component").into(),
            reason: reading.label("reason").into(),
            points: reading.value as u64,
        });
    }
    rows
}
