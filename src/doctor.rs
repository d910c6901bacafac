//! `gpupipe doctor`: what this machine offers, and the fix for each gap. It changes nothing, and
//! does not take the profiling counters.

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
enum Mark {
    Ok,
    /// Not there, and not needed.
    None,
    /// Some figures will be missing, or something needs looking at.
    Gap,
    Fail,
}

#[derive(Default)]
struct Findings(Vec<(Mark, String, String)>);

impl Findings {
    fn add(&mut self, mark: Mark, topic: impl Into<String>, text: impl Into<String>) {
        self.0.push((mark, topic.into(), text.into()));
    }

    /// A finding's first sentence is what was found, and the rest goes on a line of its own.
    fn render(&self) -> String {
        let line = |(mark, topic, text): &(Mark, String, String)| {
            let word = ["ok", "-", "gap", "FAIL"][*mark as usize];
            format!("{word:<5}{topic:<12}{}\n", text.replacen(". ", &format!("\n{:17}", ""), 1))
        };
        self.0.iter().map(line).collect()
    }
}

pub(crate) async fn run(options: Options) -> Result<(), Failure> {
    let (nvidia, amd) =
        tokio::join!(inventory::nvidia(&options.nvml_library), inventory::amd(&options.sysfs));
    let mut findings = Findings::default();
    let absent = if nvidia.is_ok() || amd.is_ok() { Mark::None } else { Mark::Fail };
    match &nvidia {
        Ok(gpus) => {
            let version =
                gpus.iter().map(|gpu| gpu.driver_version.as_str()).max().unwrap_or_default();
            findings.add(Mark::Ok, "NVIDIA", format!("driver {version}"));
            cards(gpus, &mut findings);
            nvidia_sources(gpus, &options, &mut findings).await;
        }
        Err(cause) => findings.add(absent, "NVIDIA", for_doctor(cause, absent)),
    }
    match &amd {
        Ok(gpus) => {
            findings.add(Mark::Ok, "AMD", format!("amdgpu in {}", options.sysfs.display()));
            cards(gpus, &mut findings);
        }
        // With no GPU at all, the line above has failed already.
        Err(cause) => findings.add(Mark::None, "AMD", for_doctor(cause, Mark::None)),
    }
    kubelet(&options.kubelet_socket, &mut findings).await;
    write!(std::io::stdout(), "{}", findings.render()).ok();
    if findings.0.iter().any(|(mark, ..)| *mark == Mark::Fail) {
        Err(Failure::Status(1))
    } else {
        Ok(())
    }
}

/// A receiver's message, without its advice if nothing needs doing.
fn for_doctor(cause: &str, mark: Mark) -> &str {
    cause.split_once(". ").filter(|_| mark == Mark::None).map_or(cause, |(found, _)| found)
}

