//! `gpupipe preview` and `gpupipe explain`, which run a config's processors offline.

mod command;
mod config;
mod defaults;
pub mod explain;
mod figure;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod input;
mod replay;
mod report;
mod tally;

pub use command::{Options, run};
pub use config::{ConfigInput, ConfigLoader, OfflinePipeline, Stage};
