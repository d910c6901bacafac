//! Reads NVIDIA GPUs through DCGM, which is loaded at run time: embedded, or as a client of
//! nv-hostengine. DCGM is the only source of profiling metrics before Hopper.

mod abi;
mod connection;
mod health;
mod library;
mod liveness;
mod probe;
mod profiling;
mod selection;
mod session;
mod values;
mod watches;
mod xids;

use std::path::PathBuf;
use std::sync::Arc;

use connection::Dcgm;
use gpupipe_gpu::dcgm::Counters;
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::engine::Appender;
use schemars::JsonSchema;
use selection::Selection;
use serde::Deserialize;
pub(crate) use session::find;

use crate::devices::{self, Kind, Settings, resolve_library};

/// Where nv-hostengine listens unless told otherwise.
pub const LOCAL_HOST_ENGINE: &str = "127.0.0.1:5555";

/// `type = "dcgm"`
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The time between readings.
    interval: Period,
    /// How long a GPU may take to answer before it counts as down. Opening the driver, and a GPU's
    /// first reading after opening, may take four times as long.
    timeout: Period,
    /// The DCGM library: a path, or a file name for the system's loader to find. By default
    /// `libdcgm.so.4`, or else `libdcgm.so.3`.
    library: Option<PathBuf>,
    /// The nv-hostengine to connect to, as `host[:port]` or the path of its socket. By default
    /// gpupipe embeds a host engine, which needs root to profile.
    host: String,
    /// A dcgm-exporter counters file, to read only its fields. By default the whole catalogue.
    counters: PathBuf,
    /// The `node` label. By default `$NODE_NAME`, or else the host name.
    node: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            interval: Period::seconds(10),
            timeout: Period::seconds(5),
            library: None,
            host: String::new(),
            counters: PathBuf::new(),
            node: None,
        }
    }
}

impl component::Config<dyn Receiver> for Config {
    fn files(&self) -> Vec<&std::path::Path> {
        vec![&self.counters]
    }

    fn build(self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        let Self {
            interval: Period(interval),
            timeout: Period(timeout),
            library,
            host,
            counters,
            node,
        } = self;
        if host.contains(|c: char| c.is_whitespace() || c.is_control())
            || host.starts_with("http") && host.contains("://")
        {
            let fix = "write host:port, as in \"127.0.0.1:5555\", or the path of a socket";
            return Err(ConfigError::new("host", "this is not the address of a host engine", fix));
        }
        let counters = context
            .resolve_unless_empty(&counters)
            .map(|path| Counters::load(&path, &context.files));
        let counters = counters.transpose()?;
        for name in counters.iter().flat_map(|counters| &counters.skipped) {
            tracing::warn!(parent: context.meter.span(), "{name} is not a field of a GPU, and is not read");
        }
        let driver = Dcgm {
            library: library.map(|library| resolve_library(&library, context)),
            host,
            interval,
            timeout,
            selection: Arc::new(Selection::of(counters.as_ref())),
            history: Arc::default(),
        };
        let settings = Settings {
            kind: Kind::Dcgm,
            interval,
            timeout,
            node,
            kernel_log: None,
            allocations: None,
        };
        Ok(Box::new(Built { driver, settings }))
    }
}

struct Built {
    driver: Dcgm,
    settings: Settings,
}

impl Receiver for Built {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        devices::start(self.driver, self.settings, appender, stop)
    }

    fn has_state(&self) -> bool {
        true
    }

    fn reads(&self) -> Option<&'static str> {
        Some(devices::NVIDIA_GPUS)
    }
}
