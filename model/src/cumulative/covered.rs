//! The spans of time whose deltas a total has counted, which tell a late delta from a repeated one.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// The most gaps that are remembered. A delta that falls in an older one is refused.
const MAX_GAPS: usize = 8;

/// The time from `first` to the last delta, less some gaps.
#[derive(Deserialize, Serialize)]
pub(super) struct Covered {
    first: Timestamp,
    /// The gaps, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    gaps: Vec<Range<Timestamp>>,
}

impl Covered {
    pub(super) fn since(first: Timestamp) -> Self {
        Self { first, gaps: Vec::new() }
    }

    /// Whether no part of `span`, which ends before the last delta, has been counted.
    pub(super) fn lacks(&self, span: &Range<Timestamp>) -> bool {
        span.end <= self.first || self.gap_around(span).is_some()
    }

    fn gap_around(&self, span: &Range<Timestamp>) -> Option<usize> {
        self.gaps.iter().position(|gap| gap.start <= span.start && span.end <= gap.end)
    }

    /// Adds a span that was [lacking](Self::lacks).
    pub(super) fn fill(&mut self, span: Range<Timestamp>) {
        if let Some(at) = self.gap_around(&span) {
            let gap = self.gaps.remove(at);
            self.add_gap(span.end..gap.end);
            self.add_gap(gap.start..span.start);
        } else {
            let first = std::mem::replace(&mut self.first, span.start);
            self.add_gap(span.end..first);
        }
    }

    /// Records a span that has had no delta.
    pub(super) fn add_gap(&mut self, gap: Range<Timestamp>) {
        if gap.is_empty() {
            return;
        }
        if self.gaps.len() == MAX_GAPS {
            self.gaps.remove(0);
        }
        let at = self.gaps.partition_point(|other| other.start < gap.start);
        self.gaps.reserve_exact(MAX_GAPS - self.gaps.len());
        self.gaps.insert(at, gap);
    }

    pub(super) fn heap_bytes(&self) -> usize {
        if self.gaps.is_empty() { 0 } else { MAX_GAPS * size_of::<Range<Timestamp>>() }
    }
}
