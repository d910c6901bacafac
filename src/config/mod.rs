//! Turns a TOML file into a graph of built components. Every error points into the file.

mod component_type;
pub(crate) mod diagnostic;
mod intake;
mod offline;
mod pipeline;
mod plan;
mod recipe;
mod schema;
mod section;
mod service;
mod shards;
pub(crate) mod signature;
mod source;
mod state_dir;
mod thresholds;
mod value;
pub(crate) mod variables;

pub(crate) use component_type::{ComponentType, component_type};
pub(crate) use offline::load_processors;
pub(crate) use plan::{Plan, ProcessState, plan, plan_with};
pub(crate) use recipe::build_from_recipe;
pub(crate) use schema::schema;
pub(crate) use source::Source;
