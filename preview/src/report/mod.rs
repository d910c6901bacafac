//! The report of a preview: what the processors changed, as JSON or as text.
//!
//! Each section has a module. The sections' structs are serialised as they are for `--json`, so
//! their field names must not change.

mod before_after;
mod config_summary;
mod double_counting;
mod fleet;
mod input_summary;
mod labels;
mod losses;
mod rule;
mod sections;
mod series_counts;
mod suggest;
mod tables;
mod text;
mod totals;
mod unplaced;

pub(crate) use config_summary::ConfigSummary;
pub(crate) use fleet::FleetOptions;
pub(crate) use input_summary::InputSummary;
pub(crate) use sections::Report;
pub(crate) use text::text;
