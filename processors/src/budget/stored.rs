//! The budget's checkpoint, as protobuf. Fields may be added, but never changed or renumbered.
//! `State` does not use field number 2.

use gpupipe_model::counter::{CounterState, Increase};
use gpupipe_model::store::Store;
use gpupipe_model::{FamilyType, Kind, Labels, Metric, Temporality};
use prost::Message;

use super::ended::LastSample;
use super::folds::FoldSet;
use super::slot::Charge;
use super::tenant::{self, Pool};
use super::{fold, member};
use crate::series_text::{flatten, unflatten};

#[derive(Message)]
pub(super) struct State {
    #[prost(fixed64, tag = 1)]
    pub time: u64,
    #[prost(fixed64, repeated, tag = 3)]
    pub fingerprint_key: Vec<u64>,
    /// The tenant label, and then the other settings that decide what is folded, and how.
    #[prost(string, repeated, tag = 4)]
    pub signature: Vec<String>,
    #[prost(message, repeated, tag = 5)]
    pub tenants: Vec<Tenant>,
    #[prost(message, repeated, tag = 6)]
    pub slots: Vec<Slot>,
    #[prost(message, repeated, tag = 7)]
    pub folds: Vec<Fold>,
    #[prost(message, repeated, tag = 8)]
    pub members: Vec<Member>,
    #[prost(message, repeated, tag = 9)]
    pub ended: Vec<EndedSeries>,
    /// Whether the process kept running after this checkpoint. Its values are then out of date, so
    /// it only tells which series had slots, and which folds there were.
    #[prost(bool, tag = 10)]
    pub is_interim: bool,
}

#[derive(Message)]
pub(super) struct EndedSeries {
    #[prost(fixed64, tag = 1)]
    pub fingerprint: u64,
    #[prost(fixed64, tag = 2)]
    pub time: u64,
    #[prost(fixed64, tag = 3)]
    pub last_time: u64,
    #[prost(double, tag = 4)]
    pub last_value: f64,
    #[prost(bool, tag = 5)]
    pub was_folded: bool,
}

#[derive(Message)]
pub(super) struct Tenant {
    #[prost(uint32, tag = 1)]
    pub id: u32,
    #[prost(string, tag = 2)]
    pub name: String,
    /// The tenant's new series in the last hour, as a flat list of pairs: a minute, and then the
    /// number of series that were new in that minute.
    #[prost(uint64, repeated, tag = 3)]
    pub churn: Vec<u64>,
    #[prost(uint64, optional, tag = 4)]
    pub limit: Option<u64>,
}

#[derive(Message)]
pub(super) struct Slot {
    #[prost(fixed64, tag = 1)]
    pub fingerprint: u64,
    #[prost(uint32, tag = 2)]
    pub tenant: u32,
    #[prost(bool, tag = 3)]
    pub is_health: bool,
    /// The number of series that Prometheus stores for the slot; 0 for a series that went out with
    /// no slot, as under `overflow = "report"`.
    #[prost(uint32, tag = 4)]
    pub cost: u32,
    #[prost(fixed64, tag = 5)]
    pub newest: u64,
    #[prost(double, tag = 6)]
    pub value: f64,
    #[prost(bool, tag = 7)]
    pub is_alarm: bool,
}

#[derive(Message)]
pub(super) struct Fold {
    #[prost(uint32, tag = 1)]
    pub id: u32,
    #[prost(uint32, tag = 2)]
    pub tenant: u32,
    #[prost(fixed64, tag = 3)]
    pub set_key: u64,
    #[prost(uint32, tag = 4)]
    pub level: u32,
    /// The metric's name, unit, description and kind.
    #[prost(string, repeated, tag = 5)]
    pub metric: Vec<String>,
    #[prost(int32, tag = 6)]
    pub temporality: i32,
    #[prost(string, repeated, tag = 7)]
    pub metadata: Vec<String>,
    #[prost(string, repeated, tag = 8)]
    pub resource: Vec<String>,
    #[prost(string, repeated, tag = 9)]
    pub attrs: Vec<String>,
    #[prost(uint32, tag = 10)]
    pub cost: u32,
    #[prost(string, tag = 11)]
    pub method: String,
    #[prost(message, required, tag = 12)]
    pub total: Increase,
    #[prost(fixed64, tag = 13)]
    pub start: u64,
    #[prost(fixed64, tag = 14)]
    pub newest: u64,
    #[prost(bool, tag = 15)]
    pub is_emitting: bool,
    #[prost(bool, tag = 16)]
    pub is_forced_gauge: bool,
}

