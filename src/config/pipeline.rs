//! A `[pipelines.NAME]` table, and the building of the pipeline's processors.

use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::engine::Chain;
use gpupipe_pipeline::metrics::{Registry, Role};
use gpupipe_pipeline::shard::{KeyLabels, Shard};
use gpupipe_status::TapConfig;
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::diagnostic::Diagnostic;
use super::section::Section;
use super::value::Names;

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `receivers` and `exporters`")]
#[schemars(rename = "pipeline")]
pub(super) struct PipelineTable {
    /// The receivers that feed the pipeline.
    #[schemars(with = "Vec<String>")]
    pub receivers: Names,
    /// The pipeline's processors, in order. Each pipeline has its own copy of a processor's state.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub processors: Vec<Spanned<String>>,
    /// The exporters that the pipeline feeds.
    #[schemars(with = "Vec<String>")]
    pub exporters: Names,
    /// The labels by which the pipeline's input is split over replicas.
    pub sharded_by: Option<KeyLabels>,
}

impl PipelineTable {
    /// Describes the part of the pipeline's input that the replica or partition `name` sees.
    pub(super) fn shard(&self, name: Option<String>) -> Shard {
        Shard { key: self.sharded_by.clone().unwrap_or_default().0, name, is_replayed: false }
    }

    /// Builds the pipeline's processors, with the status page's tap among them if there is a
    /// `tap_config`.
    pub(super) fn build_chain(
        &self,
        pipeline: &str,
        section: &mut Section<'_, dyn Processor>,
        shard: &Shard,
        registry: &Registry,
        tap_config: Option<&TapConfig>,
    ) -> Result<Chain, Diagnostic> {
        let mut chain = Chain::default();
        for processor in &self.processors {
            let meter = registry.meter(Role::Processor, processor.get_ref()).within(pipeline);
            chain.push(section.build(processor, meter.clone(), shard)?, &meter);
        }
        if let Some(tap_config) = tap_config {
            chain.insert_observer(tap_config.position, tap_config.tap());
        }
        Ok(chain)
    }
}
