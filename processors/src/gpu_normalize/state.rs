//! What `gpu_normalize` remembers between batches: its routes, cards and pages.

use std::collections::{BTreeSet, VecDeque};

use ahash::HashMap;
use gpupipe_gpu::cards::UnplacedCounter;
use gpupipe_model::store::{SeriesId, SeriesMap};
use gpupipe_model::time::EXPIRY;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::metrics::Counter;
use slab::Slab;

use super::backlog::Backlog;
use super::card::Card;
use super::page::Page;
use super::pod_labels::CardVariants;
use super::route::Route;

/// The counters that `gpu_normalize` keeps about its own work.
#[derive(Default)]
pub(super) struct Metrics {
    /// Output points other than the input points that were forwarded at once.
    pub produced: Counter,
    /// Points that passed unchanged because there was no room to track their card.
    pub skipped: Counter,
    /// Input points that were dropped because another line gave the same reading.
    pub repeated: Counter,
    /// Input points that held a driver's placeholder or an impossible value.
    pub blank: Counter,
    /// Input points that were kept back to be converted later.
    pub normalized: Counter,
    /// Input points that were dropped because their timestamp is far in the future.
    pub too_far_ahead: Counter,
    /// GPU points whose labels do not identify a card.
    pub unplaced: UnplacedCounter,
}

/// Hands out the numbers for [`Card::generation`]. All cards share one sequence, so a route to a
/// removed card does not match the next card at the same position.
#[derive(Default)]
pub(super) struct Generations(u32);

impl Generations {
    pub(super) fn allocate(&mut self) -> u32 {
        self.0 = self.0.wrapping_add(1);
        self.0
    }
}

/// The `gpu_normalize` processor.
#[derive(Default)]
pub(super) struct Normalizer {
    /// The holder labels that the config adds to the built-in holder labels.
    pub owner_labels: BTreeSet<String>,
    pub routes: SeriesMap<Route>,
    pub cards: Slab<Card>,
    /// Each card's position in `cards`, by the card's `gpu_up` series.
    pub by_up_series: HashMap<SeriesId, usize>,
    /// The cards of each physical GPU, by a hash of the scrape target and the device labels.
    pub variants: HashMap<u64, CardVariants>,
    /// The cards that must end because one of their labels has turned out to be a holder's. Each
    /// entry is the card's `gpu_up` series and the time at which the card ends.
    pub superseded: Vec<(SeriesId, Timestamp)>,
    pub generations: Generations,
    /// Each exporter's page, by a hash of the labels that its scraper adds.
    pub pages: HashMap<u64, Page>,
    pub hasher: ahash::RandomState,
    /// The cards that wait for more lines of a scrape, each with the time when it began to wait.
    /// The oldest is first.
    pub waiting: VecDeque<(usize, Timestamp)>,
    /// Whether any line has ever arrived after its scrape was closed. From then on, cards wait
    /// longer for their lines.
    pub has_seen_late_lines: bool,
    pub backlog: Backlog,
    /// When expired cards were last removed.
    pub last_sweep: Timestamp,
    /// A reused buffer for the rows of the current batch that are exporters' lines.
    pub line_rows: Vec<usize>,
    /// The positions of the cards that have had a line in the current batch.
    pub touched: Vec<usize>,
    /// A reused buffer for the output of the current batch.
    pub out: Batch,
    pub metrics: Metrics,
}

impl Normalizer {
    /// Removes the card that has this `gpu_up` series. The card's [`CardVariants`] entry stays
    /// until the next sweep, so the holder labels that were learnt for the GPU are not lost.
    pub(super) fn remove_card(&mut self, up_series: SeriesId) -> Option<Card> {
        let position = self.by_up_series.remove(&up_series)?;
        let card = self.cards.try_remove(position)?;
        if let Some(variants) = self.variants.get_mut(&card.variants_key) {
            variants.cards.retain(|other| *other != position);
        }
        if let Some(page_key) = card.page
            && let Some(page) = self.pages.get_mut(&page_key)
        {
            page.cards.retain(|other| *other != position);
            if page.cards.is_empty() {
                self.pages.remove(&page_key);
            }
        }
        Some(card)
    }

    /// Removes expired cards, and the outputs, holders and partitions that other cards have lost.
    pub(super) fn sweep(&mut self, now: Timestamp) {
        let expired: Vec<_> = self
            .cards
            .iter()
            .filter(|(_, card)| card.open_since.is_none() && now.since(card.updated) >= EXPIRY)
            .map(|(_, card)| card.up_series)
            .collect();
        for up_series in expired {
            self.remove_card(up_series);
        }
        self.variants.retain(|_, variants| !variants.cards.is_empty());
        for (_, card) in &mut self.cards {
            let is_between_scrapes = card.open_since.is_none() && card.scrape.time > Timestamp(0);
            if is_between_scrapes && card.prune() {
                card.generation = self.generations.allocate();
            }
        }
    }
}
