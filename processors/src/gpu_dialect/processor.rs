//! The entry points of `gpu_dialect`: what happens to a batch, and on a tick.

use gpupipe_gpu::cards::CardRef;
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, SeriesMap, SeriesView, Store};
use gpupipe_model::time::{EXPIRY, SWEEP_INTERVAL};
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::metrics::{Counter, Meter};

use super::card::{find_card, time_of_value};
use super::holders::Join;
use super::plan::{Plan, Plans};
use super::translator::Translator;

/// What happens to the points of one input series.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// The series passes unchanged.
    Pass,
    /// A `gpu_info` series, which gives its card's details and passes unchanged. The route holds the
    /// card once the card is known.
    Info(Option<CardRef>),
    /// A `gpu_allocation_ratio` series, which gives a holder of its card and passes unchanged. The
    /// route holds the card once the card is known.
    Allocation(Option<CardRef>),
    /// The series is translated. The field is `None` for a metric that the catalogue lacks.
    Translate(Option<Field>),
}

/// The `gpu_dialect` processor.
pub(super) struct DialectProcessor {
    translator: Translator,
    routes: SeriesMap<Route>,
    plans: Plans,
    /// When expired plans and cards were last removed.
    last_sweep: Timestamp,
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
                Route::Info(card) if !point.is_stale() => self.read_info(point, card, store, now),
                Route::Allocation(card) => self.read_allocation(point, card, store, now),
                Route::Translate(_) => has_work = true,
                Route::Info(_) | Route::Pass => {}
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
        self.translator.emit_events(store);
        let out = &mut self.translator.out;
        self.dropped.add(dropped);
        self.produced.add(out.len() as u64 + dropped - batch.len() as u64);
        std::mem::swap(batch, out);
        out.clear();
    }

    fn tick(&mut self, _: &mut Batch, _: &mut Store, now: Timestamp) {
        if now.since(self.last_sweep) < SWEEP_INTERVAL {
            return;
        }
        self.last_sweep = now;
        self.plans.retain(|plan| now.since(plan.updated) < EXPIRY);
        self.translator.cards.retain(|card| now.since(card.updated) < EXPIRY);
        for card in self.translator.cards.values_mut() {
            card.holders.prune(card.newest);
            for events in &mut card.events {
                events.retain_sources(|series| self.plans.contains(series));
            }
        }
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        let sentence = match self.choose_route(series) {
            Route::Pass => "it names no card, or the dialect has no name for it",
            Route::Info(_) => "it gives its card's other series such labels as `pci_bus_id`",
            Route::Allocation(_) => "it gives its device's series their holder's labels",
            Route::Translate(_) => "it takes the dialect's name, labels and unit",
        };
        vec![sentence.into()]
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.plans.holds(keep);
        for card in self.translator.cards.values() {
            for events in &card.events {
                events.holds(keep);
            }
            card.holders.holds(keep);
        }
    }
}

impl DialectProcessor {
    pub(super) fn new(translator: Translator, meter: &Meter) -> Self {
        Self {
            translator,
            routes: SeriesMap::default(),
            plans: Plans::default(),
            last_sweep: Timestamp(0),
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
            Some(Field::Info) => Route::Info(None),
            Some(Field::Allocation) if self.translator.join != Join::None => {
                Route::Allocation(None)
            }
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

    /// The card of a `gpu_info` or `gpu_allocation_ratio` series. `cached` is the card in the series'
    /// route. If the card has to be looked up, `make_route` builds the route that caches the result.
    fn card_of(
        &mut self,
        point: Point<'_>,
        cached: Option<CardRef>,
        make_route: fn(Option<CardRef>) -> Route,
        store: &Store,
    ) -> Option<CardRef> {
        if let Some(card) = cached.filter(|&card| self.translator.cards.is_current(card)) {
            return Some(card);
        }
        let found = find_card(&mut self.translator.cards, point, store)?;
        if !found.is_provisional {
            self.routes.insert(point.series, make_route(Some(found.card)));
        }
        Some(found.card)
    }

    /// Updates a card's details from a point of its `gpu_info`.
    fn read_info(
        &mut self,
        point: Point<'_>,
        cached: Option<CardRef>,
        store: &Store,
        now: Timestamp,
    ) {
        let Some(card) = self.card_of(point, cached, Route::Info, store) else { return };
        let Some(card) = self.translator.cards.sampled(card, point.time) else { return };
        if card.details_from.replace(point.series) != Some(point.series) {
            let details = self.translator.dialect.details(store.view(point.series));
            if card.details != details {
                card.revision = card.revision.wrapping_add(1);
                card.details = details;
            }
        }
        card.updated = now;
    }

    /// Updates a card's holders from a point of `gpu_allocation_ratio`.
    fn read_allocation(
        &mut self,
        point: Point<'_>,
        cached: Option<CardRef>,
        store: &Store,
        now: Timestamp,
    ) {
        let Some(card) = self.card_of(point, cached, Route::Allocation, store) else { return };
        let Some(card) = self.translator.cards.sampled(card, time_of_value(point)) else { return };
        card.holders.observe(point, store.view(point.series));
        card.newest = card.newest.max(point.time);
        card.updated = now;
    }

    /// Translates a point by its series' plan. Returns whether the series has any output series.
    fn translate(
        &mut self,
        point: Point<'_>,
        field: Option<Field>,
        store: &mut Store,
        now: Timestamp,
    ) -> bool {
        if let Some(plan) = self.plans.get_mut(point.series) {
            self.translator.translate(plan, true, point, field, store, now);
            let has_outputs = !plan.outputs.is_empty();
            if point.is_stale() {
                self.plans.remove(point.series);
            }
            return has_outputs;
        }
        // When the store is full, a new series is still translated, but its plan is not kept.
        let is_tracked = store.has_room();
        let mut plan = Plan::new(store.view(point.series), now);
        self.translator.translate(&mut plan, is_tracked, point, field, store, now);
        let has_outputs = !plan.outputs.is_empty();
        if is_tracked && !point.is_stale() {
            self.plans.insert(point.series, plan);
        }
        has_outputs
    }
}
