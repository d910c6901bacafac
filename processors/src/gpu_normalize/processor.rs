//! The entry points of `gpu_normalize`: what happens to a batch, on a tick, and at shutdown.

use std::time::Duration;

use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::time::{MAX_AHEAD, MILLISECOND, SWEEP_INTERVAL};
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::component::Processor;

use super::output::Outcome;
use super::route::Route;
use super::scrape::{LONG_WAIT, SHORT_WAIT};
use super::state::Normalizer;
use super::{owner, reading};
use crate::sample_time::sort_rows;

/// How many points of one batch had each [`Outcome`].
#[derive(Default)]
struct OutcomeCounts {
    forwarded: u64,
    deferred: u64,
    repeated: u64,
}

impl Processor for Normalizer {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        // All series are routed before any is converted, because what one line shows about its
        // page also holds for the lines before it.
        let mut line_rows = std::mem::take(&mut self.line_rows);
        let has_renamed = self.route_batch(batch, &mut line_rows, store, now);
        let mut out = std::mem::take(&mut self.out);
        self.end_superseded_cards(&mut out);
        let is_changed = has_renamed || !line_rows.is_empty() || !out.is_empty();

        let mut counts = OutcomeCounts::default();
        if is_changed || !self.pages.is_empty() {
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
                _ if point.time > now + MAX_AHEAD => self.metrics.too_far_ahead.add(1),
                Route::Line(route) => {
                    if !batch.is_whole() && self.defer_to_backlog(route, point, now) {
                        counts.deferred += 1;
                        continue;
                    }
                    match self.ingest(route, point, &mut out, store, now) {
                        Some(Outcome::Forwarded) => counts.forwarded += 1,
                        Some(Outcome::Deferred) => counts.deferred += 1,
                        Some(Outcome::Repeated) => counts.repeated += 1,
                        None => self.metrics.blank.add(1),
                    }
                }
                Route::PartitionPlaceholder => counts.repeated += 1,
                _ => {
                    out.push(point);
                    counts.forwarded += 1;
                }
            }
        }
        self.close_complete_scrapes(batch.is_whole(), &mut out, store, now);

        if is_changed {
            self.replay_backlog(store.max_bytes() / 8, &mut out, store, now);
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
        self.replay_backlog(usize::MAX, out, store, now);
        let wait = if self.has_seen_late_lines { LONG_WAIT } else { SHORT_WAIT };
        while let Some((position, since)) =
            self.waiting.pop_front_if(|(_, since)| now.since(*since) >= wait)
        {
            if self.cards.get(position).is_some_and(|card| card.open_since == Some(since)) {
                self.cards[position].scrape.timed_out = true;
                self.close_scrape(position, out, store, now);
            }
        }
        if now.since(self.last_sweep) >= SWEEP_INTERVAL {
            self.last_sweep = now;
            self.sweep(now);
        }
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.replay_backlog(0, out, store, now);
        while let Some((position, _)) = self.waiting.pop_front() {
            if self.cards.get(position).is_some_and(|card| card.open_since.is_some()) {
                self.close_scrape(position, out, store, now);
            }
        }
    }

    fn delay(&self) -> Duration {
        LONG_WAIT
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        reading::explain(series, &self.owner_labels)
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for (_, card) in &self.cards {
            card.holds(keep);
        }
        self.backlog.holds(keep);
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
        now: Timestamp,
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
                if let Some(page) = self.pages.get(&page_key) {
                    let pod = owner::target_pod(store.view(point.series));
                    if page.exporter_pod.as_ref().is_none_or(|known| *known != pod) {
                        self.set_exporter_pod(page_key, pod.map(Into::into));
                    }
                }
            }
            Some(Route::Native(page_key)) => {
                if let Some(page) = self.pages.get_mut(&page_key) {
                    page.is_native = true;
                }
            }
            Some(Route::Renamed(output)) => return output,
            _ => {}
        }
        point.series
    }

    /// Removes the cards that have a holder's label among their labels, and marks their series stale.
    fn end_superseded_cards(&mut self, out: &mut Batch) {
        while let Some((up_series, time)) = self.superseded.pop() {
            let Some(mut card) = self.remove_card(up_series) else { continue };
            let time = time.max(card.scrape.time + MILLISECOND);
            for output in &mut card.outputs {
                output.end(time, out);
            }
            card.derived.emit(time, &[], out);
        }
    }
}
