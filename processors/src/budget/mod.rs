//! The `budget` processor, which keeps the number of live series within exact limits, overall and
//! for each tenant. Series that do not fit are folded into fewer series, so that totals stay right.
//!
//! Terms:
//! - A *slot* is the right of one input series to pass unchanged.
//! - A *fold* is an output series that combines input series with no slot, which are its *members*.
//! - A *step* is a point of a fold that has yet to be sent. Members count in it by their samples' times.
//! - The *cost* of a slot or a fold is the number of series that Prometheus stores for it. A number
//!   costs 1. An OTLP histogram with two bounds costs 5: three buckets, a sum and a count.
//!
//! Invariants:
//! - Each live output series is a [slot](slot::Slot) or a [fold](fold::Fold), and their costs
//!   together never exceed a limit, once each series has had a sample since the last reload.
//! - A slot is freed only by its series' stale marker, after `expire_after` with no point, when its
//!   histogram outgrows the limit, or by a reload. So no series is displaced by another.
//! - A series has a slot or is folded, never both, and stays folded until it ends or a reload moves it.
//! - A series with no slot is not held in the store, and the memory for such series is bounded.
//!
//! A point goes from [`processor`] to [`routing`]. If its series has no plan yet, [`admission`]
//! asks [`recognition`] for an earlier record of the series, tries to give the series a slot, and
//! failing that has [`overflow`] find it a fold. The point then passes through [`slot_lifecycle`],
//! or goes through [`gaps`] to be counted in its fold by [`folding`]. On a tick, [`closing`] sends
//! the steps that are complete. After a [`reload`], [`moves`] places each series again.

mod admission;
mod bounds;
mod candidate;
mod checkpoint_v1;
mod classic_histograms;
mod closing;
mod config;
mod copies;
mod ended;
mod explain;
mod fold;
mod folding;
mod folds;
mod gaps;
mod member;
mod metrics;
mod moves;
mod outcome;
mod overflow;
mod overflow_stats;
mod placement;
mod plan;
mod processor;
mod quota;
mod recognition;
mod reload;
mod routing;
mod shed;
mod slot;
mod slot_lifecycle;
mod state;
mod tenant;
#[cfg(test)]
mod tests;
mod timeline;
mod warnings;

pub use config::{Config, HEALTH_RESERVE};
