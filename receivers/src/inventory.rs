//! Reads this machine's GPUs once, with the receivers' code and with timeouts, for commands such as
//! `doctor`. Each error says what is wrong and what to do. Needs a Tokio runtime.

use std::path::Path;
use std::time::Duration;

use gpupipe_gpu::catalogue::Field;

use crate::amd::Amd;
use crate::control::LeaseState;
use crate::devices::node_name;
use crate::devices::{
    Driver, KernelLog, Lane, Missing, Report, STUCK, State, Supervisor, XidInbox,
};
use crate::nvml::Nvml;

const INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);
const OPEN_TIMEOUT: Duration = Duration::from_secs(20);

/// What one reading found out about a GPU: its identity, its metrics, and why any are missing.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct Gpu {
    pub model: String,
    pub uuid: String,
    pub driver_version: String,
    /// The reason why the GPU is down, if it is.
    pub fault: Option<String>,
    /// The reason why the GPU has no profiling metrics, as in the labels of `gpu_profiling_up`.
    pub no_profiling: Option<&'static str>,
    pub mig_profiles: Vec<String>,
    pub sees_xids: bool,
    /// The readings of the whole card, without those of its MIG instances.
    pub readings: Vec<(Field, f64)>,
    /// The number of fields that this user may not read.
    pub denied: u64,
}

impl From<Report> for Gpu {
    fn from(report: Report) -> Self {
        let identity = report.identity.as_deref().cloned().unwrap_or_default();
        let uuid = if report.identity.is_some() && !identity.has_uuid() {
            identity.substitute_uuid(&node_name(None))
        } else {
            identity.uuid.clone()
        };
        let value = |&field: &Field| Some((field, report.value(field)?));
        Self {
            driver_version: identity.detail("driver_version").unwrap_or_default().into(),
            model: identity.model,
            uuid,
            no_profiling: report.profiling.and_then(|profiling| profiling.reason()),
            mig_profiles: report.instances.iter().map(|mig| mig.profile.to_string()).collect(),
            sees_xids: report.sees_xids,
            readings: Field::ALL.iter().filter_map(value).collect(),
            denied: report.missing[Missing::NoPermission as usize],
            fault: if let State::Down(cause) = report.state { Some(cause) } else { None },
        }
    }
}

fn lane<S: Send + 'static>(state: S) -> Result<Lane<S>, String> {
    Lane::spawn("inventory".into(), tracing::Span::none(), state)
}

async fn read_once(driver: impl Driver) -> Result<Vec<Gpu>, String> {
    let mut supervisor = lane(Supervisor::new(Box::new(driver), TIMEOUT, XidInbox::default()))?;
    let check = |supervisor: &mut Supervisor| supervisor.check(LeaseState::default());
    let status = supervisor.call(OPEN_TIMEOUT, check).await.ok_or(STUCK)?;
    if let Some(problem) = status.problem {
        return Err(problem);
    }
    let mut reads = Vec::new();
    for probe in status.probes.list {
        let mut lane = lane(())?;
        let read = move |(): &mut ()| Some(probe.upgrade()?.lock().read());
        reads.push(tokio::spawn(async move { lane.call(2 * TIMEOUT, read).await.flatten() }));
    }
    let mut gpus = Vec::new();
    for read in reads {
        let report = read.await.ok().flatten();
        gpus.push(report.unwrap_or_else(|| Report::of(State::Down(STUCK.into()))).into());
    }
    supervisor.call(INTERVAL, Supervisor::finish).await;
    Ok(gpus)
}

/// The GPUs that NVML lists, by index.
pub async fn nvidia(library: &Path) -> Result<Vec<Gpu>, String> {
    read_once(Nvml {
        library: library.into(),
        interval: INTERVAL,
        processes: false,
        wants_processes: Default::default(),
    })
    .await
}

/// The AMD GPUs in a DRM class directory, by index.
pub async fn amd(sysfs: &Path) -> Result<Vec<Gpu>, String> {
    read_once(Amd::new(sysfs.into(), INTERVAL)).await
}

/// Counts the GPUs of the DCGM host engine at `host`. The outer error means that the library does
/// not load, and the inner error that no engine answers. No field is watched, so no profiler is
/// disturbed.
pub async fn dcgm(library: Option<&Path>, host: &str) -> Result<Result<usize, String>, String> {
    let library = library.map(Path::to_owned);
    let host = host.to_owned();
    let find = move |(): &mut ()| crate::dcgm::find(library.as_deref(), &host, TIMEOUT);
    lane(())?
        .call(2 * TIMEOUT, find)
        .await
        .unwrap_or_else(|| Ok(Err("DCGM does not answer".into())))
}

/// How many pods the kubelet lists, and how many of them have GPUs.
pub async fn kubelet(socket: &Path) -> Result<(usize, usize), String> {
    crate::kubelet::count_pods(socket).await
}

/// Checks that XIDs can be read from this kernel log.
pub fn kernel_log(path: &Path) -> Result<(), String> {
    KernelLog::open(path).map(drop)
}
