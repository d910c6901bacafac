//! The labels that multiply series.

use std::collections::BTreeMap;
use std::hash::Hash;

use ahash::{HashMap, RandomState};
use gpupipe_model::store::{SeriesView, Store};
use serde::Serialize;

use crate::tally::{Series, Tally};

/// More than a report has room for. Each costs a pass over the series that have it.
const MAX_MEASURED: usize = 32;

/// Labels that always vary together, as a card's index and UUID do, and so multiply as one.
#[derive(Clone, PartialEq, Serialize)]
pub(super) struct Multiplier {
    pub labels: Vec<String>,
    pub values: usize,
    /// The series that have them.
    pub series: u64,
    /// How many fewer series there would be without them.
    pub adds: u64,
}

/// The position of each series that has a label, and the number of its value.
type Holders = Vec<(usize, usize)>;

#[derive(Default)]
struct Usage<'a> {
    /// Numbered in the order in which they came.
    values: HashMap<&'a str, usize>,
    holders: Holders,
}

fn hash(value: impl Hash) -> u64 {
    RandomState::with_seeds(1, 2, 3, 4).hash_one(value)
}

/// A sum, so that a label can be taken out of it again.
fn fingerprint(view: SeriesView<'_>) -> u64 {
    let labels = view.labels().map(|label| hash((label.key, label.value)));
    labels.fold(hash(&view.metric.name), u64::wrapping_add)
}

/// Those that add most first.
pub(super) fn find(tally: &Tally, store: &Store) -> Vec<Multiplier> {
    among(&tally.views(store).collect::<Vec<_>>())
}

pub(super) fn among(series: &[(&Series, SeriesView<'_>)]) -> Vec<Multiplier> {
    let mut usage = BTreeMap::<&str, Usage<'_>>::new();
    for (at, (_, view)) in series.iter().enumerate() {
        for label in view.labels() {
            let Usage { values, holders } = usage.entry(label.key).or_default();
            let next = values.len();
            holders.push((at, *values.entry(label.value).or_insert(next)));
        }
    }
    let mut groups = HashMap::<&Holders, (Vec<&str>, usize)>::default();
    for (key, own) in usage.iter().filter(|(_, own)| own.values.len() > 1) {
        groups.entry(&own.holders).or_insert((Vec::new(), own.values.len())).0.push(key);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by(|(_, a), (_, b)| b.1.cmp(&a.1).then(a.0.cmp(&b.0)));
    groups.truncate(MAX_MEASURED);

    let prints: Vec<_> = series.iter().map(|(_, view)| fingerprint(*view)).collect();
    let measure = |(holders, (labels, values)): (&Holders, (Vec<&str>, usize))| {
        let (mut left, mut total) = (HashMap::<u64, u64>::default(), 0);
        for &(at, _) in holders {
            let (own, view) = series[at];
            let lost = labels.iter().map(|&key| hash((key, view.label(key))));
            let cost = left.entry(lost.fold(prints[at], u64::wrapping_sub)).or_default();
            *cost = own.cost.max(*cost);
            total += own.cost;
        }
        let (labels, adds) =
            (labels.into_iter().map(String::from).collect(), total - left.values().sum::<u64>());
        Multiplier { labels, values, series: total, adds }
    };
    let mut found: Vec<_> = groups.into_iter().map(measure).collect();
    found.sort_by_key(|own| std::cmp::Reverse(own.adds));
    found
}
