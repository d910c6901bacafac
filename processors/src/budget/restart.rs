//! Hands the budget's state from one process to the next.
//!
//! Without that, series would get their slots in another order after a restart. One that is folded
//! now and was not before would count twice, until the backend gave up on it five minutes later. So
//! whatever went out before and cannot go on, under today's config, is ended.
//!
//! For a crash, the slots are stored now and then while anything is folded. Totals are not, since a
//! counter that fell back to an older total would be read as a reset, and count it again.

use std::time::Duration;

use ahash::{HashMap, HashSet};
use gpupipe_model::fingerprint::Fingerprints;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::{MAX_CHECKPOINT_AGE, MILLISECOND};
use gpupipe_model::{Batch, Point, Timestamp};
use prost::Message;

use super::Budget;
use super::blame::Culprit;
use super::config::Overflow;
use super::ended::End;
use super::folding::{Health, Member};
use super::folds::Seeker;
use super::quota::Class;
use super::shed::{Name, Remains};
use super::slots::{Awaited, Charge};
use super::stored::{self, State};
use crate::nature::Method;
use crate::spelling::labels;

const METHODS: [Method; 5] = [Method::Sum, Method::Avg, Method::Min, Method::Max, Method::Union];
/// The wait between interim checkpoints grows with their cost: a millisecond for each slot, within
/// these bounds.
const INTERIM_WAITS: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(60)];

impl Budget {
    /// While nothing is folded, the order of arrival after a crash does not matter.
    pub(super) fn store_interim(&mut self, store: &Store, now: Timestamp) {
        let [least, most] = INTERIM_WAITS;
        let wait = Duration::from_millis(self.slots.len() as u64).clamp(least, most);
        // Just after a start, what was folded may not have come yet.
        let may_fold = !self.members.all.is_empty() || !self.awaited.is_empty();
        let is_folding = self.config.overflow == Overflow::Fold && may_fold;
        let is_due = self.interim_at.map_or(is_folding, |last| !(last..last + wait).contains(&now));
        if is_due && self.handover.is_kept() {
            self.interim_at = is_folding.then_some(now);
            self.handover.leave(if is_folding { self.encode(store, true) } else { Vec::new() });
        }
    }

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

    /// Unless `is_interim`, only after the folds' last points, when none is merged or has a rise
    /// pending.
    pub(super) fn encode(&self, store: &Store, is_interim: bool) -> Vec<u8> {
        let (fingerprints, is_real) =
            (self.folds.fingerprints, self.config.overflow != Overflow::Report);
        // Messages concatenate, so the whole state is never in memory twice.
        let mut bytes = Vec::new();
        let mut put = |state: State| bytes.extend(state.encode_to_vec());
        put(State {
            time: self.folded_at.0,
            fingerprint_key: vec![fingerprints.0, fingerprints.1],
            signature: self.signature(),
            is_interim,
            ..State::default()
        });
        for (id, tenant) in &self.quotas.tenants {
            let churn = tenant.churn.minutes.iter().flat_map(|&own| <[_; 2]>::from(own)).collect();
            let (name, limit) = (tenant.name.to_string(), tenant.quota.limit);
            put(State {
                tenants: vec![stored::Tenant { id: id as u32, name, churn, limit }],
                ..State::default()
            });
        }
        let slots = self.slots.iter().map(|(_, slot)| {
            let own = Awaited { charge: Some(slot.charge), last: (slot.newest, slot.value) };
            (fingerprints.of(&store.view(slot.series)), own)
        });
        // Under `report`, the series that would be folded have gone out, and their folds have not.
        let passed = self.members.all.iter().filter(|_| !is_real).map(|(_, own)| {
            (
                own.fingerprint,
                Awaited { charge: None, last: (own.counter.time(), own.counter.value) },
            )
        });
        for (fingerprint, Awaited { charge, last }) in
            slots.chain(passed).chain(self.awaited.clone())
        {
            let last = if is_interim { (Timestamp(0), f64::NAN) } else { last };
            let (tenant, cost) = charge.map_or((0, 0), |own| (own.tenant, own.cost));
            let [is_health, is_alarm] = [Class::Health, Class::Alarm]
                .map(|class| charge.is_some_and(|own| own.class == class));
            let slot = stored::Slot {
                fingerprint,
                tenant,
                is_health,
                is_alarm,
                cost,
                newest: last.0.0,
                value: last.1,
            };
            put(State { slots: vec![slot], ..State::default() });
        }
        for (id, fold) in self.folds.all.iter().filter(|_| is_real) {
            let fold = stored::Fold::of(id, fold, &self.folds.tiers[fold.tier as usize], store);
            // It may go out before a crash.
            let fold = stored::Fold { is_emitting: fold.is_emitting || is_interim, ..fold };
            put(State { folds: vec![fold], ..State::default() });
        }
        if is_interim {
            return bytes;
        }
        for (_, member) in self.members.all.iter().filter(|_| is_real) {
            let Member { fingerprint, fold, family, is_delta, .. } = *member;
            let (counter, seen) = (member.counter.clone(), member.seen.0);
            let member = stored::Member { fingerprint, fold, family, counter, seen, is_delta };
            put(State { members: vec![member], ..State::default() });
        }
        for (fingerprint, End { time, last, was_folded }) in self.ended.iter() {
            let was_folded = was_folded && is_real;
            let end = stored::End {
                fingerprint,
                time: time.0,
                last_time: last.0.0,
                last_value: last.1,
                was_folded,
            };
            put(State { ended: vec![end], ..State::default() });
        }
        bytes
    }

