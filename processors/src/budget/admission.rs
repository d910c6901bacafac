//! Whether a series that has no plan is known already, and if not, whether it gets a slot.

use ahash::HashMap;
use gpupipe_gpu::catalogue::{is_alarm, is_health_signal};
use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::{Batch, Timestamp};
use smallvec::{SmallVec, smallvec};

use super::ended::End;
use super::folding::Health;
use super::quota::Class;
use super::slots::{Awaited, Charge};
use super::{Budget, Config, Fate, Plan, families};
use crate::nature::Nature;

/// A batch on its way through.
pub(super) struct Arrival<'a> {
    pub batch: &'a Batch,
    pub now: Timestamp,
    /// The first row of each classic histogram's lines that have no plan, once one has been met.
    pub lines: Option<HashMap<u64, Vec<usize>>>,
}

pub(super) struct Newcomer {
    pub row: usize,
    pub identity: SeriesId,
    /// How it ended, if it was here a moment ago.
    pub end: Option<End>,
    /// It has not ended, but lost its slot at a restart. Without another, it needs a marker.
    pub is_displaced: bool,
}

impl Config {
    pub(super) fn tenant_of<'a>(&self, series: &SeriesView<'a>) -> &'a str {
        self.tenant_label.as_ref().map_or("", |label| series.label(label))
    }

    pub(super) fn is_health(&self, series: &SeriesView<'_>) -> bool {
        self.protect_health && is_health_signal(&series.metric.name)
    }

    pub(super) fn protects(&self, series: &SeriesView<'_>) -> bool {
        self.is_health(series)
            || self.protect_health && series.metric.name.starts_with("gpupipe_")
            || self.protect.iter().any(|selector| selector.matches(series))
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
            room.iter().for_each(|&class| self.quotas.charge_new(tenant, class, cost, now));
            Plan::Once(room.err().unwrap_or(Fate::Passed))
        } else {
            let (identity, mut newcomers): (_, SmallVec<[_; 1]>) =
                (first.identity, smallvec![first]);
            for other in self.other_lines(row, family, arrival, store) {
                newcomers.extend(self.recognize(other, family, arrival, store).err());
            }
            let limit =
                outgrown.or_else(|| self.admit(&newcomers, (tenant, family), arrival, store).err());
            limit.into_iter().for_each(|limit| {
                self.overflow(&newcomers, (tenant, family), limit, arrival, store)
            });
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
        let unknown = Newcomer { row, identity, end: None, is_displaced: false };
        if self.members.all.is_empty() && self.awaited.is_empty() && self.ended.is_empty() {
            return Err(unknown);
        }
        let view = store.view(point.series);
        let fingerprint = self.folds.fingerprints.of(&view);
        if let Some(index) = self.members.find(fingerprint) {
            let member = &mut self.members.all[index as usize];
            (member.identity, member.culprit) = (identity, self.blame.observe(&view, &self.config));
            member.health = if self.config.is_health(&view) { Health::Unsent } else { Health::No };
            self.plans.insert(identity, Plan::Folded(index));
            return Ok(Plan::Folded(index));
        }
        let Some(Awaited { charge, last }) = self.awaited.remove(&fingerprint) else {
            return match self.ended.get(fingerprint) {
                Some(end) if point.time <= end.time || point.is_stale() => {
                    let time = end.time.max(point.time.min(arrival.now));
                    self.ended.add(fingerprint, End { time, ..end });
                    Ok(Plan::Once(if end.was_folded { Fate::Folded } else { Fate::Passed }))
                }
                end => Err(Newcomer { end, ..unknown }),
            };
        };
        // If it is the same series as a fold, that has taken its place in the backend.
        let is_own_fold = self.is_own_fold(&view);
        match charge {
            Some(charge) if is_own_fold => {
                self.quotas.refund(charge.tenant, charge.class, charge.cost.into())
            }
            Some(charge) => {
                let index = self.resume_slot(
                    &point,
                    (identity, family),
                    (charge, last),
                    store,
                    arrival.now,
                );
                return Ok(Plan::Admitted(index));
            }
            None => {}
        }
        let end = End { time: last.0, last, was_folded: false };
        if point.is_stale() && !is_own_fold {
            self.ended.add(fingerprint, End { time: point.time.min(arrival.now), ..end });
            return Ok(Plan::Once(Fate::Passed));
        }
        Err(Newcomer { end: Some(end), is_displaced: !is_own_fold, ..unknown })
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

    /// Gives all of `newcomers` a slot. `Err(Folded)` if there is room, but they belong in a fold.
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

        let lines = self.families.slots(family).len() as u64;
        let class =
            self.families.slots(family).next().map(|at| self.slots[at as usize].charge.class);
        let name = families::name(&view)
            .map(|name| self.folds.fingerprints.of_words([self.config.tenant_of(&view), name]));
        let need =
            name.filter(|_| lines == 0).map_or(live, |name| self.families.width(name).max(live));
        let room =
            self.room(&view, tenant, class, (need, new + need - live), now).or_else(|limit| {
                let value =
                    batch.get(newcomers[0].row).number().filter(|_| self.config.is_health(&view));
                let is_alarm = value.is_some_and(|value| is_alarm(&view.metric.name, value));
                let fits = is_alarm && self.quotas.fits(tenant, Class::Alarm, live).is_ok();
                fits.then_some(Class::Alarm).ok_or(limit)
            });
        if let Some(name) = name.filter(|_| lines > 0 || room.is_ok()) {
            self.families.widen(name, lines + live);
        }
        let class = room?;
        (class != Class::Plain || store.has_room()).then_some(()).ok_or(Fate::StoreFull)?;

        // A counter that is back after a gap has risen meanwhile, which its fold can show. A health
        // signal is better off with its labels.
        let was_folded = newcomers.iter().any(|own| own.end.is_some_and(|end| end.was_folded));
        let is_own_fold = |own: &Newcomer| self.is_own_fold(&store.view(batch.get(own.row).series));
        if was_folded && class == Class::Plain && Nature::of(view.metric).rises()
            || self.families.is_folded(family)
            || newcomers.iter().any(is_own_fold)
        {
            return Err(Fate::Folded);
        }
        self.quotas.charge(tenant, class, live);
        self.quotas.charge_new(tenant, class, new, now);
        for own in newcomers {
            if let Some(end) = own.end.filter(|end| end.was_folded && !view.metric.kind.is_delta())
            {
                self.add_baseline(&batch.get(own.row), end.last, store);
            }
            let charge = Charge { tenant, class, cost: cost(own) as u32 };
            self.add_slot(&batch.get(own.row), (own.identity, family), charge, store, now);
        }
        Ok(())
    }
}
