//! Decides whether a series that the budget has not yet placed gets a slot, which is the right to
//! pass unchanged.

use ahash::{HashMap, HashSet};
use gpupipe_gpu::catalogue::is_alarm;
use gpupipe_model::store::{SeriesView, Store};
use gpupipe_model::{Batch, Point, Timestamp};
use smallvec::smallvec;

use super::candidate::{Candidate, Candidates, Incoming};
use super::classic_histograms::{NO_HISTOGRAM, histogram_key, histogram_name};
use super::outcome::Outcome;
use super::plan::Plan;
use super::slot::{Charge, LastSample};
use super::state::Budget;
use super::tenant::Pool;
use crate::value_type::ValueType;

/// The room that some series need, counted in series as Prometheus stores them.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// The number of live series that would be added.
    pub live: u64,
    /// The number of added series that are new to the backend, and so count against
    /// `max_new_per_hour`.
    pub new: u64,
}

impl Demand {
    fn of(candidates: &Candidates<'_>) -> Self {
        let mut demand = Self { live: 0, new: 0 };
        for candidate in &candidates.all {
            demand.live += candidate.cost();
            if candidate.is_new_to_backend() {
                demand.new += candidate.cost();
            }
        }
        demand
    }
}

impl Budget {
    /// Makes the plan for the series in `row`, and for the other series of its classic histogram.
    ///
    /// `outgrown` is set for a series that has just lost its slot, and names the limit that it
    /// outgrew. Such a series is not offered another slot.
    #[cold]
    pub(super) fn plan_series(
        &mut self,
        row: usize,
        outgrown: Option<Outcome>,
        incoming: &mut Incoming<'_>,
        store: &mut Store,
    ) -> Plan {
        let Incoming { batch, now, .. } = *incoming;
        let point = batch.get(row);
        let histogram = histogram_key(&store.view(point.series), self.state.folds.fingerprints);
        let mut first = Candidate::new(point, self.identities.of(point.series, store));
        if let Some(plan) = self.recognize(&mut first, histogram, store, now) {
            return plan;
        }
        let tenant_name = self.config.tenant_of(&store.view(point.series));
        let tenant = self.state.quotas.find_or_add_tenant(tenant_name, now);
        let plan = if point.is_stale() {
            Plan::Once(self.admit_unknown_marker(&point, tenant, store, now))
        } else {
            let mut candidates = Candidates { all: smallvec![first], tenant, histogram };
            for other_row in self.other_histogram_rows(row, histogram, incoming, store) {
                let point = batch.get(other_row);
                let mut other = Candidate::new(point, self.identities.of(point.series, store));
                if self.recognize(&mut other, histogram, store, now).is_none() {
                    candidates.all.push(other);
                }
            }
            let admitted = match outgrown {
                Some(limit) => Err(limit),
                None => self.find_slot_pool(&candidates, store, now),
            };
            match admitted {
                Ok(pool) => self.give_slots(&candidates, pool, store, now),
                Err(reason) => self.overflow(&candidates, reason, store, now),
            }
            self.plans.get(candidates.first().identity).unwrap_or(Plan::Once(Outcome::StoreFull))
        };
        self.state.quotas.remove_if_unused(tenant);
        plan
    }

    /// Decides on the stale marker of a series that the budget has never seen.
    ///
    /// An earlier process may have sent the series, so the marker should pass. But if not, the
    /// marker creates a series in the backend. So it needs room, and counts as a new series.
    fn admit_unknown_marker(
        &mut self,
        marker: &Point<'_>,
        tenant: u32,
        store: &Store,
        now: Timestamp,
    ) -> Outcome {
        let cost = marker.prometheus_series() as u64;
        let may_use_reserve = self.config.protects(&store.view(marker.series));
        match self.find_pool(tenant, may_use_reserve, Demand { live: cost, new: cost }, now) {
            Ok(pool) => {
                self.state.quotas.charge_churn(tenant, pool, cost, now);
                Outcome::Passed
            }
            Err(limit) => limit,
        }
    }

    /// Finds the other series of a classic histogram that are neither admitted nor folded yet, and
    /// returns the row after `row` at which each first appears in the batch.
    fn other_histogram_rows(
        &mut self,
        row: usize,
        histogram: u64,
        incoming: &mut Incoming<'_>,
        store: &mut Store,
    ) -> Vec<usize> {
        if histogram == NO_HISTOGRAM {
            return Vec::new();
        }
        let batch = incoming.batch;
        let index =
            incoming.histogram_rows.get_or_insert_with(|| self.index_unplaced(batch, row, store));
        let mut rows = index.remove(&histogram).unwrap_or_default();
        rows.retain(|&other| other > row);
        rows
    }

    /// Finds the first row, from `first_row` on, of each series that has no slot or fold, and
    /// groups those rows by histogram key. Stale markers are skipped.
    fn index_unplaced(
        &mut self,
        batch: &Batch,
        first_row: usize,
        store: &mut Store,
    ) -> HashMap<u64, Vec<usize>> {
        let mut rows: HashMap<u64, Vec<usize>> = HashMap::default();
        let mut seen = HashSet::default();
        for (row, point) in batch.iter().enumerate().skip(first_row) {
            if point.is_stale() {
                continue;
            }
            let identity = self.identities.of(point.series, store);
            let plan = self.valid_plan(identity, false);
            let is_placed = matches!(plan, Some(Plan::Admitted(_) | Plan::Folded(_)));
            if !is_placed && seen.insert(identity) {
                let histogram =
                    histogram_key(&store.view(point.series), self.state.folds.fingerprints);
                rows.entry(histogram).or_default().push(row);
            }
        }
        rows
    }

