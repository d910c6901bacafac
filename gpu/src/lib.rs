//! What gpupipe knows about GPUs: the portable schema, DCGM's names, a device's identity, and XID
//! codes.

pub mod catalogue;
pub mod dcgm;
mod device;
pub mod xid;

pub use device::{Card, Subject};
