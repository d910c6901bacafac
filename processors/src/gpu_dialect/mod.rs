//! Turns the portable schema into dcgm-exporter's or OpenTelemetry's names, labels and units.
//!
//! A series is planned once, and again when a label that it takes from its card's `gpu_info`
//! changes, or its device's holders do. What the dialect has no name for passes through.
//!
//! A card's figures stay on the card: dcgm-exporter repeats them for each MIG instance, which makes
//! sums too high.

mod config;
mod dcgm;
mod events;
mod otel;
mod owners;
#[cfg(test)]
mod tests;

use ahash::HashMap;
pub use config::Config;
use events::Events;
use gpupipe_gpu::cards::{CardKey, CardRef, CardTable, Match};
use gpupipe_gpu::catalogue::{Field, Scale};
use gpupipe_gpu::holder::DEVICE_LABELS;
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesMap, SeriesView, Store};
use gpupipe_model::time::{EXPIRY, SWEEP_INTERVAL};
use gpupipe_model::{Attribute, Batch, Labels, Metric, Origin, Point, Timestamp};
use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::metrics::Counter;
use owners::{Join, Owners};

/// How an input's value becomes an output's.
#[derive(Clone, Copy)]
enum Convert {
    Scale(Scale),
    Times(f64),
    Complement,
}

/// A series to be made.
#[derive(Clone)]
struct Target {
    metric: Metric,
    labels: Labels,
    /// In place of the input's.
    origin: Option<Origin>,
    convert: Convert,
}

/// A GPU series, and what is known of its card.
#[derive(Clone, Copy)]
struct Input<'a> {
    series: SeriesView<'a>,
    field: Option<Field>,
    /// What [`Dialect::details`] took from the card's `gpu_info`.
    details: &'a Labels,
}

impl Input<'_> {
    /// Its point attributes without the device's and those `consumed`, then `own` and the details.
    fn labels(&self, consumed: &[&str], own: &[(&str, &str)]) -> Labels {
        let fixed = self.field.and_then(|field| field.row().label).map(|(key, _)| key);
        let is_device = |key| DEVICE_LABELS.contains(&key) || key == "pci_bus_id";
        let is_kept = |key| !is_device(key) && !consumed.contains(&key) && Some(key) != fixed;
        let kept = self.series.attrs.iter().filter(|label| is_kept(label.key));
        let own = own.iter().filter(|(_, value)| !value.is_empty());
        let own = own.map(|&(key, value)| Attribute::text(key, value));
        kept.map(Attribute::from)
            .chain(own)
            .chain(self.details.iter().map(Attribute::from))
            .collect()
    }
}

trait Dialect: Send {
    /// Whether it changes this series. `field` is `None` for one that the catalogue lacks.
    fn covers(&self, name: &str, field: Option<Field>) -> bool;

