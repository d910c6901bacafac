//! Sends each point where its series' plan says: through a slot, into a fold, or nowhere.

use gpupipe_model::store::Store;
use gpupipe_model::{Point, Timestamp};

use super::candidate::Incoming;
use super::classic_histograms::NO_HISTOGRAM;
use super::config::Overflow;
use super::ended::LastSample;
use super::member::HealthSignal;
use super::outcome::Outcome;
use super::plan::Plan;
use super::slot::{Charge, Slot};
use super::state::Budget;
use super::tenant::Pool;

impl Budget {
    /// Applies the budget to the point in `row`, and returns what became of the point.
    #[inline]
    pub(super) fn route_point(
        &mut self,
        row: usize,
        incoming: &mut Incoming<'_>,
        store: &mut Store,
    ) -> Outcome {
        let now = incoming.now;
        let point = incoming.batch.get(row);
        let identity = self.identities.of(point.series, store);
        let mut plan = match self.valid_plan(identity, point.is_stale()) {
            Some(plan) => plan,
            None => self.plan_series(row, None, incoming, store),
        };
        // The loop repeats only if the point changes its series' plan: a histogram that outgrows
        // its slot is folded, and a folded health signal that changes gets a slot.
        loop {
            match plan {
                Plan::Admitted(index) => {
                    let Err(limit) = self.pass_point(index, &point, store, now) else {
                        return Outcome::Passed;
                    };
                    let is_old = point.time <= self.slots[index as usize].last.time;
                    if is_old || self.config.overflow == Overflow::Drop {
                        return limit;
                    }
                    self.evict_slot(index, store, now);
                    if point.is_stale() {
                        return limit;
                    }
                    plan = self.plan_series(row, Some(limit), incoming, store);
                }
                Plan::Folded(index) => {
                    if self.members.all[index as usize].health_signal != HealthSignal::No
                        && let Some(slot) = self.promote_health_signal(index, &point, store, now)
                    {
                        plan = Plan::Admitted(slot);
                    } else {
                        return self.fold_point(index, &point, store, now);
                    }
                }
                Plan::Refused { reason, stats, .. } => {
                    self.overflow_stats.count_point(stats);
                    return reason;
                }
                Plan::Once(outcome) => return outcome,
            }
        }
    }

    /// Moves a folded health signal to a slot if `point` changes its value, so that the change goes
    /// out with all of its labels. Returns the slot's index, or `None` if the series stays folded,
    /// as it does when the health reserve has no room.
    #[cold]
    fn promote_health_signal(
        &mut self,
        member_index: u32,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Option<u32> {
        let member = &self.members.all[member_index as usize];
        let last = LastSample::of(&member.counter);
        let follows_last = last.time.millis() > 0 && point.time > last.time;
        let has_changed =
            point.number().is_some_and(|value| value != last.value && value.is_finite());
        if !follows_last || !has_changed || member.is_delta {
            return None;
        }
        if self.folds.upstream_fold_key(&store.view(point.series)).is_some() {
            return None;
        }
        let tenant = self.folds.all[member.fold as usize].tenant;
        let pool = [Pool::Health, Pool::Alarm]
            .into_iter()
            .find(|&pool| self.quotas.check_room(tenant, pool, 1).is_ok())?;

        self.quotas.charge(tenant, pool, 1);
        let member = self.remove_member(member_index);
        if member.health_signal == HealthSignal::LastPointFolded {
            self.insert_baseline(point, last, store);
        }
        let charge = Charge { tenant, pool, cost: 1 };
        Some(self.add_slot(Slot::new(point, member.identity, NO_HISTOGRAM, charge, now), store))
    }
}
