//! What the engine calls on the `aggregate` processor.

use std::any::Any;
use std::time::Duration;

use gpupipe_model::state::{StateError, StateReader, StateWriter};
use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::ConfigError;

use super::config::Config;
use super::explain::explain;
use super::state::Aggregate;

impl component::Config<dyn Processor> for Config {
    fn build(mut self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        self.prepare(context)?;
        Ok(Box::new(Aggregate::new(self, context)))
    }
}

impl Processor for Aggregate {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        self.add_batch(batch, store, now);
        self.update_gauges();
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.close_due_windows(out, store, now);
        self.update_gauges();
    }

    fn pause(&mut self, duration: Duration) {
        self.state.sources.clock.pause(duration);
        self.state.schedule.paused = self.state.schedule.paused.saturating_add(duration);
    }

    fn suspend(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.tick(out, store, now);
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.tick(out, store, now);
        let groups: Vec<_> = self.state.groups.all.iter().map(|(index, _)| index as u32).collect();
        for index in groups {
            self.close_all_windows(index, out, store, now);
        }
        for (index, rule) in self.state.completeness.iter_mut().enumerate() {
            while let Some((time, ratio)) = rule.take_ratio() {
                self.ratio_labels.send(index, time, Some(ratio), out, store);
            }
        }
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for input in self.state.members.iter().flat_map(|(_, member)| member.inputs()) {
            for series in input.series.into_iter().chain(input.received) {
                keep(series);
            }
        }
        for output in self.state.groups.all.iter().flat_map(|(_, group)| &group.outputs) {
            keep(output.series);
        }
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        explain(&series, &self.rules, self.keep_input)
    }

    fn delay(&self) -> Duration {
        self.window + self.grace + self.max_wait
    }

    fn added_by_reload(&mut self) {
        self.state.has_missed_samples = true;
    }

    fn has_state(&self) -> bool {
        true
    }

    fn save(&self, state: &mut StateWriter) -> Result<(), StateError> {
        state.write(&self.state)
    }

    fn load(&mut self, state: &mut StateReader<'_>, store: &mut Store) -> Result<(), StateError> {
        self.state = state.read()?;
        self.index_state(store);
        Ok(())
    }

    fn import_checkpoint(
        &mut self,
        payload: &[u8],
        store: &mut Store,
        now: Timestamp,
    ) -> Result<(), StateError> {
        self.import_v1(payload, store, now)?;
        self.change_window(now);
        self.index_state(store);
        Ok(())
    }

    fn inherit(&mut self, old: &mut dyn Any, out: &mut Batch, store: &mut Store, now: Timestamp) {
        if let Some(old) = old.downcast_mut::<Self>() {
            self.take_over(old, out, store, now);
        }
    }
}
