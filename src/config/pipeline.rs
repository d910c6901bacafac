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
use super::intake::Intake;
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

    /// Builds the pipeline's processors, with `intake` among them if they need it, and the status
    /// page's tap if there is a `tap_config`.
    pub(super) fn build_chain(
        &self,
        pipeline: &str,
        section: &mut Section<'_, dyn Processor>,
        shard: &Shard,
        replica_labels: &[String],
        registry: &Registry,
        tap_config: Option<&TapConfig>,
    ) -> Result<Chain, Diagnostic> {
        let mut chain = Chain::default();
        let meter = |name: &str| registry.meter(Role::Processor, name).within(pipeline);
        let mut intakes = Intake::plan(&self.processors, section, replica_labels, shard);
        let mut tap_position = tap_config.map_or(0, |tap_config| tap_config.position);
        for (position, name) in self.processors.iter().enumerate() {
            for intake in intakes.extract_if(.., |intake| intake.position == position) {
                let meter = meter(intake.name);
                let stage = intake.build(name, meter.clone())?;
                chain.push_with_recipe(stage, &meter, intake.recipe);
                if tap_config.is_some_and(|tap_config| position <= tap_config.position) {
                    tap_position += 1;
                }
            }
            let meter = meter(name.get_ref());
            let (processor, recipe) = section.build_with_recipe(name, meter.clone(), shard)?;
            chain.push_with_recipe(processor, &meter, recipe);
        }
        if let Some(tap_config) = tap_config {
            chain.insert_observer(tap_position, tap_config.tap());
        }
        Ok(chain)
    }
}
