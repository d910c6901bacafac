//! The batch that the budget is working through, and the series in it that need a slot.

use ahash::HashMap;
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Batch, Point, Timestamp};
use smallvec::SmallVec;

use super::ended::EndedSeries;

/// The batch that is being processed.
pub(super) struct Incoming<'a> {
    pub batch: &'a Batch,
    pub now: Timestamp,
    /// For each classic histogram, the first row of each of its series that has no slot or fold.
    /// The index is built when the batch is first found to have such a histogram.
    pub histogram_rows: Option<HashMap<u64, Vec<usize>>>,
}

/// A series that has neither a slot nor a fold, and needs one of them.
pub(super) struct Candidate<'a> {
    /// The series' point in the incoming batch.
    pub point: Point<'a>,
    pub identity: SeriesId,
    /// How the series last ended, if that was within the last few minutes.
    pub ended: Option<EndedSeries>,
    /// The time up to which another fold has counted the series, if it is moving between folds.
    pub fold_from: Timestamp,
}

impl<'a> Candidate<'a> {
    pub(super) fn new(point: Point<'a>, identity: SeriesId) -> Self {
        Self { point, identity, ended: None, fold_from: Timestamp(0) }
    }

    /// The number of series that Prometheus would store for this one.
    pub(super) fn cost(&self) -> u64 {
        self.point.prometheus_series() as u64
    }

    /// Whether the series was being folded when it last ended.
    pub(super) fn was_folded(&self) -> bool {
        self.ended.as_ref().is_some_and(|ended| ended.was_folded)
    }

    /// Whether the series would count against `max_new_per_hour`. A series that had a slot a few
    /// minutes ago does not, since the backend knows it already.
    pub(super) fn is_new_to_backend(&self) -> bool {
        self.ended.is_none() || self.was_folded()
    }
}

/// Series that are admitted or folded together: one series, or those of one classic histogram.
pub(super) struct Candidates<'a> {
    /// The series, of which there is at least one.
    pub all: SmallVec<[Candidate<'a>; 1]>,
    pub tenant: u32,
    /// The key of their classic histogram, or
    /// [`NO_HISTOGRAM`](super::classic_histograms::NO_HISTOGRAM).
    pub histogram: u64,
}

impl<'a> Candidates<'a> {
    pub(super) fn first(&self) -> &Candidate<'a> {
        &self.all[0]
    }
}
