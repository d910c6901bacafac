//! What the engine calls on the `budget` processor: for each batch and tick, and to keep its state.

use std::any::Any;
use std::time::Duration;

use gpupipe_model::state::{StateError, StateReader, StateWriter};
use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::ConfigError;

use super::candidate::Incoming;
use super::config::Config;
use super::explain::explain;
use super::outcome::Outcome;
use super::plan::Plan;
use super::state::{Budget, Timer};
use crate::value_type::MergeMethod;

/// The longest time between searches for expired slots. With an `expire_after` under 200 s, the
/// search runs every twentieth of `expire_after`.
const MAX_EXPIRY_INTERVAL: Duration = Duration::from_secs(10);
/// How long a classic histogram that has outgrown its limit and lost its slots still counts against
/// that limit. The delay keeps other series of the same scrape from taking the room.
const REFUND_DELAY: Duration = Duration::from_secs(10);
/// The shortest pause after which the folds wait for every source's backlog.
const MIN_OUTAGE: Duration = Duration::from_secs(5);
/// How often the budget updates its metrics for each tenant.
const METRICS_INTERVAL: Duration = Duration::from_secs(1);

impl component::Config<dyn Processor> for Config {
    fn build(mut self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        self.prepare(context)?;
        Ok(Box::new(Budget::new(self, &context.meter)))
    }
}

impl Budget {
    /// Runs before each batch and tick. It starts the clocks, notices the end of an outage, tells the
    /// store the budget's memory, and follows changed metric types.
    fn catch_up(&mut self, store: &mut Store, now: Timestamp) {
        let state = &mut self.state;
        if state.started_at.is_none() {
            let served = state.sources.clock.at(now);
            state.started_at = Some(served);
            state.recently_ended.start(now, served);
        }
        let paused_for = std::mem::take(&mut state.paused_for);
        if paused_for >= MIN_OUTAGE.max(self.config.fold_interval.0) {
            state.outage_end = Some(now);
            state.follow_backlog(now);
        }
        state.folds.grid.max_bytes = store.max_bytes() / 8;
        if self.metric_revisions != Some(store.metrics.revisions()) {
            self.metric_revisions = Some(store.metrics.revisions());
            state.update_fold_kinds(store);
        }
        self.reserve_memory(self.state.bytes(), store);
    }

    /// Sets how much of the store's memory limit the budget takes for itself.
    fn reserve_memory(&mut self, bytes: usize, store: &mut Store) {
        store.reserve(self.reserved_bytes, bytes);
        self.reserved_bytes = bytes;
    }

    /// Removes the points that did not pass from `batch`, and adds the points that are to be
    /// inserted, each before the row that caused it.
    fn rewrite_batch(&self, batch: &mut Batch, all_passed: bool) {
        let is_report_only = self.config.is_report_only();
        if self.inserted.is_empty() {
            if !all_passed {
                let mut outcomes = self.outcomes.iter();
                batch.retain(|_| {
                    outcomes.next().is_some_and(|outcome| outcome.goes_out(is_report_only))
                });
            }
            return;
        }
        let mut rewritten = Batch::default();
        let mut next_inserted = 0;
        for (row, point) in batch.iter().enumerate() {
            while self.inserted_before.get(next_inserted) == Some(&row) {
                rewritten.push(self.inserted.get(next_inserted));
                next_inserted += 1;
            }
            if self.outcomes[row].goes_out(is_report_only) {
                rewritten.push(point);
            }
        }
        rewritten.set_whole(batch.is_whole());
        *batch = rewritten;
        self.metrics.produced.add(self.inserted.len() as u64);
    }

    /// Frees the room of whatever has expired: silent series, slots from a checkpoint whose series
    /// never came back, evicted histograms, idle tenants and unused sources.
    fn expire(&mut self, out: &mut Batch, store: &Store, now: Timestamp) {
        let (served, expire_after) = (self.state.sources.clock.at(now), self.config.expire_after.0);
        self.state.recently_ended.advance_to(now, served);
        self.expire_slots(out, store, now);
        self.state.expire_members(expire_after, store, now);
        if self.state.started_at.is_some_and(|start| served.since(start) >= expire_after) {
            let imported = std::mem::take(&mut self.state.imported_slots);
            for charge in imported.into_values().filter_map(|slot| slot.charge) {
                self.state.quotas.refund_charge(charge);
            }
        }
        for delayed in std::mem::take(&mut self.state.delayed_refunds) {
            if now.since(delayed.evicted_at) >= REFUND_DELAY {
                self.state.quotas.refund_charge(delayed.charge);
            } else {
                self.state.delayed_refunds.push(delayed);
            }
        }
        self.state
            .upstream_folds
            .retain(|_, identity| matches!(self.plans.get(*identity), Some(Plan::Admitted(_))));
        self.state.quotas.sweep(now);
        self.state.sources.sweep(|keep| {
            for (_, slot) in self.state.slots.iter() {
                keep(slot.source);
            }
            for (_, member) in self.state.members.all.iter() {
                keep(member.source);
            }
        });
    }

