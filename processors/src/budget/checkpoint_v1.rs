//! Reads a checkpoint of version 1, which is protobuf.
//!
//! A checkpoint names slots and members by fingerprint alone. Each is completed at its series' next
//! sample, which brings the labels.

use ahash::HashMap;
use gpupipe_model::counter::{CounterState, Increase};
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::state::StateError;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{FamilyType, Kind, Metric, Temporality, Timestamp};
use prost::Message;

use super::config::{Config, Overflow};
use super::copies::NO_READING;
use super::ended;
use super::folds::{FoldRequest, FoldTarget};
use super::member::{self, Flags};
use super::overflow_stats::StatsId;
use super::shed::{FoldLabels, Shape};
use super::slot::{Charge, ImportedSlot, LastSample};
use super::state::State;
use super::tenant::{ChurnMinute, Pool};
use crate::series_text::unflatten;
use crate::value_type::MergeMethod;

#[derive(Message)]
struct Checkpoint {
    #[prost(fixed64, tag = 1)]
    time: u64,
    #[prost(fixed64, repeated, tag = 3)]
    fingerprint_key: Vec<u64>,
    /// The tenant label, and then the other settings that decide what is folded, and how.
    #[prost(string, repeated, tag = 4)]
    signature: Vec<String>,
    #[prost(message, repeated, tag = 5)]
    tenants: Vec<Tenant>,
    #[prost(message, repeated, tag = 6)]
    slots: Vec<Slot>,
    #[prost(message, repeated, tag = 7)]
    folds: Vec<Fold>,
    #[prost(message, repeated, tag = 8)]
    members: Vec<Member>,
    #[prost(message, repeated, tag = 9)]
    ended: Vec<EndedSeries>,
    /// Whether the process kept running after this checkpoint. Its values are then out of date, so
    /// it only tells which series had slots, and which folds there were.
    #[prost(bool, tag = 10)]
    is_interim: bool,
}

#[derive(Message)]
struct EndedSeries {
    #[prost(fixed64, tag = 1)]
    fingerprint: u64,
    #[prost(fixed64, tag = 2)]
    time: u64,
    #[prost(fixed64, tag = 3)]
    last_time: u64,
    #[prost(double, tag = 4)]
    last_value: f64,
    #[prost(bool, tag = 5)]
    was_folded: bool,
}

#[derive(Message)]
struct Tenant {
    #[prost(uint32, tag = 1)]
    id: u32,
    #[prost(string, tag = 2)]
    name: String,
    /// The tenant's new series in the last hour, as a flat list of pairs: a minute, and then the
    /// number of series that were new in that minute.
    #[prost(uint64, repeated, tag = 3)]
    churn: Vec<u64>,
    #[prost(uint64, optional, tag = 4)]
    limit: Option<u64>,
}

#[derive(Message)]
struct Slot {
    #[prost(fixed64, tag = 1)]
    fingerprint: u64,
    #[prost(uint32, tag = 2)]
    tenant: u32,
    #[prost(bool, tag = 3)]
    is_health: bool,
    /// The number of series that Prometheus stores for the slot; 0 for a series that went out with
    /// no slot, as under `overflow = "report"`.
    #[prost(uint32, tag = 4)]
    cost: u32,
    #[prost(fixed64, tag = 5)]
    newest: u64,
    #[prost(double, tag = 6)]
    value: f64,
    #[prost(bool, tag = 7)]
    is_alarm: bool,
}

