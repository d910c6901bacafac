//! The stage that the engine puts before a pipeline's first processor that counts or keeps time. It
//! merges the copies that HA replicas send, and removes single timestamps from the future.

mod config;
mod processor;

pub use config::{Config, DEFAULT_REPLICA_LABELS};
