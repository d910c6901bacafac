//! Series and labels as text: for people, and for checkpoints.

use gpupipe_model::Labels;
use gpupipe_model::store::SeriesView;

/// In gpupipe's own metrics, stands for all tenants or metrics past a bound.
pub(crate) const OTHER: &str = "(other)";
const MAX_NAME_BYTES: usize = 128;

/// A name that a sender chose, at a length that is safe to keep.
pub(crate) fn clip(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

pub(crate) fn spell_series(series: &SeriesView<'_>) -> String {
    spell(&series.metric.name, series.labels().map(|label| (label.key, label.value)))
}

/// As in PromQL.
pub(crate) fn spell<'a>(name: &str, labels: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let labels: Vec<_> = labels.map(|(key, value)| format!("{key}={value:?}")).collect();
    if labels.is_empty() { name.into() } else { format!("{name}{{{}}}", labels.join(",")) }
}

/// Keys and values in turn.
pub(crate) fn flatten(labels: &Labels) -> Vec<String> {
    labels.iter().flat_map(|label| [label.key.into(), label.value.into()]).collect()
}

/// Undoes [`flatten`].
pub(crate) fn labels(flat: &[String]) -> Labels {
    Labels::from_pairs(flat.as_chunks().0.iter().map(|[key, value]| (&**key, &**value)))
}
