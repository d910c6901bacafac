//! Scenarios for the NVIDIA test library. The readings are made up, and all differ, so that a test
//! notices when two are swapped.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

pub(crate) const FILE: &str = "scenario.toml";
pub(crate) const KERNEL_LOG: &str = "kern.log";

/// The path of the NVIDIA test library, which Cargo builds beside the test binary.
pub(crate) fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libgpupipe_test_nvidia.so")
}

/// A folder for `LD_LIBRARY_PATH` that links to the test library under each of these names.
pub(crate) fn installed_as(names: &[&str]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in names {
        std::os::unix::fs::symlink(library(), folder.path().join(name)).unwrap();
    }
    folder
}

/// Writes a copy of the test library that lacks these symbols, as an older driver's library would.
pub(crate) fn library_without(symbols: &[&str], folder: &Path) -> PathBuf {
    let mut bytes = std::fs::read(library()).unwrap();
    for symbol in symbols {
        let name = format!("\0{symbol}\0");
        let at =
            bytes.windows(name.len()).position(|window| window == name.as_bytes()).expect(symbol);
        bytes[at + 1] = b'_';
    }
    std::fs::write(folder.join("old.so"), bytes).unwrap();
    folder.join("old.so")
}

/// The keys of a receiver of this `kind` that loads `library`.
pub(crate) fn receiver(kind: &str, library: &Path) -> String {
    let log = if kind == "nvml" { format!("kernel_log = '{KERNEL_LOG}'\n") } else { String::new() };
    format!(
        "type = '{kind}'\ninterval = '200ms'\nnode = 'n1'\nlibrary = '{}'\n{log}",
        library.display()
    )
}

pub(crate) fn nvml() -> String {
    receiver("nvml", &library())
}

pub(crate) fn dcgm() -> String {
    receiver("dcgm", &library())
}

/// A GPU or MIG device of a scenario: keys, and their values in TOML.
#[derive(Clone, Default)]
pub(crate) struct Gpu(pub BTreeMap<String, String>);

impl Gpu {
    pub(crate) fn with(mut self, key: &str, value: impl Display) -> Self {
        self.0.insert(key.into(), value.to_string());
        self
    }

    pub(crate) fn with_text(self, key: &str, text: impl Display) -> Self {
        self.with(key, format!("'{text}'"))
    }

    /// Sets several keys, given as `key=value` words.
    pub(crate) fn with_all(self, words: &str) -> Self {
        words
            .split_whitespace()
            .filter_map(|word| word.split_once('='))
            .fold(self, |gpu, (k, v)| gpu.with(k, v))
    }

    pub(crate) fn without(mut self, keys: &str) -> Self {
        for key in keys.split_whitespace() {
            self.0.remove(key).expect(key);
        }
        self
    }

    /// Turns MIG on, with these instances. The card loses its utilisation readings, as a real card
    /// does.
    pub(crate) fn partitioned(mut self, instances: &[Gpu]) -> Self {
        self.0.retain(|key, _| {
            !["gpu", "memory", "encoder", "decoder"].contains(&key.trim_end_matches("_percent"))
        });
        let tables: Vec<_> =
            instances.iter().map(|mig| format!("{{ {} }}", mig.pairs().join(", "))).collect();
        self.with("mig_mode", 1).with("instances", format!("[{}]", tables.join(", ")))
    }

    fn pairs(&self) -> Vec<String> {
        self.0.iter().map(|(key, value)| format!("{key} = {value}")).collect()
    }
}

/// An H100 with every reading that any card has, except NVLink traffic. GPU `n` draws 100 + 50n +
/// 0.125 W, is 10n% busy, and is at 40 + n degrees.
pub(crate) fn h100(n: u64) -> Gpu {
    Gpu::default()
        .with_all(&format!(
            "uuid='GPU-{n}' pci_bus_id='00000000:1{n}:00.0' gpu_percent={} memory_used_bytes={} \
             milliwatts={} celsius=4{n} memory_celsius=5{n}",
            10 * n,
            n << 33,
            100_125 + 50_000 * n,
        ))
        .with_all(
            "name='H100' brand=14 brand_name='NVIDIA' serial='165' vbios='96.00' inforom_oem='2.1' \
             inforom_ecc='7.16' inforom_power='1.1' inforom_image='G520' gpm=true mig_mode=0 \
             memory_percent=7 encoder_percent=8 decoder_percent=9 fan_percent=110 \
             memory_total_bytes=85520809984 memory_reserved_bytes=481296384 \
             instant_milliwatts=251500 requested_limit_milliwatts=700000 enforced_limit_milliwatts=650000 \
             millijoules=5000000000123 sm_megahertz=1980 memory_megahertz=2619 performance_state=2 \
             clock_events=1028 pcie_replays=11 pcie_tx_kib=12 pcie_rx_kib=13 vgpu_licensed=1 \
             engine_percent=91 sm_percent=82 occupancy_percent=43 tensor_percent=54 dram_percent=65 \
             fp64_percent=1 fp32_percent=2 fp16_percent=3 \
             pcie_tx_mib=14 pcie_rx_mib=15 link_tx_mib=16 link_rx_mib=17 \
             power_violation_ns=1500000000 thermal_violation_ns=2500000000 sync_boost_violation_ns=3500000000 \
             board_limit_violation_ns=4500000000 low_utilization_violation_ns=5500000000 \
             reliability_violation_ns=6500000000 \
             ecc_corrected=21 ecc_uncorrected=22 ecc_corrected_lifetime=23 ecc_uncorrected_lifetime=24 \
             retired_single_bit=25 retired_double_bit=26 retired_pending=1 \
             remapped_correctable=27 remapped_uncorrectable=28 remap_pending=1 remap_failure=0 \
             links=1 link_flit_crc=31 link_data_crc=32 link_replay=33 link_recovery=34 \
             link_dl_crc=35 link_dl_recovery=36 link_dl_replay=37 \
             link_recovered=38 link_not_recovered=39 link_recoveries=77",
        )
}

/// An A100, whose profiling metrics are available only through DCGM.
pub(crate) fn a100(n: u64) -> Gpu {
    h100(n).with_all("name='A100' gpm=false profiling=true")
}

/// A MIG device with `id` GiB in use, whose SMs are `id`% active.
pub(crate) fn mig(id: u64, profile: &str) -> Gpu {
    let memory = format!(
        "memory_total_bytes={} memory_reserved_bytes=0 memory_used_bytes={}",
        40u64 << 30,
        id << 30
    );
    let gpu = Gpu::default()
        .with_all(&format!("id={id} uuid='MIG-{id}-{profile}' sm_percent={id} {memory}"));
    gpu.with_text("name", format!("H100 MIG {profile}"))
}

/// The text of a scenario file with these GPUs.
pub(crate) fn node(gpus: impl IntoIterator<Item = Gpu>) -> String {
    node_with("", gpus)
}

/// The text of a scenario file with these GPUs. `keys` is lines of top-level TOML keys.
pub(crate) fn node_with(keys: &str, gpus: impl IntoIterator<Item = Gpu>) -> String {
    let version =
        if keys.contains("driver_version") { "" } else { "driver_version = '580.105.08'\n" };
    let gpus = gpus.into_iter().map(|gpu| format!("[[gpus]]\n{}\n", gpu.pairs().join("\n")));
    format!("{version}{keys}\n{}", gpus.collect::<String>())
}
