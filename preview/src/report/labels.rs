//! Finds the labels that multiply the number of series.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::Hash;

use ahash::{HashMap, RandomState};
use gpupipe_model::identity::BackendSeries;
use gpupipe_model::store::SeriesView;
use serde::Serialize;

use crate::tracker::TrackedSeries;

/// How many groups of labels are measured, which is more than the text report shows. Each group
/// costs a pass over the series that have it.
const MAX_MEASURED: usize = 32;

/// A group of labels that always vary together, as a card's index and UUID do, and so multiply
/// series as if they were one label.
#[derive(Clone, PartialEq, Serialize)]
pub(super) struct Multiplier {
    pub labels: Vec<String>,
    /// The number of distinct values of each of the labels.
    pub values: usize,
    /// The number of series that have the labels.
    pub series: u64,
    /// How many fewer series there would be without the labels.
    pub adds: u64,
}

/// The use of a label by one series.
#[derive(PartialEq, Eq, Hash)]
struct Occurrence {
    series_index: usize,
    /// The label's value, as a number. Values are numbered in order of first appearance, so labels
    /// that vary together have equal lists of occurrences.
    value_number: usize,
}

/// The use of one label by all series.
#[derive(Default)]
struct LabelUsage<'a> {
    value_numbers: HashMap<&'a str, usize>,
    occurrences: Vec<Occurrence>,
}

/// Labels that vary together, before their effect has been measured.
struct LabelGroup<'a> {
    keys: Vec<&'a str>,
    values: usize,
    occurrences: &'a [Occurrence],
}

fn hash(value: impl Hash) -> u64 {
    RandomState::with_seeds(1, 2, 3, 4).hash_one(value)
}

/// Hashes a series as the sum of the hashes of each label and of the rest of its identity, so that
/// the hash of the series without some label can be had by subtraction.
fn additive_hash(series: SeriesView<'_>) -> u64 {
    let labels = series.labels().map(|label| hash((label.key, label.value)));
    labels.fold(hash(BackendSeries::of(&series).without_labels()), u64::wrapping_add)
}

/// Measures how many series a group of labels adds. `hashes` has the additive hash of each series.
fn measure(group: &LabelGroup<'_>, series: &[TrackedSeries<'_>], hashes: &[u64]) -> Multiplier {
    let mut cost_with_labels = 0;
    let mut costs_without_labels = HashMap::<u64, u64>::default();
    for occurrence in group.occurrences {
        let TrackedSeries { stats, view } = series[occurrence.series_index];
        let mut hash_without_labels = hashes[occurrence.series_index];
        for &key in &group.keys {
            hash_without_labels = hash_without_labels.wrapping_sub(hash((key, view.label(key))));
        }
        let merged_cost = costs_without_labels.entry(hash_without_labels).or_default();
        *merged_cost = stats.cost.max(*merged_cost);
        cost_with_labels += stats.cost;
    }
    Multiplier {
        labels: group.keys.iter().map(|&key| key.into()).collect(),
        values: group.values,
        series: cost_with_labels,
        adds: cost_with_labels - costs_without_labels.values().sum::<u64>(),
    }
}

/// Finds the labels that vary among `series`. Those that add most series come first.
pub(super) fn multipliers(series: &[TrackedSeries<'_>]) -> Vec<Multiplier> {
    let mut usages = BTreeMap::<&str, LabelUsage<'_>>::new();
    for (series_index, tracked) in series.iter().enumerate() {
        for label in tracked.view.labels() {
            let usage = usages.entry(label.key).or_default();
            let next_number = usage.value_numbers.len();
            let value_number = *usage.value_numbers.entry(label.value).or_insert(next_number);
            usage.occurrences.push(Occurrence { series_index, value_number });
        }
    }

    let mut groups = HashMap::<&[Occurrence], LabelGroup<'_>>::default();
    for (key, usage) in &usages {
        let values = usage.value_numbers.len();
        if values > 1 {
            let occurrences = usage.occurrences.as_slice();
            let empty_group = LabelGroup { keys: Vec::new(), values, occurrences };
            groups.entry(occurrences).or_insert(empty_group).keys.push(key);
        }
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by(|a, b| b.values.cmp(&a.values).then(a.keys.cmp(&b.keys)));
    groups.truncate(MAX_MEASURED);

    let hashes: Vec<_> = series.iter().map(|tracked| additive_hash(tracked.view)).collect();
    let mut found: Vec<_> = groups.iter().map(|group| measure(group, series, &hashes)).collect();
    found.sort_by_key(|multiplier| Reverse(multiplier.adds));
    found
}
