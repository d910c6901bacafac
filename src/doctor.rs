//! `gpupipe doctor`: reports what this machine offers, and the fix for each gap. The command changes
//! nothing, and does not take the profiling counters.

use std::io::Write;
use std::path::{Path, PathBuf};

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::throttling::Throttling;
use gpupipe_receivers::inventory::{self, Gpu};
use gpupipe_receivers::{amd, dcgm, kubelet, nvml};
use gpupipe_terminal::Failure;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The NVML library
    #[arg(long, value_name = "FILE", default_value = nvml::LIBRARY)]
    nvml_library: PathBuf,
    /// The DCGM library [default: libdcgm.so.4, else libdcgm.so.3]
    #[arg(long, value_name = "FILE")]
    dcgm_library: Option<PathBuf>,
    /// Where nv-hostengine listens
    #[arg(long, value_name = "ADDR", default_value = dcgm::LOCAL_HOST_ENGINE, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    dcgm_host: String,
    /// The kernel log
    #[arg(long, value_name = "FILE", default_value = nvml::KERNEL_LOG)]
    kernel_log: PathBuf,
    /// The DRM class directory, for AMD's GPUs
    #[arg(long, value_name = "DIR", default_value = amd::SYSFS)]
    sysfs: PathBuf,
    /// The kubelet's pod-resources socket
    #[arg(
        long,
        value_name = "FILE",
        default_value = kubelet::SOCKET
    )]
    kubelet_socket: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
enum Severity {
    Ok,
    /// What the check looked for is absent, and this machine does not need it.
    None,
    /// Some metrics will be missing, or something needs attention.
    Gap,
    Fail,
}

impl Severity {
    fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::None => "-",
            Self::Gap => "gap",
            Self::Fail => "FAIL",
        }
    }
}

/// The result of one check.
struct Finding {
    severity: Severity,
    topic: String,
    /// What was found, in the first sentence, and then any advice.
    text: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, severity: Severity, topic: impl Into<String>, text: impl Into<String>) {
        self.0.push(Finding { severity, topic: topic.into(), text: text.into() });
    }

    /// Renders the findings as a table, with each finding's advice on a line of its own.
    fn render(&self) -> String {
        let mut out = String::new();
        for Finding { severity, topic, text } in &self.0 {
            let text = text.replacen(". ", &format!("\n{:17}", ""), 1);
            out += &format!("{:<5}{topic:<12}{text}\n", severity.label());
        }
        out
    }
}

pub(crate) async fn run(options: Options) -> Result<(), Failure> {
    let (nvidia, amd) =
        tokio::join!(inventory::nvidia(&options.nvml_library), inventory::amd(&options.sysfs));
    let mut findings = Findings::default();
    let absent = if nvidia.is_ok() || amd.is_ok() { Severity::None } else { Severity::Fail };
    match &nvidia {
        Ok(gpus) => {
            let version =
                gpus.iter().map(|gpu| gpu.driver_version.as_str()).max().unwrap_or_default();
            findings.add(Severity::Ok, "NVIDIA", format!("driver {version}"));
            check_gpus(gpus, &mut findings);
            check_nvidia_sources(gpus, &options, &mut findings).await;
        }
        Err(cause) => findings.add(absent, "NVIDIA", trim_advice(cause, absent)),
    }
    match &amd {
        Ok(gpus) => {
            findings.add(Severity::Ok, "AMD", format!("amdgpu in {}", options.sysfs.display()));
            check_gpus(gpus, &mut findings);
        }
        // Finding no AMD GPU is never reported as a failure. If the machine has no GPU at all, the
        // NVIDIA check has already reported one.
        Err(cause) => findings.add(Severity::None, "AMD", trim_advice(cause, Severity::None)),
    }
    check_kubelet(&options.kubelet_socket, &mut findings).await;
    write!(std::io::stdout(), "{}", findings.render()).ok();
    if findings.0.iter().any(|finding| finding.severity == Severity::Fail) {
        Err(Failure::Status(1))
    } else {
        Ok(())
    }
}

/// Returns a receiver's error message, without the advice after its first sentence if the severity
/// says that nothing needs doing.
fn trim_advice(cause: &str, severity: Severity) -> &str {
    match cause.split_once(". ") {
        Some((found, _advice)) if severity == Severity::None => found,
        _ => cause,
    }
}

/// Reports each GPU's readings and faults. The readings are those that `nvidia-smi` shows, so that
/// the user can compare the two tools.
fn check_gpus(gpus: &[Gpu], findings: &mut Findings) {
    for (index, gpu) in gpus.iter().enumerate() {
        let topic = format!("  GPU {index}");
        let name = format!("{} {}", gpu.model, gpu.uuid);
        if let Some(fault) = &gpu.fault {
            findings.add(Severity::Fail, topic, format!("{name} is down: {fault}").trim_start());
            continue;
        }
        let value =
            |field| gpu.readings.iter().find(|(known, _)| *known == field).map(|&(_, value)| value);
        let shown = [
            (Field::KernelActive, 100.0, "% busy"),
            (Field::SmActive, 100.0, "% of SMs"),
            (Field::MemoryUsed, 1.0 / f64::from(1 << 20), " MiB used"),
            (Field::Power, 1.0, " W"),
            (Field::Temperature, 1.0, " °C"),
        ];
        let mut readings = Vec::new();
        for (field, scale, unit) in shown {
            if let Some(value) = value(field) {
                readings.push(format!("{:.0}{unit}", value * scale));
            }
        }
        if !gpu.mig_profiles.is_empty() {
            readings.push(format!("MIG {}", gpu.mig_profiles.join(" ")));
        }
        findings.add(Severity::Ok, &topic, format!("{name}. {}", readings.join(", ")));
        let throttling = Throttling(value(Field::ThrottleReasons).unwrap_or_default() as u64);
        if throttling.by_heat() || throttling.by_hardware() {
            findings.add(
                Severity::Gap,
                &topic,
                "heat or its power supply is slowing it down. Check both",
            );
        }
        for (field, severity, text) in [
            (
                Field::RemapFailed,
                Severity::Fail,
                "a memory row could not be remapped. Contact the vendor",
            ),
            (
                Field::EccUncorrectable,
                Severity::Fail,
                "it has had uncorrectable memory errors. Drain it and reset it",
            ),
            (
                Field::RemapPending,
                Severity::Gap,
                "a memory row waits to be remapped. Reset it when it is free",
            ),
        ] {
            if value(field).is_some_and(|value| value > 0.0) {
                findings.add(severity, &topic, text);
            }
        }
    }
}

