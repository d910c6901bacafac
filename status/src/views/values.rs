//! Finds and rounds the values that the views show.

use gpupipe_pipeline::metrics::Reading;

/// Rounds to four decimals. That keeps the JSON short, and hides the noise of readings that were
/// stored in single precision.
pub(super) fn rounded(value: f64) -> f64 {
    (value * 1e4).round() / 1e4
}

/// The readings of the metric `name`. `readings` must be sorted by name, as the registry gives them.
pub(super) fn readings_of<'a>(readings: &'a [Reading], name: &str) -> &'a [Reading] {
    let rest = &readings[readings.partition_point(|reading| reading.name < name)..];
    &rest[..rest.partition_point(|reading| reading.name == name)]
}

/// The value of the metric `name`, which has only one series.
pub(super) fn value_of(readings: &[Reading], name: &str) -> Option<f64> {
    readings_of(readings, name).first().map(|reading| reading.value)
}
