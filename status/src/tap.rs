//! Copies a pipeline's GPU figures to the board as they pass. Like a processor, it plans once for
//! each series; unlike one, it goes by the clock, since the page shows what has arrived lately.

use std::sync::Arc;

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::{SeriesMap, SeriesView, Store};
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::metrics::{Counter, Registry};

use super::board::{self, Contents, Seconds, clip};
use super::book::{Book, Item};
use super::card::{Card, Device, FIGURES, Fact};
use super::{Board, Outline};

/// Of one card, those that have gone included. Past it, the card is learnt anew.
const MAX_DEVICES: usize = 32;
const MAX_FACTS: usize = 128;

/// Where and how a pipeline is tapped.
#[derive(Clone)]
pub struct Watch {
    /// How many of its processors come first.
    pub place: usize,
    board: Board,
    /// Its name, if it has `gpu_accounting`.
    book: Option<String>,
    tenant_label: String,
    /// For the cards, and for the books.
    max_bytes: usize,
    max_book_bytes: usize,
    skipped: Counter,
}

impl Watch {
    pub(super) fn new(
        place: usize,
        outline: &Outline,
        board: &Board,
        registry: &Registry,
        max_bytes: usize,
    ) -> Self {
        let help = "Points that the status page had no room for. They are passed on all the same.";
        Self {
            place,
            board: board.clone(),
            book: outline.processor("gpu_accounting").map(|_| outline.name.clone()),
            tenant_label: outline.tenant_label().into(),
            max_bytes: max_bytes / 4 * 3,
            max_book_bytes: max_bytes / 4,
            skipped: registry.counter(("gpupipe_status_skipped_total", Vec::new()), help),
        }
    }

    /// Makes the processor that copies the pipeline's GPU readings to the board.
    pub fn tap(&self) -> Box<dyn Processor> {
        Box::new(Tap { watch: self.clone(), routes: SeriesMap::default() })
    }
}

#[derive(Clone, Copy)]
enum Route {
    Ignored,
    Usage(Item),
    Device(Target),
    /// There was no room, as of the sweep at this time.
    Refused(Seconds),
}

#[derive(Clone, Copy)]
struct Target {
    card: u32,
    serial: u32,
    device: u8,
    field: Field,
    /// Its place in [`FIGURES`], or past the end for a fact.
    figure: u8,
}

struct Tap {
    watch: Watch,
    routes: SeriesMap<Route>,
}

impl Processor for Tap {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, _: Timestamp) {
        let (Self { watch, routes }, now) = (self, board::now());
        let contents = &mut *watch.board.contents(now);
        for (row, &series) in batch.series().iter().enumerate() {
            let route = match routes.get(series) {
                Some(Route::Ignored) => continue,
                Some(route) if is_current(route, contents) => route,
                // A marker is no sign of a card.
                _ if batch.get(row).is_stale()
                    && uuid(store.view(series))
                        .is_some_and(|own| !contents.by_uuid.contains_key(&own)) =>
                {
                    continue;
                }
                _ => {
                    let route = watch.plan(store.view(series), contents, now);
                    let route = route.unwrap_or(Route::Refused(contents.swept));
                    routes.insert(series, route);
                    route
                }
            };
            if watch.apply(route, batch.get(row), store, contents, now).is_none() {
                watch.skipped.add(1);
            }
        }
    }
}

/// What a series' card is known by, if it has one.
fn uuid(series: SeriesView<'_>) -> Option<Arc<str>> {
    match ["gpu_uuid", "node", "gpu"].map(|key| clip(series.label(key))) {
        ["", _, ""] => None,
        ["", node, index] => Some(format!("{node}/{index}").into()),
        [uuid, ..] => Some(uuid.into()),
    }
}

fn is_current(route: Route, contents: &Contents) -> bool {
    match route {
        Route::Ignored | Route::Usage(_) => true,
        Route::Device(Target { card, serial, .. }) => {
            contents.cards.get(card as usize).is_some_and(|card| card.serial == serial)
        }
        Route::Refused(swept) => swept == contents.swept,
    }
}

