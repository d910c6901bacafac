//! Small helpers for reading and filtering the labels of an input series.

use gpupipe_model::store::SeriesView;
use gpupipe_model::{Attribute, Labels, Origin};

/// Whether a series has a value for any of `keys`.
pub(super) fn has_any(series: SeriesView<'_>, keys: &[&str]) -> bool {
    !series.first_label(keys).is_empty()
}

/// The name of a series' node. The `node` label is preferred because it comes from service
/// discovery, while `Hostname` is often just the name of the exporter's pod.
pub(super) fn node(series: SeriesView<'_>) -> &str {
    series.first_label(&["node", "Hostname", "hostname", "HOSTNAME"])
}

/// Copies a series' point attributes and origin, with only the labels whose key passes `keep`.
pub(super) fn filtered(series: SeriesView<'_>, keep: impl Fn(&str) -> bool) -> (Labels, Origin) {
    let kept = |labels: &Labels| -> Labels {
        labels.as_received().filter(|label| keep(label.key)).map(Attribute::from).collect()
    };
    let mut origin = series.origin.clone();
    if let Some(resource) = &mut origin.resource {
        resource.attributes = kept(&resource.attributes);
    }
    (kept(series.attrs), origin)
}
