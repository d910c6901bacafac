//! What `gpu_dialect` remembers about each card, and how it finds the card of a series.

use gpupipe_gpu::cards::{CardKey, CardTable, Match};
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Labels, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::events::Events;
use super::holders::Holders;

/// The state that all series of one card share.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Card {
    /// The labels that the card's output series take from its `gpu_info`.
    pub details: Labels,
    /// The `gpu_info` series from which `details` was last read, and the time of that sample.
    pub details_from: Option<SeriesId>,
    pub details_at: Timestamp,
    /// A number that changes whenever `details` does.
    pub revision: u32,
    /// The card's event counters, at most one for each field.
    pub events: Vec<Events>,
    pub holders: Holders,
    /// The timestamp of the card's newest sample.
    pub newest: Timestamp,
    /// The time of the last sample of the card's series that is furthest behind, during a sweep.
    #[serde(skip)]
    pub slowest: Option<Timestamp>,
    /// The service time of the card's last sample.
    pub updated: Timestamp,
}

impl Card {
    /// Sets the labels that the card's output series take from its `gpu_info`.
    pub(super) fn set_details(&mut self, details: Labels) {
        if self.details != details {
            self.revision = self.revision.wrapping_add(1);
            self.details = details;
        }
    }
}

/// Finds or adds the card of a point's series. `None` if the card is new and the store is full.
pub(super) fn find_card(
    cards: &mut CardTable<Card>,
    point: Point<'_>,
    store: &Store,
) -> Option<Match> {
    let series = store.view(point.series);
    // A series that does not say which machine it is from is still translated.
    let name;
    let key = match CardKey::of(series) {
        Ok(key) => key,
        Err(_) => {
            name = ["gpu", "pci_bus_id"].map(|key| series.label(key)).join(" ");
            CardKey::named(&name)
        }
    };
    cards.find_or_insert(&key, time_of_value(point), |_| store.has_room().then(Card::default))
}

/// The timestamp of a point, or 0 for a stale marker, as the table of cards expects it.
pub(super) fn time_of_value(point: Point<'_>) -> Timestamp {
    if point.is_stale() { Timestamp(0) } else { point.time }
}
