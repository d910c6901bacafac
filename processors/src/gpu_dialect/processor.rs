//! The entry points of `gpu_dialect`: what happens to a batch, and on a tick.

use std::any::Any;
use std::time::Duration;

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::state::{StateError, StateReader, StateWriter};
use gpupipe_model::store::{SeriesId, SeriesMap, SeriesView, Store};
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::metrics::{Counter, Meter};

use super::holders::Join;
use super::plan::Plan;
use super::reload;
use super::state::State;
use super::translator::Translator;

/// What happens to the points of one input series.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// The series passes unchanged.
    Pass,
    /// A `gpu_info` series, which gives its card's details and passes unchanged.
    Info,
    /// A `gpu_allocation_ratio` series, which gives a holder of its card and passes unchanged.
    Allocation,
    /// The series is translated. The field is `None` for a metric that the catalogue lacks.
    Translate(Option<Field>),
}

/// The `gpu_dialect` processor.
pub(super) struct DialectProcessor {
    translator: Translator,
    routes: SeriesMap<Route>,
    state: State,
    /// Input points that gave no output point, as when a counters file leaves their field out.
    dropped: Counter,
    /// Output points beyond one for each translated point.
    produced: Counter,
}

impl Processor for DialectProcessor {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        // The `gpu_info` and allocation series are read in a first pass. Translating a card's other
        // series needs their labels, and they may come later in the batch.
        let mut has_work = false;
        for point in batch.iter() {
            match self.route(point.series, store) {
                Route::Info if !point.is_stale() => self.read_info(point, store, now),
                Route::Allocation => self.read_allocation(point, store, now),
                Route::Translate(_) => has_work = true,
                Route::Info | Route::Pass => {}
            }
        }
        if !has_work {
            return;
        }
        let mut dropped = 0;
        for point in batch.iter() {
            match self.route(point.series, store) {
                Route::Translate(field) if point.is_stale() || point.number().is_some() => {
                    if !self.translate(point, field, store, now) {
                        dropped += 1;
                    }
                }
                _ => self.translator.out.push(point),
            }
        }
        self.translator.emit_events(&mut self.state.cards, store);
        let out = &mut self.translator.out;
        self.dropped.add(dropped);
        self.produced.add(out.len() as u64 + dropped - batch.len() as u64);
        std::mem::swap(batch, out);
        out.clear();
    }

    fn tick(&mut self, _: &mut Batch, _: &mut Store, now: Timestamp) {
        self.state.sweep(now);
    }

    fn pause(&mut self, duration: Duration) {
        self.state.clock.pause(duration);
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        let sentence = match self.choose_route(series) {
            Route::Pass => "it names no card, or the dialect has no name for it",
            Route::Info => "it gives its card's other series such labels as `pci_bus_id`",
            Route::Allocation => "it gives its device's series their holder's labels",
            Route::Translate(_) => "it takes the dialect's name, labels and unit",
        };
        vec![sentence.into()]
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.state.holds(keep);
    }

    fn has_state(&self) -> bool {
        true
    }

    fn save(&self, state: &mut StateWriter) -> Result<(), StateError> {
        state.write(&self.state)
    }

    fn load(&mut self, state: &mut StateReader<'_>, _: &mut Store) -> Result<(), StateError> {
        self.state = state.read()?;
        self.state.plans.reindex();
        Ok(())
    }

    fn inherit(&mut self, old: &mut dyn Any, out: &mut Batch, store: &mut Store, _: Timestamp) {
        let Some(old) = old.downcast_mut::<Self>() else { return };
        self.state = std::mem::take(&mut old.state);
        reload::adapt(&mut self.state, &self.translator, out, store);
    }
}

impl DialectProcessor {
    pub(super) fn new(translator: Translator, meter: &Meter) -> Self {
        Self {
            translator,
            routes: SeriesMap::default(),
            state: State::default(),
            dropped: meter.dropped("dialect"),
            produced: meter.produced(),
        }
    }

    fn choose_route(&self, view: SeriesView<'_>) -> Route {
        let field = Field::of_series(&view.metric.name, |key| view.label(key));
        // dcgm-exporter's series have `gpu` and `pci_bus_id` too, so a metric that the catalogue
        // lacks is taken for portable only if it has `gpu_uuid`.
        let card_labels =
            if field.is_some() { &["gpu_uuid", "gpu", "pci_bus_id"][..] } else { &["gpu_uuid"] };
        if card_labels.iter().all(|key| view.label(key).is_empty()) {
            return Route::Pass;
        }
        match field {
            Some(Field::Info) => Route::Info,
            Some(Field::Allocation) if self.translator.join != Join::None => Route::Allocation,
            _ if self.translator.dialect.covers(&view.metric.name, field) => {
                Route::Translate(field)
            }
            _ => Route::Pass,
        }
    }

    /// The cached route of a series, which is chosen when the series is first seen.
    fn route(&mut self, series: SeriesId, store: &Store) -> Route {
        if let Some(route) = self.routes.get(series) {
            return route;
        }
        let route = self.choose_route(store.view(series));
        self.routes.insert(series, route);
        route
    }

    /// Updates a card's details from a point of its `gpu_info`, unless it has had a later one.
    fn read_info(&mut self, point: Point<'_>, store: &Store, now: Timestamp) {
        let Some(card) = self.state.card_of(point, store, now) else { return };
        if point.time < card.details_at {
            return;
        }
        card.details_at = point.time.min(now);
        if card.details_from.replace(point.series) != Some(point.series) {
            card.set_details(self.translator.dialect.details(store.view(point.series)));
        }
    }

    /// Updates a card's holders from a point of `gpu_allocation_ratio`.
    fn read_allocation(&mut self, point: Point<'_>, store: &Store, now: Timestamp) {
        if point.time > now + MAX_AHEAD {
            return;
        }
        let Some(card) = self.state.card_of(point, store, now) else { return };
        card.holders.observe(point, store.view(point.series));
        card.newest = card.newest.max(point.time);
    }

    /// Translates a point by its series' plan. Returns whether the series has any output series.
    fn translate(
        &mut self,
        point: Point<'_>,
        field: Option<Field>,
        store: &mut Store,
        now: Timestamp,
    ) -> bool {
        let State { cards, plans, clock, .. } = &mut self.state;
        let is_ahead = point.time > now + MAX_AHEAD;
        if !is_ahead && let Some(plan) = plans.get_mut(point.series) {
            plan.updated = clock.at(now);
            let has_outputs = self.translator.translate(cards, plan, true, point, field, store);
            if point.is_stale() && point.time >= plan.newest {
                plans.remove(point.series);
            }
            return has_outputs;
        }
        // When the store is full, a new series is still translated, but its plan is not kept. The
        // same goes for a point from a wrong clock, which would make all later points late.
        let is_tracked = store.has_room() && !is_ahead;
        let mut plan = Plan::new(store.view(point.series), clock.at(now));
        let has_outputs =
            self.translator.translate(cards, &mut plan, is_tracked, point, field, store);
        if is_tracked && !point.is_stale() {
            plans.insert(point.series, plan);
        }
        has_outputs
    }
}