/// The readings are those that `nvidia-smi` shows, so that the two can be compared.
fn cards(gpus: &[Gpu], findings: &mut Findings) {
    for (index, gpu) in gpus.iter().enumerate() {
        let (topic, name) = (format!("  GPU {index}"), format!("{} {}", gpu.model, gpu.uuid));
        if let Some(fault) = &gpu.fault {
            findings.add(Mark::Fail, topic, format!("{name} is down: {fault}").trim_start());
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
        let shown = shown.iter().filter_map(|&(field, scale, unit)| {
            Some(format!("{:.0}{unit}", value(field)? * scale))
        });
        let mig =
            (!gpu.mig_profiles.is_empty()).then(|| format!("MIG {}", gpu.mig_profiles.join(" ")));
        findings.add(
            Mark::Ok,
            &topic,
            format!("{name}. {}", shown.chain(mig).collect::<Vec<_>>().join(", ")),
        );
        let throttling = Throttling(value(Field::ThrottleReasons).unwrap_or_default() as u64);
        if throttling.by_heat() || throttling.by_hardware() {
            findings.add(
                Mark::Gap,
                &topic,
                "heat or its power supply is slowing it down. Check both",
            );
        }
        for (field, mark, text) in [
            (
                Field::RemapFailed,
                Mark::Fail,
                "a memory row could not be remapped. Contact the vendor",
            ),
            (
                Field::EccUncorrectable,
                Mark::Fail,
                "it has had uncorrectable memory errors. Drain it and reset it",
            ),
            (
                Field::RemapPending,
                Mark::Gap,
                "a memory row waits to be remapped. Reset it when it is free",
            ),
        ] {
            if value(field).is_some_and(|value| value > 0.0) {
                findings.add(mark, &topic, text);
            }
        }
    }
}

/// "GPU 0, 3", for those that answer and fit.
fn which(gpus: &[Gpu], fits: impl Fn(&Gpu) -> bool) -> Option<String> {
    let fitting = gpus.iter().enumerate().filter(|(_, gpu)| gpu.fault.is_none() && fits(gpu));
    let indexes: Vec<_> = fitting.map(|(index, _)| index.to_string()).collect();
    (!indexes.is_empty()).then(|| format!("GPU {}", indexes.join(", ")))
}

async fn nvidia_sources(gpus: &[Gpu], options: &Options, findings: &mut Findings) {
    const PRIVILEGES: &str =
        "Run as root; in a container, add SYS_ADMIN and set NVIDIA_MIG_MONITOR_DEVICES=all";
    let old = which(gpus, |gpu| gpu.no_profiling == Some("unsupported"));
    if let Some(gpus) = which(gpus, |gpu| gpu.no_profiling.is_none()) {
        findings.add(Mark::Ok, "GPM", format!("SM, tensor and memory activity on {gpus}"));
    }
    if let Some(gpus) = &old {
        findings.add(
            Mark::None,
            "GPM",
            format!("not on {gpus}, where only DCGM can have SM, tensor and memory activity"),
        );
    }
    if let Some(gpus) = which(gpus, |gpu| gpu.no_profiling.is_some_and(|why| why != "unsupported"))
    {
        findings.add(Mark::Gap, "GPM", format!("no readings on {gpus}. {PRIVILEGES}"));
    }

    let (host, lack) = (&options.dcgm_host, if old.is_some() { Mark::Gap } else { Mark::None });
    let is_root = rustix::process::geteuid().is_root();
    match inventory::dcgm(options.dcgm_library.as_deref(), host).await {
        Ok(Ok(count)) => findings.add(Mark::Ok, "DCGM", format!("nv-hostengine at {host} has {count} of the GPUs. Give the dcgm receiver host = \"{host}\"")),
        Ok(Err(cause)) if is_root => findings.add(Mark::Ok, "DCGM", format!("the library loads, so the dcgm receiver can embed an engine. No other answers: {}", for_doctor(&cause, Mark::None))),
        Ok(Err(cause)) => findings.add(lack, "DCGM", format!("{}. Start it, or run as root to embed one that can profile", for_doctor(&cause, Mark::None))),
        Err(cause) => findings.add(lack, "DCGM", for_doctor(&cause, lack)),
    }

    if let Some(gpus) = which(gpus, |gpu| gpu.sees_xids) {
        findings.add(Mark::Ok, "XID events", format!("from NVML on {gpus}"));
    }
    if let Some(gpus) = which(gpus, |gpu| !gpu.sees_xids) {
        findings.add(
            Mark::Gap,
            "XID events",
            format!("none from NVML on {gpus}, which leaves the kernel log. {PRIVILEGES}"),
        );
    }
    match inventory::kernel_log(&options.kernel_log) {
        Ok(()) => findings.add(
            Mark::Ok,
            "kernel log",
            format!("{} can be read", options.kernel_log.display()),
        ),
        Err(cause) => findings.add(Mark::Gap, "kernel log", cause),
    }
    match which(gpus, |gpu| gpu.denied > 0) {
        Some(gpus) => findings.add(
            Mark::Gap,
            "permissions",
            format!("some figures are denied on {gpus}. {PRIVILEGES}"),
        ),
        None => findings.add(Mark::Ok, "permissions", "no figure is denied"),
    }
}

async fn kubelet(socket: &Path, findings: &mut Findings) {
    let (mark, text) = match inventory::kubelet(socket).await {
        Ok((pods, holders)) => {
            (Mark::Ok, format!("it lists {pods} pods, {holders} of them with GPUs"))
        }
        Err(_) if matches!(socket.try_exists(), Ok(false)) => {
            (Mark::None, format!("no socket at {}", socket.display()))
        }
        Err(cause) => (Mark::Gap, cause),
    };
    findings.add(mark, "kubelet", text);
}