    /// The pool in which every candidate can have a slot. The error is the limit that keeps them out,
    /// or [`Outcome::Folded`] if there is room but they belong in a fold.
    pub(super) fn find_slot_pool(
        &mut self,
        candidates: &Candidates<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Result<Pool, Outcome> {
        let demand = Demand::of(candidates);
        let view = store.view(candidates.first().point.series);
        let pool = self.choose_pool(candidates, &view, demand, now)?;
        if pool == Pool::Regular && !store.has_room() {
            return Err(Outcome::StoreFull);
        }
        if self.belongs_in_fold(candidates, pool, store) {
            return Err(Outcome::Folded);
        }
        Ok(pool)
    }

    /// Gives every candidate a slot in `pool`.
    pub(super) fn give_slots(
        &mut self,
        candidates: &Candidates<'_>,
        pool: Pool,
        store: &Store,
        now: Timestamp,
    ) {
        let Candidates { tenant, histogram, .. } = *candidates;
        let demand = Demand::of(candidates);
        self.state.quotas.charge(tenant, pool, demand.live);
        self.state.quotas.charge_churn(tenant, pool, demand.new, now);
        for candidate in &candidates.all {
            if let Some(ended) = &candidate.ended
                && ended.was_folded
                && !store.view(candidate.point.series).metric.kind.is_delta()
            {
                self.insert_baseline(&candidate.point, LastSample::of(&ended.counter), store);
            }
            let charge = Charge { tenant, pool, cost: candidate.cost() as u32 };
            self.add_slot(candidate, histogram, charge, store, now);
        }
    }

    /// The pool that has room for the candidates, or else the limit that keeps them out. `series`
    /// is the first candidate's. For a classic histogram, also records how many series it now has.
    fn choose_pool(
        &mut self,
        candidates: &Candidates<'_>,
        series: &SeriesView<'_>,
        demand: Demand,
        now: Timestamp,
    ) -> Result<Pool, Outcome> {
        let Candidates { tenant, histogram, .. } = *candidates;
        // The reserve for health signals is extra room on top of the limits. If some of this
        // classic histogram's series are admitted already, the rest may use that reserve only if
        // those did.
        let may_use_reserve = match self.state.histograms.slots(histogram).next() {
            Some(slot) => self.state.slots[slot as usize].charge.pool == Pool::Health,
            None => self.config.protects(series),
        };

        // A classic histogram's series may arrive in several requests. Its first series are
        // admitted only if there is also room for those that are expected to follow.
        let already_admitted = self.state.histograms.slots(histogram).len() as u64;
        let name_key = histogram_name(series).map(|name| {
            self.state.folds.fingerprints.of_words([self.config.tenant_of(series), name])
        });
        let yet_to_come = match name_key {
            Some(key) if already_admitted == 0 => {
                let folded = self.state.histograms.folded_series(histogram);
                self.state.histograms.expected_size(key).max(folded).saturating_sub(demand.live)
            }
            _ => 0,
        };
        let expected = Demand { live: demand.live + yet_to_come, new: demand.new + yet_to_come };

        let mut pool = self.find_pool(tenant, may_use_reserve, expected, now);
        if pool.is_err()
            && self.shows_fault(candidates.first(), series)
            && self.state.quotas.check_room(tenant, Pool::Alarm, demand.live).is_ok()
        {
            pool = Ok(Pool::Alarm);
        }
        if let Some(key) = name_key
            && (already_admitted > 0 || pool.is_ok())
        {
            self.state.histograms.record_size(key, already_admitted + demand.live);
        }
        pool
    }

    /// The pool in which `demand` fits: the health reserve if it may be used, and otherwise the
    /// regular pool. The error names the limit that is in the way.
    pub(super) fn find_pool(
        &mut self,
        tenant: u32,
        may_use_reserve: bool,
        demand: Demand,
        now: Timestamp,
    ) -> Result<Pool, Outcome> {
        if may_use_reserve
            && self.state.quotas.check_room(tenant, Pool::Health, demand.live).is_ok()
        {
            return Ok(Pool::Health);
        }
        self.state.quotas.check_room(tenant, Pool::Regular, demand.live)?;
        self.state.quotas.check_churn(tenant, Pool::Regular, demand.new, now)?;
        Ok(Pool::Regular)
    }

    /// Whether a candidate is a protected health signal whose value shows a fault, such as an XID.
    fn shows_fault(&self, candidate: &Candidate<'_>, series: &SeriesView<'_>) -> bool {
        self.config.is_protected_health_signal(series)
            && candidate.point.number().is_some_and(|value| is_alarm(&series.metric.name, value))
    }

    /// Whether the candidates must be folded, although there is room for them in `pool`.
    fn belongs_in_fold(&self, candidates: &Candidates<'_>, pool: Pool, store: &Store) -> bool {
        // A counter that was folded, ended and has come back may have increased in the gap. Only
        // its fold can show that increase, so it is folded again. A health signal that fits in the
        // health reserve is admitted instead, to keep its labels.
        let metric = store.view(candidates.first().point.series).metric;
        let is_returning_counter = pool == Pool::Regular
            && candidates.all.iter().any(Candidate::was_folded)
            && ValueType::of(metric).sums_increases();
        let collides_with_fold = |candidate: &Candidate<'_>| {
            self.state.folds.collides_with(&store.view(candidate.point.series))
        };
        is_returning_counter
            || self.state.histograms.is_folded(candidates.histogram)
            || candidates.all.iter().any(collides_with_fold)
    }
}
