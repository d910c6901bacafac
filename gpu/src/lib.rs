//! What gpupipe knows about GPUs: the portable schema, DCGM's names, a device's identity,
//! partitions and holders, and XID codes.

pub mod catalogue;
pub mod dcgm;
mod device;
pub mod holder;
pub mod partition;
pub mod signals;
pub mod xid;

pub use device::{Card, Subject};