#[derive(Message)]
struct Fold {
    #[prost(uint32, tag = 1)]
    id: u32,
    #[prost(uint32, tag = 2)]
    tenant: u32,
    #[prost(fixed64, tag = 3)]
    set_key: u64,
    #[prost(uint32, tag = 4)]
    level: u32,
    /// The metric's name, unit, description and kind.
    #[prost(string, repeated, tag = 5)]
    metric: Vec<String>,
    #[prost(int32, tag = 6)]
    temporality: i32,
    #[prost(string, repeated, tag = 7)]
    metadata: Vec<String>,
    #[prost(string, repeated, tag = 8)]
    resource: Vec<String>,
    #[prost(string, repeated, tag = 9)]
    attrs: Vec<String>,
    #[prost(uint32, tag = 10)]
    cost: u32,
    #[prost(string, tag = 11)]
    method: String,
    #[prost(message, required, tag = 12)]
    total: Increase,
    #[prost(fixed64, tag = 13)]
    start: u64,
    #[prost(fixed64, tag = 14)]
    newest: u64,
    #[prost(bool, tag = 15)]
    is_emitting: bool,
    #[prost(bool, tag = 16)]
    is_forced_gauge: bool,
}

#[derive(Message)]
struct Member {
    #[prost(fixed64, tag = 1)]
    fingerprint: u64,
    #[prost(uint32, tag = 2)]
    fold: u32,
    #[prost(fixed64, tag = 3)]
    histogram: u64,
    #[prost(message, required, tag = 4)]
    counter: CounterState,
    #[prost(fixed64, tag = 5)]
    seen_at: u64,
    #[prost(bool, tag = 6)]
    is_delta: bool,
}

