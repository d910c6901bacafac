//! Decides once for each series where its points go.

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_gpu::holder::{SHARING_LABEL, Sharing};
use gpupipe_pipeline::model::{Attribute, Labels, Point, Timestamp};
use gpupipe_pipeline::store::{SeriesId, SeriesKey, SeriesView, Store};

use super::Normalizer;
use super::card::{Card, Holder, Partition, Target};
use super::figure::Figure;
use super::line::{self, Line};
use super::owner::{self, Owner, Pod};
use super::vocabulary::{self, Sense, Unit, Vendor};
use super::xids::Witness;

/// Of one card.
const MAX_FIGURES: usize = 4096;
const MAX_HOLDERS: usize = 1024;
const MAX_PARTITIONS: usize = 64;
const MAX_OWNER_LABELS: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct LineRoute {
    pub card: u32,
    pub serial: u32,
    pub target: Target,
    /// The position of a second figure that it stands in for.
    pub stands_for: Option<u16>,
    pub unit: Unit,
    pub preference: u8,
    pub xids: Option<Witness>,
    /// The time of its last point.
    pub last: Timestamp,
}

#[derive(Clone, Copy)]
pub(super) enum Route {
    Pass,
    /// A scraper's `up`, which passes, and has the labels of this page's exporter.
    Up(u64),
    /// A portable series, perhaps under other labels. If it is `gpu_up`, its page is a gpupipe's.
    Portable {
        output: SeriesId,
        page: Option<u64>,
    },
    /// A later partition's 0 for a figure of the card.
    Echo,
    Line(LineRoute),
}

/// What the line planned last had, to compare the next with.
#[derive(Default)]
pub(super) struct Neighbour {
    /// Its `job`, `instance`, node and time.
    scrape: u64,
    owner: Option<Labels>,
    context: Labels,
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
        if view.metric.name == "up" {
            return Some(Route::Up(self.page_of(view, &[])));
        } else if let Some(field) = Field::of_series(&view.metric.name, |key| view.label(key)) {
            return Some(self.plan_portable(point.series, field, store));
        }
        let Some(sense) = vocabulary::sense(view) else { return Some(Route::Pass) };
        let mut line = Line::read(view, &sense, &self.owner_labels);
        let mut page = None;
        if sense.field.is_some() {
            if self.learn_owner_labels(view, &line, point.time) {
                line = Line::read(view, &sense, &self.owner_labels);
            }
            page = Some(self.page_of(view, sense.consumed));
        }
        if line.is_echo {
            return Some(Route::Echo);
        }
        let exporter = owner::exporter(view);
        let known = page.and_then(|page| self.pages.get(&page)?.pod.as_ref());
        let owner = Owner::of(view, exporter.as_ref().or(known), &self.owner_labels);
        let position = self.card_of(&line, sense.vendor, store, now)?;
        if let Some(page) = page {
            if self.cards[position].page.replace(page).is_none() {
                self.pages.entry(page).or_default().cards.push(position);
            }
            exporter.into_iter().for_each(|pod| self.learn_exporter(page, pod));
        }
        let card = &mut self.cards[position];
        if !point.is_stale() {
            card.derived.describe(&line.details);
        }
        let (target, stands_for) = card.place(point.series, &line, &sense, owner, store)?;
        let Sense { unit, preference, xids, .. } = sense;
        Some(Route::Line(LineRoute {
            card: position as u32,
            serial: card.serial,
            target,
            stands_for,
            unit,
            preference,
            xids,
            last: Timestamp(0),
        }))
    }

    /// A page is known by the labels that its scraper gave it, or else by its node.
    fn page_of(&self, view: SeriesView<'_>, own: &[&str]) -> u64 {
        let is_context =
            |key: &str| line::is_context(key, &self.owner_labels) && !own.contains(&key);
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
            self.by_anchor
                .insert(anchor, self.cards.insert(Card::new(anchor, vendor, serial, now)));
        }
        self.by_anchor.get(&anchor).copied()
    }

    /// A gpupipe's page that a Prometheus has scraped has the same trouble with its pod's labels.
    fn plan_portable(&self, series: SeriesId, field: Field, store: &mut Store) -> Route {
        let view = store.view(series);
        let page = (field == Field::Up).then(|| self.page_of(view, &[]));
        if view.label("instance").is_empty()
            || !view.labels().any(|label| owner::is_label(label.key))
        {
            return Route::Portable { output: series, page };
        }
        let names_holder = view.metric.name.starts_with("gpu_allocation_")
            && view.label(SHARING_LABEL) != Sharing::Unknown.word();
        let owner = Owner::of(view, None, &Default::default()).filter(|_| names_holder);
        let (context, origin) = line::keeping(view, |key| !owner::is_label(key));
        let own = owner.iter().flat_map(|owner| owner.labels.iter());
        let key = SeriesKey {
            attrs: store
                .attrs
                .intern(context.as_received().chain(own).map(Attribute::from).collect()),
            origin: store.origins.intern(origin),
            ..store.key(series)
        };
        Route::Portable { output: store.series(key), page }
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

    /// dcgm-exporter can add pods' own labels, under any name. A scraper's are the same on all lines
    /// of one scrape, so a label that differs between two holders' lines is theirs.
    fn learn_owner_labels(&mut self, view: SeriesView<'_>, line: &Line, time: Timestamp) -> bool {
        let target = [view.label("job"), view.label("instance"), line::node(view)];
        let owner = Owner::of(view, None, &Default::default()).map(|owner| owner.labels);
        let scrape = self.hasher.hash_one((target, &line.origin, &view.metric.name, time));
        let own = Neighbour { scrape, owner, context: line.context.clone() };
        let (other, own) = (std::mem::replace(&mut self.neighbour, own), &self.neighbour);
        if other.scrape != own.scrape || other.owner == own.owner || target == [""; 3] {
            return false;
        }
        let mut has_learnt = false;
        for (one, another) in
            [(own, &other), (&other, own)].into_iter().filter(|(one, _)| one.owner.is_some())
        {
            for (key, _) in
                one.context.pairs().filter(|&(key, value)| another.context.get(key) != Some(value))
            {
                if self.owner_labels.len() < MAX_OWNER_LABELS
                    && self.owner_labels.insert(key.into())
                {
                    tracing::info!(
                        "processor `{}`: `{key}` differs from pod to pod, so it is taken as a holder's label",
                        self.name
                    );
                    has_learnt = true;
                }
            }
        }
        self.has_new_owner_labels |= has_learnt;
        has_learnt
    }
}

