//! What gpupipe knows about GPUs: the portable schema, a device's identity, and XID codes.

pub mod catalogue;
mod device;
pub mod xid;

pub use device::{Card, Subject};
