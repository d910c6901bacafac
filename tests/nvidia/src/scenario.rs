//! The scenario file, which describes the fake machine. Readings are in NVML's units, under the
//! keys that [`crate::nvml`] and [`crate::dcgm`] ask for. A key that is left out is "not
//! supported", and `{ error = 999 }` in place of a value fails that call with that code.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;

use crate::{Code, Result, lock, now_micros};

const NOT_SUPPORTED: Code = 3;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Scenario {
    /// An error code that every NVML call fails with. 9 means that the driver is not loaded.
    pub error: Option<Code>,
    /// Whether `nvmlInit` blocks.
    pub hang: bool,
    /// The driver's version. A change simulates a reloaded driver, which rejects old handles.
    pub driver_version: String,
    pub dcgm: Dcgm,
    pub gpus: Vec<Gpu>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Dcgm {
    /// Whether to act as DCGM 3, which has fewer fields and a smaller health response.
    pub old: bool,
    /// Whether connections to nv-hostengine fail.
    pub down: bool,
    /// The number of restarts of the host engine. A change breaks the existing connections.
    pub restarts: u32,
    /// Whether the timestamps of all DCGM's values stop advancing.
    pub frozen: bool,
    /// Whether every DCGM value is blank, as after XID 119 until the engine restarts.
    pub blank: bool,
    /// Whether another profiler has the counters of the cards without GPM.
    pub profiler: bool,
    /// The most profiling fields that can be watched together.
    pub passes: Option<usize>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Gpu {
    /// An error code that every call on this GPU fails with. 15 means that it has fallen off the
    /// bus.
    pub error: Option<Code>,
    /// Whether every call on this GPU blocks.
    pub hang: bool,
    /// Whether DCGM's timestamps for this GPU stop advancing.
    pub frozen: bool,
    /// The GPU's UUID, which must be unique in the scenario. To make the libraries report a shared,
    /// zero or failing UUID, also set the reading `reported_uuid`.
    pub uuid: String,
    pub gpm: bool,
    /// Whether DCGM can profile this GPU although it has no GPM.
    pub profiling: bool,
    /// The codes of all XIDs so far. Appending a code makes a new event. Only DCGM reports the XIDs
    /// of a MIG device.
    pub xids: Vec<u32>,
    /// An error code that the registration for NVML's events fails with.
    pub events_error: Option<Code>,
    /// Each DCGM health incident's system, result and error code.
    pub incidents: Vec<[u32; 3]>,
    /// The GPU's MIG devices. NVML lists them in every second slot, to test empty slots.
    pub instances: Vec<Gpu>,
    /// The GPU instance id of a MIG device.
    pub id: u32,
    /// The compute instance id of a MIG device.
    pub compute_id: u32,
    pub processes: Vec<Process>,
    #[serde(flatten)]
    pub readings: BTreeMap<String, Reading>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Process {
    pub pid: u32,
    pub used_bytes: u64,
    /// The process's utilisation samples. Each has the SM, memory, encoder and decoder percentages.
    #[serde(default)]
    pub percents: Vec<[u32; 4]>,
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
pub(crate) enum Reading {
    Number(f64),
    Text(String),
    Error { error: Code },
}

impl Gpu {
    fn reading(&self, key: &str) -> Result<&Reading> {
        match self.readings.get(key).ok_or(NOT_SUPPORTED)? {
            Reading::Error { error } => Err(*error),
            reading => Ok(reading),
        }
    }

    /// The UUID that NVML and DCGM report for this device.
    pub(crate) fn reported_uuid(&self) -> Result<String> {
        if self.readings.contains_key("reported_uuid") {
            self.text("reported_uuid")
        } else {
            Ok(self.uuid.clone())
        }
    }

    pub(crate) fn number(&self, key: &str) -> Result<f64> {
        if let Reading::Number(number) = self.reading(key)? {
            Ok(*number)
        } else {
            Err(NOT_SUPPORTED)
        }
    }

    pub(crate) fn text(&self, key: &str) -> Result<String> {
        if let Reading::Text(text) = self.reading(key)? {
            Ok(text.clone())
        } else {
            Err(NOT_SUPPORTED)
        }
    }
}

#[derive(Default)]
struct Loaded {
    text: String,
    scenario: Arc<Scenario>,
    /// When each GPU's XIDs were first seen in the file.
    xid_times: BTreeMap<String, Vec<i64>>,
}

static LOADED: Mutex<Option<Loaded>> = Mutex::new(None);

impl Scenario {
    /// The scenario as the file has it now. A file that cannot be read aborts the process, since
    /// the test itself is then wrong.
    pub(crate) fn now() -> Arc<Self> {
        let mut loaded = lock(&LOADED);
        let loaded = loaded.get_or_insert_default();
        let mut reload = || -> std::result::Result<(), Box<dyn std::error::Error>> {
            let text = std::fs::read_to_string(std::env::var("GPU_SCENARIO")?)?;
            if text != loaded.text {
                loaded.scenario = Arc::new(toml::from_str(&text)?);
                loaded.text = text;
                for gpu in
                    loaded.scenario.gpus.iter().flat_map(|gpu| gpu.instances.iter().chain([gpu]))
                {
                    let times = loaded.xid_times.entry(gpu.uuid.clone()).or_default();
                    let mut time = now_micros();
                    times.resize_with(gpu.xids.len(), || {
                        time += 1;
                        time
                    });
                }
            }
            Ok(())
        };
        if let Err(error) = reload() {
            eprintln!("test library: GPU_SCENARIO: {error}");
            std::process::abort();
        }
        loaded.scenario.clone()
    }

    /// Blocks for as long as `hangs` is true of the scenario file, and then returns the scenario.
    pub(crate) fn unless(hangs: impl Fn(&Self) -> bool) -> Arc<Self> {
        while hangs(&Self::now()) {
            std::thread::sleep(Duration::from_millis(20));
        }
        Self::now()
    }

    pub(crate) fn gpu(&self, uuid: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }

    pub(crate) fn xid_times(uuid: &str) -> Vec<i64> {
        lock(&LOADED).as_ref().and_then(|l| l.xid_times.get(uuid).cloned()).unwrap_or_default()
    }
}
