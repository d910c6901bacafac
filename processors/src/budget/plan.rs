//! The budget's decision for a series, which is made once and then applied to all of its points.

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
    /// The series has neither a slot nor a fold, and its points are dropped. The series is tried
    /// again once [`Quotas::epoch`](super::quota::Quotas::epoch) differs from `epoch`.
    Refused { epoch: u32, reason: Outcome, stats: StatsId },
    /// The outcome for the current point alone. This plan is never stored.
    Once(Outcome),
}
