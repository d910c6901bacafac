//! Creates slots, passes points through them, and frees them.

use gpupipe_model::store::{Store, growth};
use gpupipe_model::time::{LOOKBACK, MAX_AHEAD};
use gpupipe_model::{Batch, Point, Timestamp};

use super::candidate::Candidate;
use super::classic_histograms::NO_HISTOGRAM;
use super::ended::EndedSeries;
use super::outcome::Outcome;
use super::plan::Plan;
use super::slot::{Charge, LastSample, Slot};
use super::state::{Budget, DelayedRefund};
use super::tenant::Pool;
use crate::value_type::ValueType;

impl Budget {
    /// Stores a slot whose room has been charged already, and returns the slot's index.
    pub(super) fn add_slot(
        &mut self,
        candidate: &Candidate<'_>,
        histogram: u64,
        charge: Charge,
        store: &Store,
        now: Timestamp,
    ) -> u32 {
        let Candidate { ref point, identity, .. } = *candidate;
        let view = store.view(point.series);
        if let Some(key) = self.state.folds.upstream_fold_key(&view) {
            self.state.upstream_folds.insert(key, identity);
        }
        let source = self.state.source_of(&view, store);
        let slot =
            Slot::new(point, identity, histogram, charge, source, self.state.sources.clock.at(now));
        self.state.slots.reserve_exact(growth(self.state.slots.len(), self.state.slots.capacity()));
        let index = self.state.slots.insert(slot) as u32;
        self.plans.insert(identity, Plan::Admitted(index));
        self.state.histograms.add_slot(histogram, index);
        index
    }

    /// Sends the `last` sample that a counter had while it was folded, ahead of `next`, its first
    /// point with a slot. A query needs both to see the increase: an error count that goes from 0
    /// to 1 would otherwise show only as a new series with the value 1.
    pub(super) fn insert_baseline(&mut self, next: &Point<'_>, last: LastSample, store: &Store) {
        let is_counter = ValueType::of(store.view(next.series).metric).sums_increases()
            && next.number().is_some();
        let is_earlier = last.time.millis() > 0 && last.time.millis() < next.time.millis();
        if is_counter && is_earlier && last.value.is_finite() {
            let baseline = Point::sample(next.series, last.time, last.value);
            self.inserted.push(Point { start: next.start, ..baseline });
        }
    }

    /// Lets a point pass through the slot at `index`, and frees the slot if the point is a stale
    /// marker. Fails, naming the limit, if the point has new buckets for which there is no room.
    #[inline]
    pub(super) fn pass_point(
        &mut self,
        index: u32,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Result<Outcome, Outcome> {
        let slot = &mut self.state.slots[index as usize];
        if slot.was_folded_at(point.time) {
            return Ok(self.folded_outcome());
        }
        let Charge { tenant, pool, .. } = slot.charge;
        let extra_cost = slot.extra_cost(point);
        if extra_cost > 0 && pool != Pool::Displaced {
            self.state.quotas.check_room(tenant, pool, extra_cost.into())?;
            self.state.quotas.check_churn(tenant, pool, extra_cost.into(), now)?;
            self.state.quotas.charge(tenant, pool, extra_cost.into());
            self.state.quotas.charge_churn(tenant, pool, extra_cost.into(), now);
            slot.grow(point, extra_cost);
        }
        self.state.quotas.tenant_mut(tenant).points += 1;
        slot.series = point.series;
        let is_believed = point.time <= now + MAX_AHEAD;
        if is_believed {
            self.state.sources.observe(slot.source, point.time, now);
        }
        if point.is_stale() && point.time >= slot.last.time {
            self.end_slot(index, point.time.min(now), store);
            return Ok(Outcome::Passed);
        }
        if point.time > slot.last.time && is_believed {
            slot.last = LastSample { time: point.time, value: point.number().unwrap_or(f64::NAN) };
        }
        slot.seen_at = self.state.sources.clock.at(now);
        Ok(Outcome::Passed)
    }

    /// Frees the slot of a series that ended at `time`, and remembers the series in case it comes
    /// back.
    fn end_slot(&mut self, index: u32, time: Timestamp, store: &Store) -> Option<Slot> {
        let slot = self.state.slots.remove(index as usize)?;
        self.state.quotas.refund_charge(slot.charge);
        self.state.histograms.remove_slot(slot.histogram(), index);
        self.plans.remove(slot.identity);
        let fingerprint = self.state.folds.fingerprints.of(&store.view(slot.series));
        self.state.recently_ended.add(fingerprint, EndedSeries::passed(time, slot.last), store);
        Some(slot)
    }

    /// Ends the pass-through of any input series that has the same name and labels as a fold that
    /// this budget has just created. Such a series is a fold made by an earlier budget. It loses
    /// its slot, and its next point joins the new fold.
    pub(super) fn remove_colliding_slots(&mut self, store: &Store) {
        while let Some(key) = self.state.folds.new_keys.pop() {
            if let Some(identity) = self.state.upstream_folds.remove(&key)
                && let Some(Plan::Admitted(index)) = self.plans.get(identity)
            {
                let last_time = self.state.slots[index as usize].last.time;
                self.end_slot(index, last_time, store);
                self.state.folds.continue_after(key, last_time);
            }
        }
    }

    /// Frees a slot and ends its series with a stale marker, because the series or its histogram
    /// no longer fits the limit.
    pub(super) fn evict_slot(&mut self, index: u32, store: &Store, now: Timestamp) {
        let last_time = self.state.slots[index as usize].last.time;
        let Some(slot) = self.end_slot(index, last_time, store) else { return };
        if slot.histogram() != NO_HISTOGRAM && slot.charge.pool != Pool::Displaced {
            let charge = slot.charge;
            self.state.quotas.charge(charge.tenant, charge.pool, charge.cost.into());
            self.state.delayed_refunds.push(DelayedRefund { charge, evicted_at: now });
        }
        if !self.config.is_report_only() {
            slot.emit_stale_marker(&mut self.inserted);
        }
    }

    /// Frees the slots of the series that have had no point for `expire_after` of service time.
    pub(super) fn expire_slots(&mut self, out: &mut Batch, store: &Store, now: Timestamp) {
        let expire_after = self.config.expire_after.0;
        let served = self.state.sources.clock.at(now);
        let mut expired = Vec::new();
        for (index, slot) in self.state.slots.iter() {
            if served.since(slot.seen_at) >= expire_after {
                expired.push(index as u32);
            }
        }
        for index in expired {
            let last_time = self.state.slots[index as usize].last.time;
            let Some(slot) = self.end_slot(index, last_time, store) else { continue };
            // Queries show a series for five minutes after its last sample. If it has expired
            // sooner, end it with a stale marker, or queries would count both it and the series
            // that takes its slot.
            if expire_after < LOOKBACK && !self.config.is_report_only() {
                slot.emit_stale_marker(out);
            }
        }
    }
}
