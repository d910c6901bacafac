//! Builds only the processors of a config, for the offline commands `preview` and `explain`.
//!
//! Receivers, exporters and `[service]` are not built, so their variables need not be set.

use std::collections::BTreeMap;

use gpupipe_pipeline::metrics::{Registry, Role};
use gpupipe_pipeline::shard::Shard;
use gpupipe_preview::{ConfigInput, OfflinePipeline, Stage};
use serde::Deserialize;
use serde::de::{IgnoredAny, IntoDeserializer};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::diagnostic::Diagnostic;
use super::section::Section;
use super::source::Source;
use super::variables;
use crate::components::ComponentTypes;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table with `processors`")]
struct PipelineTable {
    #[serde(rename = "receivers")]
    _receivers: IgnoredAny,
    processors: Vec<Spanned<String>>,
    #[serde(rename = "exporters")]
    _exporters: IgnoredAny,
    /// Sharding is ignored offline, where one process sees all of the input.
    #[serde(rename = "sharded_by")]
    _sharded_by: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    #[serde(rename = "service")]
    _service: IgnoredAny,
    #[serde(rename = "status")]
    _status: IgnoredAny,
    #[serde(rename = "receivers")]
    _receivers: IgnoredAny,
    #[serde(rename = "processors")]
    _processors: IgnoredAny,
    #[serde(rename = "exporters")]
    _exporters: IgnoredAny,
    pipelines: BTreeMap<String, PipelineTable>,
}

/// Builds the processors of each pipeline in a config. A config with no pipelines gives a single
/// pipeline of all processors, in the order written. The error is ready to print.
pub(crate) fn load_processors(input: ConfigInput<'_>) -> Result<Vec<OfflinePipeline>, String> {
    let source = match input {
        ConfigInput::File(path) => Source::read(path)?,
        ConfigInput::Text(text) => Source::new("", text),
    };
    build(&source).map_err(|diagnostic| diagnostic.render(&source))
}

fn build(source: &Source) -> Result<Vec<OfflinePipeline>, Diagnostic> {
    let mut root = DeTable::parse(&source.text).map_err(Diagnostic::of_syntax)?.into_inner();
    let mut section =
        Section::take(&mut root, Role::Processor, &ComponentTypes::get().processors, source)?;
    if let Some(pipelines) = root.get_mut("pipelines") {
        variables::expand(pipelines, &[])?;
    }
    let file = File::deserialize(Spanned::new(0..0, DeValue::Table(root)).into_deserializer())?;
    let mut lists: Vec<_> =
        file.pipelines.into_iter().map(|(name, table)| (Some(name), table.processors)).collect();
    if lists.is_empty() {
        lists.push((None, section.names()));
    }
    let defined: Vec<_> = section.names().into_iter().map(Spanned::into_inner).collect();
    let mut pipelines = Vec::new();
    for (pipeline, names) in lists {
        let registry = Registry::default();
        let mut stages = Vec::new();
        for name in names {
            let meter = registry.meter(Role::Processor, name.get_ref());
            let meter = meter.within(pipeline.as_deref().unwrap_or_default());
            let processor = section.build(&name, meter.clone(), &Shard::default())?;
            let Some((kind, _)) = section.find(name.get_ref()) else { continue };
            let limits = section.limits(name.get_ref())?;
            stages.push(Stage { name: name.into_inner(), kind, limits, processor, meter });
        }
        pipelines.push(OfflinePipeline {
            name: pipeline,
            stages,
            registry,
            defined_processors: defined.clone(),
        });
    }
    for processor in section.check_unused()? {
        tracing::warn!("{processor} is in no pipeline, so it will not run");
    }
    Ok(pipelines)
}
