//! The counters that go out, by tenant.

use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};
use gpupipe_pipeline::shard::REPLICA_LABEL;

/// An account's labels: the tenant's, if it has one, and those of `by`.
pub(super) type Name = Arc<Labels>;

/// A counter of an account. Checkpoints have them by these numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Item {
    Busy = 0,
    Idle = 1,
    Unknown = 2,
    Unallocated = 3,
    Kernel = 4,
    Sm = 5,
    Tensor = 6,
    Energy = 7,
}

/// A name, unit and help text.
type Family = (&'static str, &'static str, &'static str);

const SECONDS: Family =
    ("gpu_usage_seconds_total", "seconds", "Card time by state. It adds up to cards × time.");
const ACTIVE: Family =
    ("gpu_usage_active_seconds_total", "seconds", "Card time, weighted by this activity signal.");
const ENERGY: Family =
    ("gpu_usage_energy_joules_total", "joules", "The cards' energy, split by share while held.");

/// By [`Item`].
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

#[derive(Clone, Copy, Default)]
pub(super) struct Total {
    pub value: f64,
    /// What goes out next: the value at the last checkpoint.
    pub settled: Option<f64>,
    /// The time of its first point, a 0. Itself 0 before that.
    pub start: Timestamp,
    pub series: Option<SeriesId>,
    /// An earlier process has sent its 0.
    pub is_restored: bool,
}

#[derive(Default)]
pub(super) struct Account {
    pub counters: [Option<Total>; SERIES.len()],
    /// When something was last counted, by the clock.
    pub updated: Timestamp,
}

#[derive(Default)]
pub(super) struct Accounts {
    pub all: HashMap<Name, Account>,
    pub now: Timestamp,
    /// Of the last points.
    pub published: Timestamp,
    /// What is settled is forgotten when it would go out.
    pub is_withholding: bool,
}

impl Accounts {
    pub(super) fn add(&mut self, name: &Name, item: Item, amount: f64) {
        let account = self.all.entry(name.clone()).or_default();
        account.counters[item as usize].get_or_insert_default().value += amount;
        account.updated = self.now;
    }

    /// Fixes the values that go out next.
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

    pub(super) fn publish(
        &mut self,
        expire_after: Duration,
        replica: Option<&str>,
        out: &mut Batch,
        store: &mut Store,
    ) {
        let (now, last) = (self.now, self.published);
        // A counter's leading 0 bears its start, which is no later than this.
        let time = now.max(last + MILLISECOND) + MILLISECOND;
        self.published = time;
        if self.is_withholding {
            return self.all.clear();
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
                // Without it, `increase()` would miss the first amount.
                out.extend(is_first.then(|| point(*start, 0.0)));
                out.push(if is_live { point(time, *value) } else { Point::stale(series, time) });
            }
            is_live
        });
    }

    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        let counters = self.all.values().flat_map(|account| account.counters.iter().flatten());
        counters.filter_map(|counter| counter.series).for_each(keep);
    }
}

fn intern(
    account: &Labels,
    family: Family,
    more: [(&str, &str); 2],
    store: &mut Store,
) -> SeriesId {
    let (name, unit, help) = family;
    let metric = Metric::prometheus(name, FamilyType::Counter);
    let metric = Metric { description: help.into(), unit: unit.into(), ..metric };
    let labels = account.pairs().chain(more);
    let key = store.plain_key(metric, Labels::from_pairs(labels));
    store.series(key)
}
