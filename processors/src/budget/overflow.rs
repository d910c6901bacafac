//! Handles the series that get no slot, by putting them in folds or else refusing them.

use gpupipe_model::counter::{CounterState, Increase};
use gpupipe_model::store::{SeriesView, Store};
use gpupipe_model::time::{MAX_AHEAD, MILLISECOND};
use gpupipe_model::{Point, Timestamp, Value};

use super::candidate::{Candidate, Candidates};
use super::config::{Config, Overflow};
use super::copies::reading_key;
use super::ended::EndedSeries;
use super::fold::FoldKind;
use super::folds::FoldRequest;
use super::member::{Flags, HealthSignal, Member, max_folding_bytes};
use super::outcome::Outcome;
use super::overflow_stats::StatsId;
use super::plan::{Plan, Refusal};
use super::shed::{Shape, fold_set_key};
use super::slot::LastSample;
use super::state::Budget;
use super::tenant::Pool;
use super::timeline::MAX_BACKLOG;
use crate::value_type::ValueType;

/// The number of series that Prometheus stores for a folded summary: its count and its sum.
const FOLDED_SUMMARY_COST: u32 = 2;

impl Budget {
    /// Folds all of the candidates, or refuses them all, and stores their plans. `reason` is the
    /// limit that kept them from a slot, or [`Outcome::Folded`] if there was room.
    pub(super) fn overflow(
        &mut self,
        candidates: &Candidates<'_>,
        reason: Outcome,
        store: &mut Store,
        now: Timestamp,
    ) {
        // A classic histogram is admitted whole or not at all, so its earlier series lose their
        // slots.
        let histogram_slots: Vec<_> = self.state.histograms.slots(candidates.histogram).collect();
        for index in histogram_slots {
            self.evict_slot(index, store, now);
        }

        let first = candidates.first();
        let stats = match self.plans.get(first.identity) {
            Some(Plan::Refused(refusal)) => refusal.stats,
            _ => {
                let view = store.view(first.point.series);
                self.warnings.no_slot(reason, &view, &self.config);
                self.overflow_stats.add_series(&view, &self.config)
            }
        };
        // After a reload to `drop`, a counter that has room may still be one that cannot leave its fold.
        let is_dropped = self.config.overflow == Overflow::Drop
            && !(reason == Outcome::Folded && first.was_folded());
        let folded =
            if is_dropped { Err(reason) } else { self.join_folds(candidates, stats, store, now) };
        let Err(reason) = folded else { return };
        self.warnings.no_fold(reason, &store.view(first.point.series), &self.config);
        let is_full = is_dropped
            && self.state.quotas.check_room(candidates.tenant, Pool::Regular, 1).is_err();
        for candidate in &candidates.all {
            let is_certain = is_full
                && candidate.ended.is_none()
                && !self.config.protects(&store.view(candidate.point.series));
            if !is_certain {
                self.refused_for_batch.push(candidate.identity);
            }
            let refusal = Refusal { epoch: self.state.quotas.epoch, reason, stats };
            self.plans.insert(candidate.identity, Plan::Refused(refusal));
        }
    }

    /// Ends the refusals that held only for the batch that has just been processed.
    pub(super) fn end_batch_refusals(&mut self) {
        for identity in self.refused_for_batch.drain(..) {
            if let Some(Plan::Refused(refusal)) = self.plans.get_mut(identity) {
                refusal.epoch = refusal.epoch.wrapping_sub(1);
            }
        }
    }

