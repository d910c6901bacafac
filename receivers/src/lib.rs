//! The receivers, a module each. Each exports its config, which builds it, and at most the
//! defaults and helpers that the commands share with it. [`control`] and [`inventory`] serve
//! the commands that deal with this machine's GPUs.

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

/// The properties of this crate's private parsers, for the fuzzer and the tests. Each is beside its
/// parser, takes any bytes, panics if a property fails, and says whether the parser accepted them.
#[cfg(feature = "fuzzing")]
pub struct Checks;
