//! The settings of the intake stage.

use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::ConfigError;
use schemars::JsonSchema;
use serde::Deserialize;

use super::processor::Intake;

/// The labels that Mimir and the Prometheus Operator use to tell HA replicas apart.
pub const DEFAULT_REPLICA_LABELS: [&str; 2] = ["__replica__", "prometheus_replica"];

/// The settings that the intake stage takes from `[service]`.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The labels that tell HA replicas apart. Series that differ only in these become one series.
    pub replica_labels: Vec<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self { replica_labels: DEFAULT_REPLICA_LABELS.map(String::from).into() }
    }
}

impl component::Config<dyn Processor> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        Ok(Box::new(Intake::new(self.replica_labels, &context.meter)))
    }
}
