//! The `gpu_usage_*` counters of each account, and how they are published.

use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};
use gpupipe_pipeline::shard::REPLICA_LABEL;

/// The labels that identify an account, which is one set of usage counters: the tenant's label, if
/// there is a tenant, and the labels that the config lists in `by`.
pub(super) type AccountLabels = Arc<Labels>;

/// The kinds of counter that an account has. Checkpoints store these numbers, so they must not
/// change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Usage {
    Busy = 0,
    Idle = 1,
    Unknown = 2,
    Unallocated = 3,
    Kernel = 4,
    Sm = 5,
    Tensor = 6,
    Energy = 7,
}

/// The name, unit and help text of a usage metric.
#[derive(Clone, Copy)]
struct Family {
    name: &'static str,
    unit: &'static str,
    help: &'static str,
}

const SECONDS: Family = Family {
    name: "gpu_usage_seconds_total",
    unit: "seconds",
    help: "Card time by state. It adds up to cards × time.",
};
const ACTIVE: Family = Family {
    name: "gpu_usage_active_seconds_total",
    unit: "seconds",
    help: "Card time, weighted by this activity signal.",
};
const ENERGY: Family = Family {
    name: "gpu_usage_energy_joules_total",
    unit: "joules",
    help: "The cards' energy, split by share while held.",
};

/// The metric and the distinguishing label of each kind of counter, in the order of [`Usage`].
const SERIES: [(Family, (&str, &str)); 8] = [
    (SECONDS, ("state", "busy")),
    (SECONDS, ("state", "idle")),
    (SECONDS, ("state", "unknown")),
    (SECONDS, ("state", "unallocated")),
    (ACTIVE, ("signal", "kernel")),
    (ACTIVE, ("signal", "sm")),
    (ACTIVE, ("signal", "tensor")),
    (ENERGY, ("", "")),
];

/// One counter of one account.
#[derive(Clone, Copy, Default)]
pub(super) struct Total {
    pub value: f64,
    /// The value to publish next, which is the counter's value at the last checkpoint.
    pub settled: Option<f64>,
    /// The time of the counter's first point, whose value is 0. It is `Timestamp(0)` until the
    /// first snapshot of the counter's value is taken for publishing.
    pub start: Timestamp,
    pub series: Option<SeriesId>,
    /// The counter came from a checkpoint, so an earlier process has already sent its leading 0.
    pub is_restored: bool,
}

/// The usage counters of one tenant and one combination of the `by` labels.
#[derive(Default)]
pub(super) struct Account {
    pub counters: [Option<Total>; SERIES.len()],
    /// When something was last counted, by the clock.
    pub updated: Timestamp,
}

/// All accounts of one processor.
#[derive(Default)]
pub(super) struct Accounts {
    pub all: HashMap<AccountLabels, Account>,
    /// The clock's time when the current round of counting or publishing began.
    pub now: Timestamp,
    /// The timestamp of the points that were published last.
    pub published: Timestamp,
    /// While this is set, the accounts are discarded when they would have been published.
    pub is_withholding: bool,
}

impl Accounts {
    /// Adds `amount` to one of an account's counters. A missing account or counter is created.
    pub(super) fn add(&mut self, name: &AccountLabels, usage: Usage, amount: f64) {
        let account = self.all.entry(name.clone()).or_default();
        account.counters[usage as usize].get_or_insert_default().value += amount;
        account.updated = self.now;
    }

    /// Takes a snapshot of every counter's value, to be published next.
    pub(super) fn settle(&mut self) {
        let start = self.now.max(self.published + MILLISECOND);
        for counter in
            self.all.values_mut().flat_map(|account| account.counters.iter_mut().flatten())
        {
            counter.settled = Some(counter.value);
            if counter.start == Timestamp(0) {
                counter.start = start;
            }
        }
    }

    /// Writes the last snapshot of every counter to `out`. An account that has counted nothing for
    /// `expire_after` gets stale markers and is removed.
    pub(super) fn publish(
        &mut self,
        expire_after: Duration,
        replica: Option<&str>,
        out: &mut Batch,
        store: &mut Store,
    ) {
        let now = self.now;
        // A new counter starts with a point of value 0. The extra millisecond puts the points that
        // are published now after that first point.
        let time = now.max(self.published + MILLISECOND) + MILLISECOND;
        self.published = time;
        if self.is_withholding {
            self.all.clear();
            return;
        }
        self.all.retain(|name, account| {
            let is_live = now.since(account.updated) < expire_after;
            for (counter, (family, label)) in account.counters.iter_mut().zip(SERIES) {
                let Some(Total { settled: Some(value), start, series, is_restored, .. }) = counter
                else {
                    continue;
                };
                let is_first = series.is_none() && !*is_restored;
                let series = *series.get_or_insert_with(|| {
                    intern(
                        name,
                        family,
                        [label, (REPLICA_LABEL, replica.unwrap_or_default())],
                        store,
                    )
                });
                let point =
                    |time, value| Point { start: *start, ..Point::sample(series, time, value) };
                if is_first {
                    // A new counter starts with a point of value 0. Without that point, PromQL's
                    // `increase()` would miss the counter's first amount.
                    out.push(point(*start, 0.0));
                }
                out.push(if is_live { point(time, *value) } else { Point::stale(series, time) });
            }
            is_live
        });
    }

    /// Passes each counter's series to `keep`, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        let counters = self.all.values().flat_map(|account| account.counters.iter().flatten());
        counters.filter_map(|counter| counter.series).for_each(keep);
    }
}

/// Interns the series of a usage counter, with the account's labels and `more`.
fn intern(
    account: &Labels,
    family: Family,
    more: [(&str, &str); 2],
    store: &mut Store,
) -> SeriesId {
    let Family { name, unit, help } = family;
    let metric = Metric::prometheus(name, FamilyType::Counter);
    let metric = Metric { description: help.into(), unit: unit.into(), ..metric };
    let labels = account.pairs().chain(more);
    let key = store.plain_key(metric, Labels::from_pairs(labels));
    store.series(key)
}
