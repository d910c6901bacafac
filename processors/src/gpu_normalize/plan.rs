//! Works out the route of a new input series, and caches it for the series' later points.

use std::collections::BTreeSet;

use gpupipe_gpu::cards;
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesKey, SeriesView, Store};
use gpupipe_model::{Attribute, Labels, Point, Timestamp, Value};

use super::card::Card;
use super::line::{self, Line};
use super::mapping::{self, Vendor};
use super::owner::{self, Owner, Pod};
use super::route::{LineRoute, Route};
use super::state::Normalizer;
use super::{labels, portable};

impl Normalizer {
    /// The route of a point's series. The route is planned if the cache has no valid route.
    #[inline]
    pub(super) fn route(&mut self, point: Point<'_>, store: &mut Store, now: Timestamp) -> Route {
        if !matches!(point.value, Value::Number(_) | Value::None) {
            return Route::Pass;
        }
        if let Some(route) = self.routes.get(point.series) {
            let is_valid = match route {
                Route::Line(line) => {
                    let card = self.cards.get(line.card as usize);
                    card.is_some_and(|card| card.generation == line.generation)
                }
                Route::Renamed(output) => store.renew(output),
                Route::Pass
                | Route::Unplaced(_)
                | Route::Up(_)
                | Route::Native(_)
                | Route::PartitionPlaceholder => true,
            };
            if is_valid {
                return route;
            }
        }
        let Some(route) = self.plan(point, store, now) else {
            self.routes.remove(point.series);
            self.metrics.skipped.add(1);
            return Route::Pass;
        };
        self.routes.insert(point.series, route);
        route
    }

    /// Decides where a series' points go. `None` if there is no room to track the series.
    #[cold]
    fn plan(&mut self, point: Point<'_>, store: &mut Store, now: Timestamp) -> Option<Route> {
        let view = store.view(point.series);
        match view.metric.name.as_str() {
            "up" => return Some(Route::Up(self.page_key(view, &[], &self.owner_labels))),
            "gpu_up" => return Some(Route::Native(self.page_key(view, &[], &self.owner_labels))),
            _ => {}
        }
        if portable::names_holders(view) {
            return Some(Route::Renamed(portable::restore_holder_labels(point.series, store)));
        }
        let Some(mapping) = mapping::lookup(view) else {
            return Some(mapping::unplaced(view).map_or(Route::Pass, Route::Unplaced));
        };
        let mut line = Line::read(view, &mapping, &self.owner_labels);
        if line.is_partition_placeholder {
            return Some(Route::PartitionPlaceholder);
        }

        // Comparing the line with the GPU's known cards may show that more labels are a holder's.
        let variants_key = self.hasher.hash_one((
            view.label("job"),
            view.label("instance"),
            cards::cluster(view),
            cards::machine(view),
            view.label("gpu_partition_id").parse::<u8>().ok().filter(|_| line.instance.is_none()),
            &line.device,
            &line.origin,
        ));
        if let Some(variants) = self.variants.get_mut(&variants_key) {
            let configured = &self.owner_labels;
            if let Some(learnt) = &variants.owner_labels {
                line = Line::read(view, &mapping, learnt);
            }
            let owner = Owner::of(view, None, variants.owner_labels_or(configured));
            let holder = owner.as_ref().map(|owner| &owner.labels);
            if mapping.field.is_some()
                && let Some(ended) = variants.learn(&line, holder, configured, &self.cards, store)
            {
                self.superseded.extend(ended.into_iter().map(|card| (card, point.time)));
                line = Line::read(view, &mapping, variants.owner_labels_or(configured));
            }
        }
        let variants = self.variants.get(&variants_key);
        let owner_labels = match variants {
            Some(variants) => variants.owner_labels_or(&self.owner_labels),
            None => &self.owner_labels,
        };

        // A metric that the catalogue lacks may have extra labels, which would hash to another page.
        // Such a line uses the page of the GPU's other lines to find the exporter's pod.
        let page_key = mapping.field.map(|_| self.page_key(view, mapping.consumed, owner_labels));
        let known_pod = page_key
            .or_else(|| variants?.cards.iter().find_map(|&card| self.cards[card].page))
            .and_then(|key| self.pages.get(&key)?.exporter_pod.as_ref());
        let exporter_pod = owner::exporter_pod(view);
        let owner = Owner::of(view, exporter_pod.as_ref().or(known_pod), owner_labels);

        let position = self.find_or_add_card(&line, mapping.vendor, variants_key, store, now)?;
        if let Some(page_key) = page_key {
            if self.cards[position].page.is_none() {
                self.cards[position].page = Some(page_key);
                self.pages.entry(page_key).or_default().cards.push(position);
            }
            if let Some(pod) = exporter_pod {
                self.set_exporter_pod(page_key, pod);
            }
        }
        let card = &mut self.cards[position];
        if !point.is_stale() {
            card.derived.add_details(&line.details);
        }
        let (positions, secondary) = card.place(point.series, &line, &mapping, owner, store)?;
        Some(Route::Line(LineRoute {
            card: position as u32,
            generation: card.generation,
            positions,
            secondary,
            unplaced: line.unplaced(),
            unit: mapping.unit,
            preference: mapping.preference,
            xid_source: mapping.xid_source,
            last_time: Timestamp(0),
        }))
    }

    /// A hash that identifies the page that a series is on. It covers the labels that the scraper
    /// added, and also the node if those labels name no scrape target. The `consumed` labels belong
    /// to the metric, and are left out.
    fn page_key(
        &self,
        view: SeriesView<'_>,
        consumed: &[&str],
        owner_labels: &BTreeSet<String>,
    ) -> u64 {
        let context = view
            .labels()
            .filter(|label| line::is_context(label.key, owner_labels))
            .filter(|label| !consumed.contains(&label.key))
            .map(|label| (label.key, label.value));
        let target = view.first_label(&["instance", "service.instance.id"]);
        let node = if target.is_empty() { labels::node(view) } else { "" };
        self.hasher.hash_one((Labels::from_pairs(context), node))
    }

    /// The position of a line's card. `None` if the card is new and the store is full.
    fn find_or_add_card(
        &mut self,
        line: &Line,
        vendor: Vendor,
        variants_key: u64,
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
        let up_series = store.series(key);
        if !self.by_up_series.contains_key(&up_series) && store.has_room() {
            let generation = self.generations.allocate();
            let card = Card::new(up_series, vendor, variants_key, generation, now);
            let position = self.cards.insert(card);
            self.by_up_series.insert(up_series, position);
            self.variants.entry(variants_key).or_default().cards.push(position);
        }
        self.by_up_series.get(&up_series).copied()
    }

    /// Records which pod serves a page, and ends any allocation that was credited to that pod.
    pub(super) fn set_exporter_pod(&mut self, page_key: u64, pod: Pod) {
        let Some(page) = self.pages.get_mut(&page_key) else { return };
        if page.exporter_pod.as_ref() == Some(&pod) {
            return;
        }
        for &position in &page.cards {
            let card = &mut self.cards[position];
            let before = card.holders.len();
            card.holders.retain(|holder| holder.owner.unconfirmed_pod.as_ref() != Some(&pod));
            if card.holders.len() < before {
                card.generation = self.generations.allocate();
            }
        }
        page.exporter_pod = Some(pod);
    }
}
