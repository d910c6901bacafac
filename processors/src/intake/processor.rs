//! The intake stage as a processor: first the check of clocks, then the merging of replicas.

use std::any::Any;
use std::time::Duration;

use gpupipe_model::state::{StateError, StateReader, StateWriter};
use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::time::ServiceClock;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::metrics::Meter;
use serde::{Deserialize, Serialize};

use super::clocks::{self, Clocks};
use super::metrics::Metrics;
use super::replicas::Replicas;
use super::routes::{self, Routes};
use crate::sample_time::sort_rows;

#[derive(Default, Deserialize, Serialize)]
struct State {
    service_clock: ServiceClock,
    clocks: Clocks,
    routes: Routes,
    replicas: Replicas,
}

pub(super) struct Intake {
    /// Sorted, so that a replica's identity does not depend on their order in the config.
    replica_labels: Vec<String>,
    state: State,
    metrics: Metrics,
    /// The bytes that the store has been told of.
    reserved: usize,
    /// Output is built here and then swapped with the input, so that no batch is allocated.
    spare: Batch,
}

impl Intake {
    pub(super) fn new(mut replica_labels: Vec<String>, meter: &Meter) -> Self {
        replica_labels.sort();
        replica_labels.dedup();
        let metrics = Metrics::new(meter);
        Self {
            replica_labels,
            state: State::default(),
            metrics,
            reserved: 0,
            spare: Batch::default(),
        }
    }

    /// Replaces `batch` with the spare batch, to which `released` earlier points have been added.
    fn swap_in(&mut self, batch: &mut Batch, released: usize) {
        if released == 0 {
            self.spare.set_whole(batch.is_whole());
            std::mem::swap(batch, &mut self.spare);
        } else {
            batch.clear();
            append_by_time(&self.spare, batch);
            self.metrics.produced.add(released as u64);
        }
        self.spare.clear();
    }

    /// Adds to `out` the points that have waited long enough, or all of them if `is_last`.
    fn release(&mut self, is_last: bool, out: &mut Batch, store: &mut Store, now: Timestamp) {
        let Self { replica_labels, state, metrics, .. } = self;
        let served = state.service_clock.at(now);
        let (mut believed, mut merged) = (Batch::default(), Batch::default());
        let call = clocks::Call { store, metrics, replica_labels, now, served };
        if is_last {
            state.clocks.flush(&mut believed, &call);
        } else {
            state.clocks.tick(&mut believed, &call);
        }

        state.routes.plan(&believed, replica_labels, store);
        let mut call = state.replicas.call(&mut merged, store, now, served);
        // The engine counts `out` as produced, which leaves the released points that are not in it.
        let withheld = state.replicas.process(&believed, &state.routes, metrics, &mut call);
        metrics.produced.add(withheld as u64);
        if is_last {
            state.replicas.flush(metrics, &mut call);
        } else {
            state.replicas.tick(metrics, &mut call);
        }
        append_by_time(&merged, out);
        self.report_size(store);
    }

    fn report_size(&mut self, store: &mut Store) {
        let State { clocks, replicas, .. } = &self.state;
        let bytes = clocks.bytes() + replicas.bytes();
        store.reserve(std::mem::replace(&mut self.reserved, bytes), bytes);
        self.metrics.held_points.set(clocks.held_points() as u64);
        self.metrics.merged_series.set(replicas.merged_series() as u64);
    }
}

/// Appends points in order of time, so that the lines of each released page are together.
fn append_by_time(points: &Batch, out: &mut Batch) {
    let mut rows: Vec<_> = (0..points.len()).collect();
    sort_rows(&mut rows, points);
    out.extend(rows.into_iter().map(|row| points.get(row)));
}

impl Processor for Intake {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        let mut has_replicas = self.state.routes.plan(batch, &self.replica_labels, store);
        let is_on_time = self.state.clocks.passes(batch, now);
        if is_on_time && !has_replicas {
            return;
        }
        let served = self.state.service_clock.at(now);
        if !is_on_time {
            let (metrics, replica_labels) = (&self.metrics, &self.replica_labels[..]);
            let call = clocks::Call { store, metrics, replica_labels, now, served };
            let released = self.state.clocks.process(batch, &mut self.spare, &call);
            self.swap_in(batch, released);
            if released > 0 {
                has_replicas = self.state.routes.plan(batch, &self.replica_labels, store);
            }
        }
        if has_replicas {
            let State { replicas, routes, .. } = &mut self.state;
            let mut call = replicas.call(&mut self.spare, store, now, served);
            replicas.process(batch, routes, &self.metrics, &mut call);
            let released = call.released;
            self.swap_in(batch, released);
        }
        self.report_size(store);
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        if self.spare.is_oversized() {
            self.spare = Batch::default();
        }
        self.release(false, out, store, now);
    }

    fn pause(&mut self, duration: Duration) {
        self.state.service_clock.pause(duration);
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.release(true, out, store, now);
        self.state = State { routes: std::mem::take(&mut self.state.routes), ..State::default() };
        self.report_size(store);
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.state.clocks.holds(keep);
        self.state.replicas.holds(keep);
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        let sentence =
            |label| format!("loses `{label}`, and is merged with other replicas' copies");
        routes::present(series, &self.replica_labels).map(sentence).collect()
    }

    fn renames(&self) -> bool {
        true
    }

    fn renamed(&self, series: SeriesId) -> Option<SeriesId> {
        Some(self.state.routes.get(series).map_or(series, |route| route.output))
    }

    fn has_state(&self) -> bool {
        true
    }

    fn save(&self, state: &mut StateWriter) -> Result<(), StateError> {
        state.write(&self.state)
    }

    fn load(&mut self, state: &mut StateReader<'_>, store: &mut Store) -> Result<(), StateError> {
        self.state = state.read()?;
        self.state.replicas.index();
        self.report_size(store);
        Ok(())
    }

    fn inherit(&mut self, old: &mut dyn Any, _: &mut Batch, store: &mut Store, _: Timestamp) {
        let Some(old) = old.downcast_mut::<Self>() else { return };
        // The old routes stay, since the engine asks them which series the reload has ended.
        let routes = std::mem::take(&mut old.state.routes);
        self.state = std::mem::replace(&mut old.state, State { routes, ..State::default() });
        self.state.clocks.forget_source_keys();
        if self.replica_labels == old.replica_labels {
            self.state.routes.copy_from(&old.state.routes);
        }
        self.reserved = std::mem::take(&mut old.reserved);
        self.report_size(store);
    }
}
