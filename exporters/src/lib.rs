//! The exporters, one module for each `type`. Each module exports the `Config` that builds its
//! exporter.

pub mod file;
#[cfg(feature = "kafka")]
pub mod kafka;
pub mod otlp;
pub mod prometheus;
pub mod remote_write;

mod delivery;
mod losses;
mod shard_key;
mod shared_keys;

#[cfg(feature = "fuzzing")]
pub use delivery::queue::fuzz::read_queue;
