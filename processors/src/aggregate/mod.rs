//! The `aggregate` processor, which rolls series up into groups over windows of sample time.
//!
//! A series is *live* from each sample until its next sample or its stale marker. If neither comes,
//! it is live until the next sample was due. `sum` and `avg` weigh the mean of a series' samples in a
//! window by its live time there, so a series counts once however often it is sampled. In a 60 s
//! window, one series at 100 W throughout and another at 300 W for 20 s give a `sum` of 200 W.
//!
//! Invariants:
//! - A series that a rule matches is an [input](input::Input) of one [member](member::Member) of one
//!   [group](group::Group), for each such rule and each [kind of input](output::InputKind) that the
//!   rule's outputs take from it. A member has several inputs if several senders report one card.
//! - A member counts its samples in the order of their times. A sample that follows a gap is held
//!   until the gap is filled or its window closes, so results do not depend on the order of arrival.
//! - A member computes its mean for one window at a time. It adds the mean to its group's
//!   [accumulator](accumulator::Accumulator) when it moves on to the next window, or when the window
//!   closes.
//! - Each group closes its own windows, in order, and a window gives an output series one point.
//!
//! Start reading at [`processor`]. It leads to [`routing`] for a batch, and to [`ticks`] for a tick.

mod accumulator;
mod cards;
mod checkpoint_v1;
mod closing;
mod completeness;
mod config;
mod explain;
mod failures;
mod group;
mod group_spec;
mod input;
mod interval;
mod leader;
mod mean;
mod member;
mod member_end;
mod outcome;
mod output;
mod plan;
mod planning;
mod processor;
mod reload;
mod routing;
mod rule;
mod sample;
mod schedule;
mod state;
mod target;
#[cfg(test)]
mod tests;
mod ticks;
mod waiting;
mod warm_up;
mod windows;

pub use config::Config;
