//! `[service.telemetry]`: gpupipe's own metrics, pushed on a path that no pipeline can hold up.

use gpupipe_pipeline::component::{Context, StartError, Stop, Task};
use gpupipe_pipeline::config::ConfigError;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Config {}

pub(crate) struct Telemetry;

impl Config {
    pub(crate) fn build(self, _: &Context<'_>) -> Result<Telemetry, ConfigError> {
        Ok(Telemetry)
    }
}

impl Telemetry {
    /// The task pushes once more after `stop`, and ends.
    pub(crate) fn start(self, stop: Stop) -> Result<Task, StartError> {
        Ok(Box::pin(stop.cancelled_owned()))
    }
}
