//! Creates slots, passes points through them, and frees them.

use gpupipe_model::store::{Store, growth};
use gpupipe_model::time::{LOOKBACK, MAX_AHEAD};
use gpupipe_model::{Batch, Point, Timestamp};

use super::classic_histograms::NO_HISTOGRAM;
use super::ended::{EndedSeries, LastSample};
use super::outcome::Outcome;
use super::plan::Plan;
use super::slot::{Charge, Slot};
use super::state::{Budget, DelayedRefund};
use crate::value_type::ValueType;

impl Budget {
    /// Stores a slot whose room has been charged already, and returns the slot's index.
    pub(super) fn add_slot(&mut self, slot: Slot, store: &Store) -> u32 {
        let identity = slot.identity;
        let histogram = slot.histogram();
        if let Some(key) = self.folds.upstream_fold_key(&store.view(slot.series)) {
            self.upstream_folds.insert(key, identity);
        }
        self.slots.reserve_exact(growth(self.slots.len(), self.slots.capacity()));
        let index = self.slots.insert(slot) as u32;
        self.plans.insert(identity, Plan::Admitted(index));
        self.histograms.add_slot(histogram, index);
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
    ) -> Result<(), Outcome> {
        let slot = &mut self.slots[index as usize];
        let Charge { tenant, pool, .. } = slot.charge;
        let extra_cost = slot.extra_cost(point);
        if extra_cost > 0 {
            self.quotas.check_room(tenant, pool, extra_cost.into())?;
            self.quotas.check_churn(tenant, pool, extra_cost.into(), now)?;
            self.quotas.charge(tenant, pool, extra_cost.into());
            self.quotas.charge_churn(tenant, pool, extra_cost.into(), now);
            slot.grow(point, extra_cost);
        }
        self.quotas.tenant_mut(tenant).points += 1;
        slot.series = point.series;
        if point.is_stale() && point.time >= slot.last.time {
            self.end_slot(index, point.time.min(now), store);
            return Ok(());
        }
        if point.time > slot.last.time && point.time <= now + MAX_AHEAD {
            slot.last = LastSample { time: point.time, value: point.number().unwrap_or(f64::NAN) };
        }
        slot.seen_at = now;
        Ok(())
    }

    /// Frees the slot of a series that ended at `time`, and remembers the series in case it comes
    /// back.
    fn end_slot(&mut self, index: u32, time: Timestamp, store: &Store) -> Slot {
        let slot = self.remove_slot(index);
        let fingerprint = self.folds.fingerprints.of(&store.view(slot.series));
        let ended = EndedSeries { time, last: slot.last, was_folded: false };
        self.recently_ended.add(fingerprint, ended);
        slot
    }

    fn remove_slot(&mut self, index: u32) -> Slot {
        let slot = self.slots.remove(index as usize);
        self.refund(slot.charge);
        self.histograms.remove_slot(slot.histogram(), index);
        self.plans.remove(slot.identity);
        slot
    }

    /// Frees the room that a slot took up.
    pub(super) fn refund(&mut self, charge: Charge) {
        self.quotas.refund(charge.tenant, charge.pool, charge.cost.into());
    }

    /// Ends the pass-through of any input series that has the same name and labels as a fold that
    /// this budget has just created. Such a series is a fold made by an earlier budget. It loses
    /// its slot, and its next point joins the new fold.
    pub(super) fn remove_colliding_slots(&mut self) {
        while let Some(key) = self.folds.new_keys.pop() {
            if let Some(identity) = self.upstream_folds.remove(&key)
                && let Some(Plan::Admitted(index)) = self.plans.get(identity)
            {
                self.remove_slot(index);
            }
        }
    }

    /// Frees a slot and ends its series with a stale marker, because the histogram that the series
    /// is, or is part of, has outgrown the limit.
    pub(super) fn evict_slot(&mut self, index: u32, store: &Store, now: Timestamp) {
        let last_time = self.slots[index as usize].last.time;
        let slot = self.end_slot(index, last_time, store);
        if slot.histogram() != NO_HISTOGRAM {
            let charge = slot.charge;
            self.quotas.charge(charge.tenant, charge.pool, charge.cost.into());
            self.delayed_refunds.push(DelayedRefund { charge, evicted_at: now });
        }
        slot.emit_stale_marker(&mut self.inserted);
    }

    /// Frees the slots of the series that have had no point for `expire_after`.
    pub(super) fn expire_slots(&mut self, out: &mut Batch, store: &Store, now: Timestamp) {
        let expire_after = self.config.expire_after.0;
        let mut expired = Vec::new();
        for (index, slot) in &self.slots {
            if now.since(slot.seen_at) >= expire_after {
                expired.push(index as u32);
            }
        }
        for index in expired {
            let last_time = self.slots[index as usize].last.time;
            let slot = self.end_slot(index, last_time, store);
            // Queries show a series for five minutes after its last sample. If it has expired
            // sooner, end it with a stale marker, or queries would count both it and the series
            // that takes its slot.
            if expire_after < LOOKBACK {
                slot.emit_stale_marker(out);
            }
        }
    }
}
