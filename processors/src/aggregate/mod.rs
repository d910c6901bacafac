//! The `aggregate` processor, which rolls series up into groups over windows of sample time.
//!
//! A series is *live* from each sample until its next sample, its stale marker, or five minutes
//! later, as it is in PromQL. `sum` and `avg` weigh the mean of a series' samples in a window by
//! its live time there, so a series counts once however often it is sampled. In a 60 s window, one
//! series at 100 W throughout and another at 300 W for 20 s give a `sum` of 200 W.
//!
//! Invariants:
//! - An input series that a rule matches is a [member](member::Member) of one group for each such
//!   rule, and for each [kind of input](output::InputKind) that the rule's outputs take from it.
//! - A member computes its mean for one window at a time. It adds the mean to its groups'
//!   [accumulators](accumulator::Accumulator) when it moves on to the next window, or when the
//!   window closes.
//! - Windows close in order, and each window gives an output series at most one point.
//!
//! Start reading at [`processor`], which follows a batch and a tick through the other files.

mod accumulator;
mod completeness;
mod config;
mod explain;
mod group;
mod group_spec;
mod member;
mod outcome;
mod output;
mod plan;
mod processor;
mod restart;
mod rule;
mod state;
mod stored;
#[cfg(test)]
mod tests;
mod warm_up;
mod windows;

pub use config::Config;
