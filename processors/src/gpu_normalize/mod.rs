//! Turns what dcgm-exporter and AMD's exporter give into the portable schema.
//!
//! Invariants:
//! - An output has at most one point for each time, however many lines give it.
//! - Device series have no label of a holder, so a handover neither ends nor begins one.
//! - A sender may order a page's lines as it likes, and split them over requests.
//!
//! A scraped page is done at once, and so is a pushed one whose lines are those of the last. Only
//! when something has changed does a card [wait](WAITS) for the rest of its round.

mod backlog;
mod card;
mod derived;
mod figure;
mod line;
mod owner;
mod page;
mod place;
mod plan;
mod pod_labels;
mod portable;
mod presence;
mod reading;
mod rounds;
#[cfg(test)]
mod tests;
mod vocabulary;
mod xids;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use ahash::HashMap;
use backlog::Backlog;
use card::Card;
use figure::Fate;
use gpupipe_gpu::cards::UnplacedCounter;
use gpupipe_gpu::holder;
use gpupipe_model::store::{SeriesId, SeriesMap, SeriesView, Store};
use gpupipe_model::time::{EXPIRY, MAX_AHEAD, MILLISECOND, SWEEP_INTERVAL};
use gpupipe_model::{Batch, Point, Timestamp, Value};
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::Counter;
use page::Page;
use plan::Route;
use pod_labels::Family;
pub use reading::Reading;
use schemars::JsonSchema;
use serde::Deserialize;
use slab::Slab;

use crate::sample_time::sort_rows;

/// How long a round waits for more lines: at first, and once some have come later than that.
/// Prometheus spreads a page over its shards, and each may keep its part for five seconds.
const WAITS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(6)];

/// `type = "gpu_normalize"`
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// More labels that belong to a holder, such as the pod labels that an exporter adds.
    owner_labels: BTreeSet<String>,
}

impl component::Config<dyn Processor> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        holder::check_labels("owner_labels", &self.owner_labels)?;
        crate::cards::require_whole(&context.shard, &self.owner_labels)?;
        let meter = &context.meter;
        let [repeated, blank, normalized, too_far_ahead] =
            ["repeated", "blank", "normalized", "too_far_ahead"]
                .map(|reason| meter.dropped(reason));
        let help = "Points that passed as they were, for want of room to keep their card.";
        Ok(Box::new(Normalizer {
            owner_labels: self.owner_labels,
            produced: meter.produced(),
            skipped: meter.counter("gpupipe_normalize_skipped_total", help, &[]),
            repeated,
            blank,
            normalized,
            too_far_ahead,
            unplaced: UnplacedCounter::new(meter),
            ..Normalizer::default()
        }))
    }
}

#[derive(Default)]
struct Normalizer {
    owner_labels: BTreeSet<String>,
    families: HashMap<u64, Family>,
    /// The anchors of cards that turn out to have a holder's label, and when they end.
    split: Vec<(SeriesId, Timestamp)>,
    routes: SeriesMap<Route>,
    cards: Slab<Card>,
    by_anchor: HashMap<SeriesId, usize>,
    serials: u32,
    pages: HashMap<u64, Page>,
    hasher: ahash::RandomState,
    /// The cards that wait, and since when, oldest first.
    waiting: VecDeque<(usize, Timestamp)>,
    /// Some line has come after its round was closed.
    is_patient: bool,
    backlog: Backlog,
    swept: Timestamp,
    /// Of the batch at hand: its rows that are lines, the cards that they are of, and its output.
    rows: Vec<usize>,
    touched: Vec<usize>,
    out: Batch,
    produced: Counter,
    skipped: Counter,
    repeated: Counter,
    blank: Counter,
    normalized: Counter,
    too_far_ahead: Counter,
    unplaced: UnplacedCounter,
}