impl Watch {
    /// `None` if there is no room.
    #[cold]
    fn plan(&self, series: SeriesView<'_>, contents: &mut Contents, now: Seconds) -> Option<Route> {
        let name = series.metric.name.as_str();
        let facts = [Field::Allocation, Field::Verdict, Field::XidErrors];
        let mut fields = FIGURES.into_iter().chain(facts).enumerate();
        let Some((figure, field)) = fields.find(|(_, field)| field.row().name == name) else {
            let item = Item::of(series).filter(|_| self.book.is_some());
            return Some(item.map_or(Route::Ignored, Route::Usage));
        };
        let Some(uuid) = uuid(series) else { return Some(Route::Ignored) };
        let position = self.card(uuid, series, contents, now)?;
        let card = &mut contents.cards[position];
        let is_own = field.row().scope == Scope::Device || field == Field::KernelActive;
        let [instance, profile] = ["gpu_instance", "mig_profile"]
            .map(|key| if is_own { clip(series.label(key)) } else { "" });
        let is_it = |own: &Device| {
            *own.instance == *instance && (instance.is_empty() || *own.profile == *profile)
        };
        let device = card.devices.iter().position(is_it).unwrap_or(card.devices.len());
        if device == MAX_DEVICES {
            contents.remove(position);
            return self.plan(series, contents, now);
        } else if device == card.devices.len() {
            let new =
                Device { instance: instance.into(), profile: profile.into(), ..Device::default() };
            contents.room.take(new.bytes(), self.max_bytes, now)?;
            card.devices.push(new);
        }
        let (card, serial, device, figure) =
            (position as u32, card.serial, device as u8, figure as u8);
        Some(Route::Device(Target { card, serial, device, field, figure }))
    }

    /// The position of a series' card, which is added if it is new.
    fn card(
        &self,
        uuid: Arc<str>,
        series: SeriesView<'_>,
        contents: &mut Contents,
        now: Seconds,
    ) -> Option<usize> {
        let [node, index, model] = ["node", "gpu", "model"].map(|key| clip(series.label(key)));
        if let Some(&position) = contents.by_uuid.get(&uuid) {
            // A rented card may come back in another machine.
            let card = &mut contents.cards[position];
            for (known, new) in
                [(&mut card.node, node), (&mut card.index, index), (&mut card.model, model)]
            {
                if !new.is_empty() && **known != *new {
                    *known = new.into();
                }
            }
            return Some(position);
        }
        contents.serial = contents.serial.wrapping_add(1);
        let card = Card {
            serial: contents.serial,
            uuid: uuid.clone(),
            node: node.into(),
            index: index.into(),
            model: model.into(),
            is_simulated: series.label("simulated") == "true",
            devices: vec![Device::default()],
            seen: now,
        };
        // The last quarter is for the holders and verdicts of the cards that are shown.
        contents.room.take(card.bytes(), self.max_bytes / 4 * 3, now)?;
        let position = contents.cards.insert(card);
        contents.by_uuid.insert(uuid, position);
        Some(position)
    }

    /// `None` if there is no room.
    #[inline]
    fn apply(
        &self,
        route: Route,
        point: Point<'_>,
        store: &Store,
        Contents { cards, books, room, book_room, .. }: &mut Contents,
        now: Seconds,
    ) -> Option<()> {
        match route {
            Route::Ignored => Some(()),
            Route::Refused(_) => None,
            Route::Usage(item) => {
                let book = books.entry(self.book.clone()?).or_insert_with(|| Book::new(now));
                let counter = (item, store.view(point.series), &*self.tenant_label);
                let take_room = |bytes| book_room.take(bytes, self.max_book_bytes, now);
                book.observe(counter, point.number(), now, take_room)
            }
            Route::Device(Target { card, device, field, figure, .. }) => {
                let card = &mut cards[card as usize];
                let device = &mut card.devices[usize::from(device)];
                let value = point.number().and_then(|value| field.row().accept(value));
                if value.is_some() {
                    card.seen = now;
                }
                let Some(reading) = device.readings.get_mut(usize::from(figure)) else {
                    let value = value.filter(|&value| value > 0.0);
                    let take_room = |bytes| room.take(bytes, self.max_bytes, now);
                    return self.note(
                        &mut device.facts,
                        (field, point, value),
                        store,
                        now,
                        take_room,
                    );
                };
                *reading = value.map_or((0.0, 0), |value| (value as f32, now));
                Some(())
            }
        }
    }

    /// Renews, adds or ends a fact. Two pipelines, or two sources, may give the same one.
    fn note(
        &self,
        facts: &mut Vec<Fact>,
        (field, point, value): (Field, Point<'_>, Option<f64>),
        store: &Store,
        seen: Seconds,
        take_room: impl FnOnce(usize) -> Option<()>,
    ) -> Option<()> {
        let series = point.series;
        let Some(value) = value else {
            facts.retain_mut(|fact| {
                fact.has_ended |= fact.series == series;
                fact.series != series || fact.is_fault() && point.is_stale()
            });
            return Some(());
        };
        if let Some(fact) = facts.iter_mut().find(|fact| fact.series == series) {
            (fact.value, fact.seen, fact.has_ended) = (value, seen, false);
            return Some(());
        }
        let labels = Fact::labels(field, store.view(series), &self.tenant_label);
        let new = Fact { field, series, labels, value, seen, has_ended: false };
        match facts.iter().position(|fact| fact.field == field && fact.labels == new.labels) {
            Some(at) => facts[at] = new,
            None => {
                (facts.len() < MAX_FACTS).then(|| take_room(new.bytes()))??;
                facts.reserve_exact(1);
                facts.push(new);
            }
        }
        Some(())
    }
}
