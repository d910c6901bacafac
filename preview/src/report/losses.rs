//! What the processors' own ledger says that they refused, merged, folded or dropped.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpupipe_model::store::Store;
use gpupipe_pipeline::metrics::Reading;
use serde::Serialize;

use crate::replay::Replay;
use crate::tally::Tally;

/// Series that became identical.
#[derive(Serialize)]
pub(super) struct Collision {
    /// `None` if no processor noticed, so that one timestamp has two values in the result.
    pub processor: Option<String>,
    /// `None` if the processor does not say.
    pub metric: Option<String>,
    pub series: u64,
}

/// Points for which a budget had no slot.
#[derive(Serialize)]
pub(super) struct Overflow {
    pub processor: String,
    pub tenant: String,
    pub metric: String,
    /// The one to blame.
    pub label: String,
    pub points: u64,
}

#[derive(Serialize)]
pub(super) struct Dropped {
    pub processor: String,
    pub reason: String,
    pub points: u64,
}

/// The count of each series of `name` that is not 0, most first, with the labels wanted.
fn read<const N: usize>(
    registry: &[Reading],
    name: &str,
    keys: [&str; N],
) -> Vec<([String; N], u64)> {
    let row = |own: &Reading| (keys.map(|key| own.label(key).to_owned()), own.value as u64);
    let mut rows: Vec<_> =
        registry.iter().filter(|own| own.name == name && own.value > 0.0).map(row).collect();
    rows.sort_by_key(|&(_, count)| Reverse(count));
    rows
}

pub(super) fn collisions(registry: &[Reading], replay: &Replay, store: &Store) -> Vec<Collision> {
    let mut found = Vec::new();
    for name in ["gpupipe_relabel_collisions_total", "gpupipe_aggregate_collisions_total"] {
        for ([processor, metric], series) in read(registry, name, ["processor", "metric"]) {
            let metric = (!metric.is_empty()).then_some(metric);
            found.push(Collision { processor: Some(processor), metric, series });
        }
    }
    // What a sender repeated is not the config's doing.
    let repeats = |tally: &Tally| tally.repeats.values().sum::<u64>();
    if repeats(&replay.after) > repeats(&replay.before) {
        let mut metrics = BTreeMap::<&str, u64>::new();
        for &series in replay.after.repeats.keys() {
            *metrics.entry(&store.view(series).metric.name).or_default() += 1;
        }
        found.extend(metrics.into_iter().map(|(metric, series)| Collision {
            processor: None,
            metric: Some(metric.into()),
            series,
        }));
    }
    found
}

/// What the budgets have refused over the whole input. They forget that after a quiet while.
#[derive(Default)]
pub(crate) struct Overflows {
    /// By processor, tenant and metric: the label, all points, and the budget's last count.
    known: BTreeMap<[String; 3], (String, u64, u64)>,
}

impl Overflows {
    pub(crate) fn note(&mut self, registry: &[Reading]) {
        let keys = ["processor", "tenant", "metric", "label"];
        let rows = read(registry, "gpupipe_budget_overflow_points_total", keys).into_iter();
        let mut rows: BTreeMap<_, _> =
            rows.map(|([a, b, c, label], count)| ([a, b, c], (label, count))).collect();
        for (key, (label, points, last)) in &mut self.known {
            let (own, count) = rows.remove(key).unwrap_or((label.clone(), 0));
            *points += count.checked_sub(*last).unwrap_or(count);
            (*label, *last) = (own, count);
        }
        self.known
            .extend(rows.into_iter().map(|(key, (label, count))| (key, (label, count, count))));
    }

    /// Most first.
    pub(super) fn rows(&self) -> Vec<Overflow> {
        let row = |([processor, tenant, metric], (label, points, _)): ([String; 3], _)| Overflow {
            processor,
            tenant,
            metric,
            label,
            points,
        };
        let mut rows: Vec<_> = self.known.clone().into_iter().map(row).collect();
        rows.sort_by_key(|row| Reverse(row.points));
        rows
    }
}

pub(super) fn dropped(registry: &[Reading]) -> Vec<Dropped> {
    let row =
        |([processor, reason], points): ([String; 2], u64)| Dropped { processor, reason, points };
    read(registry, "gpupipe_points_dropped_total", ["component", "reason"])
        .into_iter()
        .map(row)
        .collect()
}
