//! The receivers, one module for each. A module exports the receiver's config type, which builds
//! the receiver, and any defaults and helpers that the commands share. [`control`] and
//! [`inventory`] serve the commands that deal with this machine's GPUs.

pub mod amd;
pub mod control;
pub mod dcgm;
pub mod hpc_jobs;
pub mod inventory;
#[cfg(feature = "kafka")]
pub mod kafka;
pub mod kubelet;
pub mod kubernetes;
pub mod nvml;
pub mod otlp;
pub mod remote_write;
pub mod schedule;
pub mod scrape;
pub mod simulator;
pub mod telemetry;

mod cluster;
mod devices;
mod ingest;
mod owners;
mod queue_metrics;

/// Property checks of this crate's private parsers, for the fuzzer and the tests. Each check is
/// defined beside its parser. A check takes any bytes, panics if a property fails, and returns
/// whether the parser accepted the bytes.
#[cfg(feature = "fuzzing")]
pub struct Checks;
