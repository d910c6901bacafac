//! Repairs the holder labels on a page that another gpupipe serves.
//!
//! A scraper adds the labels of that gpupipe's pod to every series, and renames any label that is
//! in the way. The series that name a holder or a tenant get their original labels back here. All
//! other series are left alone.

use gpupipe_gpu::holder::{SHARING_LABEL, Sharing};
use gpupipe_model::Attribute;
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesView, Store};

use super::labels;
use super::owner::{POD_LABELS, exported};

/// Whether a series is a portable metric whose labels name a holder or a tenant.
pub(super) fn names_holders(series: SeriesView<'_>) -> bool {
    let name = &series.metric.name;
    name.starts_with("gpu_allocation_") || name.starts_with("gpu_usage_")
}

/// Returns the series without the scraper's pod labels, and with each `exported_*` pod label under
/// its original name. The labels that are removed are the same on all series of a target, so two
/// series never become one.
pub(super) fn restore_holder_labels(series: SeriesId, store: &mut Store) -> SeriesId {
    let view = store.view(series);
    let is_usage = view.metric.name.starts_with("gpu_usage_");
    let has_no_holder = view.label(SHARING_LABEL) == Sharing::Unknown.label_value()
        || view.label("state") == "unallocated";
    // Usage series and Slurm allocations need not have a `pod` label. If theirs has "gpupipe" in
    // it, it names the gpupipe that was scraped, and not a holder.
    let has_agents_pod =
        view.label("pod").contains("gpupipe") && (is_usage || !view.label("hpc_job").is_empty());
    let is_pod_from_scraper = has_no_holder || has_agents_pod;
    let displaced: Vec<_> = POD_LABELS
        .into_iter()
        .map(|key| (key, exported(view, key)))
        .filter(|(_, value)| !value.is_empty())
        .collect();
    let is_scraped = !view.label("instance").is_empty();
    if !is_scraped || !is_pod_from_scraper && displaced.is_empty() {
        return series;
    }
    let is_removed = |key: &str| {
        let original = key.trim_start_matches("exported_");
        displaced.iter().any(|&(name, _)| name == original)
            || is_pod_from_scraper && POD_LABELS.contains(&key)
    };
    let (kept, origin) = labels::filtered(view, |key| !is_removed(key));
    let restored = displaced.into_iter().map(|(key, value)| Attribute::text(key, value));
    let attrs = kept.as_received().map(Attribute::from).chain(restored).collect();
    let key = SeriesKey {
        attrs: store.attrs.intern(attrs),
        origin: store.origins.intern(origin),
        ..store.key(series)
    };
    store.series(key)
}
