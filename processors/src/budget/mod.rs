//! The `budget` processor, which keeps the number of live series within exact limits, overall and
//! for each tenant. Series that do not fit are folded into fewer series, so that totals stay right.
//!
//! Terms:
//! - A *slot* is the right of one input series to pass unchanged.
//! - A *fold* is an output series that combines input series with no slot, which are its *members*.
//! - The *cost* of a slot or a fold is the number of series that Prometheus stores for it. A number
//!   costs 1. An OTLP histogram with two bounds costs 5: three buckets, a sum and a count.
//!
//! Invariants:
//! - Each live output series is a [slot](slot::Slot) or a [fold](fold::Fold), and their costs
//!   together never exceed a limit.
//! - A slot is freed only by its series' stale marker, after `expire_after` with no point, or when
//!   its histogram outgrows the limit. So no series is displaced by another.
//! - A series has a slot or is folded, never both, and stays folded until it ends.
//! - A series with no slot is not held in the store, and the memory for such series is bounded.
//!
//! A point goes from [`processor`] to [`routing`]. If its series has no plan yet, [`admission`]
//! asks [`recognition`] for an earlier record of the series, tries to give the series a slot, and
//! failing that has [`overflow`] find it a fold. The point then passes through [`slot_lifecycle`],
//! or is added to its fold in [`folding`]. These files add methods to [`state::Budget`], and each
//! calls only the files that are named after it here.

mod admission;
mod bounds;
mod candidate;
mod classic_histograms;
mod config;
mod ended;
mod explain;
mod fold;
mod folding;
mod folds;
mod member;
mod metrics;
mod outcome;
mod overflow;
mod overflow_stats;
mod plan;
mod processor;
mod quota;
mod recognition;
mod restart;
mod routing;
mod shed;
mod slot;
mod slot_lifecycle;
mod state;
mod stored;
mod tenant;
#[cfg(test)]
mod tests;
mod warnings;

pub use config::{Config, HEALTH_RESERVE};
