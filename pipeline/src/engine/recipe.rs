//! The configs of processors and pipelines, in a form that is stored with their state.
//!
//! A log must be replayed under the config that it was written under, whatever the config file says
//! by then.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::component::Processor;
use crate::metrics::Meter;
use crate::shard::Shard;

/// All that is needed to build a processor again.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Recipe {
    /// The processor's `type`.
    pub kind: String,
    /// The processor's other keys as TOML, sorted and with variables expanded.
    pub keys: String,
    /// The text of each file that the keys name, by the path that they give.
    pub files: BTreeMap<PathBuf, Arc<str>>,
    /// The part of the input that the processor sees.
    pub shard: Shard,
}

/// Builds the processor that a recipe describes. The error is a message for the user.
pub type ProcessorFactory = fn(&Recipe, Meter) -> Result<Box<dyn Processor>, String>;

/// One link of a chain.
#[derive(Deserialize, PartialEq, Serialize)]
pub(super) struct LinkRecipe {
    pub name: String,
    /// `None` for the placeholder of a removed processor.
    pub recipe: Option<Arc<Recipe>>,
    pub has_state: bool,
}

#[derive(Deserialize, Serialize)]
pub(super) struct PipelineRecipe {
    pub name: String,
    pub links: Vec<LinkRecipe>,
    /// The names of the pipeline's exporters.
    pub exporters: Vec<String>,
}
