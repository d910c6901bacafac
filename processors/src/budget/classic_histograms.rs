//! Ties together the `_bucket`, `_sum` and `_count` series of each classic Prometheus histogram,
//! so that the budget can admit or fold them as a whole.

use std::collections::BTreeSet;

use ahash::HashMap;
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::store::SeriesView;
use serde::{Deserialize, Serialize};

use crate::value_type::{BOUND_LABEL, ValueType, split_histogram_suffix};

/// The histogram key of a series that is not part of a classic histogram.
pub(super) const NO_HISTOGRAM: u64 = 0;
/// The most histogram sizes that are remembered. When the table is full, it is cleared.
const MAX_SIZES: usize = 4096;

/// The name of the classic histogram that `series` is part of: `latency` for `latency_bucket`.
pub(super) fn histogram_name<'a>(series: &SeriesView<'a>) -> Option<&'a str> {
    let (name, _) = split_histogram_suffix(&series.metric.name)?;
    if ValueType::of(series.metric) == ValueType::HistogramPart { Some(name) } else { None }
}

/// A hash that is equal for all series of one classic histogram, and [`NO_HISTOGRAM`] for a series
/// that is not part of one.
pub(super) fn histogram_key(series: &SeriesView<'_>, fingerprints: Fingerprints) -> u64 {
    let Some(name) = histogram_name(series) else { return NO_HISTOGRAM };
    let labels = series.labels().filter(|label| label.key != BOUND_LABEL);
    let words = labels.flat_map(|label| [label.key, label.value]);
    fingerprints.of_words([name].into_iter().chain(words)).max(NO_HISTOGRAM + 1)
}

/// The series of one classic histogram that are being folded.
#[derive(Default, Deserialize, Serialize)]
struct FoldedSeries {
    all: u32,
    /// Those that have been placed under the present config.
    settled: u32,
}

/// Which classic histograms are admitted, which are folded, and how large they tend to be.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct ClassicHistograms {
    /// The slots of each admitted histogram's series, by histogram key.
    slots: HashMap<u64, BTreeSet<u32>>,
    /// Each folded histogram's series, by histogram key.
    folded: HashMap<u64, FoldedSeries>,
    /// The most series that any one histogram has had, by the fingerprint of its tenant and name.
    /// A sender may spread a histogram over requests, so the first series are admitted only if the
    /// rest would fit: if `latency` has had 12 series, its first 2 need room for 12.
    sizes: HashMap<u64, u64>,
}

impl ClassicHistograms {
    pub(super) fn slots(&self, histogram: u64) -> impl ExactSizeIterator<Item = u32> {
        self.slots.get(&histogram).map(BTreeSet::iter).unwrap_or_default().copied()
    }

    pub(super) fn is_folded(&self, histogram: u64) -> bool {
        self.folded.get(&histogram).is_some_and(|series| series.settled > 0)
    }

    /// The number of a histogram's series that are being folded.
    pub(super) fn folded_series(&self, histogram: u64) -> u64 {
        self.folded.get(&histogram).map_or(0, |series| series.all.into())
    }

    /// The most series that a histogram with this tenant and name has had; 0 if none is known.
    pub(super) fn expected_size(&self, name_key: u64) -> u64 {
        self.sizes.get(&name_key).copied().unwrap_or(0)
    }

    pub(super) fn record_size(&mut self, name_key: u64, series: u64) {
        if self.sizes.len() >= MAX_SIZES {
            self.sizes.clear();
        }
        let size = self.sizes.entry(name_key).or_default();
        *size = series.max(*size);
    }

    pub(super) fn add_slot(&mut self, histogram: u64, slot: u32) {
        if histogram != NO_HISTOGRAM {
            self.slots.entry(histogram).or_default().insert(slot);
        }
    }

    pub(super) fn remove_slot(&mut self, histogram: u64, slot: u32) {
        let Some(slots) = self.slots.get_mut(&histogram) else { return };
        slots.remove(&slot);
        if slots.is_empty() {
            self.slots.remove(&histogram);
        }
    }

    pub(super) fn add_folded(&mut self, histogram: u64, needs_review: bool) {
        if histogram != NO_HISTOGRAM {
            let series = self.folded.entry(histogram).or_default();
            series.all += 1;
            series.settled += u32::from(!needs_review);
        }
    }

    pub(super) fn remove_folded(&mut self, histogram: u64, needs_review: bool) {
        let Some(series) = self.folded.get_mut(&histogram) else { return };
        series.all -= 1;
        series.settled -= u32::from(!needs_review);
        if series.all == 0 {
            self.folded.remove(&histogram);
        }
    }
}
