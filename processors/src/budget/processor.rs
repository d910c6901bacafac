//! What the engine calls on the `budget` processor: for each batch, each tick, and shutdown.

use std::time::Duration;

use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::{self, Context, Processor, Stateful};
use gpupipe_pipeline::config::ConfigError;

use super::candidate::Incoming;
use super::config::Config;
use super::explain::explain;
use super::fold::Fold;
use super::outcome::Outcome;
use super::plan::Plan;
use super::state::Budget;

/// The longest time between searches for expired slots. With an `expire_after` under 200 s, the
/// search runs every twentieth of `expire_after`.
const MAX_EXPIRY_INTERVAL: Duration = Duration::from_secs(10);
/// How long a classic histogram that has outgrown its limit and lost its slots still counts against
/// that limit. The delay keeps other series of the same scrape from taking the room.
const REFUND_DELAY: Duration = Duration::from_secs(10);
/// How often the budget updates its metrics for each tenant.
const METRICS_INTERVAL: Duration = Duration::from_secs(1);

impl component::Config<dyn Processor> for Config {
    fn build(mut self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        self.prepare(context)?;
        Ok(Box::new(Budget::new(self, &context.meter)))
    }
}

impl Budget {
    /// Runs before each batch and tick. The first call starts the clocks and restores any
    /// checkpoint. Every call tells the store the budget's memory, and follows changed metric
    /// types.
    fn catch_up(&mut self, store: &mut Store, now: Timestamp) {
        if self.watched_since.is_none() {
            self.watched_since = Some(now);
            self.started_at = now;
            self.folds_sent_at = now;
            // Call the timer once and ignore the answer, so that it is not due again until the next
            // `fold_interval` begins. The folds send their first points then.
            self.fold_timer.is_due(self.config.fold_interval.0, now);
            self.recently_ended.advance_to(now);
            if let Some(checkpoint) = self.handover.take() {
                self.restore(checkpoint, store, now);
            }
        }
        let bytes = self.quotas.bytes() + self.folds.all.len() * 2 * size_of::<Fold>();
        self.reserve_memory(bytes, store);
        if self.metric_revisions != store.metrics.revisions() {
            self.metric_revisions = store.metrics.revisions();
            self.update_fold_kinds(store);
        }
    }

    /// Sets how much of the store's memory limit the budget takes for itself.
    fn reserve_memory(&mut self, bytes: usize, store: &mut Store) {
        store.reserve(self.reserved_bytes, bytes);
        self.reserved_bytes = bytes;
    }

    /// Removes the points that did not pass from `batch`, and adds the points that are to be
    /// inserted, each before the row that caused it.
    fn rewrite_batch(&self, batch: &mut Batch, all_passed: bool) {
        if self.inserted.is_empty() {
            if !all_passed {
                let mut outcomes = self.outcomes.iter();
                batch.retain(|_| outcomes.next() == Some(&Outcome::Passed));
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
            if self.outcomes[row] == Outcome::Passed {
                rewritten.push(point);
            }
        }
        rewritten.set_whole(batch.is_whole());
        *batch = rewritten;
        self.metrics.produced.add(self.inserted.len() as u64);
    }

    /// Frees the room of whatever has expired: silent series, slots from a checkpoint whose series
    /// never came back, evicted histograms, and idle tenants.
    fn expire(&mut self, out: &mut Batch, store: &Store, now: Timestamp) {
        self.recently_ended.advance_to(now);
        self.expire_slots(out, store, now);
        if now.since(self.started_at) >= self.config.expire_after.0 {
            for restored in std::mem::take(&mut self.restored_slots).into_values() {
                if let Some(charge) = restored.charge {
                    self.refund(charge);
                }
            }
        }
        for delayed in std::mem::take(&mut self.delayed_refunds) {
            if now.since(delayed.evicted_at) >= REFUND_DELAY {
                self.refund(delayed.charge);
            } else {
                self.delayed_refunds.push(delayed);
            }
        }
        self.upstream_folds
            .retain(|_, identity| matches!(self.plans.get(*identity), Some(Plan::Admitted(_))));
        self.quotas.sweep(now);
    }

    fn publish_metrics(&mut self, now: Timestamp) {
        self.metrics.publish_tenants(&mut self.quotas, now);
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
        if !self.config.is_report_only() {
            let all_passed = counts[Outcome::Passed as usize] == batch.len() as u64;
            self.rewrite_batch(batch, all_passed);
        }
        self.inserted.clear();
        self.inserted_before.clear();

        // After a restart, send stale markers for the previous process's folds that could not be
        // restored. They go at the front of the first batch.
        let marker_count = self.end_abandoned_folds(batch);
        batch.rotate(marker_count);
        self.metrics.produced.add(marker_count as u64);
        self.metrics.count_points(counts);
        self.metrics.set_live_series(&self.quotas);
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        if !self.handover.is_done() {
            return;
        }
        self.end_abandoned_folds(out);
        let mut discarded = Batch::default();
        let out = if self.config.is_report_only() { &mut discarded } else { out };
        let expiry_interval = (self.config.expire_after.0 / 20).min(MAX_EXPIRY_INTERVAL);
        if self.expiry_timer.is_due(expiry_interval, now) {
            self.expire(out, store, now);
        }
        if self.fold_timer.is_due(self.config.fold_interval.0, now) {
            self.emit_folds(false, out, now);
        }
        self.metrics.set_live_series(&self.quotas);
        if self.metrics_timer.is_due(METRICS_INTERVAL, now) {
            self.publish_metrics(now);
        }
        self.write_interim_checkpoint(store, now);
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        self.end_abandoned_folds(out);
        let mut discarded = Batch::default();
        let out = if self.config.is_report_only() { &mut discarded } else { out };
        self.emit_folds(true, out, now);
        self.metrics.set_live_series(&self.quotas);
        self.publish_metrics(now);
        if self.handover.is_kept() {
            self.handover.leave(self.encode_checkpoint(store, false));
        }
        self.reserve_memory(0, store);
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for (_, slot) in &self.slots {
            keep(slot.identity);
            keep(slot.series);
        }
        for (_, fold) in &self.folds.all {
            keep(fold.series);
        }
        for fold in &self.abandoned_folds {
            keep(fold.series);
        }
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        explain(&series, &self.config)
    }

    fn delay(&self) -> Duration {
        self.config.fold_interval.0
    }

    fn withhold_totals(&mut self, is_on: bool) {
        self.withholds_totals = is_on;
        // Discard the increases that the folds have not sent yet. A fold counts an increase when it
        // arrives, whatever its timestamp, so an earlier process that read the same input may have
        // sent these already.
        for (_, fold) in &mut self.folds.all {
            fold.pending = None;
        }
    }

    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        Some(&mut self.handover)
    }
}
