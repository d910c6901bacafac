//! Looks for an earlier record of a series that has no plan. The store may have forgotten the
//! series while it was folded, a checkpoint may have a slot for it, or it may have just ended.

use gpupipe_model::Timestamp;
use gpupipe_model::store::Store;

use super::candidate::Candidate;
use super::ended::EndedSeries;
use super::outcome::Outcome;
use super::plan::Plan;
use super::slot::{Charge, ImportedSlot};
use super::state::Budget;
use super::tenant::Pool;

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
        let state = &mut self.state;
        if state.members.all.is_empty()
            && state.imported_slots.is_empty()
            && state.recently_ended.is_empty()
        {
            return None;
        }
        let point = candidate.point;
        let view = store.view(point.series);
        let fingerprint = state.folds.fingerprints.of(&view);
        if let Some(index) = state.members.find(fingerprint) {
            let member = &mut state.members.all[index as usize];
            member.identity = candidate.identity;
            member.stats = self.overflow_stats.add_series(&view, &self.config);
            self.plans.insert(candidate.identity, Plan::Folded(index));
            return Some(Plan::Folded(index));
        }
        if let Some(imported) = state.imported_slots.swap_remove(&fingerprint) {
            return self.resume_slot(candidate, imported, histogram, store, now);
        }
        let mut ended = state.recently_ended.get(fingerprint)?.clone();
        if point.time > ended.time && !point.is_stale() {
            candidate.ended = Some(ended);
            return None;
        }
        // An old point or a further stale marker is passed or folded as the ended series was, and
        // does not start the series again.
        let outcome = if ended.was_folded { self.folded_outcome() } else { Outcome::Passed };
        ended.time = ended.time.max(point.time.min(now));
        self.state.recently_ended.add(fingerprint, ended, store);
        Some(Plan::Once(outcome))
    }

    /// Gives a series the slot that it has in a checkpoint. If the room that was kept for it is not
    /// what it needs, the slot is displaced.
    fn resume_slot(
        &mut self,
        candidate: &mut Candidate<'_>,
        imported: ImportedSlot,
        histogram: u64,
        store: &Store,
        now: Timestamp,
    ) -> Option<Plan> {
        let view = store.view(candidate.point.series);
        if let Some(charge) = imported.charge {
            self.state.quotas.refund_charge(charge);
        }
        if self.state.folds.collides_with(&view) {
            // One of this budget's folds is the same series in the backend, and has taken its
            // place there. So the series keeps no slot, and needs no stale marker.
            candidate.ended = Some(EndedSeries::passed(imported.last.time, imported.last));
            return None;
        }
        let cost = candidate.cost() as u32;
        let pool = imported.charge.filter(|charge| charge.cost >= cost).map(|charge| charge.pool);
        let tenant = self.state.quotas.find_or_add_tenant(self.config.tenant_of(&view), now);
        let charge = Charge { tenant, pool: pool.unwrap_or(Pool::Displaced), cost };
        self.state.quotas.charge(tenant, charge.pool, cost.into());
        let index = self.add_slot(candidate, histogram, charge, store, now);
        self.state.slots[index as usize].last = imported.last;
        Some(Plan::Admitted(index))
    }
}