    /// The labels that all series of a card take from its `gpu_info`.
    fn details(&self, info: SeriesView<'_>) -> Labels;

    /// What a series becomes. The value matters only for the fields that [`names_value`].
    fn targets(&self, input: Input<'_>, value: Option<f64>) -> Vec<Target>;

    /// Its name for a label of a holder.
    fn owner_label<'a>(&self, key: &'a str) -> &'a str;

    /// What counts this field's events on a card, if anything does.
    fn events(&self, _field: Field) -> Option<Events> {
        None
    }
}

/// Whether a dialect may put this field's value in a label.
fn names_value(field: Option<Field>) -> bool {
    matches!(field, Some(Field::LastXid | Field::PeerStatus))
}

#[derive(Default)]
struct Card {
    details: Labels,
    /// Rises when the details change.
    revision: u32,
    events: Vec<(Field, Events)>,
    owners: Owners,
    /// The time of its newest sample.
    newest: Timestamp,
    updated: Timestamp,
}

struct Plan {
    /// `None` while the card must be looked up for each sample.
    card: Option<CardRef>,
    instance: Box<str>,
    /// The card's revision, the holders and the named value that the outputs are for.
    basis: Option<(u32, u64, Option<u64>)>,
    outputs: Vec<(SeriesId, Convert)>,
    updated: Timestamp,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Pass,
    /// `gpu_info`, which is read and passes. With its card, once that is known.
    Info(Option<CardRef>),
    /// `gpu_allocation_ratio`, likewise.
    Allocation(Option<CardRef>),
    Translate(Option<Field>),
}

struct Translator {
    dialect: Box<dyn Dialect>,
    join: Join,
    routes: SeriesMap<Route>,
    plans: HashMap<SeriesId, Plan>,
    cards: CardTable<Card>,
    /// The cards whose events have had a point in this batch.
    touched: Vec<CardRef>,
    out: Batch,
    swept: Timestamp,
    dropped: Counter,
    produced: Counter,
}

/// Finds or adds the card of a point's series. `None` if the card is new and the store is full.
fn find_card(cards: &mut CardTable<Card>, point: Point<'_>, store: &Store) -> Option<Match> {
    let series = store.view(point.series);
    // A series that does not say which machine it is from is still translated.
    let name;
    let key = match CardKey::of(series) {
        Ok(key) => key,
        Err(_) => {
            name = ["gpu", "pci_bus_id"].map(|key| series.label(key)).join(" ");
            CardKey::named(&name)
        }
    };
    cards.find_or_insert(&key, time_of_value(point), |_| store.has_room().then(Card::default))
}

/// The time of a point, or 0 for a stale marker.
fn time_of_value(point: Point<'_>) -> Timestamp {
    if point.is_stale() { Timestamp(0) } else { point.time }
}

/// A copy of each target for each holder. Labels that the input has too, such as `job`, are not the
/// holder's.
fn with_holders(
    targets: Vec<Target>,
    holders: &[&Labels],
    input: Input<'_>,
    dialect: &dyn Dialect,
) -> Vec<Target> {
    let copy = |target: &Target, holder: &Labels| {
        let own = holder.pairs().filter(|&(key, value)| input.series.label(key) != value);
        let own = own.map(|(key, value)| Attribute::text(dialect.owner_label(key), value));
        let labels = target.labels.as_received().map(Attribute::from).chain(own).collect();
        Target { labels, ..target.clone() }
    };
    match holders {
        [] => targets,
        _ => {
            targets.iter().flat_map(|own| holders.iter().map(|holder| copy(own, holder))).collect()
        }
    }
}

fn intern(target: Target, input: SeriesKey, store: &mut Store) -> (SeriesId, Convert) {
    let key = SeriesKey {
        metric: store.describe(target.metric),
        origin: target.origin.map_or(input.origin, |origin| store.origins.intern(origin)),
        attrs: store.attrs.intern(target.labels),
    };
    (store.series(key), target.convert)
}

impl Processor for Translator {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        // A card's `gpu_info` and allocations need not come before its other series.
        let mut translates = false;
        for point in batch.iter() {
            match self.route(point.series, store) {
                Route::Info(card) if !point.is_stale() => self.learn(point, card, store, now),
                Route::Allocation(card) => self.learn_owner(point, card, store, now),
                route => translates |= matches!(route, Route::Translate(_)),
            }
        }
        if !translates {
            return;
        }
        let mut dropped = 0;
        for point in batch.iter() {
            match self.route(point.series, store) {
                Route::Translate(field) if point.is_stale() || point.number().is_some() => {
                    dropped += u64::from(!self.translate(point, field, store, now));
                }
                _ => self.out.push(point),
            }
        }
        for card in self.touched.drain(..) {
            for (_, events) in
                self.cards.get_mut(card).into_iter().flat_map(|card| &mut card.events)
            {
                events.emit(&mut self.out, store);
            }
        }
        self.dropped.add(dropped);
        self.produced.add(self.out.len() as u64 + dropped - batch.len() as u64);
        std::mem::swap(batch, &mut self.out);
        self.out.clear();
    }

    fn tick(&mut self, _: &mut Batch, _: &mut Store, now: Timestamp) {
        if now.since(self.swept) >= SWEEP_INTERVAL {
            self.swept = now;
            self.plans.retain(|_, plan| now.since(plan.updated) < EXPIRY);
            self.cards.retain(|card| now.since(card.updated) < EXPIRY);
            self.cards.values_mut().for_each(|card| card.owners.prune(card.newest));
            for (_, events) in self.cards.values_mut().flat_map(|card| &mut card.events) {
                events.retain(|series| self.plans.contains_key(&series));
            }
        }
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        let sentence = match self.choose(series) {
            Route::Pass => "it names no card, or the dialect has no name for it",
            Route::Info(_) => "it gives its card's other series such labels as `pci_bus_id`",
            Route::Allocation(_) => "it gives its device's series their holder's labels",
            Route::Translate(_) => "it takes the dialect's name, labels and unit",
        };
        vec![sentence.into()]
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for (&input, plan) in &self.plans {
            keep(input);
            plan.outputs.iter().for_each(|&(output, _)| keep(output));
        }
        for card in self.cards.values() {
            card.events.iter().for_each(|(_, events)| events.holds(keep));
            card.owners.holds(keep);
        }
    }
}

impl Translator {
    fn choose(&self, view: SeriesView<'_>) -> Route {
        let field = Field::of_series(&view.metric.name, |key| view.label(key));
        // dcgm-exporter's own series have `gpu` and `pci_bus_id` too.
        let keys =
            if field.is_some() { &["gpu_uuid", "gpu", "pci_bus_id"][..] } else { &["gpu_uuid"] };
        match field {
            _ if keys.iter().all(|key| view.label(key).is_empty()) => Route::Pass,
            Some(Field::Info) => Route::Info(None),
            Some(Field::Allocation) if self.join != Join::None => Route::Allocation(None),
            _ if self.dialect.covers(&view.metric.name, field) => Route::Translate(field),
            _ => Route::Pass,
        }
    }

    fn route(&mut self, series: SeriesId, store: &Store) -> Route {
        self.routes.get(series).unwrap_or_else(|| {
            let route = self.choose(store.view(series));
            self.routes.insert(series, route);
            route
        })
    }

