//! Look-ups of many entries at once.
//!
//! Where a sender's order is not the store's, each look-up is a chain of cache misses, and those
//! are most of its cost. A short loop that takes one step for many entries lets the processor wait
//! for them all together. What is read ahead is thrown away, so no result can depend on it.

use std::hint::black_box;

use super::{AttrsId, SeriesId, SeriesKey, Store, Table};
use crate::scratch::ScratchLabels;
use crate::{LabelScratch, Labels};

/// Series that are further apart than this are not in neighbouring cache lines.
const NEAR: usize = 64;

impl Table<Labels> {
    /// The handle of each set, in order. `None` unless its keys are in order and all is UTF-8, which
    /// is looked into only if the set is new.
    pub fn drafted(&mut self, drafts: &LabelScratch) -> Vec<Option<AttrsId>> {
        let hashes: Vec<_> = drafts.iter().map(|draft| self.hash(draft)).collect();
        let likely: Vec<_> = hashes.iter().filter_map(|&hash| self.likely(hash)).collect();
        self.read_ahead(&likely);
        let find = |(draft, hash): (ScratchLabels<'_>, _)| {
            let known = self.find_by(hash, |labels| draft.is(labels));
            known.or_else(|| Some(self.intern(draft.finish()?)))
        };
        drafts.iter().zip(hashes).map(find).collect()
    }

    fn read_ahead(&self, indexes: &[u32]) {
        let sets = indexes.iter().map(|&index| self.at(index));
        black_box(sets.clone().map(Labels::len).sum::<usize>());
        black_box(sets.map(Labels::touch).sum::<usize>());
    }
}

impl Store {
    /// Speeds up the interning of these keys, in this order.
    pub fn expect_keys(&self, keys: impl Iterator<Item = SeriesKey>) {
        self.series.read_ahead(keys);
    }

    /// Whether these series are far from each other in the tables that go by their ids.
    pub fn are_scattered(series: &[SeriesId]) -> bool {
        let pairs = series.array_windows().step_by(series.len() / 8 + 1);
        pairs.filter(|[a, b]| a.index().abs_diff(b.index()) > NEAR).count() > 4
    }

    /// Speeds up the reading of these series' labels.
    pub fn expect_views(&self, series: &[SeriesId]) {
        if Self::are_scattered(series) {
            let attrs: Vec<_> = series.iter().map(|&own| self.series.parts(own)[2]).collect();
            self.attrs.read_ahead(&attrs);
        }
    }
}
