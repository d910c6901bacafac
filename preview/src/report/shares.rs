//! Series before and after, by metric and by tenant.

use std::collections::{BTreeMap, BTreeSet};

use gpupipe_model::store::{SeriesView, Store};
use serde::Serialize;

use super::Setup;
use crate::replay::Replay;
use crate::tally::{Series, Tally};

#[derive(Serialize)]
pub(super) struct Share {
    pub name: String,
    /// The name in the result, of a figure that is renamed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub becomes: Option<String>,
    pub before: u64,
    pub after: u64,
}

type Name<'a> = (&'a str, Option<&'a str>);

/// Most first.
fn count<'a>(
    replay: &'a Replay,
    store: &'a Store,
    name: impl Fn(&Series, SeriesView<'a>) -> Name<'a>,
) -> Vec<Share> {
    let mut counts = BTreeMap::<Name<'_>, [u64; 2]>::new();
    for (side, tally) in [&replay.before, &replay.after].into_iter().enumerate() {
        for (series, view) in tally.views(store) {
            counts.entry(name(series, view)).or_default()[side] += series.cost;
        }
    }
    let share = |((name, becomes), [before, after]): (Name<'_>, [u64; 2])| Share {
        name: name.into(),
        becomes: becomes.map(String::from),
        before,
        after,
    };
    let mut shares: Vec<_> = counts.into_iter().map(share).collect();
    shares.sort_by_key(|own| std::cmp::Reverse(own.before.max(own.after)));
    shares
}

pub(super) fn by_tenant(replay: &Replay, setup: &Setup, store: &Store) -> Vec<Share> {
    count(replay, store, |_, view| (setup.tenant(view), None))
}

/// A figure that has one name before and another after takes one row.
pub(super) fn by_metric(replay: &Replay, store: &Store) -> Vec<Share> {
    let field = |series: &Series| series.figure.as_ref().map(|own| own.field as usize);
    let names = |tally: &Tally| {
        let mut names = BTreeMap::<usize, BTreeSet<&str>>::new();
        for series in &tally.series {
            let name = &store.view(series.id).metric.name;
            field(series)
                .into_iter()
                .for_each(|own| _ = names.entry(own).or_default().insert(name));
        }
        names
    };
    let (before, after) = (names(&replay.before), names(&replay.after));
    let renamed = |field: usize| {
        let [old, new] = [&before, &after]
            .map(|names| names.get(&field).filter(|own| own.len() == 1)?.first().copied());
        (old != new).then_some((old?, Some(new?)))
    };
    count(replay, store, |series, view| {
        field(series).and_then(renamed).unwrap_or((&view.metric.name, None))
    })
}
