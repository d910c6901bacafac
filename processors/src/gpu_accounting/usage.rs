//! The kinds of usage that are counted, and the series of each.

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{FamilyType, Labels, Metric};
use gpupipe_pipeline::shard::REPLICA_LABEL;

/// The kinds of counter that an account has. Saved state has them in this order, so it must not
/// change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Usage {
    Busy,
    Idle,
    Unknown,
    Unallocated,
    Kernel,
    Sm,
    Tensor,
    Energy,
}

/// The number of kinds of [`Usage`].
pub(super) const KINDS: usize = SERIES.len();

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

/// Interns the series of an account's counter. `kind` is a position in [`Usage`].
pub(super) fn intern(
    account: &Labels,
    kind: usize,
    replica: Option<&str>,
    store: &mut Store,
) -> SeriesId {
    let (Family { name, unit, help }, label) = SERIES[kind];
    let metric = Metric::prometheus(name, FamilyType::Counter);
    let metric = Metric { description: help.into(), unit: unit.into(), ..metric };
    let labels = account.pairs().chain([label, (REPLICA_LABEL, replica.unwrap_or_default())]);
    let key = store.plain_key(metric, Labels::from_pairs(labels));
    store.series(key)
}
