//! The scenario file. Readings are in NVML's units, under the keys that [`crate::nvml`] and
//! [`crate::dcgm`] ask for. A key that is left out is "not supported", and `{ error = 999 }` in place
//! of a value fails that call with that code.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;

use crate::{Code, Result, lock, now_micros};

const NOT_SUPPORTED: Code = 3;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Scenario {
    /// Fails every NVML call: 9 is a driver that is not loaded.
    pub error: Option<Code>,
    /// `nvmlInit` blocks while this is set.
    pub hang: bool,
    /// Changing it stands for a reloaded driver, to which old handles mean nothing.
    pub driver_version: String,
    pub dcgm: Dcgm,
    pub gpus: Vec<Gpu>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Dcgm {
    /// It is DCGM 3, with fewer fields and a smaller health response.
    pub old: bool,
    /// No host engine answers.
    pub down: bool,
    /// Changing it stands for a restart of the host engine.
    pub restarts: u32,
    /// Timestamps stand still.
    pub frozen: bool,
    /// Every value is blank until the engine restarts, as after XID 119.
    pub blank: bool,
    /// Another profiler has the counters of the cards without GPM.
    pub profiler: bool,
    /// The most profiling fields that can be watched together.
    pub passes: Option<usize>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Gpu {
    /// Fails every call on this GPU: 15 is one that has fallen off the bus.
    pub error: Option<Code>,
    /// Every call on this GPU blocks while this is set.
    pub hang: bool,
    /// DCGM's timestamps for this GPU stand still.
    pub frozen: bool,
    pub uuid: String,
    pub gpm: bool,
    /// DCGM can profile it without GPM.
    pub profiling: bool,
    /// Every XID so far. Adding one makes the event. Only DCGM gives those of a MIG device.
    pub xids: Vec<u32>,
    /// Fails the registration for events.
    pub events_error: Option<Code>,
    /// Each incident's system, result and error code.
    pub incidents: Vec<[u32; 3]>,
    /// MIG devices, by slot, with one empty slot between each two.
    pub instances: Vec<Gpu>,
    /// Of a MIG device: its GPU instance and compute instance.
    pub id: u32,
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
    /// Samples of SM, memory, encoder and decoder use.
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
    /// A file that cannot be read ends the process, since the test is at fault.
    pub(crate) fn now() -> Arc<Self> {
        let mut loaded = lock(&LOADED);
        let loaded = loaded.get_or_insert_default();
        let mut reload = || -> std::result::Result<(), Box<dyn std::error::Error>> {
            let text = std::fs::read_to_string(std::env::var("GPU_SCENARIO")?)?;
            if text != loaded.text {
                (loaded.scenario, loaded.text) = (Arc::new(toml::from_str(&text)?), text);
                for gpu in
                    loaded.scenario.gpus.iter().flat_map(|gpu| gpu.instances.iter().chain([gpu]))
                {
                    let (times, mut time) =
                        (loaded.xid_times.entry(gpu.uuid.clone()).or_default(), now_micros());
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

    /// The scenario, once it no longer `hangs`.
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