    /// The card of a series that is only read. `known` is the handle in its route, and `route`
    /// makes the route that keeps a new handle.
    fn card_of(
        &mut self,
        point: Point<'_>,
        known: Option<CardRef>,
        route: fn(Option<CardRef>) -> Route,
        store: &Store,
    ) -> Option<CardRef> {
        if let Some(card) = known.filter(|&card| self.cards.is_current(card)) {
            return Some(card);
        }
        let found = find_card(&mut self.cards, point, store)?;
        if !found.is_provisional {
            self.routes.insert(point.series, route(Some(found.card)));
        }
        Some(found.card)
    }

    /// Takes a card's details from a point of its `gpu_info`.
    fn learn(&mut self, point: Point<'_>, known: Option<CardRef>, store: &Store, now: Timestamp) {
        let Some(card) = self.card_of(point, known, Route::Info, store) else { return };
        let Some(card) = self.cards.sampled(card, point.time) else { return };
        let details = self.dialect.details(store.view(point.series));
        if card.details != details {
            card.revision = card.revision.wrapping_add(1);
            card.details = details;
        }
        card.updated = now;
    }

    /// Takes a card's holder from a point of `gpu_allocation_ratio`.
    fn learn_owner(
        &mut self,
        point: Point<'_>,
        known: Option<CardRef>,
        store: &Store,
        now: Timestamp,
    ) {
        let Some(card) = self.card_of(point, known, Route::Allocation, store) else { return };
        let Some(card) = self.cards.sampled(card, time_of_value(point)) else { return };
        card.owners.observe(point, store.view(point.series));
        card.newest = card.newest.max(point.time);
        card.updated = now;
    }

    /// False if the point itself gives none.
    fn translate(
        &mut self,
        point: Point<'_>,
        field: Option<Field>,
        store: &mut Store,
        now: Timestamp,
    ) -> bool {
        let known = self.plans.remove(&point.series);
        // With the store full, a new series is translated all the same, and not remembered.
        let is_kept = known.is_some() || store.has_room();
        let mut plan = known.unwrap_or_else(|| {
            let instance = store.view(point.series).label("gpu_instance").into();
            Plan { card: None, instance, basis: None, outputs: Vec::new(), updated: now }
        });
        let mut handle = plan.card.filter(|&card| self.cards.is_current(card));
        if handle.is_none() {
            let found = find_card(&mut self.cards, point, store);
            handle = found.map(|found| found.card);
            plan.card = found.filter(|found| !found.is_provisional).map(|found| found.card);
            // The card may be another than before, so the outputs are worked out again.
            if !point.is_stale() {
                plan.basis = None;
            }
        }
        let mut passing = Card::default();
        let card = handle.and_then(|card| self.cards.sampled(card, time_of_value(point)));
        let card = card.unwrap_or(&mut passing);
        (plan.updated, card.updated, card.newest) = (now, now, card.newest.max(point.time));

        let value = point.number().filter(|_| !point.is_stale());
        let named = value.filter(|_| names_value(field)).map(f64::to_bits);
        let basis = Some((card.revision, card.owners.signature(&plan.instance, point.time), named));
        if plan.basis.is_none() || value.is_some() && plan.basis != basis {
            let input = Input { series: store.view(point.series), field, details: &card.details };
            let holders = card.owners.labels(&plan.instance, point.time, field, self.join);
            let targets =
                with_holders(self.dialect.targets(input, value), &holders, input, &*self.dialect);
            if let Some(field) = field.filter(|_| is_kept) {
                if card.events.iter().all(|(known, _)| *known != field) {
                    card.events.extend(self.dialect.events(field).map(|events| (field, events)));
                }
                let own = card.events.iter_mut().filter(|(known, _)| *known == field);
                own.for_each(|(_, events)| events.follow(point.series, input));
            }
            let key = store.key(point.series);
            let outputs: Vec<_> =
                targets.into_iter().map(|target| intern(target, key, store)).collect();
            let ended =
                plan.outputs.iter().filter(|(old, _)| outputs.iter().all(|(new, _)| new != old));
            self.out.extend(ended.map(|&(series, _)| Point::stale(series, point.time)));
            (plan.outputs, plan.basis) = (outputs, basis);
        }

        for (_, events) in card.events.iter_mut().filter(|(known, _)| Some(*known) == field) {
            if events.observe(point.series, point.time, value) {
                self.touched.extend(handle);
            }
        }
        for &(series, convert) in &plan.outputs {
            let converted = value.map(|value| match convert {
                Convert::Scale(scale) => scale.in_units(value),
                Convert::Times(factor) => value * factor,
                Convert::Complement => 1.0 - value,
            });
            self.out.push(match converted {
                Some(value) => {
                    Point { start: point.start, ..Point::sample(series, point.time, value) }
                }
                None => Point::stale(series, point.time),
            });
        }
        let gave_points = !plan.outputs.is_empty();
        if is_kept && value.is_some() {
            self.plans.insert(point.series, plan);
        }
        gave_points
    }
}
