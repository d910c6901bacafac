//! One look at this machine's GPUs, through the receivers' own code and with deadlines. Each error
//! says what is wrong and what to do. Needs a Tokio runtime.

use std::path::Path;
use std::time::Duration;

use gpupipe_gpu::catalogue::Field;

use crate::amd::Amd;
use crate::control::Orders;
use crate::devices::{Driver, Inbox, KernelLog, Lane, Missing, Report, STUCK, State, Supervisor};
use crate::nvml::Nvml;

const INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);
const OPENING: Duration = Duration::from_secs(20);

/// What a GPU answered.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct Gpu {
    pub model: String,
    pub uuid: String,
    pub driver_version: String,
    /// Why it is down.
    pub fault: Option<String>,
    /// Why it has no profiling figures, as `gpu_profiling_up` says it.
    pub no_profiling: Option<&'static str>,
    pub mig_profiles: Vec<String>,
    pub sees_xids: bool,
    /// The card's own figures.
    pub readings: Vec<(Field, f64)>,
    /// Figures that this user may not read.
    pub denied: u64,
}

impl From<Report> for Gpu {
    fn from(report: Report) -> Self {
        let identity = report.identity.as_deref().cloned().unwrap_or_default();
        let value = |&field: &Field| Some((field, report.value(field)?));
        Self {
            driver_version: identity.detail("driver_version").unwrap_or_default().into(),
            model: identity.model,
            uuid: identity.uuid,
            no_profiling: report.profiling.and_then(|profiling| profiling.reason()),
            mig_profiles: report.instances.iter().map(|mig| mig.profile.to_string()).collect(),
            sees_xids: report.sees_xids,
            readings: Field::ALL.iter().filter_map(value).collect(),
            denied: report.missing[Missing::Denied as usize],
            fault: if let State::Down(cause) = report.state { Some(cause) } else { None },
        }
    }
}

fn lane<S: Send + 'static>(state: S) -> Result<Lane<S>, String> {
    Lane::spawn("inventory".into(), state)
}

async fn look(driver: impl Driver) -> Result<Vec<Gpu>, String> {
    let mut supervisor = lane(Supervisor::new(Box::new(driver), TIMEOUT, Inbox::default()))?;
    let survey = supervisor.call(OPENING, |it| it.survey(Orders::default())).await.ok_or(STUCK)?;
    survey.trouble.map_or(Ok(()), Err)?;
    let mut reads = Vec::new();
    for probe in survey.probes {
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
    let (processes, wants_processes) = Default::default();
    look(Nvml { library: library.into(), interval: INTERVAL, processes, wants_processes }).await
}

/// The AMD GPUs in a DRM class directory, by index.
pub async fn amd(sysfs: &Path) -> Result<Vec<Gpu>, String> {
    look(Amd::new(sysfs.into(), crate::devices::node_name(None), INTERVAL)).await
}

/// How many GPUs the host engine at `host` has. The outer error is a library that does not load.
/// Nothing is watched, so no profiler is disturbed.
pub async fn dcgm(library: Option<&Path>, host: &str) -> Result<Result<usize, String>, String> {
    let (library, host) = (library.map(Path::to_owned), host.to_owned());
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

/// Whether XIDs can be read from this kernel log.
pub fn kernel_log(path: &Path) -> Result<(), String> {
    KernelLog::open(path).map(drop)
}
