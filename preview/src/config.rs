//! A config's processors, built to run offline.
//!
//! This crate knows neither the config's syntax nor the component table, so the program passes in a
//! [`ConfigLoader`].

use std::path::Path;

use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::engine::Chain;
use gpupipe_pipeline::metrics::{Meter, Registry};
use gpupipe_processors::limits::Limits;
use gpupipe_terminal::Failure;

/// Where a config's TOML comes from.
pub enum ConfigInput<'a> {
    /// A file that the user named.
    File(&'a Path),
    /// Text that this crate wrote: the default config, or a suggested rule.
    Text(&'a str),
}

/// Builds the processors of each pipeline in a config. It returns at least one pipeline, or an
/// error that is ready to print.
pub type ConfigLoader = fn(ConfigInput<'_>) -> Result<Vec<OfflinePipeline>, String>;

/// One pipeline's processors, with no receivers or exporters.
pub struct OfflinePipeline {
    /// The pipeline's name. `None` for a file that has processors and no pipelines.
    pub name: Option<String>,
    /// The processors, in order.
    pub stages: Vec<Stage>,
    /// The registry in which this pipeline's processors, and no others, keep their metrics.
    pub registry: Registry,
    /// The names of all processors in the file, whether or not this pipeline uses them.
    pub defined_processors: Vec<String>,
}

/// A built processor, and what reports need from its config.
pub struct Stage {
    /// The name of the processor's table in the config.
    pub name: String,
    /// The processor's `type`.
    pub kind: &'static str,
    /// Whether the stage is added without a table in the config, as `intake` is.
    pub is_implicit: bool,
    /// The limits of a `budget` or `gpu_accounting`; empty for other types.
    pub limits: Limits,
    /// The processor, which has seen no data yet.
    pub processor: Box<dyn Processor>,
    /// The handle through which the processor records its metrics, such as dropped points.
    pub meter: Meter,
}

impl Stage {
    /// Joins processors into a chain, in the order given.
    pub(crate) fn chain(stages: impl IntoIterator<Item = Self>) -> Chain {
        let mut chain = Chain::default();
        for stage in stages {
            chain.push(stage.processor, &stage.meter);
        }
        chain
    }
}

/// Loads the pipelines of a config file: all of them, or only the one named `wanted`.
pub(crate) fn load_pipelines(
    load: ConfigLoader,
    path: &Path,
    wanted: Option<&str>,
) -> Result<Vec<OfflinePipeline>, Failure> {
    let mut pipelines = load(ConfigInput::File(path)).map_err(Failure::Usage)?;
    let Some(wanted) = wanted else { return Ok(pipelines) };
    let choices = choices(&pipelines);
    pipelines.retain(|pipeline| pipeline.name.as_deref() == Some(wanted));
    if pipelines.is_empty() {
        let path = path.display();
        return Err(Failure::Usage(format!("error: {path} has no pipeline `{wanted}`; {choices}")));
    }
    Ok(pipelines)
}

/// Advice for an error message, on the values that `--pipeline` can take.
pub(crate) fn choices(pipelines: &[OfflinePipeline]) -> String {
    let names: Vec<_> = pipelines.iter().filter_map(|pipeline| pipeline.name.as_deref()).collect();
    if names.is_empty() {
        return "leave out --pipeline".into();
    }
    format!("give --pipeline one of `{}`", names.join("`, `"))
}
