//! Turns readings and allocations into counters by tenant: card time, activity and energy.
//!
//! A sample waits in its card's buffer until the card's earlier samples have arrived. The time
//! between samples is then charged to the intervals in which it lies. A counter's point for an
//! interval is published once every card that could add to it has been counted that far.
//!
//! Invariants:
//! - Each moment between a card's first sample and its last is counted once, in shares that add up
//!   to 1. So is each joule by which the card's energy counter increases.
//! - Usage is measured and dated by the samples' timestamps. The clock only decides how long to
//!   wait, and what to forget.
//! - A counter's points are in the order of their times, and never fall.

mod accounts;
mod card;
mod checkpoint_v1;
mod config;
#[cfg(test)]
mod dating_tests;
mod device;
mod energy;
mod feed;
#[cfg(test)]
mod histories;
mod labels;
mod load;
mod processor;
mod progress;
#[cfg(test)]
mod relabelling;
mod route;
mod settings;
mod shares;
mod state;
#[cfg(test)]
mod tests;
mod total;
mod usage;
mod waiting;

pub use config::Config;
