//! Reads one AMD GPU from sysfs, where any of its files may be missing. If a text file and
//! `gpu_metrics` both have a value, the text file is used, since the kernel has already decoded it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpupipe_gpu::catalogue::Field;

use super::gpu_metrics::Table;
use super::partitions;
use super::sysfs::{Reading, bytes, entries, number, text, uevent_value};
use crate::devices::{DriverGuard, Identity, Missing, Probe, Rate, Report, State, sum_counters};

/// The first of two readings that has a value. If both are missing, a failure is reported in
/// preference to "unsupported".
fn first_reading(first: Reading, second: Reading) -> Reading {
    match first {
        Err(Missing::Unsupported) => second,
        Err(why) => second.or(Err(why)),
        Ok(value) => Ok(value),
    }
}

pub(super) struct Gpu {
    index: u32,
    address: String,
    /// The GPU's sysfs directory. `None` for a GPU that is no longer listed.
    directory: Option<PathBuf>,

    identity: Option<Arc<Identity>>,
    interval: Duration,
    xgmi_received: Rate,
    xgmi_transmitted: Rate,
    _guard: DriverGuard,
}

impl Probe for Gpu {
    fn read(&mut self) -> Report {
        let Some(directory) = self.directory.clone().filter(|directory| directory.exists()) else {
            return Report::of(State::Down(
                "it has left sysfs. Look for amdgpu errors in `dmesg`".into(),
            ));
        };
        // A suspended GPU is left alone, since reading its sensors would wake it or fail.
        let asleep =
            text(&directory.join("power/runtime_status")).is_ok_and(|s| s.starts_with("suspend"));
        if !asleep || self.identity.is_none() {
            self.identity = self.identify(&directory).map(Arc::new).or(self.identity.take());
        }
        let mut report =
            Report { identity: self.identity.clone(), state: State::Up, ..Report::default() };
        if let Some(identity) = &self.identity {
            let mode = identity.detail("compute_partition").unwrap_or_default();
            report.parts = Some(partitions::read(&directory, &self.address, mode));
        }
        if !asleep && self.identity.is_some() {
            self.fill(&directory, &mut report);
        }
        // Activity, temperature and power show whether the GPU answers. Memory use is left out of
        // this check, since the kernel reports it even for a dead GPU.
        let answers =
            [Field::KernelActive, Field::Temperature, Field::Power].map(|f| report.value(f));
        if !asleep
            && (self.identity.is_none() || answers == [None; 3] && report.missed(Missing::Failed))
        {
            report.state =
                State::Down("its files cannot be read. Look for amdgpu errors in `dmesg`".into());
        }
        report
    }
}

impl Gpu {
    pub(super) fn new(
        index: u32,
        address: &str,
        directory: Option<PathBuf>,

        interval: Duration,
        _guard: DriverGuard,
    ) -> Self {
        Self {
            index,
            address: address.into(),
            directory,
            identity: None,
            interval,
            xgmi_received: Rate::default(),
            xgmi_transmitted: Rate::default(),
            _guard,
        }
    }

    /// Reads the GPU's identity. Returns `None` after a temporary failure to read the UUID or the
    /// model, since an empty device label would start new series.
    fn identify(&self, directory: &Path) -> Option<Identity> {
        let file = |name| match text(&directory.join(name)) {
            Ok(text) => Some(text),
            Err(Missing::Unsupported) => Some(String::new()),
            Err(_) => None,
        };
        // Many cards have no `unique_id`, and a virtual card's is 0.
        let id = file("unique_id")?;
        let is_zero = id.trim_start_matches("0x").trim_start_matches('0').is_empty();
        let uuid = if is_zero { String::new() } else { format!("GPU-{id}") };
        let model = match file("product_name")? {
            name if name.is_empty() => {
                format!("AMD {}", uevent_value(&file("uevent")?, "PCI_ID").unwrap_or("GPU"))
            }
            name => name,
        };
        let details = [
            ("vendor", "amd".into()),
            ("pci_bus_id", self.address.clone()),
            ("serial", file("serial_number").unwrap_or_default()),
            ("vbios_version", file("vbios_version").unwrap_or_default()),
            ("driver_version", file("driver/module/version").unwrap_or_default()),
            ("compute_partition", file("current_compute_partition").unwrap_or_default()),
            ("memory_partition", file("current_memory_partition").unwrap_or_default()),
        ];
        let details = details.map(|(label, text)| (label.into(), text)).into();
        Some(Identity { index: self.index, uuid, model, minor: None, details })
    }

