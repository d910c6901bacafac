//! Series and labels as text: for people, and for checkpoints.

use gpupipe_model::Labels;
use gpupipe_model::store::SeriesView;

/// The label value, in gpupipe's own metrics, for all tenants or metrics beyond a limit on their number.
pub(crate) const OTHER: &str = "(other)";
const MAX_NAME_BYTES: usize = 128;

/// Shortens a name that a sender chose to a length that is safe to keep.
pub(crate) fn clip(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

/// Formats a series as PromQL does: `name{key="value"}`.
pub(crate) fn format_series(series: &SeriesView<'_>) -> String {
    format_labelled(&series.metric.name, series.labels().map(|label| (label.key, label.value)))
}

/// Formats a name and labels as PromQL does: `name{key="value"}`.
pub(crate) fn format_labelled<'a>(
    name: &str,
    labels: impl Iterator<Item = (&'a str, &'a str)>,
) -> String {
    let labels: Vec<_> = labels.map(|(key, value)| format!("{key}={value:?}")).collect();
    if labels.is_empty() { name.into() } else { format!("{name}{{{}}}", labels.join(",")) }
}

/// Rebuilds labels from the alternating keys and values in a checkpoint of version 1.
pub(crate) fn unflatten(flat: &[String]) -> Labels {
    Labels::from_pairs(flat.as_chunks().0.iter().map(|[key, value]| (&**key, &**value)))
}
