//! Moves a live series between a slot and a fold, or between folds, so that no total changes.
//!
//! Each increase goes to exactly one output series. A gauge leaves one series at the timestamp at
//! which it joins the other.

use gpupipe_model::counter::CounterState;
use gpupipe_model::store::Store;
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Point, Timestamp};
use smallvec::smallvec;

use super::admission::Demand;
use super::candidate::{Candidate, Candidates, Incoming};
use super::ended::EndedSeries;
use super::fold::FoldKind;
use super::member::HealthSignal;
use super::outcome::Outcome;
use super::plan::Plan;
use super::slot::{Charge, LastSample};
use super::state::Budget;
use super::tenant::Pool;

impl Budget {
    /// Finds room for the displaced slot at `index`, or else ends its series and folds or refuses it.
    /// Returns the plan for the point in `row`.
    #[cold]
    pub(super) fn settle_displaced(
        &mut self,
        index: u32,
        row: usize,
        incoming: &mut Incoming<'_>,
        store: &mut Store,
    ) -> Plan {
        let (point, now) = (incoming.batch.get(row), incoming.now);
        let slot = &self.state.slots[index as usize];
        let (charge, last) = (slot.charge, slot.last);
        if !is_next_sample(&point, last.time, now) {
            return Plan::Admitted(index);
        }
        let view = store.view(point.series);
        let demand = Demand { live: charge.cost.into(), new: 0 };
        let limit = match self.find_pool(charge.tenant, self.config.protects(&view), demand, now) {
            Ok(pool) => {
                self.state.quotas.refund_charge(charge);
                self.state.quotas.charge(charge.tenant, pool, demand.live);
                self.state.slots[index as usize].charge.pool = pool;
                return Plan::Admitted(index);
            }
            Err(limit) => limit,
        };

        let mut ended = EndedSeries::passed(last.time, last);
        let slot = &mut self.state.slots[index as usize];
        if point.number().is_some() || view.metric.kind.is_delta() {
            slot.end_at(point.time);
        } else {
            // A slot does not keep a histogram's buckets. So this point still goes out, and the fold
            // counts the increases from it.
            ended.counter = CounterState::seen_before();
            slot.last.time = point.time;
            if !self.config.is_report_only() {
                self.inserted.push(point);
            }
        }
        self.evict_slot(index, store, now);
        self.state.recently_ended.add(self.state.folds.fingerprints.of(&view), ended, store);
        let plan = self.plan_series(row, Some(limit), incoming, store);
        if let Plan::Folded(member) = plan {
            self.add_point_at(member, point.time);
        }
        plan
    }

    /// Places the member at `index` again, under a changed config. Returns the plan for `point`.
    #[cold]
    pub(super) fn review_member(
        &mut self,
        index: u32,
        point: &Point<'_>,
        store: &mut Store,
        now: Timestamp,
    ) -> Plan {
        let member = &self.state.members.all[index as usize];
        let (flags, last_time) = (member.flags, member.counter.time());
        if flags.has_gap || !is_next_sample(point, last_time, now) {
            return Plan::Once(self.fold_member_point(index, point, store, now));
        }
        // A query counts all that a counter has gained since its own last sample, which would
        // include what its fold has counted. So a counter that has passed before cannot pass again.
        let is_counter = self.state.folds.resolve(member.fold).kind == FoldKind::Cumulative;
        let must_stay = is_counter && flags.has_passed && !flags.is_passing;

        let mut candidate = Candidate::new(*point, member.identity);
        candidate.ended = flags.is_passing.then(EndedSeries::default);
        let tenant_name = self.config.tenant_of(&store.view(point.series));
        let tenant = self.state.quotas.find_or_add_tenant(tenant_name, now);
        let mut candidates =
            Candidates { all: smallvec![candidate], tenant, histogram: member.histogram };
        let pool = match self.find_slot_pool(&candidates, store, now) {
            Ok(_) if must_stay => Err(Outcome::Folded),
            pool => pool,
        };
        let passes = pool.is_ok() || (self.config.is_report_only() && !must_stay);

        // The old fold takes the increase up to this point. If the point also goes out, it is the
        // baseline of the series' own increases.
        let is_for_old_fold = !(flags.is_passing || passes && flags.is_delta);
        let mut outcome = Outcome::Folded;
        if is_for_old_fold {
            outcome = self.fold_member_point(index, point, store, now);
        }
        if passes {
            self.add_point_at(index, point.time);
        }
        let Some(member) = self.state.remove_member(index) else { return Plan::Once(outcome) };
        let reason = match pool {
            Ok(pool) => {
                self.give_slots(&candidates, pool, store, now);
                return self.plan_after_fold(&candidates.all[0], last_time, flags.is_passing);
            }
            Err(reason) => reason,
        };

        if flags.is_passing && !passes {
            self.inserted
                .push(Point { value: point.value, ..Point::stale(point.series, point.time) });
        }
        let candidate = &mut candidates.all[0];
        candidate.fold_from = self.state.folds.resolve(member.fold).timeline.closed_until;
        candidate.ended = Some(EndedSeries {
            counter: member.counter,
            was_folded: !passes && !flags.is_passing,
            has_passed: flags.has_passed,
            ..EndedSeries::default()
        });
        self.overflow(&candidates, reason, store, now);
        self.state.quotas.remove_if_unused(tenant);
        let plan = self.plans.get(member.identity).unwrap_or(Plan::Once(outcome));
        if let Plan::Folded(index) = plan {
            let moved = &mut self.state.members.all[index as usize];
            (moved.gaps, moved.flags.is_late) = (member.gaps, member.flags.is_late);
            moved.flags.is_resumed = !is_for_old_fold;
        }
        let old_fold = self.state.folds.resolve_merges(member.fold);
        let new_member = if let Plan::Folded(index) = plan { Some(index) } else { None };
        let new_fold = new_member.map(|index| self.state.members.all[index as usize].fold);
        let has_moved = flags.is_passing || new_fold != Some(old_fold);
        if has_moved && !flags.is_passing {
            let folds = &mut self.state.folds;
            folds.all[old_fold as usize].add_point_at(point.time, &mut folds.grid);
        }
        if has_moved && let Some(index) = new_member {
            self.add_point_at(index, point.time);
        }
        if is_for_old_fold && !passes { Plan::Once(outcome) } else { plan }
    }

