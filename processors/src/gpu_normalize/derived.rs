//! Keeps track of a card's derived series, and marks those that end as stale.
//!
//! The derived series are those that gpupipe's GPU receivers give and that an exporter has no lines
//! for: `gpu_info`, `gpu_up`, `gpu_profiling_up`, the XID counters and the allocations.

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Labels, Point, Timestamp};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// The derived series of one card for one scrape, each with its value.
pub(super) type DerivedValues = SmallVec<[(SeriesId, f64); 24]>;

/// The state of one card's derived series.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Derived {
    /// The labels that `gpu_info` adds to the card's labels, such as `driver_version`.
    pub details: Labels,
    /// The cached `gpu_info` series. Cleared when the details change.
    #[serde(skip)]
    pub info_series: Option<SeriesId>,
    /// The cached `gpu_profiling_up` series that has no `reason` label.
    #[serde(skip)]
    pub profiling_up_series: Option<SeriesId>,
    /// The cached `gpu_profiling_up{reason="silent"}` series.
    #[serde(skip)]
    pub profiling_silent_series: Option<SeriesId>,
    /// Whether the card has ever given a reading other than a health metric.
    pub has_had_readings: bool,
    /// When the card's lines left the page. `None` while the card is on the page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gone_since: Option<Timestamp>,
    /// The derived series that were last emitted, each with its value.
    pub live: Vec<(SeriesId, f64)>,
    /// The timestamp of the derived points that were last emitted.
    pub time: Timestamp,
}

impl Derived {
    /// Whether a line's details would change the labels of the card's `gpu_info`.
    pub(super) fn is_changed_by(&self, details: &Labels) -> bool {
        details.pairs().any(|(key, value)| self.details.get(key) != Some(value))
    }

    /// Merges a line's details into the labels of the card's `gpu_info`.
    pub(super) fn add_details(&mut self, details: &Labels) {
        let merged = Labels::from_pairs(self.details.pairs().chain(details.pairs()));
        if merged != self.details {
            self.details = merged;
            self.info_series = None;
        }
    }

    pub(super) fn pci_address(&self) -> Option<&str> {
        self.details.get("pci_bus_id")
    }

    /// Whether any derived series has been emitted and not yet marked stale.
    pub(super) fn is_live(&self) -> bool {
        !self.live.is_empty()
    }

    /// Every derived series that is cached or live.
    pub(super) fn series(&self) -> impl Iterator<Item = SeriesId> {
        let cached = [self.profiling_up_series, self.profiling_silent_series, self.info_series];
        cached.into_iter().flatten().chain(self.live.iter().map(|&(series, _)| series))
    }

    /// Leaves it to the `next` card of the same GPU to end the live allocation series. It may go on
    /// with them, since a label that moves from the card to the holder does not change them.
    pub(super) fn hand_allocations_to(&mut self, next: &mut Self, store: &Store) {
        let is_allocation = |series| store.view(series).metric.name.starts_with("gpu_allocation_");
        for allocation in self.live.extract_if(.., |(series, _)| is_allocation(*series)) {
            if next.live.iter().all(|(series, _)| *series != allocation.0) {
                next.live.push(allocation);
            }
        }
    }

    /// Emits `values` at `time`, and a stale marker for each live series that is not among them.
    /// If points were already emitted for `time`, only a change is emitted, a millisecond after them.
    pub(super) fn emit(&mut self, time: Timestamp, values: &[(SeriesId, f64)], out: &mut Batch) {
        if time <= self.time && values == self.live {
            return;
        }
        self.time = time.max(self.time + MILLISECOND);
        let new_series = values.iter().map(|&(series, _)| series);
        let old_series = self.live.iter().map(|&(series, _)| series);
        if !new_series.clone().eq(old_series.clone()) {
            let ended = old_series.filter(|&old| new_series.clone().all(|new| new != old));
            out.extend(ended.map(|series| Point::stale(series, self.time)));
        }
        out.extend(values.iter().map(|&(series, value)| Point::sample(series, self.time, value)));
        values.clone_into(&mut self.live);
    }
}
