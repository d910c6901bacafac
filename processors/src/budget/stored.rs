//! The checkpoint, as protobuf. Fields may be added, and never changed or renumbered.
//!
//! Without it, series would get their slots in another order after a restart. One that is folded
//! now and was not before would count twice, until the backend gave up on it five minutes later.

use std::time::Duration;

use ahash::{HashMap, HashSet};
use gpupipe_pipeline::model::{FamilyType, Kind, Labels, Metric, Temporality, Timestamp};
use gpupipe_pipeline::store::{SeriesId, Store};
use prost::Message;

use super::blame::Culprit;
use super::folds::Seeker;
use super::quota::Class;
use super::shed::Remains;
use super::slots::{self, Awaited, Charge};
use super::{Budget, Timer, fold, folding};
use crate::fingerprint::Fingerprints;
use crate::nature::Method;
use crate::rise::{Amount, Counter};
use crate::sample_time::TICK;
use crate::spelling::{flatten, labels};

/// By then, the backend's series have long ended and the churn limit has forgotten them.
const MAX_AGE: Duration = Duration::from_secs(3600);
const METHODS: [Method; 5] = [Method::Sum, Method::Avg, Method::Min, Method::Max, Method::Union];

#[derive(Message)]
pub(super) struct State {
    #[prost(fixed64, tag = 1)]
    time: u64,
    #[prost(fixed64, tag = 2)]
    began: u64,
    #[prost(fixed64, repeated, tag = 3)]
    fingerprint_key: Vec<u64>,
    /// The tenant label, and then the other keys that decide what is folded, and how.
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
}

#[derive(Message)]
struct Tenant {
    #[prost(uint32, tag = 1)]
    id: u32,
    #[prost(string, tag = 2)]
    name: String,
    /// Minutes and their new series in turn.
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
    #[prost(uint32, tag = 4)]
    cost: u32,
    #[prost(fixed64, tag = 5)]
    newest: u64,
    #[prost(double, tag = 6)]
    value: f64,
}

#[derive(Message)]
struct Fold {
    #[prost(uint32, tag = 1)]
    id: u32,
    #[prost(uint32, tag = 2)]
    tenant: u32,
    #[prost(fixed64, tag = 3)]
    tier: u64,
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
    total: Amount,
    #[prost(fixed64, tag = 13)]
    start: u64,
    #[prost(fixed64, tag = 14)]
    newest: u64,
    #[prost(bool, tag = 15)]
    is_emitting: bool,
}

#[derive(Message)]
struct Member {
    #[prost(fixed64, tag = 1)]
    fingerprint: u64,
    #[prost(uint32, tag = 2)]
    fold: u32,
    #[prost(fixed64, tag = 3)]
    family: u64,
    #[prost(message, required, tag = 4)]
    counter: Counter,
    #[prost(fixed64, tag = 5)]
    seen: u64,
    #[prost(bool, tag = 6)]
    is_delta: bool,
}

