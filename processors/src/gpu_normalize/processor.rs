//! The entry points of `gpu_normalize`: what happens to a batch, on a tick, at a reload and at shutdown.

use std::any::Any;
use std::time::Duration;

use gpupipe_model::state::{StateError, StateReader, StateWriter};
use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::time::SWEEP_INTERVAL;
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::component::Processor;

use super::card_line::Sample;
use super::clock::Now;
use super::closing::Closing;
use super::output::Outcome;
use super::route::Route;
use super::scrape::LONG_WAIT;
use super::state::Normalizer;
use super::{owner, reading};
use crate::sample_time::sort_rows;

/// How many points of one batch had each of the common [`Outcome`]s.
#[derive(Default)]
struct OutcomeCounts {
    forwarded: u64,
    deferred: u64,
    repeated: u64,
}

impl Processor for Normalizer {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        let now = Now { is_whole: batch.is_whole(), ..Now::on(self.state.clock, now) };
        // All series are routed before any is converted, because what one line shows about its
        // page also holds for the lines before it.
        let mut line_rows = std::mem::take(&mut self.line_rows);
        let has_renamed = self.route_batch(batch, &mut line_rows, store, now);
        let mut out = std::mem::take(&mut self.out);
        self.end_superseded_cards(&mut out, store, now);
        let is_changed = has_renamed || !line_rows.is_empty() || !out.is_empty();

        let mut counts = OutcomeCounts::default();
        if is_changed || !self.state.pages.is_empty() {
            let mut remaining_lines = line_rows.iter().copied().peekable();
            for (row, point) in batch.iter().enumerate() {
                if remaining_lines.next_if_eq(&row).is_some() {
                    continue;
                }
                let series = self.pass_through(point, store);
                if is_changed {
                    out.push(Point { series, ..point });
                    counts.forwarded += 1;
                }
            }
        }

        sort_rows(&mut line_rows, batch);
        for point in line_rows.drain(..).map(|row| batch.get(row)) {
            match self.route(point, store, now) {
                Route::Line(route) => {
                    match self.accept(route, Sample::of(point), &mut out, store, now) {
                        Outcome::Forwarded => counts.forwarded += 1,
                        Outcome::Deferred => counts.deferred += 1,
                        Outcome::Repeated => counts.repeated += 1,
                        Outcome::Blank => self.metrics.blank.add(1),
                        Outcome::TooFarAhead => self.metrics.too_far_ahead.add(1),
                    }
                }
                Route::PartitionPlaceholder => counts.repeated += 1,
                _ => {
                    out.push(point);
                    counts.forwarded += 1;
                }
            }
        }
        self.settle(&mut out, store, now);

        if is_changed {
            self.metrics.repeated.add(counts.repeated);
            self.metrics.normalized.add(counts.deferred);
            self.metrics.produced.add(out.len() as u64 - counts.forwarded);
            std::mem::swap(batch, &mut out);
            out.clear();
        }
        self.line_rows = line_rows;
        self.out = out;
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        let now = Now::on(self.state.clock, now);
        self.check_due_cards(out, store, now);
        if now.served.since(self.state.last_sweep) >= SWEEP_INTERVAL {
            self.state.last_sweep = now.served;
            self.sweep(store, now.served);
        }
    }

    fn pause(&mut self, duration: Duration) {
        self.state.clock.pause(duration);
    }

    fn suspend(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.close_all(Closing::Suspend, out, store, Now::on(self.state.clock, now));
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.close_all(Closing::All, out, store, Now::on(self.state.clock, now));
    }

    fn has_state(&self) -> bool {
        true
    }

    fn save(&self, state: &mut StateWriter) -> Result<(), StateError> {
        state.write(&self.state)
    }

    fn load(&mut self, state: &mut StateReader<'_>, store: &mut Store) -> Result<(), StateError> {
        self.state = state.read()?;
        self.restore(store);
        Ok(())
    }

    fn inherit(&mut self, old: &mut dyn Any, _: &mut Batch, store: &mut Store, _: Timestamp) {
        if let Some(old) = old.downcast_mut::<Self>() {
            self.take_over(old, store);
        }
    }

    fn delay(&self) -> Duration {
        LONG_WAIT
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        reading::explain(series, &self.owner_labels)
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for (_, card) in self.state.cards.iter() {
            card.holds(keep);
        }
    }
}

impl Normalizer {
    /// Routes every point of a batch, and adds the rows that are exporters' lines to `line_rows`.
    /// Returns whether any other point moves to a different series.
    fn route_batch(
        &mut self,
        batch: &Batch,
        line_rows: &mut Vec<usize>,
        store: &mut Store,
        now: Now,
    ) -> bool {
        let mut has_renamed = false;
        for (row, point) in batch.iter().enumerate() {
            match self.route(point, store, now) {
                Route::Line(route) => {
                    if let Some(reason) = route.unplaced {
                        self.metrics.unplaced.add(reason, &store.view(point.series).metric.name);
                    }
                    line_rows.push(row);
                }
                Route::PartitionPlaceholder => line_rows.push(row),
                Route::Renamed(output) => has_renamed |= output != point.series,
                Route::Unplaced(reason) => {
                    self.metrics.unplaced.add(reason, &store.view(point.series).metric.name);
                }
                Route::Pass | Route::Up(_) | Route::Native(_) => {}
            }
        }
        has_renamed
    }

    /// Handles a point that is not an exporter's line. Records what the point shows about its page,
    /// and returns the series under which the point is forwarded.
    fn pass_through(&mut self, point: Point<'_>, store: &Store) -> SeriesId {
        match self.routes.get(point.series) {
            Some(Route::Up(page_key)) if !point.is_stale() => {
                if let Some(page) = self.state.pages.get(&page_key) {
                    let pod = owner::target_pod(store.view(point.series));
                    if page.exporter_pod.as_ref().is_none_or(|known| *known != pod) {
                        self.set_exporter_pod(page_key, pod.map(Into::into), store);
                    }
                }
            }
            Some(Route::Native(page_key)) => {
                if let Some(page) = self.state.pages.get_mut(&page_key) {
                    page.is_native = true;
                }
            }
            Some(Route::Renamed(output)) => return output,
            _ => {}
        }
        point.series
    }
}
