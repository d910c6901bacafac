//! The exporters, a module each. Each exports its config, which builds it.

pub mod file;
#[cfg(feature = "kafka")]
pub mod kafka;
pub mod otlp;
pub mod prometheus;
pub mod remote_write;

mod delivery;
mod losses;
mod shard_key;

#[cfg(feature = "fuzzing")]
pub use delivery::queue::fuzz::read_queue;
