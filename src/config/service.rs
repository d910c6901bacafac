//! The `[service]` table: the settings of the whole process.

use std::path::PathBuf;
use std::time::Duration;

use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::{ConfigError, Flag, Listen, Period, Size, Step};
use schemars::JsonSchema;
use serde::Deserialize;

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
    /// A folder for queues, checkpoints and live allocations. Each process needs its own folder.
    /// Without one, all of these are kept in memory.
    state_dir: Option<PathBuf>,
    /// The memory that the process stays within, by applying backpressure to senders.
    memory_limit: Size,
    /// How long exporters may go on delivering after SIGTERM.
    shutdown_timeout: Period,
    /// Whether to reload when the config or a file that it names changes. With `false`, only SIGHUP
    /// reloads.
    reload_on_change: Flag,
    /// The value of the `replica` label on this process's partial results. By default the host's name.
    replica: String,
    /// Pushes gpupipe's own metrics straight to a backend, bypassing every pipeline.
    telemetry: Option<telemetry::Config>,
}

impl Default for ServiceTable {
    fn default() -> Self {
        Self {
            admin: Listen::loopback(8888),
            admin_tls: Default::default(),
            admin_auth: Default::default(),
            state_dir: None,
            memory_limit: Size(1 << 30),
            shutdown_timeout: Period::seconds(10),
            reload_on_change: Flag(true),
            replica: String::new(),
            telemetry: None,
        }
    }
}

/// The validated `[service]` settings, with the admin server and telemetry not yet started.
pub(crate) struct Service {
    pub admin: AdminConfig,
    pub state_dir: Option<PathBuf>,
    pub memory_limit: usize,
    pub shutdown_timeout: Duration,
    pub reload_on_change: bool,
    pub replica: Option<String>,
    pub telemetry: Option<Telemetry>,
}

impl ServiceTable {
    pub(super) fn build(self, context: &Context<'_>) -> Result<Service, ConfigError> {
        let telemetry = self.telemetry.map(|config| config.build(context)).transpose();
        Ok(Service {
            admin: AdminConfig::new(self.admin, self.admin_tls, self.admin_auth, context)?,
            state_dir: self.state_dir.and_then(|path| context.resolve_unless_empty(&path)),
            memory_limit: self.memory_limit.0,
            shutdown_timeout: self.shutdown_timeout.0,
            reload_on_change: self.reload_on_change.0,
            replica: Some(self.replica).filter(|name| !name.is_empty()),
            telemetry: telemetry.map_err(|mut error| {
                error.path.insert(0, Step::Key("telemetry"));
                error
            })?,
        })
    }
}