impl Processor for Normalizer {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        // What one line shows about a page holds for the lines before it too.
        let (mut rows, mut is_changed) = (std::mem::take(&mut self.rows), false);
        for (row, point) in batch.iter().enumerate() {
            match self.route(point, store, now) {
                Route::Line(route) => {
                    if let Some(reason) = route.unplaced {
                        self.unplaced.add(reason, &store.view(point.series).metric.name);
                    }
                    rows.push(row);
                }
                Route::Echo => rows.push(row),
                Route::Renamed(output) => is_changed |= output != point.series,
                Route::Unplaced(reason) => {
                    self.unplaced.add(reason, &store.view(point.series).metric.name);
                }
                Route::Pass | Route::Up(_) | Route::Native(_) => {}
            }
        }
        let mut out = std::mem::take(&mut self.out);
        self.end_split_cards(&mut out);
        let (mut lines, mut forwarded) = (rows.iter().copied().peekable(), 0);
        let is_changed = is_changed || !rows.is_empty() || !out.is_empty();
        if is_changed || !self.pages.is_empty() {
            for (_, point) in
                batch.iter().enumerate().filter(|(row, _)| lines.next_if_eq(row).is_none())
            {
                let series = self.pass(point, store);
                out.extend(is_changed.then_some(Point { series, ..point }));
                forwarded += usize::from(is_changed);
            }
        }
        sort_rows(&mut rows, batch);
        let mut fates = [0; 3];
        for point in rows.drain(..).map(|row| batch.get(row)) {
            match self.route(point, store, now) {
                _ if point.time > now + MAX_AHEAD => self.too_far_ahead.add(1),
                Route::Line(route) if !batch.is_whole() && self.is_early(route, point, now) => {
                    fates[Fate::Held as usize] += 1;
                }
                Route::Line(route) => match self.take(route, point, &mut out, store, now) {
                    Some(fate) => fates[fate as usize] += 1,
                    None => self.blank.add(1),
                },
                Route::Echo => fates[Fate::Repeated as usize] += 1,
                _ => {
                    out.push(point);
                    forwarded += 1;
                }
            }
        }
        self.finish(batch.is_whole(), &mut out, store, now);
        if is_changed {
            self.replay(store.max_bytes() / 8, &mut out, store, now);
            self.repeated.add(fates[Fate::Repeated as usize]);
            self.normalized.add(fates[Fate::Held as usize]);
            self.produced.add((out.len() - forwarded) as u64 - fates[Fate::Forwarded as usize]);
            std::mem::swap(batch, &mut out);
            out.clear();
        }
        (self.rows, self.out) = (rows, out);
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.replay(usize::MAX, out, store, now);
        let wait = WAITS[usize::from(self.is_patient)];
        while let Some((position, since)) =
            self.waiting.pop_front_if(|(_, since)| now.since(*since) >= wait)
        {
            if self.cards.get(position).is_some_and(|card| card.open_since == Some(since)) {
                self.cards[position].round.timed_out = true;
                self.close(position, out, store, now);
            }
        }
        if now.since(self.swept) >= SWEEP_INTERVAL {
            self.swept = now;
            let is_over =
                |card: &Card| card.open_since.is_none() && now.since(card.updated) >= EXPIRY;
            let over: Vec<_> = self
                .cards
                .iter()
                .filter(|(_, card)| is_over(card))
                .map(|(_, card)| card.anchor)
                .collect();
            over.into_iter().for_each(|anchor| drop(self.remove(anchor)));
            self.families.retain(|_, family| !family.cards.is_empty());
            for (_, card) in self
                .cards
                .iter_mut()
                .filter(|(_, card)| card.open_since.is_none() && card.round.time > Timestamp(0))
            {
                if card.prune() {
                    self.serials = self.serials.wrapping_add(1);
                    card.serial = self.serials;
                }
            }
        }
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.replay(0, out, store, now);
        while let Some((position, _)) = self.waiting.pop_front() {
            if self.cards.get(position).is_some_and(|card| card.open_since.is_some()) {
                self.close(position, out, store, now);
            }
        }
    }

    fn delay(&self) -> Duration {
        WAITS[1]
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        reading::explain(series, &self.owner_labels)
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.cards.iter().for_each(|(_, card)| card.holds(keep));
        self.backlog.holds(keep);
    }
}

impl Normalizer {
    fn next_serial(&mut self) -> u32 {
        self.serials = self.serials.wrapping_add(1);
        self.serials
    }

    #[inline]
    fn route(&mut self, point: Point<'_>, store: &mut Store, now: Timestamp) -> Route {
        match self.routes.get(point.series) {
            _ if !matches!(point.value, Value::Number(_) | Value::None) => Route::Pass,
            Some(Route::Line(route))
                if self
                    .cards
                    .get(route.card as usize)
                    .is_some_and(|card| card.serial == route.serial) =>
            {
                Route::Line(route)
            }
            Some(route @ Route::Renamed(output)) if store.renew(output) => route,
            Some(
                route @ (Route::Pass
                | Route::Unplaced(_)
                | Route::Up(_)
                | Route::Native(_)
                | Route::Echo),
            ) => route,
            _ => {
                let route = self.plan(point, store, now);
                match route {
                    Some(route) => self.routes.insert(point.series, route),
                    None => {
                        self.routes.remove(point.series);
                        self.skipped.add(1);
                    }
                }
                route.unwrap_or(Route::Pass)
            }
        }
    }

    /// Learns what a point that is no line says about its page, and gives its series from here on.
    fn pass(&mut self, point: Point<'_>, store: &Store) -> SeriesId {
        match self.routes.get(point.series) {
            Some(Route::Up(page)) if !point.is_stale() => {
                if let Some(known) = self.pages.get(&page) {
                    let pod = owner::of_target(store.view(point.series));
                    if known.pod.as_ref().is_none_or(|known| *known != pod) {
                        self.learn_exporter(page, pod.map(Into::into));
                    }
                }
            }
            Some(Route::Native(page)) => {
                self.pages.get_mut(&page).into_iter().for_each(|page| page.is_native = true)
            }
            Some(Route::Renamed(output)) => return output,
            _ => {}
        }
        point.series
    }

    fn end_split_cards(&mut self, out: &mut Batch) {
        while let Some((anchor, time)) = self.split.pop() {
            let Some(mut card) = self.remove(anchor) else { continue };
            let time = time.max(card.round.time + MILLISECOND);
            card.figures.iter_mut().for_each(|figure| figure.end(time, out));
            card.derived.update(time, &[], out);
        }
    }

    /// Its family stays until the next sweep, with what it has learnt.
    fn remove(&mut self, anchor: SeriesId) -> Option<Card> {
        let position = self.by_anchor.remove(&anchor)?;
        let card = self.cards.try_remove(position)?;
        if let Some(family) = self.families.get_mut(&card.family) {
            family.cards.retain(|own| *own != position);
        }
        if let Some(Entry::Occupied(mut page)) = card.page.map(|page| self.pages.entry(page)) {
            page.get_mut().cards.retain(|own| *own != position);
            if page.get().cards.is_empty() {
                page.remove();
            }
        }
        Some(card)
    }
}
