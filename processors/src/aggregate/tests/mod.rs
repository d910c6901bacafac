//! Tests of the `aggregate` processor, and the helpers that they share.

mod counters;
mod gauges;
mod reference;
mod restarts;

use super::Config;
use crate::testing::Harness;

/// A config with one-minute windows, 10 s of grace, and one rule that groups `metric` by `t`.
fn config(metric: &str, outputs: &str) -> String {
    format!(
        "window = '1m'\ngrace = '10s'\nrules = [{{ match = '{metric}', by = ['t'], outputs = [{outputs}] }}]"
    )
}

/// A processor with the [`config`] for the metric `w`.
fn harness(outputs: &str) -> Harness {
    Harness::new::<Config>(&config("w", outputs))
}

/// The number of matched samples that had `outcome`, as the processor's own metric reports it.
fn sample_count(harness: &Harness, outcome: &str) -> f64 {
    harness.metric("gpupipe_aggregate_samples_total", outcome)
}

/// The output lines without those of the completeness ratio.
fn results(mut lines: Vec<String>) -> Vec<String> {
    lines.retain(|line| !line.starts_with("gpupipe_"));
    lines
}
