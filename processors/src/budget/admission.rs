//! What becomes of a series that has no plan: a slot, a place in a fold, or nothing.

use ahash::HashMap;
use gpupipe_gpu::catalogue::is_health_signal;
use gpupipe_pipeline::model::{Batch, Timestamp, Value};
use gpupipe_pipeline::store::{SeriesId, SeriesView, Store};
use smallvec::{SmallVec, smallvec};

use super::blame::Culprit;
use super::config::Overflow;
use super::ended::End;
use super::folding::{self, Member};
use super::folds::Seeker;
use super::quota::Class;
use super::shed::OVERFLOW;
use super::slots::Charge;
use super::{Budget, Config, Fate, Plan, families};
use crate::nature::{Method, Nature, is_delta};
use crate::rise::{Amount, Counter};
use crate::sample_time::MAX_AHEAD;

/// A batch on its way through.
pub(super) struct Arrival<'a> {
    pub batch: &'a Batch,
    pub now: Timestamp,
    /// The first row of each classic histogram's lines that have no plan, once one has been met.
    pub lines: Option<HashMap<u64, Vec<usize>>>,
}

struct Newcomer {
    row: usize,
    identity: SeriesId,
    /// How it ended, if it was here a moment ago.
    end: Option<End>,
}

impl Config {
    pub(super) fn tenant_of<'a>(&self, series: &SeriesView<'a>) -> &'a str {
        self.tenant_label.as_ref().map_or("", |label| series.label(label))
    }

    pub(super) fn protects(&self, series: &SeriesView<'_>) -> bool {
        let name = &series.metric.name;
        self.protect_health && (is_health_signal(name) || name.starts_with("gpupipe_"))
            || self.protect.iter().any(|selector| selector.matches(series))
    }

    pub(super) fn method_of(&self, series: &SeriesView<'_>) -> Method {
        let rule = self.folds.iter().find(|rule| rule.selector.matches(series));
        rule.map_or_else(|| Method::of(&series.metric.name), |rule| rule.method)
    }
}

impl Budget {
    /// Plans for the series in `row`, and for the other lines of its histogram. If it has just
    /// outgrown a slot, `outgrown` says which limit.
    #[cold]
    pub(super) fn decide(
        &mut self,
        row: usize,
        outgrown: Option<Fate>,
        arrival: &mut Arrival<'_>,
        store: &mut Store,
    ) -> Plan {
        let (point, now) = (arrival.batch.get(row), arrival.now);
        let family = families::key(&store.view(point.series), self.folds.fingerprints);
        let first = match self.recognize(row, family, arrival, store) {
            Ok(plan) => return plan,
            Err(newcomer) => newcomer,
        };
        let tenant = self.quotas.open(self.config.tenant_of(&store.view(point.series)), now);
        let plan = if point.is_stale() {
            // An earlier process may have sent the series. If not, its marker makes one.
            let cost = point.prometheus_series() as u64;
            let room = self.room(&store.view(point.series), tenant, None, (cost, cost), now);
            Plan::Once(room.err().unwrap_or(Fate::Passed))
        } else {
            let (identity, mut newcomers): (_, SmallVec<[_; 1]>) =
                (first.identity, smallvec![first]);
            for other in self.other_lines(row, family, arrival, store) {
                newcomers.extend(self.recognize(other, family, arrival, store).err());
            }
            self.place(&newcomers, (tenant, family), outgrown, arrival, store);
            self.plans.get(identity).unwrap_or(Plan::Once(Fate::StoreFull))
        };
        self.quotas.close(tenant);
        plan
    }

    /// The plan of a series that the store had forgotten, or that an earlier process knew.
    fn recognize(
        &mut self,
        row: usize,
        family: u64,
        arrival: &Arrival<'_>,
        store: &mut Store,
    ) -> Result<Plan, Newcomer> {
        let point = arrival.batch.get(row);
        let identity = self.identities.of(point.series, store);
        if self.members.all.is_empty() && self.awaited.is_empty() && self.ended.is_empty() {
            return Err(Newcomer { row, identity, end: None });
        }
        let view = store.view(point.series);
        let fingerprint = self.folds.fingerprints.of(&view);
        let plan = if let Some(index) = self.members.find(fingerprint) {
            let member = &mut self.members.all[index as usize];
            (member.identity, member.culprit) = (identity, self.blame.observe(&view, &self.config));
            Plan::Folded(index)
        } else if let Some(awaited) = self.awaited.remove(&fingerprint) {
            Plan::Admitted(self.resume_slot(&point, identity, family, awaited, arrival.now))
        } else {
            return match self.ended.get(fingerprint) {
                Some(end) if point.time <= end.time || point.is_stale() => {
                    Ok(Plan::Once(if end.was_folded { Fate::Folded } else { Fate::Passed }))
                }
                end => Err(Newcomer { row, identity, end }),
            };
        };
        self.plans.insert(identity, plan);
        Ok(plan)
    }

