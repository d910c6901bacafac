//! Looks for an earlier record of a series that has no plan. The store may have forgotten the
//! series while it was folded, a previous process may have admitted it, or it may have just ended.

use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::{Timestamp, Value};

use super::candidate::Candidate;
use super::ended::{EndedSeries, LastSample};
use super::member::HealthSignal;
use super::outcome::Outcome;
use super::plan::Plan;
use super::slot::{Charge, RestoredSlot, Slot};
use super::state::Budget;

impl Budget {
    /// Looks a candidate up by fingerprint among the folds' members, the slots from a checkpoint
    /// and the recently ended series. `histogram` is the key of the candidate's classic histogram.
    ///
    /// Returns a plan if such a record decides what happens to the candidate's point. Otherwise the
    /// series still needs a slot or a fold, and what is known of its past is added to `candidate`.
    pub(super) fn recognize(
        &mut self,
        candidate: &mut Candidate<'_>,
        histogram: u64,
        store: &Store,
        now: Timestamp,
    ) -> Option<Plan> {
        if self.members.all.is_empty()
            && self.restored_slots.is_empty()
            && self.recently_ended.is_empty()
        {
            return None;
        }
        let point = candidate.point;
        let view = store.view(point.series);
        let fingerprint = self.folds.fingerprints.of(&view);
        if let Some(index) = self.members.find(fingerprint) {
            return Some(self.resume_member(index, candidate.identity, &view));
        }
        if let Some(restored) = self.restored_slots.remove(&fingerprint) {
            return self.recognize_restored(
                candidate,
                restored,
                fingerprint,
                histogram,
                store,
                now,
            );
        }
        let ended = self.recently_ended.get(fingerprint)?;
        if point.time > ended.time && !point.is_stale() {
            candidate.ended = Some(ended);
            return None;
        }
        // An old point or a further stale marker is passed or folded as the ended series was, and
        // does not start the series again.
        let time = ended.time.max(point.time.min(now));
        self.recently_ended.add(fingerprint, EndedSeries { time, ..ended });
        Some(Plan::Once(if ended.was_folded { Outcome::Folded } else { Outcome::Passed }))
    }

    /// Links the member at `index` to its series' new id in the store, and returns the plan.
    fn resume_member(&mut self, index: u32, identity: SeriesId, series: &SeriesView<'_>) -> Plan {
        let member = &mut self.members.all[index as usize];
        member.identity = identity;
        member.stats = self.overflow_stats.add_series(series, &self.config);
        member.health_signal = if self.config.is_protected_health_signal(series) {
            HealthSignal::LastPointFolded
        } else {
            HealthSignal::No
        };
        self.plans.insert(identity, Plan::Folded(index));
        Plan::Folded(index)
    }

    /// Handles the first point, since a restart, of a series that the previous process passed on.
    fn recognize_restored(
        &mut self,
        candidate: &mut Candidate<'_>,
        restored: RestoredSlot,
        fingerprint: u64,
        histogram: u64,
        store: &Store,
        now: Timestamp,
    ) -> Option<Plan> {
        let RestoredSlot { charge, last } = restored;
        let point = candidate.point;
        candidate.ended = Some(EndedSeries { time: last.time, last, was_folded: false });
        if self.folds.collides_with(&store.view(point.series)) {
            // One of this budget's folds is the same series in the backend, and has taken its
            // place there. So the series keeps no slot, and needs no stale marker.
            if let Some(charge) = charge {
                self.refund(charge);
            }
            return None;
        }
        if let Some(charge) = charge {
            let slot = self.resume_slot(candidate, histogram, charge, last, now);
            return Some(Plan::Admitted(self.add_slot(slot, store)));
        }
        if point.is_stale() {
            let ended = EndedSeries { time: point.time.min(now), last, was_folded: false };
            self.recently_ended.add(fingerprint, ended);
            return Some(Plan::Once(Outcome::Passed));
        }
        candidate.is_displaced = true;
        None
    }

    /// Builds a slot from the room that was kept for a series since a restart, and frees any of
    /// that room which the series no longer needs.
    fn resume_slot(
        &mut self,
        candidate: &Candidate<'_>,
        histogram: u64,
        mut charge: Charge,
        last: LastSample,
        now: Timestamp,
    ) -> Slot {
        let cost = candidate.cost() as u32;
        self.refund(Charge { cost: charge.cost.saturating_sub(cost), ..charge });
        let mut point = candidate.point;
        if cost > charge.cost {
            // The histogram has more buckets than it had before the restart. Create its slot with
            // no buckets recorded, so that the extra buckets are counted against the limit when
            // this point passes through the slot.
            point.value = Value::None;
        }
        charge.cost = charge.cost.min(cost);
        let mut slot = Slot::new(&point, candidate.identity, histogram, charge, now);
        slot.last = last;
        slot
    }
}