    fn publish_metrics(&mut self, now: Timestamp) {
        let skipped_steps = std::mem::take(&mut self.state.folds.grid.skipped_steps);
        if skipped_steps > 0 {
            self.metrics.skipped_points.add(skipped_steps);
            self.warnings.points_skipped();
        }
        self.metrics.set_live_series(&self.state.quotas);
        self.metrics.publish_tenants(&mut self.state.quotas, now);
        self.overflow_stats.expire(now);
        self.metrics.publish_overflow(&self.overflow_stats, &self.config);
    }
}

impl Processor for Budget {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        let mut incoming = Incoming { batch, now, histogram_rows: None };
        let mut counts = [0; Outcome::ALL.len()];
        self.outcomes.clear();
        for row in 0..batch.len() {
            let outcome = self.route_point(row, &mut incoming, store);
            counts[outcome as usize] += 1;
            self.outcomes.push(outcome);
            self.inserted_before.resize(self.inserted.len(), row);
        }
        self.end_batch_refusals();
        let all_passed = counts[Outcome::Passed as usize] == batch.len() as u64;
        self.rewrite_batch(batch, all_passed);
        self.inserted.clear();
        self.inserted_before.clear();
        self.metrics.count_points(counts);
        self.metrics.set_live_series(&self.state.quotas);
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        let expiry_interval = (self.config.expire_after.0 / 20).min(MAX_EXPIRY_INTERVAL);
        if self.state.expiry_timer.is_due(expiry_interval, now) {
            self.expire(out, store, now);
        }
        // Closing steps visits every member, so a budget with a million retries once a second.
        let state = &mut self.state;
        let retry_interval = Duration::from_micros(state.members.all.len() as u64);
        if state.fold_timer.is_due(self.config.fold_interval.0, now)
            || (state.is_waiting && state.retry_timer.is_due(retry_interval, now))
        {
            state.close_steps(store, out, now);
        }
        self.metrics.set_live_series(&self.state.quotas);
        if self.metrics_timer.is_due(METRICS_INTERVAL, now) {
            self.publish_metrics(now);
        }
    }

    fn pause(&mut self, duration: Duration) {
        self.state.sources.clock.pause(duration);
        self.state.paused_for = self.state.paused_for.saturating_add(duration);
    }

    fn suspend(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        self.state.close_early(store, out, now);
        self.publish_metrics(now);
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        self.state.close_all(store, out, now);
        self.publish_metrics(now);
        self.reserve_memory(0, store);
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for (_, slot) in self.state.slots.iter() {
            keep(slot.identity);
            keep(slot.series);
        }
        for (_, fold) in self.state.folds.all.iter() {
            keep(fold.series);
        }
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        explain(&series, &self.config)
    }

    fn delay(&self) -> Duration {
        self.config.fold_interval.0
    }

    fn has_state(&self) -> bool {
        true
    }

    fn save(&self, state: &mut StateWriter) -> Result<(), StateError> {
        state.write(&self.state)
    }

    fn load(&mut self, state: &mut StateReader<'_>, store: &mut Store) -> Result<(), StateError> {
        self.state = state.read()?;
        self.state.set_config(&self.config);
        self.state.members.index();
        for (index, slot) in self.state.slots.iter_mut() {
            slot.identity = self.identities.of(slot.series, store);
            self.plans.insert(slot.identity, Plan::Admitted(index as u32));
        }
        for (_, fold) in self.state.folds.all.iter_mut() {
            let name = &store.view(fold.series).metric.name;
            fold.method = fold.configured_method.unwrap_or_else(|| MergeMethod::of(name));
        }
        self.metrics.set_live_series(&self.state.quotas);
        self.reserve_memory(self.state.bytes(), store);
        Ok(())
    }

    fn import_checkpoint(
        &mut self,
        payload: &[u8],
        store: &mut Store,
        now: Timestamp,
    ) -> Result<(), StateError> {
        self.state.import_checkpoint(payload, &self.config, store, now)?;
        self.catch_up(store, now);
        self.metrics.set_live_series(&self.state.quotas);
        Ok(())
    }

    fn inherit(&mut self, old: &mut dyn Any, _: &mut Batch, store: &mut Store, now: Timestamp) {
        let Some(old) = old.downcast_mut::<Self>() else { return };
        self.state = std::mem::take(&mut old.state);
        self.identities = std::mem::take(&mut old.identities);
        self.plans = std::mem::take(&mut old.plans);
        self.overflow_stats = std::mem::take(&mut old.overflow_stats);
        self.reserved_bytes = std::mem::take(&mut old.reserved_bytes);
        self.state.reconfigure(&old.config, &self.config, store, now);
        self.state.fold_timer = Timer::default();
        self.metrics.set_live_series(&self.state.quotas);
    }
}