    /// The rows after `row` that begin the other lines of its histogram.
    fn other_lines(
        &mut self,
        row: usize,
        family: u64,
        arrival: &mut Arrival<'_>,
        store: &mut Store,
    ) -> Vec<usize> {
        if family == 0 {
            return Vec::new();
        }
        let batch = arrival.batch;
        let lines = arrival.lines.get_or_insert_with(|| {
            let (mut lines, mut seen) =
                (HashMap::<_, Vec<_>>::default(), ahash::HashSet::default());
            for (at, point) in batch.iter().enumerate().skip(row).filter(|(_, own)| !own.is_stale())
            {
                let identity = self.identities.of(point.series, store);
                let is_placed = matches!(
                    self.plan_of(identity, false),
                    Some(Plan::Admitted(_) | Plan::Folded(_))
                );
                if !is_placed && seen.insert(identity) {
                    let family = families::key(&store.view(point.series), self.folds.fingerprints);
                    lines.entry(family).or_default().push(at);
                }
            }
            lines
        });
        let mut others = lines.remove(&family).unwrap_or_default();
        others.retain(|&other| other > row);
        others
    }

    /// The class in which `live` more series fit, `new` of them new to the backend. It must be
    /// `class`, if that is given.
    fn room(
        &mut self,
        series: &SeriesView<'_>,
        tenant: u32,
        class: Option<Class>,
        (live, new): (u64, u64),
        now: Timestamp,
    ) -> Result<Class, Fate> {
        let may_be_health =
            class.map_or_else(|| self.config.protects(series), |own| own == Class::Health);
        if may_be_health && self.quotas.fits(tenant, Class::Health, live).is_ok() {
            return Ok(Class::Health);
        }
        self.quotas.fits(tenant, Class::Plain, live)?;
        self.quotas.fits_new(tenant, Class::Plain, new, now).map(|()| Class::Plain)
    }

    /// Gives all of `newcomers` a plan of one kind.
    fn place(
        &mut self,
        newcomers: &[Newcomer],
        (tenant, family): (u32, u64),
        outgrown: Option<Fate>,
        arrival: &Arrival<'_>,
        store: &mut Store,
    ) {
        let admitted = match outgrown {
            Some(limit) => Err(limit),
            None => self.admit(newcomers, (tenant, family), arrival, store),
        };
        let Err(limit) = admitted else { return };
        self.families.slots(family).to_vec().into_iter().for_each(|slot| self.evict(slot, store));

        let view = store.view(arrival.batch.get(newcomers[0].row).series);
        let culprit = match self.plans.get(newcomers[0].identity) {
            Some(Plan::Refused { culprit, .. }) => culprit,
            _ => {
                self.warn(limit, &view);
                self.blame.observe(&view, &self.config)
            }
        };
        let folded = match self.config.overflow {
            Overflow::Drop => Err(limit),
            Overflow::Fold | Overflow::Report => {
                self.fold(newcomers, (tenant, family), culprit, arrival, store)
            }
        };
        if let Err(fate) = folded {
            let plan = Plan::Refused { epoch: self.quotas.epoch, fate, culprit };
            newcomers.iter().for_each(|own| self.plans.insert(own.identity, plan));
        }
    }

    fn admit(
        &mut self,
        newcomers: &[Newcomer],
        (tenant, family): (u32, u64),
        arrival: &Arrival<'_>,
        store: &Store,
    ) -> Result<(), Fate> {
        let Arrival { batch, now, .. } = *arrival;
        let cost = |own: &Newcomer| batch.get(own.row).prometheus_series() as u64;
        let is_new = |own: &&Newcomer| own.end.is_none_or(|end| end.was_folded);
        let (live, new) =
            (newcomers.iter().map(cost).sum(), newcomers.iter().filter(is_new).map(cost).sum());
        let view = store.view(batch.get(newcomers[0].row).series);
        let fingerprints = self.folds.fingerprints;

        let siblings = self.families.slots(family);
        let (lines, class) = (
            siblings.len() as u64,
            siblings.first().map(|&at| self.slots[at as usize].charge.class),
        );
        let name = families::name(&view).map(|name| fingerprints.of_words([name]));
        let width = name.map_or(live, |name| self.families.widen(name, lines + live));
        let need = if lines == 0 { width } else { live };
        let class = self.room(&view, tenant, class, (need, new + need - live), now)?;
        (class == Class::Health || store.has_room()).then_some(()).ok_or(Fate::StoreFull)?;

        // What another budget has folded can be the very series that this one makes.
        let fold_key = |own: &Newcomer| {
            let view = store.view(batch.get(own.row).series);
            let is_fold = view.label(OVERFLOW.0) == OVERFLOW.1;
            is_fold.then(|| self.config.remains(&view, None).key(view.metric, fingerprints))
        };
        let keys: SmallVec<[_; 1]> = newcomers.iter().map(fold_key).collect();
        // A counter that is back after a gap has risen meanwhile, and only its fold can show that.
        let was_folded = newcomers.iter().any(|own| own.end.is_some_and(|end| end.was_folded));
        if was_folded && Nature::of(view.metric).rises()
            || self.families.is_folded(family)
            || keys.iter().flatten().any(|&key| self.folds.has(key))
        {
            return Err(if self.quotas.tenant(tenant).quota.limit.is_some() {
                Fate::OverTenant
            } else {
                Fate::OverTotal
            });
        }
        self.quotas.charge(tenant, class, live);
        self.quotas.charge_new(tenant, class, new, now);
        for (own, key) in newcomers.iter().zip(keys) {
            let charge = Charge { tenant, class, cost: cost(own) as u32 };
            let index = self.add_slot(&batch.get(own.row), own.identity, family, charge, now);
            self.plans.insert(own.identity, Plan::Admitted(index));
            self.foreign_folds.extend(key.map(|key| (key, own.identity)));
        }
        Ok(())
    }

