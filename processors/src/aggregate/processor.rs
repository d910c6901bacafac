//! What the engine calls on the `aggregate` processor: for each batch, each tick, and shutdown.

use std::time::Duration;

use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::time::{LOOKBACK, MAX_AHEAD, MILLISECOND};
use gpupipe_model::{Batch, Timestamp, Value};
use gpupipe_pipeline::component::{self, Context, Processor, Stateful};
use gpupipe_pipeline::config::ConfigError;

use super::config::Config;
use super::explain::explain;
use super::outcome::{BatchCounts, Outcome};
use super::plan::Plan;
use super::state::Aggregate;
use super::windows::Closing;

impl component::Config<dyn Processor> for Config {
    fn build(mut self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        self.prepare(context)?;
        Ok(Box::new(Aggregate::new(self, context)))
    }
}

impl Aggregate {
    /// Restores a checkpoint if one is waiting, and records any samples that were missed. With no
    /// series and no groups, also skips the empty windows up to the present, as is needed at the
    /// start and after a jump of the clock.
    fn catch_up(&mut self, store: &mut Store, now: Timestamp) {
        if self.handover.take_crash() {
            self.has_missed_samples = true;
            self.completeness.crash_found_at = now;
        }
        let checkpoint = self.handover.take();
        if std::mem::take(&mut self.has_missed_samples) || checkpoint.is_some() {
            self.completeness.mark_unobserved_until(now);
        }
        if let Some(checkpoint) = checkpoint {
            self.restore(checkpoint, store, now);
        }
        self.started_at.get_or_insert(now);
        if self.members.is_empty() && self.groups.all.is_empty() {
            self.windows.skip_to(now - self.grace);
        }
    }

    /// Sends the results of the windows that are still open at shutdown, and ends no series.
    ///
    /// The windows are stamped with the present, a millisecond apart, and not with their ends. The
    /// next process may close the same windows, and a series must not get two values for one time.
    fn close_open_windows(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        let Some(newest) = self.members.iter().map(|(_, member)| member.last_time).max() else {
            return;
        };
        let until = now.max(newest + MILLISECOND);
        let mut timestamp = now.max(self.windows.closed_until() + MILLISECOND);
        while self.windows.closed_until() < newest || self.groups.has_pending_data() {
            let closing = Closing { timestamp, sends_stale_markers: false };
            self.close_window(until.min(self.windows.oldest_end()), closing, out, store);
            timestamp = timestamp + MILLISECOND;
        }
    }
}

impl Processor for Aggregate {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        if !self.is_replayed {
            self.catch_up(store, now);
        }
        let latest_allowed = now + MAX_AHEAD;
        let watched_since = self.started_at.unwrap_or(now).max(now - LOOKBACK);
        let mut counts = BatchCounts::default();
        batch.retain(|point| {
            let identity = self.identities.of(point.series, store);
            let is_too_far_ahead = point.time > latest_allowed;
            let plan = match self.plans.get(identity) {
                Some(plan) => Ok(plan.unpack()),
                None => self.plan_series(point.series, identity, is_too_far_ahead, store),
            };
            let outcome = match plan {
                Ok(Plan::Unmatched) => return true,
                Ok(Plan::Unsupported) => {
                    counts.unsupported += 1;
                    return true;
                }
                Ok(Plan::Member(_)) if is_too_far_ahead => Outcome::TooFarAhead,
                Ok(Plan::Member(index)) => match point.value {
                    Value::Number(_) | Value::None => {
                        let member = &mut self.members[index as usize];
                        member.add_point(&point, watched_since, &self.windows, &mut self.groups)
                    }
                    _ => self.add_histogram(index, &point, watched_since, store),
                },
                Err(refusal) => refusal,
            };
            counts.add(outcome);
            self.keep_input
        });
        self.sample_counters.add(&counts);
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        if !self.handover.is_done() || now < self.paused_until {
            return;
        }
        while self.windows.oldest_end() + self.grace <= now {
            let end = self.windows.oldest_end();
            let closing = Closing { timestamp: end, sends_stale_markers: true };
            self.close_window(end, closing, out, store);
            self.catch_up(store, now);
        }
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        if self.handover.is_kept() {
            // Save every open window in the checkpoint, even those that are due to close, because
            // senders may still deliver samples for them after the restart.
            self.handover.leave(self.encode_checkpoint(store));
            return;
        }
        if self.is_replayed {
            // The input comes from Kafka, so the open windows need not be sent now. The next
            // process to read the Kafka partition reads their samples again, and rebuilds them.
            return;
        }
        self.tick(out, store, now);
        self.close_open_windows(out, store, now);
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for (identity, _) in self.member_series() {
            keep(identity);
        }
        for series in self.groups.output_series() {
            keep(series);
        }
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        explain(&series, &self.rules, self.keep_input)
    }

    fn delay(&self) -> Duration {
        self.windows.length() + self.grace
    }

    fn withhold_totals(&mut self, is_on: bool) {
        self.groups.withholds_totals = is_on;
    }

    fn added_by_reload(&mut self) {
        self.has_missed_samples = true;
    }

    fn state_compatibility(&self) -> u64 {
        self.windows.length().as_nanos() as u64
    }

    fn complete_at(&self) -> Option<Timestamp> {
        Some(self.windows.closed_until())
    }

    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        Some(&mut self.handover)
    }
}
