//! Reads NVIDIA GPUs through NVML, which is loaded at run time.

mod gpm;
mod identity;
mod library;
mod probe;
mod processes;
mod readings;
mod session;
mod settings;

use std::path::PathBuf;

use gpupipe_gpu::holder;
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::engine::Appender;
use schemars::JsonSchema;
use serde::Deserialize;
pub(crate) use settings::Nvml;

use crate::devices::{self, Hardware, Kind, Settings, node_name, resolve_library};
use crate::owners::{self, Fixed, Holder};

/// The file name of NVML, which NVIDIA's driver installs.
pub const LIBRARY: &str = "libnvidia-ml.so.1";
/// The device from which the kernel's log is read.
pub const KERNEL_LOG: &str = "/dev/kmsg";

/// `type = "nvml"`
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The time between readings.
    interval: Period,
    /// How long a GPU may take to answer before it counts as down. Opening the driver, and a GPU's
    /// first reading after opening, may take four times as long.
    timeout: Period,
    /// The NVML library: a path, or a file name for the system's loader to find.
    library: PathBuf,
    /// The `node` label. By default `$NODE_NAME`, or else the host name.
    node: Option<String>,
    /// A second source of XIDs: the kernel's log, or a file that a logger appends to. Empty turns
    /// this source off.
    kernel_log: PathBuf,
    /// Reports the 256 largest processes of each device. Each new process makes five new series.
    processes: bool,
    /// For a sidecar: the labels of the pod or job that holds every visible GPU. An `hpc_job` of 0
    /// is left out, since it means no job.
    owner: Holder,
    /// Ends the allocations of `owner` at shutdown, as when a sidecar's pod ends.
    owner_ends_at_exit: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            interval: Period::seconds(10),
            timeout: Period::seconds(5),
            library: LIBRARY.into(),
            node: None,
            kernel_log: KERNEL_LOG.into(),
            processes: false,
            owner: Holder::new(),
            owner_ends_at_exit: false,
        }
    }
}

impl component::Config<dyn Receiver> for Config {
    fn build(mut self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        holder::check_labels("owner", self.owner.keys())?;
        owners::remove_blank_labels(&mut self.owner);
        self.library = resolve_library(&self.library, context);
        self.kernel_log = context.resolve_unless_empty(&self.kernel_log).unwrap_or_default();
        Ok(Box::new(self))
    }
}

impl Receiver for Config {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let Self {
            interval: Period(interval),
            timeout,
            library,
            node,
            kernel_log,
            processes,
            owner,
            owner_ends_at_exit,
        } = *self;
        let kernel_log = Some(kernel_log).filter(|path| !path.as_os_str().is_empty());
        let mut ownership = None;
        let mut allocations = None;
        if !owner.is_empty() {
            let node = node_name(node.clone());
            let settings = owners::Settings {
                interval,
                hold: owners::HOLD,
                node,
                reports_health: false,
                ends_at_exit: owner_ends_at_exit,
            };
            let (task, table) =
                owners::start_with_state(Fixed(owner), settings, appender.clone(), stop.clone());
            ownership = Some(task);
            allocations = table;
        }
        let settings = Settings {
            kind: Kind::Nvml,
            interval,
            timeout: timeout.0,
            node,
            kernel_log,
            allocations,
        };
        let wants_processes = appender.shared().get::<Hardware>().wants_processes.clone();
        let driver = Nvml { library, interval, processes, wants_processes };
        let readings = devices::start(driver, settings, appender, stop)?;
        Ok(Box::pin(async move {
            match ownership {
                Some(ownership) => tokio::join!(readings, ownership).0,
                None => readings.await,
            }
        }))
    }

    fn has_state(&self) -> bool {
        true
    }

    fn reads(&self) -> Option<&'static str> {
        Some(devices::NVIDIA_GPUS)
    }
}
