//! The exporters, a module each. Each exports just its config, which builds it.

pub mod file;
#[cfg(feature = "kafka")]
pub mod kafka;
pub mod otlp;
pub mod prometheus;
pub mod remote_write;

mod delivery;
mod from_prometheus;
mod losses;
mod shard_key;

#[doc(hidden)]
pub use delivery::queue::fuzz::read_queue;

fn yes() -> bool {
    true
}
