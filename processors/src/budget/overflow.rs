//! Handles the series that get no slot, by putting them in folds or else refusing them.

use gpupipe_model::counter::{CounterState, Increase};
use gpupipe_model::store::{SeriesView, Store};
use gpupipe_model::time::{MAX_AHEAD, MILLISECOND};
use gpupipe_model::{Point, Timestamp, Value};

use super::candidate::{Candidate, Candidates};
use super::config::{Config, Overflow};
use super::folds::FoldRequest;
use super::member::{HealthSignal, Member, max_folding_bytes};
use super::outcome::Outcome;
use super::overflow_stats::StatsId;
use super::plan::Plan;
use super::shed::{Shape, fold_set_key};
use super::state::Budget;
use crate::value_type::{MergeMethod, ValueType};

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
        let histogram_slots: Vec<_> = self.histograms.slots(candidates.histogram).collect();
        for index in histogram_slots {
            self.evict_slot(index, store, now);
        }
        for candidate in &candidates.all {
            if candidate.is_displaced {
                self.inserted.push(displacement_marker(candidate, now));
            }
        }

        let first = candidates.first();
        let stats = match self.plans.get(first.identity) {
            Some(Plan::Refused { stats, .. }) => stats,
            _ => {
                let view = store.view(first.point.series);
                self.warnings.no_slot(reason, &view, &self.config);
                self.overflow_stats.add_series(&view, &self.config)
            }
        };
        let folded = match self.config.overflow {
            Overflow::Drop => Err(reason),
            Overflow::Fold | Overflow::Report => self.join_folds(candidates, stats, store, now),
        };
        if let Err(reason) = folded {
            self.warnings.no_fold(reason, &store.view(first.point.series), &self.config);
            let plan = Plan::Refused { epoch: self.quotas.epoch, reason, stats };
            for candidate in &candidates.all {
                self.plans.insert(candidate.identity, plan);
            }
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
        if !self.quotas.has_memory(candidates.tenant, bytes, max_folding_bytes(store)) {
            return Err(Outcome::StoreFull);
        }
        if candidates.all.iter().any(|candidate| candidate.point.time > now + MAX_AHEAD) {
            return Err(Outcome::TooFarAhead);
        }
        let folds = self.find_folds(candidates, store, now)?;
        for (candidate, fold) in candidates.all.iter().zip(folds) {
            let view = store.view(candidate.point.series);
            let index = self.add_member(Member {
                fingerprint: self.folds.fingerprints.of(&view),
                identity: candidate.identity,
                histogram: candidates.histogram,
                counter: initial_counter(candidate),
                seen_at: now,
                fold,
                stats,
                is_delta: view.metric.kind.is_delta(),
                health_signal: initial_health_signal(candidate, &view, &self.config),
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
            let request = fold_request(&candidate.point, &self.config, store);
            requests.push(request.ok_or(Outcome::Unfoldable)?);
        }
        let view = store.view(candidates.first().point.series);
        let shape = Shape::of(view.metric);
        let key = fold_set_key(view.metric, self.config.tenant_of(&view), self.folds.fingerprints);
        let set = self.folds.find_or_create_set(key, candidates.tenant, 0, shape, &mut self.quotas);
        let folds = if self.folds.sets[set as usize].shape == shape {
            self.folds.place(set, &requests, &mut self.quotas, store, now)
        } else {
            Err(Outcome::Unfoldable)
        };
        self.folds.remove_set_if_empty(set, &mut self.quotas);
        self.remove_colliding_slots();
        folds
    }
}

/// The stale marker for a series that lost its slot at a restart. The marker is just before the
/// series' current point, but after the last sample that the backend has.
fn displacement_marker<'a>(candidate: &Candidate<'a>, now: Timestamp) -> Point<'a> {
    let point = candidate.point;
    let last_sent = candidate.ended.map_or(Timestamp(0), |ended| ended.last.time);
    let time = (point.time.min(now) - MILLISECOND).max(last_sent + MILLISECOND);
    // Copy the point's value into the stale marker. For a histogram the value lists the buckets,
    // and each bucket is a series in the backend that must be ended.
    Point { value: point.value, ..Point::stale(point.series, time) }
}

/// Describes the fold that the series of `point` needs. `None` if the series cannot be folded,
/// because it is a quantile, or an OTLP histogram or summary whose point is unusable.
fn fold_request(point: &Point<'_>, config: &Config, store: &Store) -> Option<FoldRequest> {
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
    Some(FoldRequest {
        series: point.series,
        cost,
        method: configured_method.unwrap_or_else(|| MergeMethod::of(&view.metric.name)),
        is_forced_gauge: configured_method.is_some(),
        initial_total,
    })
}

/// The counter state with which a series starts being folded. A series that ended recently goes on
/// from its last sample: a counter that was at 100 and comes back at 120 adds 20 to its fold.
fn initial_counter(candidate: &Candidate<'_>) -> CounterState {
    let Some(ended) = candidate.ended else { return CounterState::default() };
    if candidate.point.number().is_some() && ended.last.time.0 > 0 {
        CounterState::at(ended.last.time, ended.last.value)
    } else {
        CounterState::seen_before()
    }
}

fn initial_health_signal(
    candidate: &Candidate<'_>,
    series: &SeriesView<'_>,
    config: &Config,
) -> HealthSignal {
    if !config.is_protected_health_signal(series) {
        HealthSignal::No
    } else if candidate.is_new_to_backend() {
        HealthSignal::LastPointFolded
    } else {
        HealthSignal::LastPointSent
    }
}
