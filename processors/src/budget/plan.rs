//! The budget's decision for a series, which is made once and then applied to all of its points.
//!
//! Plans are a cache. They are not saved, and the store may forget the series that they belong to, so
//! a series with no plan must get the same treatment as its plan would have given it.

use super::outcome::Outcome;
use super::overflow_stats::StatsId;

/// What to do with the points of one series.
#[derive(Clone, Copy)]
pub(super) enum Plan {
    /// The series passes unchanged, through the slot with this index.
    Admitted(u32),
    /// The series is folded, as the member with this index. The plan is out of date if that member
    /// has been removed, or if its index now belongs to another series.
    Folded(u32),
    /// The series has neither a slot nor a fold, and its points are dropped.
    Refused(Refusal),
    /// The outcome for the current point alone. This plan is never stored.
    Once(Outcome),
}

/// Why a series was refused, and for how long that holds.
#[derive(Clone, Copy)]
pub(super) struct Refusal {
    /// The [epoch](super::quota::Quotas::epoch) after which the series is tried again. Unless
    /// every attempt in that epoch must fail, it is also tried again in the next batch.
    pub epoch: u32,
    pub reason: Outcome,
    pub stats: StatsId,
}
