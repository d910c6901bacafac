//! Translates one point of a portable series into the points of its output series.

use gpupipe_gpu::cards::{CardRef, CardTable};
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::Store;
use gpupipe_model::{Attribute, Batch, Labels, Point, Timestamp};

use super::card::{Card, find_card, time_of_value};
use super::dialect::{Dialect, has_value_in_labels};
use super::holders::Join;
use super::plan::{Dependencies, Plan};
use super::series::{Input, OutputSpec};

/// A dialect, together with the state of the cards whose series it translates.
pub(super) struct Translator {
    pub dialect: Box<dyn Dialect>,
    pub join: Join,
    pub cards: CardTable<Card>,
    /// The cards whose event counters have had a point in the current batch.
    cards_with_events: Vec<CardRef>,
    /// A reused buffer for the output of the current batch.
    pub out: Batch,
}

impl Translator {
    pub(super) fn new(dialect: Box<dyn Dialect>, join: Join) -> Self {
        Self {
            dialect,
            join,
            cards: CardTable::default(),
            cards_with_events: Vec::new(),
            out: Batch::default(),
        }
    }

    /// Brings a series' plan up to date, and emits a point for each of the plan's outputs.
    /// `is_tracked` is false if the plan will not be kept, and the series' events are then not counted.
    pub(super) fn translate(
        &mut self,
        plan: &mut Plan,
        is_tracked: bool,
        point: Point<'_>,
        field: Option<Field>,
        store: &mut Store,
        now: Timestamp,
    ) {
        let card_ref = self.resolve_card(plan, point, store);
        // A card that the store has no room for is treated as having no details and no holders.
        let mut untracked_card = Card::default();
        let card = card_ref.and_then(|card| self.cards.sampled(card, time_of_value(point)));
        let card = card.unwrap_or(&mut untracked_card);
        plan.updated = now;
        card.updated = now;
        card.newest = card.newest.max(point.time);

        let value = point.number().filter(|_| !point.is_stale());
        let dependencies = Some(Dependencies {
            revision: card.revision,
            holders: card.holders.hash_at(&plan.instance, point.time),
            value: value.filter(|_| has_value_in_labels(field)).map(f64::to_bits),
        });
        // The output series are worked out again if what they depend on has changed. That is
        // skipped for a stale marker, which must end the outputs that the series already has.
        if plan.dependencies.is_none() || value.is_some() && plan.dependencies != dependencies {
            let input = Input { series: store.view(point.series), field, details: &card.details };
            let holders = card.holders.labels(&plan.instance, point.time, field, self.join);
            let specs = self.dialect.outputs(input, value);
            let specs = copy_for_holders(specs, &holders, input, &*self.dialect);
            if is_tracked && let Some(field) = field {
                if card.events.iter().all(|events| events.field != field) {
                    card.events.extend(self.dialect.events(field));
                }
                if let Some(events) = card.events.iter_mut().find(|events| events.field == field) {
                    events.add_source(point.series, input);
                }
            }
            let key = store.key(point.series);
            let outputs = specs.into_iter().map(|spec| spec.intern(key, store)).collect();
            plan.replace_outputs(outputs, point.time, &mut self.out);
            plan.dependencies = dependencies;
        }

        if let Some(events) = card.events.iter_mut().find(|events| Some(events.field) == field) {
            let has_become_due = events.observe(point.series, point.time, value);
            if has_become_due && let Some(card_ref) = card_ref {
                self.cards_with_events.push(card_ref);
            }
        }
        for output in &plan.outputs {
            self.out.push(match value {
                Some(value) => {
                    let value = output.conversion.apply(value);
                    Point { start: point.start, ..Point::sample(output.series, point.time, value) }
                }
                None => Point::stale(output.series, point.time),
            });
        }
    }

    /// The card of a point's series, from its plan or else by a look-up. `None` if the card is new
    /// and the store is full.
    fn resolve_card(
        &mut self,
        plan: &mut Plan,
        point: Point<'_>,
        store: &Store,
    ) -> Option<CardRef> {
        if let Some(card) = plan.card.filter(|&card| self.cards.is_current(card)) {
            return Some(card);
        }
        let found = find_card(&mut self.cards, point, store);
        plan.card = found.filter(|found| !found.is_provisional).map(|found| found.card);
        // The look-up may give a different card than before, so the outputs are worked out again.
        if !point.is_stale() {
            plan.dependencies = None;
        }
        found.map(|found| found.card)
    }

    /// Emits the event counts of the cards that have had new points in the current batch.
    pub(super) fn emit_events(&mut self, store: &mut Store) {
        for card in self.cards_with_events.drain(..) {
            let Some(card) = self.cards.get_mut(card) else { continue };
            for events in &mut card.events {
                events.emit(&mut self.out, store);
            }
        }
    }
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