    /// Moves a folded health signal to a slot if `point` changes its value, so that the change goes
    /// out with all of its labels. Returns `None` if the series stays folded, as it does when the
    /// health reserve has no room.
    #[cold]
    pub(super) fn promote_health_signal(
        &mut self,
        index: u32,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Option<Plan> {
        let member = &self.state.members.all[index as usize];
        let (flags, last) = (member.flags, LastSample::of(&member.counter));
        let follows_last = last.time.millis() > 0 && is_next_sample(point, last.time, now);
        let has_changed =
            point.number().is_some_and(|value| value != last.value && value.is_finite());
        if !follows_last || !has_changed || flags.is_delta {
            return None;
        }
        if self.state.folds.upstream_fold_key(&store.view(point.series)).is_some() {
            return None;
        }
        let tenant = self.state.folds.resolve(member.fold).tenant;
        let pool = [Pool::Health, Pool::Alarm]
            .into_iter()
            .find(|&pool| self.state.quotas.check_room(tenant, pool, 1).is_ok())?;

        self.state.count_last_sample(index, point.time);
        self.add_point_at(index, point.time);
        let member = self.state.remove_member(index)?;
        if flags.health_signal == HealthSignal::LastPointFolded && !flags.is_passing {
            self.insert_baseline(point, last, store);
        }
        let candidate = Candidate::new(*point, member.identity);
        self.state.quotas.charge(tenant, pool, 1);
        self.add_slot(&candidate, member.histogram, Charge { tenant, pool, cost: 1 }, store, now);
        Some(self.plan_after_fold(&candidate, last.time, flags.is_passing))
    }

    /// The plan of a member that has just been given a slot. Its samples up to `last_time` are in
    /// its fold, and must not pass if they are sent again.
    fn plan_after_fold(
        &mut self,
        candidate: &Candidate<'_>,
        last_time: Timestamp,
        was_passing: bool,
    ) -> Plan {
        let plan = self.plans.get(candidate.identity).unwrap_or(Plan::Once(Outcome::Passed));
        if let Plan::Admitted(index) = plan
            && !was_passing
        {
            self.state.slots[index as usize].set_folded_until(last_time);
        }
        plan
    }

    /// Gives a member's fold a point at `time`, at which the member joins or leaves it.
    fn add_point_at(&mut self, index: u32, time: Timestamp) {
        let member = &self.state.members.all[index as usize];
        if !member.flags.is_passing {
            let folds = &mut self.state.folds;
            let fold = folds.resolve_merges(member.fold);
            folds.all[fold as usize].add_point_at(time, &mut folds.grid);
        }
    }
}

/// Whether `point` is a sample that follows the series' last, which was at `last_time`.
fn is_next_sample(point: &Point<'_>, last_time: Timestamp, now: Timestamp) -> bool {
    !point.is_stale() && last_time < point.time && point.time <= now + MAX_AHEAD
}
