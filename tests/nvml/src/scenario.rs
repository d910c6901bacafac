//! The scenario file. Values are in NVML's units. A key that is left out is "not supported", and
//! `{ error = 999 }` in place of a value fails that call with that code.

use serde::Deserialize;

/// An `nvmlReturn_t`.
pub(crate) type Code = std::ffi::c_uint;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scenario {
    /// Fails `nvmlInit` and the device count: 9 is a driver that is not loaded.
    pub error: Option<Code>,
    #[serde(default)]
    pub driver_version: String,
    #[serde(default)]
    pub gpus: Vec<Gpu>,
}

impl Scenario {
    pub(crate) fn read() -> Result<Self, Box<dyn std::error::Error>> {
        let path = std::env::var_os("NVML_SCENARIO").ok_or("NVML_SCENARIO is not set")?;
        Ok(toml::from_str(&std::fs::read_to_string(path)?)?)
    }
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
pub(crate) enum Reading<T> {
    Value(T),
    Error { error: Code },
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Gpu {
    /// Fails every call on this GPU: 15 is a GPU that has fallen off the bus.
    pub error: Option<Code>,
    /// Every call on this GPU blocks for this long.
    #[serde(default)]
    pub delay_ms: u64,
    pub uuid: String,
    pub name: String,
    pub pci_bus_id: Option<Reading<String>>,
    pub utilization_percent: Option<Reading<Utilization>>,
    pub memory_bytes: Option<Reading<Memory>>,
    pub power_milliwatts: Option<Reading<u32>>,
    pub energy_millijoules: Option<Reading<u64>>,
    pub temperature_celsius: Option<Reading<u32>>,
    pub memory_temperature_celsius: Option<Reading<u32>>,
    pub sm_clock_megahertz: Option<Reading<u32>>,
    pub memory_clock_megahertz: Option<Reading<u32>>,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Utilization {
    pub gpu: u32,
    pub memory: u32,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Memory {
    pub total: u64,
    pub reserved: u64,
    pub used: u64,
}
