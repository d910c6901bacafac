//! Turns readings and allocations into counters by tenant: card time, activity and energy.
//!
//! Invariants:
//! - Each moment between a card's first sample and its last is counted once, in shares that add up
//!   to 1, and each joule of its counter's rise likewise.
//! - Time is the samples' own. The clock only says when to settle, and what to forget.
//! - A value goes out one tick after it was settled, by when its checkpoint is on the disk. So no
//!   restart makes a counter fall.

mod accounts;
mod card;
mod config;
mod energy;
#[cfg(test)]
mod histories;
mod labels;
mod processor;
#[cfg(test)]
mod relabelling;
mod settings;
mod stored;
#[cfg(test)]
mod tests;

pub use config::Config;
