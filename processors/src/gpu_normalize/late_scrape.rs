//! What a card keeps of a scrape that is older than its newest, and may still get lines.

use gpupipe_model::Timestamp;
use gpupipe_model::state::{OrderedMap, OrderedSet};
use gpupipe_model::store::SeriesId;
use serde::{Deserialize, Serialize};

use super::card_line::Sample;

/// A scrape that has arrived after a newer one, or that was closed before it was known to be complete.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct LateScrape {
    /// The samples that have arrived since a newer scrape began, by their lines.
    pub samples: OrderedMap<SeriesId, Sample>,
    /// The outputs that have had their point for this scrape.
    pub emitted: OrderedSet<SeriesId>,
    /// The service time at which the last sample arrived.
    pub arrived: Timestamp,
    /// Whether the card itself has had a part of the scrape, when that was its newest.
    pub was_newest: bool,
    /// Whether any sample has arrived since the scrape was last converted.
    pub has_new_samples: bool,
    /// Whether the scrape's derived series have been emitted.
    pub has_derived: bool,
    /// Whether all of the scrape has been emitted, so that any further sample is a repeat.
    pub is_finished: bool,
}

impl LateScrape {
    /// Every series that the scrape names.
    pub(super) fn series(&self) -> impl Iterator<Item = SeriesId> {
        self.samples.keys().chain(&self.emitted).copied()
    }
}
