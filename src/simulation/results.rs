//! What the backend holds after a run, and queries on it.

use std::collections::BTreeMap;

use super::clock::Millis;
use super::protobuf::{Labels, Value};

/// The label of a fold.
pub(super) const OVERFLOW: &str = "otel_metric_overflow";

pub(super) type Samples = BTreeMap<Millis, Value>;
/// The samples of each series.
pub(super) type Results = BTreeMap<Labels, Samples>;

/// The samples of each series that has this name and these labels.
pub(super) fn select<'a>(
    results: &'a Results,
    name: &str,
    labels: &[(&str, &str)],
) -> Vec<&'a Samples> {
    let mut selected = Vec::new();
    for (series, samples) in results {
        let has =
            |&(label, value): &(&str, &str)| series.get(label).is_some_and(|own| own == value);
        if series["__name__"] == name && labels.iter().all(has) {
            selected.push(samples);
        }
    }
    selected
}

/// The sum of the series' samples at exactly `time`.
pub(super) fn sum_at(series: &[&Samples], time: Millis) -> f64 {
    series.iter().filter_map(|samples| *samples.get(&time)?).sum()
}

/// The sum of the counters' increases between their samples from `start` to `end`.
pub(super) fn increase(series: &[&Samples], start: Millis, end: Millis) -> f64 {
    let mut sum = 0.0;
    for samples in series {
        let values: Vec<_> = samples.range(start..=end).filter_map(|(_, value)| *value).collect();
        for pair in values.windows(2) {
            sum += if pair[1] < pair[0] { pair[1] } else { pair[1] - pair[0] };
        }
    }
    sum
}

/// Whether the gateway computes this series, so that a sender's repeat cannot repeat it.
pub(super) fn is_computed(labels: &Labels) -> bool {
    let name = &labels["__name__"];
    name.contains(':')
        || ["gpu_usage_", "gpu_verdict", "gpupipe_"].iter().any(|prefix| name.starts_with(prefix))
        || labels.contains_key(OVERFLOW)
}

/// Writes a series as PromQL does.
pub(super) fn describe(labels: &Labels) -> String {
    let shown = labels.iter().filter(|(name, _)| !["__name__", "action"].contains(&name.as_str()));
    let shown: Vec<_> = shown.map(|(name, value)| format!("{name}={value:?}")).collect();
    format!("{}{{{}}}", labels["__name__"], shown.join(","))
}
