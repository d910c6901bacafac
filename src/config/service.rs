//! The `[service]` table: the settings of the whole process.

use std::time::Duration;

use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::{ConfigError, Flag, Listen, Period, Size, Step};
use gpupipe_pipeline::engine::StateDir;
use gpupipe_processors::intake::DEFAULT_REPLICA_LABELS;
use schemars::JsonSchema;
use serde::Deserialize;

use super::source::Source;
use super::state_dir;
use crate::admin::{self, AdminConfig};
use crate::telemetry::{self, Telemetry};

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "service")]
pub(super) struct ServiceTable {
    /// The address of the status page, `/healthz`, `/readyz` and gpupipe's own `/metrics`.
    admin: Listen,
    /// The admin server's certificates.
    admin_tls: admin::Tls,
    /// Who may read the admin server's pages, and use `gpupipe profiling` and `gpupipe driver`.
    admin_auth: admin::Auth,
    /// The folder for queues and state. Each process needs its own. If it is left out or empty,
    /// gpupipe uses `$STATE_DIRECTORY`, or else a folder for this config file under
    /// `$XDG_STATE_HOME/gpupipe`. `false` keeps everything in memory.
    state_dir: state_dir::Setting,
    /// The memory that the process stays within, by applying backpressure to senders.
    memory_limit: Size,
    /// How long exporters may go on delivering after SIGTERM.
    shutdown_timeout: Period,
    /// Whether to reload when the config or a file that it names changes. With `false`, only SIGHUP
    /// reloads.
    reload_on_change: Flag,
    /// The value of the `replica` label on this process's partial results. By default the host's name.
    replica: String,
    /// The labels that tell the copies of one sender apart, such as a Prometheus HA pair. Series
    /// that differ only in these labels count once.
    replica_labels: Vec<String>,
    /// Pushes gpupipe's own metrics straight to a backend, bypassing every pipeline.
    telemetry: Option<telemetry::Config>,
}

impl Default for ServiceTable {
    fn default() -> Self {
        Self {
            admin: Listen::loopback(8888),
            admin_tls: Default::default(),
            admin_auth: Default::default(),
            state_dir: state_dir::Setting::Default,
            memory_limit: Size(1 << 30),
            shutdown_timeout: Period::seconds(10),
            reload_on_change: Flag(true),
            replica: String::new(),
            replica_labels: DEFAULT_REPLICA_LABELS.map(String::from).into(),
            telemetry: None,
        }
    }
}

/// The validated `[service]` settings, with the admin server and telemetry not yet started.
pub(crate) struct Service {
    pub admin: AdminConfig,
    pub state_dir: StateDir,
    pub memory_limit: usize,
    pub shutdown_timeout: Duration,
    pub reload_on_change: bool,
    pub replica: Option<String>,
    pub replica_labels: Vec<String>,
    pub telemetry: Option<Telemetry>,
}

impl ServiceTable {
    pub(super) fn build(
        self,
        source: &Source,
        context: &Context<'_>,
    ) -> Result<Service, ConfigError> {
        if self.replica_labels.iter().any(|label| label.is_empty() || label == "__name__") {
            return Err(ConfigError::new(
                "replica_labels",
                "a replica label cannot be empty or `__name__`",
                "name the label that differs between the copies of a sender, such as \"__replica__\"",
            ));
        }
        let state_dir = self.state_dir.resolve(source, self.admin.0);
        let telemetry = self.telemetry.map(|config| config.build(context)).transpose();
        Ok(Service {
            admin: AdminConfig::new(self.admin, self.admin_tls, self.admin_auth, context)?,
            state_dir,
            memory_limit: self.memory_limit.0,
            shutdown_timeout: self.shutdown_timeout.0,
            reload_on_change: self.reload_on_change.0,
            replica: Some(self.replica).filter(|name| !name.is_empty()),
            replica_labels: self.replica_labels,
            telemetry: telemetry.map_err(|mut error| {
                error.path.insert(0, Step::Key("telemetry"));
                error
            })?,
        })
    }
}
