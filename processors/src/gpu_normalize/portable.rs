//! A gpupipe's own page, when a scraper has added the labels of the agent's pod to it. The series
//! that name a holder or a tenant get theirs back, and the rest are left alone.

use gpupipe_gpu::holder::{SHARING_LABEL, Sharing};
use gpupipe_model::Attribute;
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesView, Store};

use super::line;
use super::owner::{POD_LABELS, exported};

pub(super) fn names_holders(series: SeriesView<'_>) -> bool {
    let name = &series.metric.name;
    name.starts_with("gpu_allocation_") || name.starts_with("gpu_usage_")
}

/// Only labels that are the scraper's go, and those are the same on all of its target's series. So
/// no two become one.
pub(super) fn repair(series: SeriesId, store: &mut Store) -> SeriesId {
    let view = store.view(series);
    let is_usage = view.metric.name.starts_with("gpu_usage_");
    let has_no_holder = view.label(SHARING_LABEL) == Sharing::Unknown.word()
        || view.label("state") == "unallocated";
    // Neither of these needs a pod, so one of this name is the agent's.
    let has_agents_pod =
        view.label("pod").contains("gpupipe") && (is_usage || !view.label("hpc_job").is_empty());
    let own = POD_LABELS.map(|key| (key, exported(view, key)));
    let is_displaced = |key: &str| own.iter().any(|&(own, value)| own == key && !value.is_empty());
    if view.label("instance").is_empty()
        || !(has_no_holder || has_agents_pod || POD_LABELS.into_iter().any(is_displaced))
    {
        return series;
    }
    let goes = |key: &str| {
        let bare = key.trim_start_matches("exported_");
        is_displaced(bare) || POD_LABELS.contains(&key) && (has_no_holder || has_agents_pod)
    };
    let (kept, origin) = line::keeping(view, |key| !goes(key));
    let own = own
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| Attribute::text(key, value));
    let attrs = kept.as_received().map(Attribute::from).chain(own).collect();
    let key = SeriesKey {
        attrs: store.attrs.intern(attrs),
        origin: store.origins.intern(origin),
        ..store.key(series)
    };
    store.series(key)
}
