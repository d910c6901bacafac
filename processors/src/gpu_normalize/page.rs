//! What the cards of one exporter have in common, and the detection of a card that leaves its page.

use std::time::Duration;

use gpupipe_model::state::Slab;
use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use serde::{Deserialize, Serialize};

use super::card::Card;
use super::owner::Pod;

/// The most cards that a page may have for lost cards to be detected. No machine has more, so a
/// larger page is really several machines that their labels do not tell apart.
const MAX_CARDS: usize = 128;

/// How long a lost card is reported with `gpu_up` 0. There is a limit because not every page shows
/// when a card has been replaced.
const LOST_CARD_RETENTION: Duration = Duration::from_hours(24);

/// One exporter, whose cards are scraped together.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Page {
    /// The positions of the page's cards among the processor's cards.
    pub cards: Vec<usize>,
    /// The pod that runs the exporter, once that is known.
    pub exporter_pod: Option<Pod>,
    /// Whether a gpupipe serves the page, which then has portable series too.
    pub is_native: bool,
    /// The timestamp of the page's last successful scrape.
    last_scrape: Timestamp,
    /// The timestamp of the successful scrape before `last_scrape`.
    previous_scrape: Timestamp,
}

impl Page {
    /// Goes back to `time`, after a correction of the exporter's clock. So do the page's lost cards,
    /// which have no lines that would show the correction.
    pub(super) fn rewind(&mut self, time: Timestamp, cards: &mut Slab<Card>) {
        let by = self.last_scrape.since(time);
        self.last_scrape = self.last_scrape - by;
        self.previous_scrape = self.previous_scrape - by;
        for &position in &self.cards {
            let derived = &mut cards[position].derived;
            if let Some(gone_since) = &mut derived.gone_since {
                *gone_since = (*gone_since).min(self.previous_scrape);
                derived.time = derived.time.min(time);
            }
        }
    }

    /// Reports the page's lost cards, after the card at `closed` has closed a scrape. A card is lost
    /// if it has left a page that still works, and no card on the page replaces it.
    pub(super) fn detect_lost_cards(
        &mut self,
        closed: usize,
        cards: &mut Slab<Card>,
        served: Timestamp,
        out: &mut Batch,
        store: &Store,
    ) {
        let time = cards[closed].scrape.time;
        if time <= self.last_scrape || self.cards.len() > MAX_CARDS || self.is_native {
            return;
        }
        let is_page_up = cards[closed].derived.gone_since.is_none();
        if is_page_up {
            self.previous_scrape = self.last_scrape;
            self.last_scrape = time;
        }
        for &position in &self.cards {
            let card = &cards[position];
            let Some(gone_since) = card.derived.gone_since else { continue };
            let is_back = card.open_since.is_some() && card.scrape.has_lines();
            if is_back {
                continue;
            }
            // After a failed scrape the cards come back one by one, so a card counts as lost only
            // when a second successful scrape lacks it.
            let is_lost = is_page_up
                && gone_since <= self.previous_scrape
                && time.since(gone_since) < LOST_CARD_RETENTION
                && !self.cards.iter().any(|&other| replaces(&cards[other], card, store));
            let card = &mut cards[position];
            if is_lost {
                card.updated = served;
                card.emit_lost(time, out);
            } else if card.derived.is_live() {
                card.derived.emit(time, &[], out);
            }
        }
    }
}

/// Whether `card` is on the page in place of `missing`: as the same GPU under other labels, or as
/// another GPU at the same PCI address.
fn replaces(card: &Card, missing: &Card, store: &Store) -> bool {
    let uuid = |card: &Card| store.view(card.up_series).label("gpu_uuid");
    let address = missing.derived.pci_address();
    card.derived.gone_since.is_none()
        && (uuid(card) == uuid(missing)
            || address.is_some() && address == card.derived.pci_address())
}
