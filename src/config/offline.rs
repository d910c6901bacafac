//! Builds only the processors of a config, for the offline commands `preview` and `explain`.
//!
//! Receivers and exporters are not built, and only `replica_labels` is read from `[service]`, so
//! their other variables need not be set.

use std::collections::BTreeMap;

use gpupipe_pipeline::metrics::{Registry, Role};
use gpupipe_pipeline::shard::Shard;
use gpupipe_preview::{ConfigInput, OfflinePipeline, Stage};
use gpupipe_processors::intake;
use gpupipe_processors::limits::Limits;
use serde::Deserialize;
use serde::de::{IgnoredAny, IntoDeserializer};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::diagnostic::Diagnostic;
use super::intake::Intake;
use super::section::Section;
use super::source::Source;
use super::variables;
use crate::components::{ComponentTypes, INTAKE};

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

/// The part of `[service]` that changes what processors do.
#[derive(Deserialize)]
#[serde(default, expecting = "a table")]
struct ServiceTable {
    replica_labels: Vec<String>,
}

impl Default for ServiceTable {
    fn default() -> Self {
        Self { replica_labels: intake::Config::default().replica_labels }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    service: ServiceTable,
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
    if let Some(DeValue::Table(service)) = root.get_mut("service").map(Spanned::get_mut)
        && let Some(labels) = service.get_mut("replica_labels")
    {
        variables::expand(labels, &[])?;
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
        let meter = |name: &str| {
            registry.meter(Role::Processor, name).within(pipeline.as_deref().unwrap_or_default())
        };
        let shard = Shard::default();
        let mut intakes = Intake::plan(&names, &section, &file.service.replica_labels, &shard);
        for (position, name) in names.into_iter().enumerate() {
            for intake in intakes.extract_if(.., |intake| intake.position == position) {
                let meter = meter(intake.name);
                stages.push(Stage {
                    name: intake.name.into(),
                    kind: INTAKE.name,
                    is_implicit: true,
                    limits: Limits::default(),
                    processor: intake.build(&name, meter.clone())?,
                    meter,
                });
            }
            let meter = meter(name.get_ref());
            let processor = section.build(&name, meter.clone(), &shard)?;
            let Some((kind, _)) = section.find(name.get_ref()) else { continue };
            let limits = section.limits(name.get_ref())?;
            let name = name.into_inner();
            stages.push(Stage { name, kind, is_implicit: false, limits, processor, meter });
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
