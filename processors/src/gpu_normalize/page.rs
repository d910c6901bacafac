//! One exporter: what all cards that were scraped together have in common.

use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use slab::Slab;

use super::card::Card;
use super::owner::Pod;

/// More than a machine has. Lines that cannot be told to be of different machines make such a page.
const MAX_CARDS: usize = 128;

/// How long a lost card is shown. Not every page can tell that it has been replaced.
const SHOWN: Duration = Duration::from_hours(24);

#[derive(Default)]
pub(super) struct Page {
    pub cards: Vec<usize>,
    /// The exporter's own.
    pub pod: Option<Pod>,
    /// It has portable series too, and so is a gpupipe's.
    pub is_native: bool,
    /// The times of its last two scrapes that worked, the newer first.
    scrapes: [Timestamp; 2],
}

impl Page {
    /// A card has just closed a round. One that has left a page that goes on is lost, unless it has
    /// come back under other labels or another has taken its place.
    pub(super) fn review(
        &mut self,
        closed: usize,
        cards: &mut Slab<Card>,
        now: Timestamp,
        out: &mut Batch,
        store: &Store,
    ) {
        let (time, is_there) = (cards[closed].round.time, cards[closed].derived.gone.is_none());
        if time <= self.scrapes[0] || self.cards.len() > MAX_CARDS || self.is_native {
            return;
        } else if is_there {
            self.scrapes = [time, self.scrapes[0]];
        }
        for &at in &self.cards {
            let own = &cards[at];
            let is_back = own.open_since.is_some() && own.round.has_lines();
            let Some(gone) = own.derived.gone.filter(|_| !is_back) else { continue };
            let replaces = |other: &Card| {
                let uuid = |card: &Card| store.view(card.anchor).label("gpu_uuid");
                let (place, other_place) = (own.derived.address(), other.derived.address());
                other.derived.gone.is_none()
                    && (uuid(other) == uuid(own) || place.is_some() && place == other_place)
            };
            // After a failed scrape the cards come back one by one, so it takes a second.
            let is_lost = is_there
                && gone <= self.scrapes[1]
                && time.since(gone) < SHOWN
                && !self.cards.iter().any(|&other| replaces(&cards[other]));
            let card = &mut cards[at];
            if is_lost {
                card.updated = now;
                card.show_as_lost(time, out);
            } else if card.derived.is_live() {
                card.derived.update(time, &[], out);
            }
        }
    }
}