/// Lists the working GPUs for which `fits` is true, as in "GPU 0, 3". `None` if there are none.
fn list_gpus(gpus: &[Gpu], fits: impl Fn(&Gpu) -> bool) -> Option<String> {
    let fitting = gpus.iter().enumerate().filter(|(_, gpu)| gpu.fault.is_none() && fits(gpu));
    let indexes: Vec<_> = fitting.map(|(index, _)| index.to_string()).collect();
    (!indexes.is_empty()).then(|| format!("GPU {}", indexes.join(", ")))
}

/// Checks each source of NVIDIA metrics: GPM, DCGM, XID events and the kernel log.
async fn check_nvidia_sources(gpus: &[Gpu], options: &Options, findings: &mut Findings) {
    const PRIVILEGES: &str =
        "Run as root; in a container, add SYS_ADMIN and set NVIDIA_MIG_MONITOR_DEVICES=all";
    let without_gpm = list_gpus(gpus, |gpu| gpu.no_profiling == Some("unsupported"));
    if let Some(gpus) = list_gpus(gpus, |gpu| gpu.no_profiling.is_none()) {
        findings.add(Severity::Ok, "GPM", format!("SM, tensor and memory activity on {gpus}"));
    }
    if let Some(gpus) = &without_gpm {
        findings.add(
            Severity::None,
            "GPM",
            format!("not on {gpus}, where only DCGM can have SM, tensor and memory activity"),
        );
    }
    if let Some(gpus) =
        list_gpus(gpus, |gpu| gpu.no_profiling.is_some_and(|why| why != "unsupported"))
    {
        findings.add(Severity::Gap, "GPM", format!("no readings on {gpus}. {PRIVILEGES}"));
    }

    let host = &options.dcgm_host;
    let if_missing = if without_gpm.is_some() { Severity::Gap } else { Severity::None };
    let is_root = rustix::process::geteuid().is_root();
    match inventory::dcgm(options.dcgm_library.as_deref(), host).await {
        Ok(Ok(count)) => {
            let text = format!(
                "nv-hostengine at {host} has {count} of the GPUs. \
                 Give the dcgm receiver host = \"{host}\""
            );
            findings.add(Severity::Ok, "DCGM", text);
        }
        Ok(Err(cause)) if is_root => {
            let text = format!(
                "the library loads, so the dcgm receiver can embed an engine. No other answers: {}",
                trim_advice(&cause, Severity::None)
            );
            findings.add(Severity::Ok, "DCGM", text);
        }
        Ok(Err(cause)) => {
            let cause = trim_advice(&cause, Severity::None);
            let text = format!("{cause}. Start it, or run as root to embed one that can profile");
            findings.add(if_missing, "DCGM", text);
        }
        Err(cause) => findings.add(if_missing, "DCGM", trim_advice(&cause, if_missing)),
    }

    if let Some(gpus) = list_gpus(gpus, |gpu| gpu.sees_xids) {
        findings.add(Severity::Ok, "XID events", format!("from NVML on {gpus}"));
    }
    if let Some(gpus) = list_gpus(gpus, |gpu| !gpu.sees_xids) {
        findings.add(
            Severity::Gap,
            "XID events",
            format!("none from NVML on {gpus}, which leaves the kernel log. {PRIVILEGES}"),
        );
    }
    match inventory::kernel_log(&options.kernel_log) {
        Ok(()) => findings.add(
            Severity::Ok,
            "kernel log",
            format!("{} can be read", options.kernel_log.display()),
        ),
        Err(cause) => findings.add(Severity::Gap, "kernel log", cause),
    }
    match list_gpus(gpus, |gpu| gpu.denied > 0) {
        Some(gpus) => findings.add(
            Severity::Gap,
            "permissions",
            format!("some figures are denied on {gpus}. {PRIVILEGES}"),
        ),
        None => findings.add(Severity::Ok, "permissions", "no figure is denied"),
    }
}

async fn check_kubelet(socket: &Path, findings: &mut Findings) {
    let (severity, text) = match inventory::kubelet(socket).await {
        Ok((pods, holders)) => {
            (Severity::Ok, format!("it lists {pods} pods, {holders} of them with GPUs"))
        }
        Err(_) if matches!(socket.try_exists(), Ok(false)) => {
            (Severity::None, format!("no socket at {}", socket.display()))
        }
        Err(cause) => (Severity::Gap, cause),
    };
    findings.add(severity, "kubelet", text);
}
