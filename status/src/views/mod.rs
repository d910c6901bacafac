//! The answers under `/api/v1/`. Their keys are promised, as docs/status.md lists them.

pub(super) mod cardinality;
pub(super) mod fleet;
pub(super) mod gpu;
pub(super) mod pipeline;
pub(super) mod tenants;

use gpupipe_pipeline::metrics::Reading;

/// To four decimals, which keeps the text short. Readings are kept in single precision.
fn short(value: f64) -> f64 {
    (value * 1e4).round() / 1e4
}

/// Those of the metric `name`. The ledger gives its readings sorted by name.
fn named<'a>(readings: &'a [Reading], name: &str) -> &'a [Reading] {
    let rest = &readings[readings.partition_point(|own| own.name < name)..];
    &rest[..rest.partition_point(|own| own.name == name)]
}
