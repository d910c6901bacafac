//! Works out the route of a new input series, and caches it for the series' later points.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};

use gpupipe_gpu::cards;
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesView, Store};
use gpupipe_model::{Attribute, Labels, Point, Value};
use siphasher::sip::SipHasher13;

use super::card::Card;
use super::clock::Now;
use super::line::{self, Line};
use super::mapping::{self, Vendor};
use super::owner::{self, Owner, Pod};
use super::route::{LineRoute, Route};
use super::state::Normalizer;
use super::{labels, portable};

impl Normalizer {
    /// The route of a point's series. The route is planned if the cache has no valid route.
    #[inline]
    pub(super) fn route(&mut self, point: Point<'_>, store: &mut Store, now: Now) -> Route {
        if !matches!(point.value, Value::Number(_) | Value::None) {
            return Route::Pass;
        }
        if let Some(route) = self.routes.get(point.series) {
            let is_valid = match route {
                Route::Line(line) => {
                    let card = self.state.cards.get(line.card as usize);
                    let line = card.and_then(|card| card.lines.get(usize::from(line.line)));
                    line.is_some_and(|line| line.series == point.series)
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
    fn plan(&mut self, point: Point<'_>, store: &mut Store, now: Now) -> Option<Route> {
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
        let variants_key = hash((
            view.label("job"),
            view.label("instance"),
            cards::cluster(view),
            cards::machine(view),
            view.label("gpu_partition_id").parse::<u8>().ok().filter(|_| line.instance.is_none()),
            &line.device,
            &line.origin,
        ));
        let configured = &self.owner_labels;
        let mut owner_labels = Cow::Borrowed(configured);
        if let Some(variants) = self.state.variants.get_mut(&variants_key) {
            if !variants.learnt_labels.is_empty() {
                owner_labels = variants.owner_labels(configured);
                line = Line::read(view, &mapping, &owner_labels);
            }
            let owner = Owner::of(view, None, &owner_labels);
            let holder = owner.as_ref().map(|owner| &owner.labels);
            if mapping.field.is_some()
                && let Some(ended) = variants.learn(&line, holder, &self.state.cards, store)
            {
                for card in ended {
                    variants.inherit_xids(&self.state.cards[self.by_up_series[&card]]);
                    self.superseded.push((card, point.time));
                }
                owner_labels = variants.owner_labels(configured);
                line = Line::read(view, &mapping, &owner_labels);
            }
        }
        let variants = self.state.variants.get(&variants_key);
        let owner_labels = &*owner_labels;

        // A metric that the catalogue lacks may have extra labels, which would hash to another page.
        // Such a line uses the page of the GPU's other lines to find the exporter's pod.
        let page_key = mapping.field.map(|_| self.page_key(view, mapping.consumed, owner_labels));
        let known_pod = page_key
            .or_else(|| variants?.cards.iter().find_map(|&card| self.state.cards[card].page))
            .and_then(|key| self.state.pages.get(&key)?.exporter_pod.as_ref());
        let exporter_pod = owner::exporter_pod(view);
        let owner = Owner::of(view, exporter_pod.as_ref().or(known_pod), owner_labels);

        let up_series = up_series(&line, store);
        self.supersede_outdated(variants_key, up_series, point.time);
        let position =
            self.find_or_add_card(up_series, mapping.vendor, variants_key, store, now)?;
        if let Some(page_key) = page_key {
            if self.state.cards[position].page.is_none() {
                self.state.cards[position].page = Some(page_key);
                self.state.pages.entry(page_key).or_default().cards.push(position);
            }
            if let Some(pod) = exporter_pod {
                self.set_exporter_pod(page_key, pod, store);
            }
        }
        let card = &mut self.state.cards[position];
        let line = card.place(point.series, &line, &mapping, owner, store)? as u16;
        Some(Route::Line(LineRoute { card: position as u32, line, unplaced: card.unplaced(store) }))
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
        hash((Labels::from_pairs(context), node))
    }

    /// The position of a line's card. `None` if the card is new and the store is full.
    fn find_or_add_card(
        &mut self,
        up_series: SeriesId,
        vendor: Vendor,
        variants_key: u64,
        store: &Store,
        now: Now,
    ) -> Option<usize> {
        if !self.by_up_series.contains_key(&up_series) && store.has_room() {
            let mut card = Card::new(up_series, vendor, variants_key, now.served);
            let variants = self.state.variants.entry(variants_key).or_default();
            if let Some(xids) = &variants.inherited_xids {
                card.xids = (**xids).clone();
            }
            let position = self.state.cards.insert(card);
            self.by_up_series.insert(up_series, position);
            variants.cards.push(position);
        }
        self.by_up_series.get(&up_series).copied()
    }

    /// Caches the routes of all of a card's lines, after they have been loaded or have moved.
    pub(super) fn route_lines(&mut self, position: usize, store: &Store) {
        let card = &self.state.cards[position];
        let unplaced = card.unplaced(store);
        for (nth, line) in card.lines.iter().enumerate() {
            let route = LineRoute { card: position as u32, line: nth as u16, unplaced };
            self.routes.insert(line.series, Route::Line(route));
        }
    }

    /// Records which pod serves a page, and ends any allocation that was credited to that pod.
    pub(super) fn set_exporter_pod(&mut self, page_key: u64, pod: Pod, store: &Store) {
        let Some(page) = self.state.pages.get_mut(&page_key) else { return };
        if page.exporter_pod.as_ref() == Some(&pod) {
            return;
        }
        page.exporter_pod = Some(pod.clone());
        for position in page.cards.clone() {
            if self.state.cards[position].remove_holders_in(&pod) {
                self.route_lines(position, store);
            }
        }
    }
}

/// The `gpu_up` series of a line's card.
fn up_series(line: &Line, store: &mut Store) -> SeriesId {
    let labels =
        line.context.as_received().chain(line.device.iter()).map(Attribute::from).collect();
    let key = SeriesKey {
        metric: store.describe(Field::Up.row().metric()),
        origin: store.origins.intern(line.origin.clone()),
        attrs: store.attrs.intern(labels),
    };
    store.series(key)
}

/// A hash that is the same in every process, so that it can be stored.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = SipHasher13::new();
    value.hash(&mut hasher);
    hasher.finish()
}
