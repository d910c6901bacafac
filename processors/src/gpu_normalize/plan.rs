//! Decides once for each series where its points go.

use std::collections::BTreeSet;

use gpupipe_gpu::cards::{self, Unplaced};
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesView, Store};
use gpupipe_model::{Attribute, Labels, Point, Timestamp};

use super::card::{Card, Target};
use super::line::{self, Line};
use super::owner::{self, Owner, Pod};
use super::vocabulary::{self, Secondary, Sense, Unit, Vendor};
use super::xids::Witness;
use super::{Normalizer, portable};

#[derive(Clone, Copy)]
pub(super) struct LineRoute {
    pub card: u32,
    pub serial: u32,
    pub target: Target,
    /// The position of a second figure that it gives, and how.
    pub secondary: Option<(u16, Secondary)>,
    /// Why its labels do not tell its card from all others, if they do not.
    pub unplaced: Option<Unplaced>,
    pub unit: Unit,
    pub preference: u8,
    pub xids: Option<Witness>,
    /// The time of its last point.
    pub last: Timestamp,
}

#[derive(Clone, Copy)]
pub(super) enum Route {
    Pass,
    /// A figure of some GPU that names no card. It passes, and is counted.
    Unplaced(Unplaced),
    /// A scraper's `up`, which passes, and has the labels of this page's exporter.
    Up(u64),
    /// `gpu_up`, which passes, and shows that this page is a gpupipe's.
    Native(u64),
    Renamed(SeriesId),
    /// A later partition's 0 for a figure of the card.
    Echo,
    Line(LineRoute),
}

impl Normalizer {
    /// `None` if there is no room for it.
    #[cold]
    pub(super) fn plan(
        &mut self,
        point: Point<'_>,
        store: &mut Store,
        now: Timestamp,
    ) -> Option<Route> {
        let view = store.view(point.series);
        match view.metric.name.as_str() {
            "up" => return Some(Route::Up(self.page_of(view, &[], &self.owner_labels))),
            "gpu_up" => return Some(Route::Native(self.page_of(view, &[], &self.owner_labels))),
            _ if portable::names_holders(view) => {
                return Some(Route::Renamed(portable::repair(point.series, store)));
            }
            _ => {}
        }
        let Some(sense) = vocabulary::sense(view) else {
            return Some(vocabulary::unplaced(view).map_or(Route::Pass, Route::Unplaced));
        };
        let mut line = Line::read(view, &sense, &self.owner_labels);
        if line.is_echo {
            return Some(Route::Echo);
        }
        let family = self.hasher.hash_one((
            view.label("job"),
            view.label("instance"),
            cards::machine(view),
            &line.device,
            &line.origin,
        ));
        if let Some(known) = self.families.get_mut(&family) {
            if let Some(learnt) = &known.owner_labels {
                line = Line::read(view, &sense, learnt);
            }
            let labels = known.owner_labels.as_ref().unwrap_or(&self.owner_labels);
            let holder = Owner::of(view, None, labels).map(|owner| owner.labels);
            if sense.field.is_some()
                && let Some(split) =
                    known.learn(&line, holder.as_ref(), &self.owner_labels, &self.cards, store)
            {
                self.split.extend(split.into_iter().map(|anchor| (anchor, point.time)));
                line = Line::read(
                    view,
                    &sense,
                    known.owner_labels.as_ref().unwrap_or(&self.owner_labels),
                );
            }
        }
        let learnt = self.families.get(&family).and_then(|known| known.owner_labels.as_ref());
        let labels = learnt.unwrap_or(&self.owner_labels);
        let page = sense.field.map(|_| self.page_of(view, sense.consumed, labels));
        let exporter = owner::exporter(view);
        // A line with labels of its own does not hash to its page, but its card's other lines do.
        let cards = self.families.get(&family).into_iter().flat_map(|known| &known.cards);
        let known = page.or_else(|| cards.filter_map(|&card| self.cards[card].page).next());
        let known = known.and_then(|page| self.pages.get(&page)?.pod.as_ref());
        let owner = Owner::of(view, exporter.as_ref().or(known), labels);
        let position = self.card_of(&line, sense.vendor, family, store, now)?;
        if let Some(page) = page {
            if self.cards[position].page.is_none() {
                self.cards[position].page = Some(page);
                self.pages.entry(page).or_default().cards.push(position);
            }
            exporter.into_iter().for_each(|pod| self.learn_exporter(page, pod));
        }
        let card = &mut self.cards[position];
        if !point.is_stale() {
            card.derived.describe(&line.details);
        }
        let (target, secondary) = card.place(point.series, &line, &sense, owner, store)?;
        let Sense { unit, preference, xids, .. } = sense;
        Some(Route::Line(LineRoute {
            card: position as u32,
            serial: card.serial,
            target,
            secondary,
            unplaced: line.unplaced(),
            unit,
            preference,
            xids,
            last: Timestamp(0),
        }))
    }

    /// A page is known by the labels that its scraper gave it, or else by its node.
    fn page_of(&self, view: SeriesView<'_>, own: &[&str], owner_labels: &BTreeSet<String>) -> u64 {
        let is_context = |key: &str| line::is_context(key, owner_labels) && !own.contains(&key);
        let labels = view
            .labels()
            .filter(|label| is_context(label.key))
            .map(|label| (label.key, label.value));
        let has_target = !line::first(view, &["instance", "service.instance.id"]).is_empty();
        let node = if has_target { "" } else { line::node(view) };
        self.hasher.hash_one((Labels::from_pairs(labels), node))
    }

    fn card_of(
        &mut self,
        line: &Line,
        vendor: Vendor,
        family: u64,
        store: &mut Store,
        now: Timestamp,
    ) -> Option<usize> {
        let labels =
            line.context.as_received().chain(line.device.iter()).map(Attribute::from).collect();
        let key = SeriesKey {
            metric: store.describe(Field::Up.row().metric()),
            origin: store.origins.intern(line.origin.clone()),
            attrs: store.attrs.intern(labels),
        };
        let anchor = store.series(key);
        if !self.by_anchor.contains_key(&anchor) && store.has_room() {
            let serial = self.next_serial();
            let position = self.cards.insert(Card::new(anchor, vendor, family, serial, now));
            self.by_anchor.insert(anchor, position);
            self.families.entry(family).or_default().cards.push(position);
        }
        self.by_anchor.get(&anchor).copied()
    }

    /// Allocations that were credited to the exporter's pod end.
    pub(super) fn learn_exporter(&mut self, page: u64, pod: Pod) {
        let Some(page) = self.pages.get_mut(&page).filter(|page| page.pod.as_ref() != Some(&pod))
        else {
            return;
        };
        for &position in &page.cards {
            let card = &mut self.cards[position];
            let before = card.holders.len();
            card.holders.retain(|holder| holder.owner.unproven.as_ref() != Some(&pod));
            if card.holders.len() < before {
                self.serials = self.serials.wrapping_add(1);
                card.serial = self.serials;
            }
        }
        page.pod = Some(pod);
    }
}