    fn fill(&mut self, directory: &Path, report: &mut Report) {
        let hwmon =
            entries(&directory.join("hwmon")).into_iter().min().unwrap_or(directory.join("hwmon"));
        let file = |name: &str| number(&directory.join(name));
        let sensor = |name: &str| number(&hwmon.join(name));
        // Sensors are found by label, since a sensor's number does not say what it measures.
        let labelled = |kind: &str, label: &str| {
            let has_label =
                |n: &u32| text(&hwmon.join(format!("{kind}{n}_label"))).is_ok_and(|l| l == label);
            sensor(&format!("{kind}{}_input", (1..=8).find(has_label).ok_or(Missing::Unsupported)?))
        };
        let celsius = |label| labelled("temp", label).map(|thousandths| thousandths / 1e3);
        let table =
            Table::parse(bytes(&directory.join("gpu_metrics")).as_deref().map_err(|why| *why));

        let used = file("mem_info_vram_used");
        let total = file("mem_info_vram_total");
        let hotspot = first_reading(celsius("junction"), table.hotspot_celsius);
        let temperature = match first_reading(celsius("edge"), table.edge_celsius) {
            Err(Missing::Unsupported) => hotspot,
            edge => edge,
        };
        let microwatts = first_reading(sensor("power1_average"), sensor("power1_input"));
        let [correctable, uncorrectable] = ecc_errors(&directory.join("ras"));
        for (field, reading) in [
            (
                Field::KernelActive,
                first_reading(file("gpu_busy_percent").map(|p| p / 100.0), table.busy),
            ),
            (
                Field::MemoryActive,
                first_reading(file("mem_busy_percent").map(|p| p / 100.0), table.memory_busy),
            ),
            (Field::MemoryUsed, used),
            (Field::MemoryTotal, total),
            (Field::MemoryFree, total.and_then(|total| Ok(total - used?))),
            (Field::MemoryUsedRatio, total.and_then(|total| Ok(used? / total))),
            (Field::Temperature, temperature),
            (Field::HotspotTemperature, hotspot),
            (Field::MemoryTemperature, first_reading(celsius("mem"), table.memory_celsius)),
            (
                Field::Power,
                first_reading(microwatts.map(|microwatts| microwatts / 1e6), table.watts),
            ),
            (Field::PowerLimit, sensor("power1_cap").map(|microwatts| microwatts / 1e6)),
            (Field::Energy, table.joules),
            (Field::SmClock, labelled("freq", "sclk")),
            (Field::MemoryClock, labelled("freq", "mclk")),
            (Field::PcieReplays, file("pcie_replay_count")),
            (Field::EccCorrectable, correctable),
            (Field::EccUncorrectable, uncorrectable),
        ] {
            report.add(field, reading);
        }

        let received = self.xgmi_received.update(table.bytes_read, self.interval);
        let transmitted = self.xgmi_transmitted.update(table.bytes_written, self.interval);
        if let Some((received, transmitted)) = received.zip(transmitted) {
            report.add(Field::LinkReceive, received);
            report.add(Field::LinkTransmit, transmitted);
            report.add(Field::Link, received.and_then(|received| Ok(received + transmitted?)));
        }
    }
}

/// The correctable and the uncorrectable ECC errors, each summed over the GPU's hardware blocks.
fn ecc_errors(ras: &Path) -> [Reading; 2] {
    let is_count = |path: &PathBuf| path.to_string_lossy().ends_with("_err_count");
    let blocks: Vec<_> =
        entries(ras).into_iter().filter(is_count).map(|path| text(&path)).collect();
    ["ce:", "ue:"].map(|prefix| {
        let count = |block: &Result<String, Missing>| {
            let line =
                block.as_ref().map_err(|why| *why)?.lines().find_map(|l| l.strip_prefix(prefix));
            line.and_then(|count| count.trim().parse::<u64>().ok())
                .map(|n| n as f64)
                .ok_or(Missing::Failed)
        };
        sum_counters(blocks.iter().map(count))
    })
}
