//! What `gpu_normalize` remembers between batches: its routes, cards and pages.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use ahash::HashMap;
use gpupipe_gpu::cards::UnplacedCounter;
use gpupipe_model::state::Slab;
use gpupipe_model::store::{SeriesId, SeriesMap, Store};
use gpupipe_model::time::ServiceClock;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::metrics::Counter;
use serde::{Deserialize, Serialize};

use super::card::Card;
use super::page::Page;
use super::pod_labels::CardVariants;
use super::route::Route;

/// About how much memory a sample takes while it waits.
const WAITING_SAMPLE_BYTES: usize = 64;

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

/// All that `gpu_normalize` keeps across a restart or a reload.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct State {
    pub cards: Slab<Card>,
    /// The cards of each physical GPU, by a hash of the scrape target and the device labels.
    pub variants: HashMap<u64, CardVariants>,
    /// Each exporter's page, by a hash of the labels that its scraper adds.
    pub pages: HashMap<u64, Page>,
    /// Whether any line has ever arrived after its scrape was closed. From then on, cards wait
    /// longer for their lines.
    pub has_seen_late_lines: bool,
    /// Whether any card's scrape has ever been spread over several batches.
    pub has_seen_split_scrapes: bool,
    pub clock: ServiceClock,
    /// The service time at which expired cards were last removed.
    pub last_sweep: Timestamp,
}

/// The `gpu_normalize` processor.
#[derive(Default)]
pub(super) struct Normalizer {
    /// The holder labels that the config adds to the built-in holder labels.
    pub owner_labels: BTreeSet<String>,
    pub state: State,
    pub routes: SeriesMap<Route>,
    /// Each card's position among the cards, by the card's `gpu_up` series.
    pub by_up_series: HashMap<SeriesId, usize>,
    /// Each card's [`check_at`](Card::check_at) and position, earliest first.
    pub checks: BinaryHeap<Reverse<(Timestamp, usize)>>,
    /// The number of samples in all cards' backlogs and late scrapes.
    pub waiting_samples: usize,
    /// The cards that must end because their GPU goes on under other labels. Each entry is the
    /// card's `gpu_up` series and the time at which the card ends. Empty between calls.
    pub superseded: Vec<(SeriesId, Timestamp)>,
    /// The positions of the cards that have had a line in the current batch.
    pub touched: Vec<usize>,
    /// A reused buffer for the rows of the current batch that are exporters' lines.
    pub line_rows: Vec<usize>,
    /// A reused buffer for the output of the current batch.
    pub out: Batch,
    pub metrics: Metrics,
}

impl Normalizer {
    /// Whether the samples that wait take less than an eighth of the store's size limit.
    pub(super) fn has_room_to_wait(&self, store: &Store) -> bool {
        self.waiting_samples * WAITING_SAMPLE_BYTES < store.max_bytes() / 8
    }

    /// Removes the card that has this `gpu_up` series. The card's [`CardVariants`] entry stays
    /// until the next sweep, so the holder labels that were learnt for the GPU are not lost.
    pub(super) fn remove_card(&mut self, up_series: SeriesId) -> Option<Card> {
        let position = self.by_up_series.remove(&up_series)?;
        let card = self.state.cards.remove(position)?;
        self.waiting_samples -= card.waiting_samples();
        if let Some(variants) = self.state.variants.get_mut(&card.variants_key) {
            variants.cards.retain(|other| *other != position);
        }
        if let Some(page_key) = card.page
            && let Some(page) = self.state.pages.get_mut(&page_key)
        {
            page.cards.retain(|other| *other != position);
            if page.cards.is_empty() {
                self.state.pages.remove(&page_key);
            }
        }
        Some(card)
    }

    /// The positions of all cards.
    pub(super) fn positions(&self) -> Vec<usize> {
        self.state.cards.iter().map(|(position, _)| position).collect()
    }
}