    /// Takes up as much as fits today's limits.
    pub(super) fn take_up(&mut self, state: State, store: &mut Store, now: Timestamp) {
        let stopped = Timestamp(state.time);
        let (&[first, second], true) =
            (&state.fingerprint_key[..], now.since(stopped) <= MAX_CHECKPOINT_AGE)
        else {
            return tracing::warn!(
                "processor `{}`: starting afresh, since its checkpoint is too old",
                self.name
            );
        };
        self.folds.fingerprints = Fingerprints(first, second);
        // Its folds may have had points until a moment ago.
        let stopped = if state.is_interim { now } else { stopped };
        (self.began, self.folded_at) = (Some(stopped), now.max(stopped + 2 * MILLISECOND));

        let signature = self.signature();
        let has_same_tenants = state.signature.first() == signature.first();
        // Under other limits, what was folded is decided again: it may fit now.
        let may_go_on = !state.is_interim
            && state.signature == signature
            && self.config.overflow == Overflow::Fold;
        let (mut tenants, mut unchanged) = (HashMap::default(), HashSet::default());
        for stored::Tenant { id, name, churn, limit } in
            state.tenants.into_iter().filter(|_| has_same_tenants)
        {
            let tenant = *tenants.entry(id).or_insert(self.quotas.open(&name, now));
            let minutes = churn.as_chunks().0.iter().map(|&[minute, count]| (minute, count));
            self.quotas.tenant(tenant).churn.minutes = minutes.collect();
            unchanged.extend((may_go_on && limit == self.config.limit_of(&name)).then_some(id));
        }
        for slot in state.slots {
            let charge =
                tenants.get(&slot.tenant).and_then(|&tenant| self.charge_again(&slot, tenant));
            let last = (Timestamp(slot.newest), slot.value);
            self.awaited.entry(slot.fingerprint).or_insert(Awaited { charge, last });
        }
        let mut folds = HashMap::default();
        for fold in state.folds {
            let tenant = tenants.get(&fold.tenant).filter(|_| unchanged.contains(&fold.tenant));
            folds
                .extend(self.restore_fold(&fold, tenant.copied(), store).map(|own| (fold.id, own)));
        }
        self.folds.made.clear();
        for stored::Member { fingerprint, fold, family, counter, seen, is_delta } in state.members {
            let Some(&fold) = folds.get(&fold) else {
                // If it is folded again, its rise since then counts.
                let last = (counter.time(), counter.value);
                self.ended.add(fingerprint, End { time: Timestamp(0), last, was_folded: false });
                continue;
            };
            // The time that it was stopped is no silence of the series.
            let seen = Timestamp(seen) + now.since(stopped);
            let (identity, culprit) = (SeriesId::PENDING, Culprit::UNKNOWN);
            self.add_member(Member {
                fingerprint,
                identity,
                family,
                counter,
                seen,
                fold,
                culprit,
                is_delta,
                health: Health::No,
            });
        }
        for end in state.ended.into_iter().filter(|own| may_go_on || !own.was_folded) {
            let (time, last) = (Timestamp(end.time), (Timestamp(end.last_time), end.last_value));
            self.ended.add(end.fingerprint, End { time, last, was_folded: end.was_folded });
        }
    }

    fn charge_again(&mut self, slot: &stored::Slot, tenant: u32) -> Option<Charge> {
        let cost = u64::from(slot.cost);
        let class = match (slot.is_alarm, slot.is_health) {
            (true, _) => Class::Alarm,
            (_, true) => Class::Health,
            _ => Class::Plain,
        };
        // Fair shares depend on the order of arrival, so here there need only be room.
        let free = self.quotas.free_health(class);
        let fits =
            free.map_or_else(|| self.quotas.fits(tenant, class, cost).is_ok(), |free| cost <= free);
        (fits && cost > 0 && !self.awaited.contains_key(&slot.fingerprint)).then(|| {
            self.quotas.charge(tenant, class, cost);
            Charge { tenant, class, cost: slot.cost }
        })
    }

    /// With no `tenant`, it is only ended.
    fn restore_fold(
        &mut self,
        fold: &stored::Fold,
        tenant: Option<u32>,
        store: &mut Store,
    ) -> Option<u32> {
        let method = METHODS.into_iter().find(|own| own.word() == fold.method)?;
        let metric = fold.metric()?;
        let remains = Remains { resource: labels(&fold.resource), attrs: labels(&fold.attrs) };
        let Some(tenant) =
            tenant.filter(|&own| self.quotas.fits(own, Class::Fold, fold.cost.into()).is_ok())
        else {
            let series = remains.intern(metric, store);
            self.farewells.extend(fold.is_emitting.then(|| (series, fold.total.zero())));
            return None;
        };
        let place = (remains.key(&metric, &self.config, self.folds.fingerprints), remains);
        let stored::Fold { cost, is_gauge, .. } = *fold;
        let seeker =
            Seeker { series: SeriesId::PENDING, cost, method, is_gauge, zero: fold.total.clone() };
        let level = (fold.level as usize).min(self.config.last_level());
        let tier =
            self.folds.tier(fold.tier, tenant, (level, Name::of(&metric).form), &mut self.quotas);
        let index = self.folds.open(tier, place, metric, &seeker, &mut self.quotas, store);
        let own = &mut self.folds.all[index as usize];
        (own.start, own.newest, own.is_emitting) =
            (Timestamp(fold.start), Timestamp(fold.newest), fold.is_emitting);
        Some(index)
    }

    /// Ends the folds that an earlier process had, and this one has not taken up.
    pub(super) fn bid_farewell(&mut self, out: &mut Batch) {
        // Straight after their last points, since the same series may come from another budget.
        let time = self.began.unwrap_or_default() + 2 * MILLISECOND;
        for (series, shape) in std::mem::take(&mut self.farewells) {
            shape.push(Point::stale(series, time), out);
        }
    }
}
