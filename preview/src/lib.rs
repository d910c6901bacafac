//! `gpupipe preview` and `gpupipe explain`, which run a config's processors offline.
//!
//! A preview has three steps: `input` merges the user's files into one stream of samples, `replay`
//! drives the processors with that stream, and `report` compares what went in with what came out.

mod command;
mod config;
mod counters;
mod defaults;
pub mod explain;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gpu_metric;
mod input;
mod label_roles;
mod overflow;
mod replay;
mod report;
mod tracker;

pub use command::{Options, run};
pub use config::{ConfigInput, ConfigLoader, OfflinePipeline, Stage};
