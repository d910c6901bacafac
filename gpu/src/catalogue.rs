//! The portable schema: one row for each GPU metric, whatever its source. Units are base units.

use std::ops::RangeInclusive;

use gpupipe_pipeline::model::{FamilyType, Metric};

/// One metric of the portable schema.
#[derive(Debug)]
pub struct Row {
    /// Its name. One that ends in `_total` is a counter.
    pub name: &'static str,
    /// Its unit, as Prometheus spells it.
    pub unit: &'static str,
    /// A reading outside this range is a driver's blank or a fault, not a measurement.
    pub valid: RangeInclusive<f64>,
    /// Whether it tells of a failing GPU, and so must get past a full budget.
    pub health: bool,
    /// What it means.
    pub help: &'static str,
}

impl Row {
    /// The metric that it describes.
    pub fn metric(&self) -> Metric {
        let counter = self.name.ends_with("_total");
        let family = if counter { FamilyType::Counter } else { FamilyType::Gauge };
        let metric = Metric::prometheus(self.name, family);
        Metric { description: self.help.into(), unit: self.unit.into(), ..metric }
    }
}

const RATIO: RangeInclusive<f64> = 0.0..=1.0;
const BYTES: RangeInclusive<f64> = 0.0..=1e14;
/// Cards with no memory sensor report 0.
const CELSIUS: RangeInclusive<f64> = 1.0..=200.0;
const HERTZ: RangeInclusive<f64> = 0.0..=1e11;
/// Ends below DCGM's blank for doubles, 2^47.
const TOTAL: RangeInclusive<f64> = 0.0..=1e14;

macro_rules! catalogue {
    ($($field:ident: $name:literal, $unit:literal, $valid:expr, $health:literal, $help:literal;)*) => {
        /// Names a row of the catalogue.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Field {
            $(#[doc = $help] $field,)*
        }

        /// Every row, in the order of [`Field`].
        pub static ROWS: &[Row] = &[
            $(Row { name: $name, unit: $unit, valid: $valid, health: $health, help: $help },)*
        ];
    };
}

// Field: name, unit, valid range, health signal, help.
catalogue! {
    Up: "gpu_up", "", RATIO, true,
        "1 if the GPU answers, 0 if it is lost.";
    Info: "gpu_info", "", RATIO, false,
        "Always 1. Its labels describe the GPU.";
    KernelActive: "gpu_kernel_active_ratio", "ratio", RATIO, false,
        "Share of time in which any kernel ran. Says little about how much of the GPU was used.";
    MemoryActive: "gpu_memory_active_ratio", "ratio", RATIO, false,
        "Share of time in which memory was read or written.";
    EngineActive: "gpu_engine_active_ratio", "ratio", RATIO, false,
        "Share of time in which the graphics or compute engine was active.";
    SmActive: "gpu_sm_active_ratio", "ratio", RATIO, false,
        "Share of time in which an SM had work, averaged over all SMs.";
    SmOccupancy: "gpu_sm_occupancy_ratio", "ratio", RATIO, false,
        "Resident warps, as a share of the most that the SMs can hold.";
    TensorActive: "gpu_tensor_active_ratio", "ratio", RATIO, false,
        "Share of cycles in which a tensor core was active.";
    DramActive: "gpu_dram_active_ratio", "ratio", RATIO, false,
        "Share of the memory bandwidth in use.";
    MemoryUsed: "gpu_memory_used_bytes", "bytes", BYTES, false,
        "Memory allocated.";
    MemoryFree: "gpu_memory_free_bytes", "bytes", BYTES, false,
        "Memory not allocated or reserved.";
    MemoryReserved: "gpu_memory_reserved_bytes", "bytes", BYTES, false,
        "Memory that the driver and firmware keep.";
    MemoryTotal: "gpu_memory_total_bytes", "bytes", BYTES, false,
        "Memory installed.";
    Power: "gpu_power_watts", "watts", 0.0..=10_000.0, false,
        "Power drawn by the card.";
    Energy: "gpu_energy_joules_total", "joules", TOTAL, false,
        "Energy drawn by the card since the driver was loaded.";
    Temperature: "gpu_temperature_celsius", "celsius", CELSIUS, false,
        "Temperature of the GPU.";
    MemoryTemperature: "gpu_memory_temperature_celsius", "celsius", CELSIUS, false,
        "Temperature of the memory.";
    SmClock: "gpu_sm_clock_hertz", "hertz", HERTZ, false,
        "Clock of the SMs.";
    MemoryClock: "gpu_memory_clock_hertz", "hertz", HERTZ, false,
        "Clock of the memory.";
    XidErrors: "gpu_xid_errors_total", "", TOTAL, true,
        "XID errors that the driver has reported, by code.";
    EccErrors: "gpu_ecc_errors_total", "", TOTAL, true,
        "Memory errors since the driver was loaded, by type.";
    Throttle: "gpu_throttle_seconds_total", "seconds", TOTAL, false,
        "Time for which clocks were held down, by reason.";
    Allocation: "gpu_allocation_ratio", "ratio", RATIO, false,
        "The share of the card that this holder has.";
}

impl Field {
    /// Its row.
    pub fn row(self) -> &'static Row {
        &ROWS[self as usize]
    }
}

/// How other exporters' health signals begin, in every generation of their names.
const FOREIGN_HEALTH_PREFIXES: [&str; 11] = [
    "DCGM_FI_DEV_XID_",
    "DCGM_EXP_XID_",
    "DCGM_EXP_GPU_HEALTH_",
    "DCGM_FI_DEV_ECC_",
    "DCGM_FI_DEV_RETIRED_",
    "DCGM_FI_DEV_PAGE_RETIRED_",
    "DCGM_FI_DEV_ROW_REMAP_",
    "DCGM_FI_DEV_CORRECTABLE_REMAPPED_",
    "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_",
    "gpu_ecc_",
    "gpu_health",
];

/// Whether the metric `name`, in any dialect, tells of failing hardware or a failing target.
pub fn is_health_signal(name: &str) -> bool {
    let unprefixed = name.strip_prefix("amd_").unwrap_or(name);
    ["up", "hw.errors", "hw.status"].contains(&name)
        || ROWS.iter().any(|row| row.health && row.name == name)
        || FOREIGN_HEALTH_PREFIXES.iter().any(|prefix| unprefixed.starts_with(prefix))
}
