//! What gpupipe knows about GPUs: the portable schema, DCGM's names, which card a series is about,
//! whether a device is working, partitions, holders and XID codes.

pub mod activity;
pub mod cards;
pub mod catalogue;
pub mod dcgm;
mod device;
pub mod holder;
pub mod partition;
pub mod throttling;
pub mod xid;

pub use device::{Card, Subject};
