//! The metrics of a cluster's GPU queue, which the `kubernetes` and `simulator` receivers both
//! emit.

use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};

/// The most label sets that the per-tenant gauges may have, and likewise the counters. Further
/// label sets are merged into the series with [`overflow_labels`].
pub(crate) const MAX_LABEL_SETS: usize = 5000;

/// Returns the labels of the series that takes whatever is over [`MAX_LABEL_SETS`].
pub(crate) fn overflow_labels() -> Labels {
    Labels::from_pairs([("otel_metric_overflow", "true")])
}

/// A metric's name, type and help text.
pub(crate) struct Family {
    name: &'static str,
    kind: FamilyType,
    help: &'static str,
}

const fn gauge(name: &'static str, help: &'static str) -> Family {
    Family { name, kind: FamilyType::Gauge, help }
}

pub(crate) const WAIT: Family = Family {
    name: "gpu_queue_wait_seconds",
    kind: FamilyType::Histogram,
    help: "Time from a GPU pod's creation until it was scheduled.",
};
pub(crate) const START: Family = Family {
    name: "gpu_queue_start_seconds",
    kind: FamilyType::Histogram,
    help: "Time from a GPU pod's creation until its first container started.",
};
pub(crate) const FINISHED: Family = Family {
    name: "gpu_jobs_finished_total",
    kind: FamilyType::Counter,
    help: "GPU jobs that have ended, by their result.",
};
pub(crate) const PENDING_GPUS: Family =
    gauge("gpu_queue_pending_gpus", "GPUs that unscheduled pods ask for.");
pub(crate) const PENDING_PODS: Family =
    gauge("gpu_queue_pending_pods", "Unscheduled pods that ask for GPUs.");
pub(crate) const OLDEST: Family =
    gauge("gpu_queue_oldest_seconds", "How long the oldest unscheduled GPU pod has waited.");
pub(crate) const BLOCKED: Family = gauge(
    "gpu_queue_blocked_gpus",
    "GPUs asked for by pods that would each fit, were the free ones on one node.",
);
pub(crate) const ALLOCATABLE: Family =
    gauge("gpu_node_allocatable_gpus", "GPUs that the node offers.");
pub(crate) const FREE: Family =
    gauge("gpu_node_free_gpus", "GPUs of the node that a new pod could be given.");
pub(crate) const FRAGMENTED: Family = gauge(
    "gpu_node_fragmented_gpus",
    "Free GPUs that no queued pod can use, because they are scattered.",
);

/// One value of one series, not yet interned.
struct Sample {
    family: &'static Family,
    /// What follows the family's name in a histogram's series, such as `_sum`.
    suffix: &'static str,
    labels: Labels,
    value: f64,
    is_new: bool,
}

/// The samples of one collection. They are gathered first and interned later, so that the engine's
/// lock is held only for the interning.
#[derive(Default)]
pub(crate) struct Page(Vec<Sample>);

impl Page {
    /// Adds a gauge's sample.
    pub(crate) fn gauge(&mut self, family: &'static Family, labels: &Labels, value: u64) {
        self.counter(family, labels.clone(), value, false);
    }

    /// Adds a counter's sample. A series that `is_new` gets a 0 just before its first value, or
    /// `increase()` would miss its first events.
    pub(crate) fn counter(
        &mut self,
        family: &'static Family,
        labels: Labels,
        value: u64,
        is_new: bool,
    ) {
        self.suffixed_counter(family, "", labels, value, is_new);
    }

    /// Adds a counter's sample under the family's name plus `suffix`, such as a histogram's `_sum`.
    fn suffixed_counter(
        &mut self,
        family: &'static Family,
        suffix: &'static str,
        labels: Labels,
        value: u64,
        is_new: bool,
    ) {
        self.0.push(Sample { family, suffix, labels, value: value as f64, is_new });
    }

    /// Moves the samples into `batch`, as points at `now`. Returns how many were left out because
    /// the store had no room for their series.
    pub(crate) fn fill(self, now: Timestamp, batch: &mut Batch, store: &mut Store) -> u64 {
        let mut refused = 0;
        for Sample { family, suffix, labels, value, is_new } in self.0 {
            let metric = Metric::prometheus([family.name, suffix].concat(), family.kind);
            let key = store.plain_key(Metric { description: family.help.into(), ..metric }, labels);
            let Some(series) = store.admit(key) else {
                refused += 1;
                continue;
            };
            if is_new {
                batch.push(Point::sample(series, now - Duration::from_millis(1), 0.0));
            }
            batch.push(Point::sample(series, now, value));
        }
        refused
    }
}

/// The upper bounds of a [`Histogram`]'s buckets, in seconds.
const BOUNDS: [u64; 13] = [1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 86_400];

/// A classic Prometheus histogram of waiting times, in whole seconds.
#[derive(Default)]
pub(crate) struct Histogram {
    /// For each of [`BOUNDS`], the number of observations at or below that bound.
    buckets: [u64; BOUNDS.len()],
    count: u64,
    sum: u64,
}

impl Histogram {
    /// Records one observation.
    pub(crate) fn add(&mut self, seconds: u64) {
        for (count, bound) in self.buckets.iter_mut().zip(BOUNDS) {
            if seconds <= bound {
                *count += 1;
            }
        }
        self.count += 1;
        self.sum = self.sum.saturating_add(seconds);
    }

    /// Adds the histogram's `_bucket`, `_sum` and `_count` series to `page`.
    pub(crate) fn report(
        &self,
        family: &'static Family,
        labels: &Labels,
        is_new: bool,
        page: &mut Page,
    ) {
        let bounds = BOUNDS.iter().map(|bound| format!("{bound}.0")).chain(["+Inf".into()]);
        for (bound, count) in bounds.zip(self.buckets.into_iter().chain([self.count])) {
            let labels = Labels::from_pairs(labels.pairs().chain([("le", &*bound)]));
            page.suffixed_counter(family, "_bucket", labels, count, is_new);
        }
        page.suffixed_counter(family, "_sum", labels.clone(), self.sum, is_new);
        page.suffixed_counter(family, "_count", labels.clone(), self.count, is_new);
    }
}
