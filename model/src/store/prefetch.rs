//! Prefetching, for look-ups of many entries at once.
//!
//! Where a sender's order is not the store's, each look-up is a chain of cache misses, and those
//! are most of its cost. A short loop that takes one step for many entries lets the CPU wait for
//! all of the misses together. What is prefetched is thrown away, so no result can depend on it.

use std::hint::black_box;

use super::{AttrsId, SeriesId, SeriesKey, Store, Table};
use crate::scratch::ScratchLabels;
use crate::{LabelScratch, Labels};

/// The greatest distance between two series' ids at which their entries count as close in memory.
const NEAR: usize = 64;

impl Table<Labels> {
    /// Interns each label set in `scratch`, and returns the handles in order. A new set gives `None`
    /// unless its keys are sorted and all of it is UTF-8.
    pub fn intern_scratch(&mut self, scratch: &LabelScratch) -> Vec<Option<AttrsId>> {
        let hashes: Vec<_> = scratch.iter().map(|set| self.hash(set)).collect();
        let likely: Vec<_> = hashes.iter().filter_map(|&hash| self.likely(hash)).collect();
        self.prefetch(&likely);
        let intern = |(set, hash): (ScratchLabels<'_>, _)| {
            let known = self.find_by(hash, |labels| set.is(labels));
            known.or_else(|| Some(self.intern(set.finish()?)))
        };
        scratch.iter().zip(hashes).map(intern).collect()
    }

    fn prefetch(&self, indexes: &[u32]) {
        let sets = indexes.iter().map(|&index| self.at(index));
        black_box(sets.clone().map(Labels::len).sum::<usize>());
        black_box(sets.map(Labels::touch).sum::<usize>());
    }
}

impl Store {
    /// Prefetches what is needed to intern these keys, in this order.
    pub fn prefetch_keys(&self, keys: impl Iterator<Item = SeriesKey>) {
        self.series.prefetch(keys);
    }

    /// Whether the ids are far enough apart for prefetching to pay, judged by a sample of them.
    pub fn are_scattered(series: &[SeriesId]) -> bool {
        let pairs = series.array_windows().step_by(series.len() / 8 + 1);
        pairs.filter(|[a, b]| a.index().abs_diff(b.index()) > NEAR).count() > 4
    }

    /// Prefetches the labels of these series.
    pub fn prefetch_views(&self, series: &[SeriesId]) {
        if Self::are_scattered(series) {
            let attrs: Vec<_> = series.iter().map(|&id| self.series.parts(id)[2]).collect();
            self.attrs.prefetch(&attrs);
        }
    }
}