    fn fold(
        &mut self,
        newcomers: &[Newcomer],
        (tenant, family): (u32, u64),
        culprit: Culprit,
        arrival: &Arrival<'_>,
        store: &mut Store,
    ) -> Result<(), Fate> {
        let Arrival { batch, now, .. } = *arrival;
        let has_memory = self.quotas.fits_folded(
            tenant,
            Member::BYTES * newcomers.len(),
            folding::max_bytes(store),
        );
        has_memory.then_some(()).ok_or(Fate::StoreFull)?;
        let seeker = |own: &Newcomer| {
            let point = batch.get(own.row);
            let view = store.view(point.series);
            let zero = match (Nature::of(view.metric), point.value) {
                _ if point.time > now + MAX_AHEAD => return Err(Fate::TooFarAhead),
                (Nature::Quantile, _) => None,
                (Nature::Histogram | Nature::Summary, _) => {
                    Amount::of(&point).map(|own| own.zero())
                }
                _ => Some(Amount::default()),
            };
            let is_summary = matches!(point.value, Value::Summary(_));
            let cost = if is_summary { 2 } else { point.prometheus_series() as u32 };
            let (zero, method) = (zero.ok_or(Fate::Unfoldable)?, self.config.method_of(&view));
            Ok(Seeker { series: point.series, cost, method, zero })
        };
        let seekers = newcomers.iter().map(seeker).collect::<Result<Vec<_>, _>>()?;

        let (view, fingerprints) = (store.view(seekers[0].series), self.folds.fingerprints);
        let metric = families::name(&view).unwrap_or(&view.metric.name);
        let key = fingerprints.of_words([self.config.tenant_of(&view), metric]);
        let tier = self.folds.tier(key, tenant, 0, &mut self.quotas);
        let folds = self.folds.place(tier, &seekers, &mut self.quotas, store, now);
        self.folds.close_tier(tier, &mut self.quotas);
        self.yield_to_own_folds();
        for ((own, seeker), fold) in newcomers.iter().zip(&seekers).zip(folds?) {
            let view = store.view(seeker.series);
            let is_number = batch.get(own.row).number().is_some();
            let member = Member {
                fingerprint: fingerprints.of(&view),
                identity: own.identity,
                family,
                counter: match own.end {
                    Some(End { last: (time, value), .. }) if is_number => Counter::at(time, value),
                    Some(_) => Counter::seen_before(),
                    None => Counter::default(),
                },
                seen: now,
                fold,
                culprit,
                is_delta: is_delta(view.metric),
            };
            let index = self.add_member(member);
            self.plans.insert(own.identity, Plan::Folded(index));
        }
        Ok(())
    }

    /// Takes the slot from a series that is the same as a new fold. Its next point joins that.
    fn yield_to_own_folds(&mut self) {
        while let Some(key) = self.folds.made.pop() {
            let plan =
                self.foreign_folds.remove(&key).and_then(|identity| self.plans.get(identity));
            if let Some(Plan::Admitted(index)) = plan {
                self.release(index);
            }
        }
    }

    fn warn(&self, limit: Fate, series: &SeriesView<'_>) {
        if self.log.allows() {
            let whose = match self.config.tenant_of(series) {
                "" => String::new(),
                tenant => format!(" of {tenant:?}"),
            };
            let cause = match limit {
                Fate::StoreFull => "memory_limit",
                _ => limit.word(),
            };
            let fate = match self.config.overflow {
                Overflow::Fold => "are folded",
                Overflow::Drop => "are dropped",
                Overflow::Report => "would be folded",
            };
            tracing::warn!(
                "processor `{}`: `{cause}` is reached, so new series{whose} {fate}, such as {:?}",
                self.name,
                series.metric.name
            );
        }
    }
}