#[derive(Message)]
pub(super) struct Member {
    #[prost(fixed64, tag = 1)]
    pub fingerprint: u64,
    #[prost(uint32, tag = 2)]
    pub fold: u32,
    #[prost(fixed64, tag = 3)]
    pub histogram: u64,
    #[prost(message, required, tag = 4)]
    pub counter: CounterState,
    #[prost(fixed64, tag = 5)]
    pub seen_at: u64,
    #[prost(bool, tag = 6)]
    pub is_delta: bool,
}

impl Tenant {
    pub(super) fn of(id: usize, tenant: &tenant::Tenant) -> Self {
        let minutes = tenant.churn.minutes.iter();
        Self {
            id: id as u32,
            name: tenant.name.to_string(),
            churn: minutes.flat_map(|entry| [entry.minute, entry.new_series]).collect(),
            limit: tenant.quota.limit,
        }
    }
}

impl Slot {
    pub(super) fn of(fingerprint: u64, charge: Option<Charge>, last: LastSample) -> Self {
        let charge = charge.unwrap_or(Charge { tenant: 0, pool: Pool::Regular, cost: 0 });
        Self {
            fingerprint,
            tenant: charge.tenant,
            is_health: charge.pool == Pool::Health,
            is_alarm: charge.pool == Pool::Alarm,
            cost: charge.cost,
            newest: last.time.0,
            value: last.value,
        }
    }

    pub(super) fn pool(&self) -> Pool {
        if self.is_alarm {
            Pool::Alarm
        } else if self.is_health {
            Pool::Health
        } else {
            Pool::Regular
        }
    }
}

impl Member {
    pub(super) fn of(member: &member::Member) -> Self {
        Self {
            fingerprint: member.fingerprint,
            fold: member.fold,
            histogram: member.histogram,
            counter: member.counter.clone(),
            seen_at: member.seen_at.0,
            is_delta: member.is_delta,
        }
    }
}

/// OTLP's metric kinds, each with the name that a checkpoint stores for it. Any other stored name
/// is a Prometheus metric type.
fn otlp_kinds(temporality: Temporality) -> [(&'static str, Kind); 6] {
    [
        ("otlp gauge", Kind::Gauge),
        ("otlp sum", Kind::Sum { temporality, monotonic: false }),
        ("otlp counter", Kind::Sum { temporality, monotonic: true }),
        ("otlp histogram", Kind::Histogram(temporality)),
        ("otlp exponential", Kind::ExponentialHistogram(temporality)),
        ("otlp summary", Kind::Summary),
    ]
}

impl Fold {
    pub(super) fn of(id: usize, fold: &fold::Fold, set: &FoldSet, store: &Store) -> Self {
        let view = store.view(fold.series);
        let Metric { name, kind, description, unit, metadata } = view.metric;
        let temporality = kind.temporality().unwrap_or(Temporality::CUMULATIVE);
        let kind = match kind {
            Kind::Prometheus(family) => family.word(),
            _ => {
                let found = otlp_kinds(temporality).into_iter().find(|(_, other)| other == kind);
                found.map_or("", |(name, _)| name)
            }
        };
        Self {
            id: id as u32,
            tenant: fold.tenant,
            set_key: set.key,
            level: set.level as u32,
            metric: [name, unit, description, kind].map(String::from).into(),
            temporality: temporality.0,
            metadata: flatten(metadata),
            resource: flatten(view.origin.attributes().unwrap_or(&Labels::default())),
            attrs: flatten(view.attrs),
            cost: fold.cost,
            method: fold.method.word().into(),
            total: fold.total.clone(),
            start: fold.start.0,
            newest: fold.newest.0,
            is_emitting: fold.is_emitting,
            is_forced_gauge: fold.is_forced_gauge,
        }
    }

    pub(super) fn metric(&self) -> Option<Metric> {
        let [name, unit, description, kind] = self.metric.first_chunk()?.clone();
        let kinds = otlp_kinds(Temporality(self.temporality));
        let kind = match kinds.into_iter().find(|(name, _)| *name == kind) {
            Some((_, otlp_kind)) => otlp_kind,
            None => Kind::Prometheus(FamilyType::parse(&kind)?),
        };
        Some(Metric { name, kind, description, unit, metadata: unflatten(&self.metadata) })
    }
}
