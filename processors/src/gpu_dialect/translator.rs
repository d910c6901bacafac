//! Translates one point of a portable series into the points of its output series.

use gpupipe_gpu::cards::{CardRef, CardTable};
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Attribute, Batch, Labels, Point, Timestamp};

use super::card::{Card, find_card, time_of_value};
use super::dialect::{Dialect, has_value_in_labels};
use super::events::{EventFormats, Events};
use super::holders::Join;
use super::plan::{Dependencies, Plan};
use super::series::{Input, Output, OutputSpec};

/// A point that events are counted from. A stale marker has no value.
struct EventPoint {
    time: Timestamp,
    card: CardRef,
    field: Field,
    series: SeriesId,
    value: Option<f64>,
}

/// A dialect, together with the buffers for translating a batch.
pub(super) struct Translator {
    pub dialect: Box<dyn Dialect>,
    pub join: Join,
    pub formats: EventFormats,
    /// The points of the current batch whose events are yet to be counted.
    event_points: Vec<EventPoint>,
    /// The output of the current batch.
    pub out: Batch,
}

impl Translator {
    pub(super) fn new(dialect: Box<dyn Dialect>, join: Join) -> Self {
        let formats = EventFormats {
            xids: dialect.event_format(Field::XidErrors),
            clock_events: dialect.event_format(Field::ThrottleReasons),
        };
        Self { dialect, join, formats, event_points: Vec::new(), out: Batch::default() }
    }

    /// Brings a series' plan up to date, and emits a point for each of the plan's outputs.
    /// `is_tracked` is false if the plan will not be kept, and the series' events are then not counted.
    /// Returns whether the point has any output.
    pub(super) fn translate(
        &mut self,
        cards: &mut CardTable<Card>,
        plan: &mut Plan,
        is_tracked: bool,
        point: Point<'_>,
        field: Option<Field>,
        store: &mut Store,
    ) -> bool {
        let card_ref = resolve_card(cards, plan, point, store);
        // A card that the store has no room for is treated as having no details and no holders.
        let mut untracked_card = Card::default();
        let card = card_ref.and_then(|card| cards.sampled(card, time_of_value(point)));
        let card = card.unwrap_or(&mut untracked_card);
        card.updated = plan.updated;
        if is_tracked {
            card.newest = card.newest.max(point.time);
        }
        let is_late = point.time < plan.newest;
        plan.newest = plan.newest.max(point.time);

        let value = point.number().filter(|_| !point.is_stale());
        let events =
            field.and_then(|field| Some((field, self.formats.get(field)?))).filter(|_| is_tracked);
        if let Some((card, (field, _))) = card_ref.zip(events) {
            let (time, series) = (point.time, point.series);
            self.event_points.push(EventPoint { time, card, field, series, value });
        }
        let dependencies = Some(Dependencies {
            revision: card.revision,
            holders: card.holders.hash_at(&plan.instance, point.time),
            value: value.filter(|_| has_value_in_labels(field)).map(f64::to_bits),
        });
        // The output series are worked out again if what they depend on has changed. That is
        // skipped for a stale marker, which must end the outputs that the series already has.
        let has_changed = plan.dependencies != dependencies;
        if has_changed && (value.is_some() || is_late || plan.outputs.is_empty()) {
            let input = Input { series: store.view(point.series), field, details: &card.details };
            let holders = card.holders.labels(&plan.instance, point.time, input, self.join);
            let specs = self.dialect.outputs(input, value);
            let specs = copy_for_holders(specs, &holders, input, &*self.dialect);
            if !is_late && let Some((field, format)) = events {
                if card.events.iter().all(|events| events.field != field) {
                    card.events.push(Events::new(field));
                }
                if let Some(events) = card.events.iter_mut().find(|events| events.field == field) {
                    events.add_source(point.series, input, format);
                }
            }
            let key = store.key(point.series);
            let outputs: Vec<_> = specs.into_iter().map(|spec| spec.intern(key, store)).collect();
            // A late or repeated point goes to the series of its own time, and ends no later one.
            if is_late {
                return self.push(&outputs, point, value);
            }
            plan.replace_outputs(outputs, point.time, &mut self.out);
            plan.dependencies = dependencies;
        }
        self.push(&plan.outputs, point, value)
    }

    /// Emits a point for each of `outputs`. Returns whether there are any.
    #[inline]
    fn push(&mut self, outputs: &[Output], point: Point<'_>, value: Option<f64>) -> bool {
        for output in outputs {
            self.out.push(match value {
                Some(value) => {
                    let value = output.conversion.apply(value);
                    Point { start: point.start, ..Point::sample(output.series, point.time, value) }
                }
                None => Point::stale(output.series, point.time),
            });
        }
        !outputs.is_empty()
    }

    /// Counts the events of the current batch, and emits the counts as of each timestamp.
    pub(super) fn emit_events(&mut self, cards: &mut CardTable<Card>, store: &mut Store) {
        if !self.event_points.is_sorted_by_key(|point| point.time) {
            self.event_points.sort_by_key(|point| point.time);
        }
        for points in self.event_points.chunk_by(|a, b| a.time == b.time) {
            for point in points {
                if let Some(events) = events_of(cards, point) {
                    events.observe(point.series, point.time, point.value);
                }
            }
            for point in points {
                if let Some((events, format)) =
                    events_of(cards, point).zip(self.formats.get(point.field))
                {
                    events.emit(format, &mut self.out, store);
                }
            }
        }
        self.event_points.clear();
    }
}

/// The events that `point` counts towards.
fn events_of<'a>(cards: &'a mut CardTable<Card>, point: &EventPoint) -> Option<&'a mut Events> {
    cards.get_mut(point.card)?.events.iter_mut().find(|events| events.field == point.field)
}

/// The card of a point's series, from its plan or else by a look-up. `None` if the card is new and
/// the store is full.
fn resolve_card(
    cards: &mut CardTable<Card>,
    plan: &mut Plan,
    point: Point<'_>,
    store: &Store,
) -> Option<CardRef> {
    if let Some(card) = plan.card.filter(|&card| cards.is_current(card)) {
        return Some(card);
    }
    let found = find_card(cards, point, store);
    plan.card = found.filter(|found| !found.is_provisional).map(|found| found.card);
    // The look-up may give a different card than before, so the outputs are worked out again.
    if !point.is_stale() {
        plan.dependencies = None;
    }
    found.map(|found| found.card)
}

/// Copies each output series once for each holder, and adds the holder's labels to the copy. A label
/// that the input has with the same value, such as `job`, is not the holder's, and is not added.
fn copy_for_holders(
    specs: Vec<OutputSpec>,
    holders: &[&Labels],
    input: Input<'_>,
    dialect: &dyn Dialect,
) -> Vec<OutputSpec> {
    if holders.is_empty() {
        return specs;
    }
    let mut copies = Vec::new();
    for spec in &specs {
        for holder in holders {
            let added = holder
                .pairs()
                .filter(|&(key, value)| input.series.label(key) != value)
                .map(|(key, value)| Attribute::text(dialect.holder_label(key), value));
            let labels = spec.labels.as_received().map(Attribute::from).chain(added).collect();
            copies.push(OutputSpec { labels, ..spec.clone() });
        }
    }
    copies
}