impl Card {
    /// Finds or adds what a line is about, and the second figure that it stands in for.
    fn place(
        &mut self,
        input: SeriesId,
        line: &Line,
        sense: &Sense,
        owner: Option<Owner>,
        store: &mut Store,
    ) -> Option<(Target, Option<u16>)> {
        let partition = match &line.instance {
            None => None,
            Some(instance) => {
                let is_it = |known: &Partition| known.instance == *instance;
                let new = || Partition { instance: instance.clone(), seen: Timestamp(0) };
                Some(find_or_add(&mut self.partitions, MAX_PARTITIONS, is_it, new)?)
            }
        };
        let mut figure = |field: Option<Field>| {
            let instance = line
                .instance
                .as_ref()
                .filter(|_| field.is_none_or(|own| own.row().scope == Scope::Device));
            let metric = field
                .map_or_else(|| store.view(input).metric.clone(), |field| field.row().metric());
            let tags = sense.tags.iter().map(|(key, value)| (*key, value.as_str()));
            let labels = tags
                .chain(field.and_then(|field| field.row().label))
                .chain(instance.into_iter().flat_map(|own| own.labels()));
            let series = store.extend(self.anchor, metric, labels);
            let new =
                || Figure::new(series, field, instance.is_some(), sense.vendor == Vendor::Amd);
            let most = if store.has_room() { MAX_FIGURES } else { 0 };
            find_or_add(&mut self.figures, most, |known| known.series == series, new)
                .map(|at| at as u16)
        };
        let (figure, stands_for) =
            (figure(sense.field)?, sense.stands_for.and_then(|field| figure(Some(field))));
        let holder = match owner.filter(|_| self.page.is_some()) {
            None => None,
            Some(owner) => {
                let labels = owner.labels.clone();
                let is_it =
                    |known: &Holder| known.partition == partition && known.owner.labels == labels;
                Some(find_or_add(&mut self.holders, MAX_HOLDERS, is_it, || {
                    Holder::new(owner, partition)
                })? as u16)
            }
        };
        Some((Target { figure, partition: partition.map(|at| at as u8), holder }, stands_for))
    }
}

fn find_or_add<T>(
    items: &mut Vec<T>,
    most: usize,
    is_it: impl Fn(&T) -> bool,
    new: impl FnOnce() -> T,
) -> Option<usize> {
    items.iter().position(is_it).or_else(|| {
        (items.len() < most).then(|| {
            items.push(new());
            items.len() - 1
        })
    })
}
