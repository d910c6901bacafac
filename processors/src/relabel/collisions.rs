//! What the two answers to a collision have in common: refusing one series, and merging them.

use std::collections::BTreeMap;

use gpupipe_model::Batch;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_pipeline::metrics::{Counter, Meter, Table};
use gpupipe_pipeline::throttle::Throttle;

use crate::spelling::{OTHER, clip, spell_series};

const MAX_METRICS: usize = 100;

/// Where a point of the batch came from and goes to, as identities.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub input: SeriesId,
    pub output: SeriesId,
    pub sort: Sort,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sort {
    /// Each point replaces the last, so only one series at a time can be heard.
    Exclusive,
    /// A number that is to be merged.
    Merged,
    /// Points add up in the backend, so they only need times of their own.
    Delta,
}

/// The changes to one batch, and their account.
pub(super) struct Collisions {
    /// The rows to remove, in any order; and the points to add at the end.
    removed: Vec<usize>,
    pub added: Batch,
    pub refused: Counter,
    pub merged: Counter,
    pub no_room: Counter,
    pub produced: Counter,
    by_metric: BTreeMap<String, u64>,
    is_published: bool,
    table: Table,
    name: String,
    log: Throttle,
}

impl Collisions {
    pub(super) fn new(meter: &Meter) -> Self {
        let help =
            "Series that the rules made the same as another, by the metric that they became.";
        Self {
            removed: Vec::new(),
            added: Batch::default(),
            refused: meter.dropped("collision"),
            merged: meter.dropped("merged"),
            no_room: meter.dropped("store_full"),
            produced: meter.produced(),
            by_metric: BTreeMap::new(),
            is_published: true,
            table: meter.table("gpupipe_relabel_collisions_total", help),
            name: meter.name().into(),
            log: Throttle::default(),
        }
    }

    pub(super) fn remove(&mut self, row: usize) {
        self.removed.push(row);
    }

    /// Counts a series that has run into another.
    #[cold]
    pub(super) fn note(&mut self, route: Route, store: &Store) {
        let output = store.view(route.output);
        let name = clip(&output.metric.name);
        let has_room = self.by_metric.len() < MAX_METRICS || self.by_metric.contains_key(name);
        *self.by_metric.entry(if has_room { name } else { OTHER }.into()).or_default() += 1;
        self.is_published = false;
        if route.sort != Sort::Merged && self.log.allows() {
            tracing::warn!(
                "processor `{}`: the rules make several series into {}, so only one gets through. \
                 Keep a label that tells them apart, set `on_collision`, or use `aggregate`",
                self.name,
                spell_series(&output)
            );
        }
    }

    pub(super) fn apply(&mut self, batch: &mut Batch) {
        if !self.removed.is_empty() {
            self.removed.sort_unstable();
            let (mut rows, mut removed) = (0.., self.removed.drain(..).peekable());
            batch.retain(|_| rows.next().is_some_and(|row| removed.next_if_eq(&row).is_none()));
        }
        batch.extend(self.added.iter());
        self.added.clear();
        if !std::mem::replace(&mut self.is_published, true) {
            let row =
                |(name, &count): (&String, &u64)| (vec![("metric", name.clone())], count as f64);
            self.table.set(self.by_metric.iter().map(row));
        }
    }
}
