//! What becomes of a series that gets no slot: a place in a fold, or nothing.

use gpupipe_model::counter::{CounterState, Increase};
use gpupipe_model::store::{SeriesView, Store};
use gpupipe_model::time::{MAX_AHEAD, MILLISECOND};
use gpupipe_model::{Point, Timestamp, Value};
use gpupipe_pipeline::throttle::Throttle;

use super::admission::{Arrival, Newcomer};
use super::blame::Culprit;
use super::config::Overflow;
use super::ended::End;
use super::folding::{self, Health, Member};
use super::folds::Seeker;
use super::quota::Class;
use super::shed::Name;
use super::slots::Charge;
use super::{Budget, Config, Fate, Plan};
use crate::nature::{Method, Nature};
use crate::spelling::spell_series;

/// So that no kind of warning hides another.
#[derive(Default)]
pub(super) struct Logs {
    limit: Throttle,
    loss: Throttle,
    health: Throttle,
}

impl Config {
    /// What `folds` says. Whatever it matches is a gauge, if it is a number.
    pub(super) fn chosen_method(&self, series: &SeriesView<'_>) -> Option<Method> {
        let rule = self.folds.iter().find(|rule| rule.selector.matches(series))?;
        (Nature::of(series.metric).is_number() && !series.metric.kind.is_delta())
            .then_some(rule.method)
    }

    fn seeker(&self, point: &Point<'_>, store: &Store) -> Option<Seeker> {
        let view = store.view(point.series);
        let chosen = self.chosen_method(&view);
        let zero = match Nature::of_series(&view) {
            Nature::Quantile if chosen.is_none() => return None,
            Nature::Histogram | Nature::Summary => Increase::of(point)?.zero(),
            _ => Increase::default(),
        };
        let is_summary = matches!(point.value, Value::Summary(_));
        let cost = if is_summary { 2 } else { point.prometheus_series() as u32 };
        let method = chosen.unwrap_or_else(|| Method::of(&view.metric.name));
        Some(Seeker { series: point.series, cost, method, is_gauge: chosen.is_some(), zero })
    }
}

impl Budget {
    /// Gives all of `newcomers` one plan. `limit` is what kept them out, or `Folded` if nothing did.
    pub(super) fn overflow(
        &mut self,
        newcomers: &[Newcomer],
        (tenant, family): (u32, u64),
        limit: Fate,
        arrival: &Arrival<'_>,
        store: &mut Store,
    ) {
        self.families
            .slots(family)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|slot| self.evict(slot, store, arrival.now));
        for own in newcomers.iter().filter(|own| own.is_displaced) {
            let point = arrival.batch.get(own.row);
            let last = own.end.map_or(Timestamp(0), |end| end.last.0);
            let marker = Point::stale(
                point.series,
                (point.time.min(arrival.now) - MILLISECOND).max(last + MILLISECOND),
            );
            self.added.push(Point { value: point.value, ..marker });
        }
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
            self.warn_of_loss(fate, &store.view(arrival.batch.get(newcomers[0].row).series));
            let plan = Plan::Refused { epoch: self.quotas.epoch, fate, culprit };
            newcomers.iter().for_each(|own| self.plans.insert(own.identity, plan));
        }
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
        let bytes = Member::BYTES * newcomers.len();
        if !self.quotas.fits_folded(tenant, bytes, folding::max_bytes(store)) {
            return Err(Fate::StoreFull);
        } else if newcomers.iter().any(|own| batch.get(own.row).time > now + MAX_AHEAD) {
            return Err(Fate::TooFarAhead);
        }
        let seekers = newcomers.iter().map(|own| self.config.seeker(&batch.get(own.row), store));
        let seekers = seekers.collect::<Option<Vec<_>>>().ok_or(Fate::Unfoldable)?;

        let (view, fingerprints) = (store.view(seekers[0].series), self.folds.fingerprints);
        let name = Name::of(view.metric);
        let key = name.tier_key(self.config.tenant_of(&view), fingerprints);
        let tier = self.folds.tier(key, tenant, (0, name.form), &mut self.quotas);
        let folds = match self.folds.tiers[tier as usize].form == name.form {
            true => self.folds.place(tier, &seekers, &mut self.quotas, store, now),
            false => Err(Fate::Unfoldable),
        };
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
                    Some(End { last: (time, value), .. }) if is_number && time.0 > 0 => {
                        CounterState::at(time, value)
                    }
                    Some(_) => CounterState::seen_before(),
                    None => CounterState::default(),
                },
                seen: now,
                fold,
                culprit,
                is_delta: view.metric.kind.is_delta(),
                health: match own.end {
                    _ if !self.config.is_health(&view) => Health::No,
                    Some(End { was_folded: false, .. }) => Health::Sent,
                    _ => Health::Unsent,
                },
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

    /// Takes a health signal out of its fold when its value changes, if there is room for it now.
    #[cold]
    pub(super) fn raise_alarm(
        &mut self,
        index: u32,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Option<Plan> {
        let Member { identity, fold, ref counter, is_delta, health, .. } =
            self.members.all[index as usize];
        let (time, value, tenant) =
            (counter.time(), counter.value, self.folds.all[fold as usize].tenant);
        let has_changed = point.number().is_some_and(|own| own != value && own.is_finite());
        (has_changed
            && time.millis() > 0
            && point.time > time
            && !is_delta
            && self.fold_key(&store.view(point.series)).is_none())
        .then_some(())?;
        let class = [Class::Health, Class::Alarm]
            .into_iter()
            .find(|&own| self.quotas.fits(tenant, own, 1).is_ok())?;
        self.quotas.charge(tenant, class, 1);
        self.remove_member(index);
        if health == Health::Unsent {
            self.add_baseline(point, (time, value), store);
        }
        let charge = Charge { tenant, class, cost: 1 };
        Some(Plan::Admitted(self.add_slot(point, (identity, 0), charge, store, now)))
    }

    /// Sends the last point that a counter had while it was folded. A query sees a rise only from an
    /// earlier point.
    pub(super) fn add_baseline(
        &mut self,
        next: &Point<'_>,
        (time, value): (Timestamp, f64),
        store: &Store,
    ) {
        let is_counter =
            Nature::of(store.view(next.series).metric).rises() && next.number().is_some();
        if is_counter
            && time.millis() > 0
            && time.millis() < next.time.millis()
            && value.is_finite()
        {
            self.added.push(Point { start: next.start, ..Point::sample(next.series, time, value) });
        }
    }

    fn warn_of_loss(&self, fate: Fate, series: &SeriesView<'_>) {
        let (cause, key) = match fate {
            Fate::OverTotal | Fate::OverTenant => ("the reserve for folded series", "fold_reserve"),
            Fate::StoreFull => ("the memory for folded series", "memory_limit"),
            _ => return,
        };
        if self.config.overflow == Overflow::Fold && self.logs.loss.allows() {
            tracing::warn!(
                "processor `{}`: {cause} is full, so totals lack series such as {}. Raise `{key}`",
                self.name,
                spell_series(series)
            );
        }
    }

    fn warn(&self, limit: Fate, series: &SeriesView<'_>) {
        if self.config.is_health(series) && self.logs.health.allows() {
            tracing::warn!(
                "processor `{}`: there is no room for health signals such as {}. Raise `health_reserve`",
                self.name,
                spell_series(series)
            );
        }
        if limit != Fate::Folded && self.logs.limit.allows() {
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
