//! The code that is shared by the two ways to handle a collision, refusing and merging: each
//! point's route, the edits to the batch, and the counters. A collision is two input series that
//! the rules turn into one output series.

use std::collections::BTreeMap;

use gpupipe_model::Batch;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_pipeline::metrics::{Counter, Meter, Table};
use gpupipe_pipeline::throttle::Throttle;
use tracing::Span;

use crate::series_text::{OTHER, clip, format_series};

/// How many metrics get their own series in `gpupipe_relabel_collisions_total`.
const MAX_METRICS: usize = 100;

/// Where one point has come from and where it goes.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub input_series: SeriesId,
    /// The fingerprint of the input series.
    pub input: u64,
    /// The output's position in the table of claims or, for a merged input, in that of merges.
    pub output: u32,
    pub mode: CollisionMode,
}

impl Route {
    /// Whether `output` is a position in the table of claims.
    #[inline]
    pub(super) fn is_claimed(&self) -> bool {
        matches!(self.mode, CollisionMode::Exclusive | CollisionMode::Delta)
    }
}

/// How the points of an input series are treated if it collides with another.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CollisionMode {
    /// Only one input at a time may write to the output, since each point replaces the last.
    Exclusive,
    /// The inputs' numbers are merged, by `on_collision`.
    Merged,
    /// Any input may write at a time that no other has used, since the backend adds deltas up.
    Delta,
    /// The points pass, since the table has no room for the output.
    Unchecked,
}

/// Collects the edits that collisions make to one batch, and counts and logs the collisions.
pub(super) struct Collisions {
    /// The rows to remove from the batch, in any order.
    removed: Vec<usize>,
    /// The points to append to the batch.
    pub added: Batch,
    pub refused: Counter,
    pub merged: Counter,
    pub no_room: Counter,
    pub produced: Counter,
    pub unchecked: Counter,
    pub unwaited: Counter,
    /// The number of colliding series, by the name of their output metric.
    by_metric: BTreeMap<String, u64>,
    /// Whether the published collision metric is up to date with the counts for each metric name.
    is_published: bool,
    table: Table,
    span: Span,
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
            unchecked: meter.counter(
                "gpupipe_relabel_unchecked_points_total",
                "Points that passed with no check for collisions, for lack of memory.",
                &[],
            ),
            unwaited: meter.counter(
                "gpupipe_relabel_early_merged_points_total",
                "Points that were merged without waiting for other series, for lack of memory.",
                &[],
            ),
            by_metric: BTreeMap::new(),
            is_published: true,
            table: meter.table("gpupipe_relabel_collisions_total", help),
            span: meter.span().clone(),
            log: Throttle::default(),
        }
    }

    /// Marks a row to be removed from the batch by [`apply`](Self::apply).
    pub(super) fn remove(&mut self, row: usize) {
        self.removed.push(row);
    }

    /// Counts an input series that has collided with another, and warns unless the two are merged.
    #[cold]
    pub(super) fn record(&mut self, output: SeriesId, mode: CollisionMode, store: &Store) {
        let output = store.view(output);
        let name = clip(&output.metric.name);
        let has_room = self.by_metric.len() < MAX_METRICS || self.by_metric.contains_key(name);
        *self.by_metric.entry(if has_room { name } else { OTHER }.into()).or_default() += 1;
        self.is_published = false;
        if mode != CollisionMode::Merged && self.log.allows() {
            tracing::warn!(
                target: "gpupipe::relabel_collision",
                parent: &self.span,
                "the rules make several series into {}, so only one gets through. Keep a label \
                 that tells them apart, set `on_collision`, or use `aggregate`",
                format_series(&output)
            );
        }
    }

    /// Makes the collected edits to `batch`, and publishes the collision counts.
    pub(super) fn apply(&mut self, batch: &mut Batch) {
        if !self.removed.is_empty() {
            self.removed.sort_unstable();
            let mut removed = self.removed.drain(..).peekable();
            let mut row = 0;
            batch.retain(|_| {
                let is_removed = removed.next_if_eq(&row).is_some();
                row += 1;
                !is_removed
            });
        }
        batch.extend(self.added.iter());
        self.added.clear();
        if !self.is_published {
            self.is_published = true;
            let row =
                |(name, &count): (&String, &u64)| (vec![("metric", name.clone())], count as f64);
            self.table.set(self.by_metric.iter().map(row));
        }
    }
}
