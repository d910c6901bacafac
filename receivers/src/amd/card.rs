//! One round on one AMD GPU. Any of its files may be missing. Where a text file and `gpu_metrics`
//! both have a figure, the file's is taken, since the kernel has already decoded it.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpupipe_gpu::catalogue::Field;

use super::table::Table;
use crate::devices::{Hold, Identity, Missing, Probe, Rate, Report, State, sum_of_parts};

/// sysfs gives a page at most.
const MAX_FILE: u64 = 64 << 10;

type Reading = Result<f64, Missing>;

fn bytes(path: &Path) -> Result<Vec<u8>, Missing> {
    let mut bytes = Vec::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes)) {
        Ok(_) => Ok(bytes),
        Err(error) => Err(match error.kind() {
            ErrorKind::NotFound | ErrorKind::Unsupported | ErrorKind::InvalidInput => {
                Missing::Unsupported
            }
            // A GPU that is being reset gives EPERM or EBUSY.
            _ => Missing::Failed,
        }),
    }
}

pub(super) fn text(path: &Path) -> Result<String, Missing> {
    let bytes = bytes(path)?;
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0' || c == '\u{feff}');
    if text.is_empty() { Err(Missing::Unsupported) } else { Ok(text.into()) }
}

fn number(path: &Path) -> Reading {
    text(path)?.parse::<i64>().map(|number| number as f64).map_err(|_| Missing::Failed)
}

/// The value of a `KEY=value` line.
pub(super) fn fact<'a>(facts: &'a str, key: &str) -> Option<&'a str> {
    facts.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).map(str::trim)
}

pub(super) fn entries(directory: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).collect()
}

/// The first reading, or why there is none.
fn either(first: Reading, second: Reading) -> Reading {
    first.or_else(|why| {
        second.map_err(|other| if why == Missing::Unsupported { other } else { why })
    })
}

pub(super) struct Gpu {
    index: u32,
    address: String,
    /// `None` for a GPU that is no longer listed.
    directory: Option<PathBuf>,
    /// Unique in a fleet, for a GPU that has no id of its own.
    fallback_uuid: String,
    identity: Option<Arc<Identity>>,
    interval: Duration,
    /// Of XGMI: received, and transmitted.
    rates: [Rate; 2],
    _hold: Hold,
}

impl Probe for Gpu {
    fn read(&mut self) -> Report {
        let Some(directory) = self.directory.clone().filter(|directory| directory.exists()) else {
            return Report::of(State::Down(
                "it has left sysfs. Look for amdgpu errors in `dmesg`".into(),
            ));
        };
        // A read would wake it, or fail.
        let asleep =
            text(&directory.join("power/runtime_status")).is_ok_and(|s| s.starts_with("suspend"));
        if !asleep || self.identity.is_none() {
            self.identity = self.identify(&directory).map(Arc::new).or(self.identity.take());
        }
        let mut report =
            Report { identity: self.identity.clone(), state: State::Up, ..Report::default() };
        let mode =
            self.identity.as_ref().map(|own| own.detail("compute_partition").unwrap_or_default());
        report.parts = mode.map(|mode| super::partitions::read(&directory, &self.address, mode));
        if !asleep && self.identity.is_some() {
            self.fill(&directory, &mut report);
        }
        // The memory figures are the kernel's own, and go on when the GPU does not.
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
        node: &str,
        interval: Duration,
        _hold: Hold,
    ) -> Self {
        let (fallback_uuid, address) = (format!("GPU-{node}-{address}"), address.into());
        let (identity, rates) = Default::default();
        Self { index, address, directory, fallback_uuid, identity, interval, rates, _hold }
    }

    /// `None` after a passing failure, since a missing label would start new series.
    fn identify(&self, directory: &Path) -> Option<Identity> {
        let file = |name| match text(&directory.join(name)) {
            Ok(text) => Some(text),
            Err(why) => (why == Missing::Unsupported).then(String::new),
        };
        let uuid = match file("unique_id")? {
            id if id.trim_start_matches('0').is_empty() => self.fallback_uuid.clone(),
            id => format!("GPU-{id}"),
        };
        let model = match file("product_name")? {
            name if name.is_empty() => {
                format!("AMD {}", fact(&file("uevent")?, "PCI_ID").unwrap_or("GPU"))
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
        // A sensor's number says nothing about what it measures.
        let labelled = |kind: &str, label: &str| {
            let is_it =
                |n: &u32| text(&hwmon.join(format!("{kind}{n}_label"))).is_ok_and(|l| l == label);
            sensor(&format!("{kind}{}_input", (1..=8).find(is_it).ok_or(Missing::Unsupported)?))
        };
        let celsius = |label| labelled("temp", label).map(|thousandths| thousandths / 1e3);
        let table =
            Table::parse(bytes(&directory.join("gpu_metrics")).as_deref().map_err(|why| *why));

        let (used, total) = (file("mem_info_vram_used"), file("mem_info_vram_total"));
        let hotspot = either(celsius("junction"), table.hotspot_celsius);
        let temperature = match either(celsius("edge"), table.edge_celsius) {
            Err(Missing::Unsupported) => hotspot,
            edge => edge,
        };
        let microwatts = either(sensor("power1_average"), sensor("power1_input"));
        let [correctable, uncorrectable] = ecc_errors(&directory.join("ras"));
        for (field, reading) in [
            (Field::KernelActive, either(file("gpu_busy_percent").map(|p| p / 100.0), table.busy)),
            (
                Field::MemoryActive,
                either(file("mem_busy_percent").map(|p| p / 100.0), table.memory_busy),
            ),
            (Field::MemoryUsed, used),
            (Field::MemoryTotal, total),
            (Field::MemoryFree, total.and_then(|total| Ok(total - used?))),
            (Field::MemoryUsedRatio, total.and_then(|total| Ok(used? / total))),
            (Field::Temperature, temperature),
            (Field::HotspotTemperature, hotspot),
            (Field::MemoryTemperature, either(celsius("mem"), table.memory_celsius)),
            (Field::Power, either(microwatts.map(|microwatts| microwatts / 1e6), table.watts)),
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

        let received = self.rates[0].update(table.bytes_read, self.interval);
        let transmitted = self.rates[1].update(table.bytes_written, self.interval);
        if let Some((received, transmitted)) = received.zip(transmitted) {
            report.add(Field::LinkReceive, received);
            report.add(Field::LinkTransmit, transmitted);
            report.add(Field::Link, received.and_then(|received| Ok(received + transmitted?)));
        }
    }
}

/// Correctable and uncorrectable, over all blocks.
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
        sum_of_parts(blocks.iter().map(count))
    })
}
