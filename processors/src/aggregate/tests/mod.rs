mod gauges;
mod restarts;
mod rises;
mod twin;

use super::Config;
use crate::testing::Rig;

fn config(metric: &str, outputs: &str) -> String {
    format!(
        "window = '1m'\ngrace = '10s'\nrules = [{{ match = '{metric}', by = ['t'], outputs = [{outputs}] }}]"
    )
}

fn rig(outputs: &str) -> Rig {
    Rig::new::<Config>(&config("w", outputs))
}

fn fate(rig: &Rig, fate: &str) -> f64 {
    rig.metric("gpupipe_aggregate_samples_total", fate)
}

/// Without the lines on completeness.
fn results(mut lines: Vec<String>) -> Vec<String> {
    lines.retain(|line| !line.starts_with("gpupipe_"));
    lines
}