    /// Takes a point of the member at `index`, and returns what became of the point.
    #[inline]
    pub(super) fn fold_member_point(
        &mut self,
        index: u32,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Outcome {
        let Member { stats, flags, .. } = self.state.members.all[index as usize];
        self.overflow_stats.count_point(stats);
        let outcome = self.state.fold_point(index, point, store, now);
        match (self.config.is_report_only(), flags.is_passing) {
            (true, false) => Outcome::FoldedUnderReport,
            (false, true) => Outcome::Passed,
            _ => outcome,
        }
    }

    /// Makes every candidate a member of a fold. On an error, none of them becomes a member.
    fn join_folds(
        &mut self,
        candidates: &Candidates<'_>,
        stats: StatsId,
        store: &mut Store,
        now: Timestamp,
    ) -> Result<(), Outcome> {
        let bytes = Member::MIN_BYTES * candidates.all.len();
        if !self.state.quotas.has_memory(candidates.tenant, bytes, max_folding_bytes(store)) {
            return Err(Outcome::StoreFull);
        }
        if candidates.all.iter().any(|candidate| candidate.point.time > now + MAX_AHEAD) {
            return Err(Outcome::TooFarAhead);
        }
        let folds = self.find_folds(candidates, store, now)?;
        for (candidate, fold) in candidates.all.iter().zip(folds) {
            let view = store.view(candidate.point.series);
            let source = self.state.source_of(&view, store);
            let index = self.state.add_member(Member {
                fingerprint: self.state.folds.fingerprints.of(&view),
                identity: candidate.identity,
                histogram: candidates.histogram,
                counter: initial_counter(candidate, view.metric.kind.is_delta()),
                baseline: LastSample::NONE,
                reading: reading_key(&view, self.state.folds.fingerprints),
                seen_at: self.state.sources.clock.at(now),
                gaps: [0; 2],
                source,
                fold,
                stats,
                flags: initial_flags(candidate, &view, &self.config),
            });
            self.plans.insert(candidate.identity, Plan::Folded(index));
        }
        Ok(())
    }

    /// Finds or creates a fold for each candidate, and returns the folds' indexes in order.
    fn find_folds(
        &mut self,
        candidates: &Candidates<'_>,
        store: &mut Store,
        now: Timestamp,
    ) -> Result<Vec<u32>, Outcome> {
        let mut requests = Vec::with_capacity(candidates.all.len());
        for candidate in &candidates.all {
            // A new fold begins with its first member. After an outage it begins where the slowest
            // source is, whose backlog may bring earlier members.
            let mut after = candidate.point.time.min(now).whole_millis() - MILLISECOND;
            if self.state.outage_end.is_some() {
                after = after.min(self.state.sources_reached);
            }
            let after = after.max(candidate.fold_from).max(now - MAX_BACKLOG);
            let request = fold_request(&candidate.point, after, &self.config, store);
            requests.push(request.ok_or(Outcome::Unfoldable)?);
        }
        let view = store.view(candidates.first().point.series);
        let shape = Shape::of(view.metric);
        let key =
            fold_set_key(view.metric, self.config.tenant_of(&view), self.state.folds.fingerprints);
        let set = self.state.folds.find_or_create_set(
            key,
            candidates.tenant,
            0,
            shape,
            &mut self.state.quotas,
        );
        let folds = if self.state.folds.sets[set as usize].shape == shape {
            self.state.folds.place(set, &requests, &mut self.state.quotas, store, now)
        } else {
            Err(Outcome::Unfoldable)
        };
        self.state.folds.remove_set_if_empty(set, &mut self.state.quotas);
        self.remove_colliding_slots(store);
        folds
    }
}

/// Describes the fold that the series of `point` needs. `None` if the series cannot be folded,
/// because it is a quantile, or an OTLP histogram or summary whose point is unusable.
fn fold_request(
    point: &Point<'_>,
    begins_after: Timestamp,
    config: &Config,
    store: &Store,
) -> Option<FoldRequest> {
    let view = store.view(point.series);
    let configured_method = config.configured_method(&view);
    let initial_total = match ValueType::of_series(&view) {
        ValueType::Quantile if configured_method.is_none() => return None,
        ValueType::Histogram | ValueType::Summary => Increase::of(point)?.zero(),
        _ => Increase::default(),
    };
    let cost = match point.value {
        Value::Summary(_) => FOLDED_SUMMARY_COST,
        _ => point.prometheus_series() as u32,
    };
    Some(FoldRequest { series: point.series, cost, configured_method, begins_after, initial_total })
}

/// The counter state with which a series starts being folded. A series that ended recently goes on
/// from its last sample: a counter that was at 100 and comes back at 120 adds 20 to its fold.
fn initial_counter(candidate: &Candidate<'_>, is_delta: bool) -> CounterState {
    let Some(EndedSeries { counter, .. }) = &candidate.ended else {
        return CounterState::default();
    };
    let has_value = candidate.point.number().is_some() || counter.heap_bytes() > 0;
    if counter.time().0 > 0 && (has_value || is_delta) {
        counter.clone()
    } else {
        CounterState::seen_before()
    }
}

fn initial_flags(candidate: &Candidate<'_>, series: &SeriesView<'_>, config: &Config) -> Flags {
    let health_signal = if !config.is_protected_health_signal(series) {
        HealthSignal::No
    } else if candidate.is_new_to_backend() {
        HealthSignal::LastPointFolded
    } else {
        HealthSignal::LastPointSent
    };
    let kind = FoldKind::of(series.metric);
    let is_returning_counter = candidate.was_folded() && kind == FoldKind::Cumulative;
    let is_passing = config.is_report_only() && !is_returning_counter;
    let ended = candidate.ended.as_ref();
    Flags {
        is_delta: kind == FoldKind::Delta,
        health_signal,
        has_passed: is_passing || ended.is_some_and(|ended| ended.has_passed),
        is_passing,
        is_resumed: ended.is_some(),
        needs_review: is_returning_counter && ended.is_some_and(|ended| ended.needs_review),
        ..Flags::default()
    }
}