impl Slot {
    fn pool(&self) -> Pool {
        if self.is_alarm {
            Pool::Alarm
        } else if self.is_health {
            Pool::Health
        } else {
            Pool::Regular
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
    fn metric(&self) -> Option<Metric> {
        let [name, unit, description, kind] = self.metric.first_chunk()?.clone();
        let kinds = otlp_kinds(Temporality(self.temporality));
        let kind = match kinds.into_iter().find(|(name, _)| *name == kind) {
            Some((_, otlp_kind)) => otlp_kind,
            None => Kind::Prometheus(FamilyType::parse(&kind)?),
        };
        Some(Metric { name, kind, description, unit, metadata: unflatten(&self.metadata) })
    }
}

impl State {
    /// Fills an empty state from a checkpoint, which may have been written under another config.
    pub(super) fn import_checkpoint(
        &mut self,
        payload: &[u8],
        config: &Config,
        store: &mut Store,
        now: Timestamp,
    ) -> Result<(), StateError> {
        if payload.is_empty() {
            return Ok(());
        }
        let checkpoint = Checkpoint::decode(payload).map_err(|_| StateError::Damaged)?;
        let [first, second] = checkpoint.fingerprint_key[..] else {
            return Err(StateError::Damaged);
        };
        self.folds.fingerprints = Fingerprints(first, second);
        self.folds.grid.max_bytes = store.max_bytes() / 8;
        // After a crash, the folds may have sent points until a moment ago.
        let stopped_at = if checkpoint.is_interim { now } else { Timestamp(checkpoint.time) };
        let served = self.sources.clock.at(now);
        self.started_at = Some(served);
        self.recently_ended.start(stopped_at, served);

        let mut tenants = HashMap::default();
        for stored in &checkpoint.tenants {
            let index = self.quotas.find_or_add_tenant(&stored.name, now);
            tenants.insert(stored.id, index);
            let minutes = stored.churn.as_chunks().0.iter();
            self.quotas.tenant_mut(index).churn.minutes =
                minutes.map(|&[minute, new_series]| ChurnMinute { minute, new_series }).collect();
        }
        let mut folds = HashMap::default();
        for stored in &checkpoint.folds {
            let tenant = *tenants.get(&stored.tenant).ok_or(StateError::Damaged)?;
            let index = self.import_fold(stored, tenant, checkpoint.is_interim, stopped_at, store);
            folds.insert(stored.id, index.ok_or(StateError::Damaged)?);
        }
        self.folds.new_keys.clear();
        for stored in checkpoint.members {
            let fold = *folds.get(&stored.fold).ok_or(StateError::Damaged)?;
            self.import_member(stored, fold, stopped_at, store, now);
        }

        let signature = config.fold_signature();
        let has_same_rules = checkpoint.signature == signature && config.overflow == Overflow::Fold;
        let limits: HashMap<_, _> =
            checkpoint.tenants.iter().map(|tenant| (&*tenant.name, tenant.limit)).collect();
        self.retire_folds(|tenant| {
            checkpoint.is_interim
                || !has_same_rules
                || limits.get(tenant) != Some(&config.limit_of(tenant))
        });

        let has_same_tenants = checkpoint.signature.first() == signature.first();
        for stored in &checkpoint.slots {
            let tenant =
                tenants.get(&stored.tenant).filter(|_| has_same_tenants && stored.cost > 0);
            let charge =
                tenant.map(|&tenant| Charge { tenant, pool: stored.pool(), cost: stored.cost });
            let last = LastSample { time: Timestamp(stored.newest), value: stored.value };
            self.imported_slots.entry(stored.fingerprint).or_insert_with(|| ImportedSlot {
                charge: charge.filter(|&charge| self.quotas.charge_again(charge)),
                last,
            });
        }
        for stored in &checkpoint.ended {
            let ended = ended::EndedSeries {
                time: Timestamp(stored.time),
                counter: CounterState::at(Timestamp(stored.last_time), stored.last_value),
                was_folded: stored.was_folded,
                has_passed: !stored.was_folded,
                needs_review: stored.was_folded,
            };
            self.recently_ended.add(stored.fingerprint, ended, store);
        }
        Ok(())
    }

    /// Recreates a stored fold, and returns its index. The total in an interim checkpoint is out of
    /// date, and a counter that fell back to it would count it again. So that fold starts from 0.
    fn import_fold(
        &mut self,
        stored: &Fold,
        tenant: u32,
        is_interim: bool,
        stopped_at: Timestamp,
        store: &mut Store,
    ) -> Option<u32> {
        let methods = [MergeMethod::Sum, MergeMethod::Avg, MergeMethod::Min, MergeMethod::Max];
        let method = methods.into_iter().find(|method| method.word() == stored.method);
        let metric = stored.metric()?;
        let labels =
            FoldLabels { resource: unflatten(&stored.resource), attrs: unflatten(&stored.attrs) };
        let request = FoldRequest {
            series: SeriesId::PENDING,
            cost: stored.cost,
            configured_method: method.filter(|_| stored.is_forced_gauge),
            begins_after: stopped_at,
            initial_total: if is_interim { stored.total.zero() } else { stored.total.clone() },
        };
        let Self { folds, quotas, .. } = self;
        let level = (stored.level as usize).min(folds.config.last_level());
        let set =
            folds.find_or_create_set(stored.set_key, tenant, level, Shape::of(&metric), quotas);
        let target =
            FoldTarget { key: labels.key(&metric, &folds.config, folds.fingerprints), labels };
        let index = folds.find_or_create(set, target, metric, &request, quotas, store);
        let fold = &mut folds.all[index as usize];
        fold.start = Timestamp(if is_interim { 0 } else { stored.start });
        fold.newest = Timestamp(stored.newest).min(stopped_at);
        fold.sent_at = stopped_at + MILLISECOND;
        fold.is_emitting = stored.is_emitting;
        Some(index)
    }

    fn import_member(
        &mut self,
        stored: Member,
        fold: u32,
        stopped_at: Timestamp,
        store: &Store,
        now: Timestamp,
    ) {
        // The fold's labels stand in for the member's, so that its next sample is waited for.
        let source = self.source_of(&store.view(self.folds.resolve(fold).series), store);
        self.sources.observe(source, stopped_at.min(stored.counter.time()), now);
        self.add_member(member::Member {
            fingerprint: stored.fingerprint,
            identity: SeriesId::PENDING,
            histogram: stored.histogram,
            reading: NO_READING,
            counter: stored.counter,
            seen_at: self.sources.clock.at(now) - stopped_at.since(Timestamp(stored.seen_at)),
            gaps: [0; 2],
            baseline: LastSample::NONE,
            source,
            fold,
            stats: StatsId::default(),
            flags: Flags { is_delta: stored.is_delta, needs_review: true, ..Flags::default() },
        });
    }
}
