//! The receivers, a module each. Each exports just its config, which builds it.

pub mod nvml;
pub mod otlp;
pub mod remote_write;
pub mod scrape;
pub mod simulator;

mod ingest;
mod schedule;
