//! Classic histograms, whose lines are series of their own and must share one fate.

use std::collections::BTreeSet;

use ahash::HashMap;
use gpupipe_model::fingerprint::Fingerprints;
use gpupipe_model::store::SeriesView;

use crate::nature::{BOUND_LABEL, Nature, histogram_line};

const MAX_WIDTHS: usize = 4096;

/// The name of the histogram that `series` is a line of.
pub(super) fn name<'a>(series: &SeriesView<'a>) -> Option<&'a str> {
    let (name, _) = histogram_line(&series.metric.name)?;
    (Nature::of(series.metric) == Nature::HistogramLine).then_some(name)
}

/// Equal for the lines of one histogram, and 0 for any other series.
pub(super) fn key(series: &SeriesView<'_>, fingerprints: Fingerprints) -> u64 {
    name(series).map_or(0, |name| {
        let labels = series.labels().filter(|label| label.key != BOUND_LABEL);
        let words = labels.flat_map(|label| [label.key, label.value]);
        fingerprints.of_words([name].into_iter().chain(words)).max(1)
    })
}

#[derive(Default)]
pub(super) struct Families {
    /// The slots of those that are admitted.
    slots: HashMap<u64, BTreeSet<u32>>,
    /// How many lines are folded, of those that are.
    folded: HashMap<u64, u32>,
    /// The most lines that a histogram has had, by the fingerprint of its tenant and name. A sender
    /// may spread them over requests, and the first are let in only if there is room for the rest.
    widths: HashMap<u64, u64>,
}

impl Families {
    pub(super) fn slots(&self, family: u64) -> impl ExactSizeIterator<Item = u32> {
        self.slots.get(&family).map(BTreeSet::iter).unwrap_or_default().copied()
    }

    pub(super) fn is_folded(&self, family: u64) -> bool {
        self.folded.contains_key(&family)
    }

    pub(super) fn width(&self, name: u64) -> u64 {
        self.widths.get(&name).copied().unwrap_or(0)
    }

    pub(super) fn widen(&mut self, name: u64, lines: u64) {
        if self.widths.len() >= MAX_WIDTHS {
            self.widths.clear();
        }
        let width = self.widths.entry(name).or_default();
        *width = lines.max(*width);
    }

    pub(super) fn add_slot(&mut self, family: u64, slot: u32) {
        if family != 0 {
            self.slots.entry(family).or_default().insert(slot);
        }
    }

    pub(super) fn remove_slot(&mut self, family: u64, slot: u32) {
        let Some(slots) = self.slots.get_mut(&family) else { return };
        slots.remove(&slot);
        if slots.is_empty() {
            self.slots.remove(&family);
        }
    }

    pub(super) fn add_folded(&mut self, family: u64) {
        if family != 0 {
            *self.folded.entry(family).or_default() += 1;
        }
    }

    pub(super) fn remove_folded(&mut self, family: u64) {
        match self.folded.get_mut(&family) {
            Some(1) => drop(self.folded.remove(&family)),
            Some(lines) => *lines -= 1,
            None => {}
        }
    }
}
