//! Reads the counters that processors keep in the metrics registry.

use std::cmp::Reverse;

use gpupipe_pipeline::metrics::Reading;

/// The counter of points that a component did not pass on, by `component` and `reason`.
pub(crate) const POINTS_DROPPED: &str = "gpupipe_points_dropped_total";

/// The series of the counter `name` that are above 0, largest first.
pub(crate) fn nonzero<'a>(readings: &'a [Reading], name: &str) -> Vec<&'a Reading> {
    let mut found: Vec<_> =
        readings.iter().filter(|reading| reading.name == name && reading.value > 0.0).collect();
    found.sort_by_key(|reading| Reverse(reading.value as u64));
    found
}
