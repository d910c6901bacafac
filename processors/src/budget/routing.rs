//! Sends each point where its series' plan says: through a slot, into a fold, or nowhere.

use gpupipe_model::store::Store;

use super::candidate::Incoming;
use super::config::Overflow;
use super::member::HealthSignal;
use super::outcome::Outcome;
use super::plan::Plan;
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
        // its slot is folded, a folded health signal that changes gets a slot, and any series may
        // move after a reload.
        loop {
            match plan {
                Plan::Admitted(index) => {
                    if self.state.slots[index as usize].charge.pool == Pool::Displaced {
                        plan = self.settle_displaced(index, row, incoming, store);
                        if !matches!(plan, Plan::Admitted(_)) {
                            continue;
                        }
                    }
                    let limit = match self.pass_point(index, &point, store, now) {
                        Ok(outcome) => return outcome,
                        Err(limit) => limit,
                    };
                    let is_old = point.time <= self.state.slots[index as usize].last.time;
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
                    let flags = self.state.members.all[index as usize].flags;
                    if flags.health_signal != HealthSignal::No
                        && let Some(promoted) =
                            self.promote_health_signal(index, &point, store, now)
                    {
                        plan = promoted;
                    } else if flags.needs_review {
                        plan = self.review_member(index, &point, store, now);
                    } else {
                        return self.fold_member_point(index, &point, store, now);
                    }
                }
                Plan::Refused(refusal) => {
                    self.overflow_stats.count_point(refusal.stats);
                    return refusal.reason;
                }
                Plan::Once(outcome) => return outcome,
            }
        }
    }
}
