//! Turns readings and allocations into counters by tenant: card time, activity and energy.
//!
//! Invariants:
//! - Each moment between a card's first sample and its last is counted once, in shares that add up
//!   to 1. So is each joule by which the card's energy counter increases.
//! - Time is measured by the samples' timestamps. The clock only decides when to settle the
//!   accounts, and what to forget.
//! - A counter's value is published one tick after it was settled, when its checkpoint is already on
//!   the disk. So no restart makes a counter fall.

mod accounts;
mod card;
mod config;
mod device;
mod energy;
#[cfg(test)]
mod histories;
mod labels;
mod load;
mod processor;
#[cfg(test)]
mod relabelling;
mod route;
mod settings;
mod stored;
#[cfg(test)]
mod tests;

pub use config::Config;
