//! Counts series before and after the processors, by metric and by tenant.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use gpupipe_model::store::Store;
use serde::Serialize;

use super::before_after::BeforeAfter;
use super::config_summary::ConfigSummary;
use crate::replay::Replay;
use crate::tracker::{SeriesTracker, TrackedSeries};

/// The number of series of one metric or tenant.
#[derive(Serialize)]
pub(super) struct SeriesCount {
    pub name: String,
    /// The name in the output, of a GPU metric that the processors rename.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub becomes: Option<String>,
    pub before: u64,
    pub after: u64,
}

/// Identifies the row of the report that a series is counted in: a metric's or a tenant's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Group<'a> {
    name: &'a str,
    becomes: Option<&'a str>,
}

/// Counts the series of each group, and puts the largest group first.
fn count<'a>(
    replay: &'a Replay,
    store: &'a Store,
    group_of: impl Fn(TrackedSeries<'a>) -> Group<'a>,
) -> Vec<SeriesCount> {
    let mut counts = BTreeMap::<Group<'_>, BeforeAfter<u64>>::new();
    for series in replay.before.iter(store) {
        counts.entry(group_of(series)).or_default().before += series.stats.cost;
    }
    for series in replay.after.iter(store) {
        counts.entry(group_of(series)).or_default().after += series.stats.cost;
    }
    let mut rows = Vec::new();
    for (group, BeforeAfter { before, after }) in counts {
        let becomes = group.becomes.map(String::from);
        rows.push(SeriesCount { name: group.name.into(), becomes, before, after });
    }
    rows.sort_by_key(|row| Reverse(row.before.max(row.after)));
    rows
}

/// Counts series by tenant. Series with no tenant are counted under an empty name.
pub(super) fn by_tenant(
    replay: &Replay,
    config: &ConfigSummary,
    store: &Store,
) -> Vec<SeriesCount> {
    count(replay, store, |series| Group { name: config.tenant(series.view), becomes: None })
}

/// The metric name of each GPU field, by the field's index in the catalogue. A field that appears
/// under several names is left out.
fn field_names<'a>(tracker: &'a SeriesTracker, store: &'a Store) -> BTreeMap<usize, &'a str> {
    let mut all_names = BTreeMap::<usize, BTreeSet<&str>>::new();
    for series in tracker.iter(store) {
        if let Some(gpu) = &series.stats.gpu {
            all_names.entry(gpu.field as usize).or_default().insert(series.name());
        }
    }
    let mut sole_names = BTreeMap::new();
    for (field, names) in all_names {
        if let [name] = Vec::from_iter(names)[..] {
            sole_names.insert(field, name);
        }
    }
    sole_names
}

/// Counts series by metric. A GPU metric that the processors rename has one row for both names.
pub(super) fn by_metric(replay: &Replay, store: &Store) -> Vec<SeriesCount> {
    let old_names = field_names(&replay.before, store);
    let new_names = field_names(&replay.after, store);
    count(replay, store, |series| {
        if let Some(gpu) = &series.stats.gpu
            && let Some(&old_name) = old_names.get(&(gpu.field as usize))
            && let Some(&new_name) = new_names.get(&(gpu.field as usize))
            && old_name != new_name
        {
            return Group { name: old_name, becomes: Some(new_name) };
        }
        Group { name: series.name(), becomes: None }
    })
}