/// OTLP's kinds, with their names here. Any other name is a Prometheus type's.
fn kinds(temporality: Temporality) -> [(&'static str, Kind); 6] {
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
    fn of(id: usize, fold: &fold::Fold, budget: &Budget, store: &Store) -> Self {
        let (view, tier) = (store.view(fold.series), &budget.folds.tiers[fold.tier as usize]);
        let Metric { name, kind, description, unit, metadata } = view.metric;
        let temporality = kind.temporality().unwrap_or(Temporality::CUMULATIVE);
        let kind = match kind {
            Kind::Prometheus(family) => family.word(),
            _ => kinds(temporality).iter().find(|(_, own)| own == kind).map_or("", |own| own.0),
        };
        Self {
            id: id as u32,
            tenant: fold.tenant,
            tier: tier.key,
            level: tier.level as u32,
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
        }
    }

    fn metric(&self) -> Option<Metric> {
        let [name, unit, description, kind] = self.metric.first_chunk()?.clone();
        let otlp = kinds(Temporality(self.temporality)).into_iter().find(|own| own.0 == kind);
        let kind = otlp.map(|own| own.1).or(FamilyType::parse(&kind).map(Kind::Prometheus))?;
        Some(Metric { name, kind, description, unit, metadata: labels(&self.metadata) })
    }
}

impl Budget {
    fn signature(&self) -> Vec<String> {
        let config = &self.config;
        let limits =
            [config.max_series, config.max_new_per_hour, Some(config.reserve_of(1_000_000))];
        let limits = limits.map(|limit| limit.map(|own| own.to_string()).unwrap_or_default());
        let folds =
            config.folds.iter().map(|own| [own.selector.text(), own.method.word()].join(" "));
        let labels = [config.tenant_label.as_slice(), &config.shed, &config.keep];
        labels.map(|own| own.join(",")).into_iter().chain(limits).chain(folds).collect()
    }

    /// Only after the folds' last points, when none is merged or has a rise pending.
    pub(super) fn encode(&self, store: &Store) -> Vec<u8> {
        let fingerprints = self.folds.fingerprints;
        // Messages concatenate, so the whole state is never in memory twice.
        let mut bytes = Vec::new();
        let mut put = |state: State| bytes.extend(state.encode_to_vec());
        put(State {
            time: self.folded_at.0,
            began: self.began.unwrap_or_default().0,
            fingerprint_key: vec![fingerprints.0, fingerprints.1],
            signature: self.signature(),
            ..State::default()
        });
        for (id, tenant) in &self.quotas.tenants {
            let churn = tenant.churn.minutes.iter().flat_map(|&own| <[_; 2]>::from(own)).collect();
            let tenants = vec![Tenant {
                id: id as u32,
                name: tenant.name.to_string(),
                churn,
                limit: tenant.quota.limit,
            }];
            put(State { tenants, ..State::default() });
        }
        let slots =
            self.slots.iter().map(|(_, &slots::Slot { series, charge, newest, value, .. })| {
                (fingerprints.of(&store.view(series)), Awaited { charge, newest, value })
            });
        for (fingerprint, Awaited { charge, newest, value }) in slots.chain(self.awaited.clone()) {
            let (Charge { tenant, cost, .. }, is_health) = (charge, charge.class == Class::Health);
            let slots =
                vec![Slot { fingerprint, tenant, is_health, cost, newest: newest.0, value }];
            put(State { slots, ..State::default() });
        }
        for (id, fold) in &self.folds.all {
            put(State { folds: vec![Fold::of(id, fold, self, store)], ..State::default() });
        }
        for (_, member) in &self.members.all {
            let folding::Member { fingerprint, fold, family, is_delta, .. } = *member;
            let (counter, seen) = (member.counter.clone(), member.seen.0);
            let members = vec![Member { fingerprint, fold, family, counter, seen, is_delta }];
            put(State { members, ..State::default() });
        }
        bytes
    }

    /// Takes up as much as fits today's limits.
    pub(super) fn take_up(&mut self, state: State, store: &mut Store, now: Timestamp) {
        let (&[first, second], stopped) = (&state.fingerprint_key[..], Timestamp(state.time))
        else {
            return;
        };
        let signature = self.signature();
        if state.signature.first() != signature.first() || now.since(stopped) > MAX_AGE {
            let why = "its checkpoint is too old, or has another `tenant_label`";
            return tracing::warn!("processor `{}`: starting afresh, since {why}", self.name);
        }
        self.folds.fingerprints = Fingerprints(first, second);
        // Series that ended before the stop are forgotten, so none that began before it is new.
        (self.began, self.folded_at) = (Some(stopped), now.max(stopped + TICK));

        // Under other limits, what was folded is decided again: it may fit now.
        let (mut tenants, mut unchanged) = (HashMap::default(), HashSet::default());
        for Tenant { id, name, churn, limit } in state.tenants {
            let tenant = *tenants.entry(id).or_insert(self.quotas.open(&name, now));
            let minutes = churn.as_chunks().0.iter().map(|&[minute, count]| (minute, count));
            self.quotas.tenant(tenant).churn.minutes = minutes.collect();
            if state.signature == signature && limit == self.config.limit_of(&name) {
                unchanged.insert(id);
            } else {
                // Its old folds must end at once.
                self.fold_timer = Timer::default();
            }
        }
        for Slot { fingerprint, tenant, is_health, cost, newest, value } in state.slots {
            let Some(&tenant) = tenants.get(&tenant) else { continue };
            let (class, fits) = match is_health {
                true => (
                    Class::Health,
                    self.quotas.health + u64::from(cost) <= self.config.health_reserve,
                ),
                false => {
                    (Class::Plain, self.quotas.fits(tenant, Class::Plain, cost.into()).is_ok())
                }
            };
            if fits && cost > 0 && !self.awaited.contains_key(&fingerprint) {
                self.quotas.charge(tenant, class, cost.into());
                let (charge, newest) = (Charge { tenant, class, cost }, Timestamp(newest));
                self.awaited.insert(fingerprint, Awaited { charge, newest, value });
            }
        }
        let mut folds = HashMap::default();
        for fold in state.folds {
            let index =
                tenants.get(&fold.tenant).and_then(|&own| self.restore_fold(&fold, own, store));
            folds.extend(
                index.filter(|_| unchanged.contains(&fold.tenant)).map(|own| (fold.id, own)),
            );
        }
        self.folds.made.clear();
        for Member { fingerprint, fold, family, counter, seen, is_delta } in state.members {
            let Some(&fold) = folds.get(&fold) else { continue };
            // The time that it was stopped is no silence of the series.
            let seen = Timestamp(seen) + now.since(stopped);
            let (identity, culprit) = (SeriesId::PENDING, Culprit::UNKNOWN);
            self.add_member(folding::Member {
                fingerprint,
                identity,
                family,
                counter,
                seen,
                fold,
                culprit,
                is_delta,
            });
        }
    }

    fn restore_fold(&mut self, fold: &Fold, tenant: u32, store: &mut Store) -> Option<u32> {
        self.quotas.fits(tenant, Class::Fold, fold.cost.into()).ok()?;
        let method = METHODS.into_iter().find(|own| own.word() == fold.method)?;
        let metric = fold.metric()?;
        let remains = Remains { resource: labels(&fold.resource), attrs: labels(&fold.attrs) };
        let place = (remains.key(&metric, self.folds.fingerprints), remains);
        let seeker =
            Seeker { series: SeriesId::PENDING, cost: fold.cost, method, zero: fold.total.clone() };
        let level = (fold.level as usize).min(self.config.last_level());
        let tier = self.folds.tier(fold.tier, tenant, level, &mut self.quotas);
        let index = self.folds.open(tier, place, metric, &seeker, &mut self.quotas, store);
        let own = &mut self.folds.all[index as usize];
        (own.start, own.newest, own.is_emitting) =
            (Timestamp(fold.start), Timestamp(fold.newest), fold.is_emitting);
        Some(index)
    }
}
