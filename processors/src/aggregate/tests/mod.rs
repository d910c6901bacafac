//! Tests of the `aggregate` processor, and the helpers that they share.

mod cards;
mod completeness;
mod counters;
mod gauges;
mod recovery;
mod reference;
mod reloads;
mod waiting;

use super::Config;
use crate::testing::{FakeBackend, Harness};

const RATIO: &str = "gpupipe_aggregate_completeness_ratio";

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

/// A sample: its series, its time and its value.
type Line = (String, i64, f64);

fn line(series: &str, time: i64, value: f64) -> Line {
    (series.into(), time, value)
}

/// Sends what `arrivals` gives for each of `seconds`, with a tick after each. Returns `out` with the
/// output added.
fn run(
    harness: &mut Harness,
    mut out: FakeBackend,
    seconds: std::ops::RangeInclusive<i64>,
    mut arrivals: impl FnMut(i64) -> Vec<Line>,
) -> FakeBackend {
    for now in seconds {
        harness.submit(now, false, &arrivals(now));
        out.add(harness.tick(now));
    }
    out
}

/// The output of a new processor with `config`, from second 1 to second `last`.
fn output(config: &str, last: i64, arrivals: impl FnMut(i64) -> Vec<Line>) -> FakeBackend {
    run(&mut Harness::new::<Config>(config), FakeBackend::default(), 1..=last, arrivals)
}
