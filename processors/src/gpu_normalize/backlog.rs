//! Holds back a card's later scrapes while an earlier one may still get lines.
//!
//! After an outage each of a sender's shards replays its own series, and one shard may finish before
//! another begins. Converted as they came, a card's lines would show its holders at the wrong times.

use std::collections::BTreeMap;

use gpupipe_model::Timestamp;
use gpupipe_model::store::SeriesId;
use serde::{Deserialize, Serialize};

use super::card_line::Sample;

/// The lines that have arrived for one of the scrapes in a [`Backlog`].
#[derive(Default, Deserialize, Serialize)]
pub(super) struct WaitingScrape {
    pub samples: Vec<Sample>,
    /// The service time at which the last of them arrived.
    pub arrived: Timestamp,
}

/// The scrapes of one card that have not begun yet, by their timestamps.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Backlog(BTreeMap<Timestamp, WaitingScrape>);

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, sample: Sample, served: Timestamp) {
        let scrape = self.0.entry(sample.time).or_default();
        scrape.samples.push(sample);
        scrape.arrived = served;
    }

    /// Whether the sample's scrape is here, and does not have the sample yet.
    pub(super) fn is_continued_by(&self, sample: Sample) -> bool {
        let scrape = self.0.get(&sample.time);
        scrape
            .is_some_and(|scrape| scrape.samples.iter().all(|known| known.series != sample.series))
    }

    pub(super) fn pop_oldest(&mut self) -> Option<WaitingScrape> {
        self.0.pop_first().map(|(_, scrape)| scrape)
    }

    pub(super) fn sample_count(&self) -> usize {
        self.0.values().map(|scrape| scrape.samples.len()).sum()
    }

    /// The series of every sample.
    pub(super) fn series(&self) -> impl Iterator<Item = SeriesId> {
        self.0.values().flat_map(|scrape| &scrape.samples).map(|sample| sample.series)
    }
}
