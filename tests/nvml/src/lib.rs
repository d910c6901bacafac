//! A stand-in for `libnvidia-ml.so.1`, so that tests load the receiver as production does.
//!
//! It answers from the TOML file that `NVML_SCENARIO` names (see [`scenario`]), and reads that file
//! again whenever the device count is asked for, so a test can change the hardware under a running
//! agent. Its structs are laid out from `nvml.h`, apart from the bindings that gpupipe uses.
//!
//! Safety: each function asks of its pointers what the real one does.

#![allow(unsafe_code, non_snake_case, missing_docs, clippy::missing_safety_doc)]

mod scenario;

use std::ffi::{c_char, c_int, c_uint};
use std::sync::{Mutex, PoisonError};

use scenario::{Code, Gpu, Reading, Scenario};

const SUCCESS: Code = 0;
const UNINITIALIZED: Code = 1;
const INVALID_ARGUMENT: Code = 2;
const NOT_SUPPORTED: Code = 3;
const INSUFFICIENT_SIZE: Code = 7;
const ARGUMENT_VERSION_MISMATCH: Code = 25;
const UNKNOWN: Code = 999;

const MEMORY_TEMPERATURE_FIELD: c_uint = 82;
const UNSIGNED_INT: c_uint = 1;

/// A GPU's index plus one, where the real library has a pointer.
type Device = usize;

/// `None` before `nvmlInit` and after `nvmlShutdown`.
static LOADED: Mutex<Option<Scenario>> = Mutex::new(None);

#[repr(C)]
pub struct Memory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
pub struct PciInfo {
    bus_id_legacy: [u8; 16],
    /// Domain, bus, device, device id and subsystem id.
    numbers: [c_uint; 5],
    bus_id: [u8; 32],
}

#[repr(C)]
pub struct FieldValue {
    field_id: c_uint,
    scope_id: c_uint,
    timestamp: i64,
    latency: i64,
    value_type: c_uint,
    status: Code,
    value: u64,
}

fn set_loaded(scenario: Option<Scenario>) {
    *LOADED.lock().unwrap_or_else(PoisonError::into_inner) = scenario;
}

fn loaded() -> Result<Scenario, Code> {
    LOADED.lock().unwrap_or_else(PoisonError::into_inner).clone().ok_or(UNINITIALIZED)
}

fn load() -> Result<usize, Code> {
    let scenario = Scenario::read().map_err(|error| {
        eprintln!("NVML test library: {error}");
        UNKNOWN
    })?;
    let outcome = scenario.error.map_or(Ok(scenario.gpus.len()), Err);
    set_loaded(outcome.is_ok().then_some(scenario));
    outcome
}

fn gpu(device: Device) -> Result<Gpu, Code> {
    let gpu = loaded()?.gpus.into_iter().nth(device.wrapping_sub(1)).ok_or(INVALID_ARGUMENT)?;
    std::thread::sleep(std::time::Duration::from_millis(gpu.delay_ms));
    gpu.error.map_or(Ok(gpu), Err)
}

fn reading<T>(device: Device, pick: impl FnOnce(Gpu) -> Option<Reading<T>>) -> Result<T, Code> {
    match pick(gpu(device)?).ok_or(NOT_SUPPORTED)? {
        Reading::Value(value) => Ok(value),
        Reading::Error { error } => Err(error),
    }
}

unsafe fn give<T>(out: *mut T, value: Result<T, Code>) -> Code {
    match value {
        _ if out.is_null() => INVALID_ARGUMENT,
        Ok(value) => {
            // SAFETY: the caller gave room for a `T`.
            unsafe { out.write(value) };
            SUCCESS
        }
        Err(code) => code,
    }
}

unsafe fn give_text(out: *mut c_char, room: c_uint, text: Result<String, Code>) -> Code {
    match text.map(|text| text + "\0") {
        _ if out.is_null() => INVALID_ARGUMENT,
        Ok(text) if text.len() > room as usize => INSUFFICIENT_SIZE,
        Ok(text) => {
            // SAFETY: the caller gave `room` bytes, and the text is no longer.
            unsafe { out.copy_from_nonoverlapping(text.as_ptr().cast(), text.len()) };
            SUCCESS
        }
        Err(code) => code,
    }
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().filter(|_| at < N - 1).unwrap_or(0))
}

/// Exports functions whose bodies only hand their caller's pointers to `give` or `give_text`.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> Code {
            // SAFETY: the pointers are valid by NVML's contract with its caller.
            unsafe { $body }
        }
    )*};
}

export! {
    fn nvmlInit_v2() { load().err().unwrap_or(SUCCESS) }

    fn nvmlInitWithFlags(_flags: c_uint) { nvmlInit_v2() }

    fn nvmlShutdown() {
        set_loaded(None);
        SUCCESS
    }

    fn nvmlSystemGetDriverVersion(out: *mut c_char, room: c_uint) {
        give_text(out, room, loaded().map(|scenario| scenario.driver_version))
    }

    fn nvmlDeviceGetCount_v2(out: *mut c_uint) {
        give(out, loaded().and_then(|_| load()).map(|count| count as c_uint))
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, out: *mut Device) {
        let device = index as usize + 1;
        give(out, gpu(device).map(|_| device))
    }

    fn nvmlDeviceGetUUID(device: Device, out: *mut c_char, room: c_uint) {
        give_text(out, room, gpu(device).map(|gpu| gpu.uuid))
    }

    fn nvmlDeviceGetName(device: Device, out: *mut c_char, room: c_uint) {
        give_text(out, room, gpu(device).map(|gpu| gpu.name))
    }

    fn nvmlDeviceGetPciInfo_v3(device: Device, out: *mut PciInfo) {
        let info = |id: String| PciInfo {
            bus_id_legacy: padded(id.get(4..).unwrap_or_default()),
            numbers: [0; 5],
            bus_id: padded(&id),
        };
        give(out, reading(device, |gpu| gpu.pci_bus_id).map(info))
    }

    fn nvmlDeviceGetUtilizationRates(device: Device, out: *mut [c_uint; 2]) {
        give(out, reading(device, |gpu| gpu.utilization_percent).map(|u| [u.gpu, u.memory]))
    }

    fn nvmlDeviceGetMemoryInfo_v2(device: Device, out: *mut Memory) {
        let version = size_of::<Memory>() as c_uint | 2 << 24;
        if out.as_ref().is_some_and(|memory| memory.version != version) {
            return ARGUMENT_VERSION_MISMATCH;
        }
        give(out, reading(device, |gpu| gpu.memory_bytes).map(|m| {
            let free = m.total.saturating_sub(m.reserved + m.used);
            Memory { version, total: m.total, reserved: m.reserved, free, used: m.used }
        }))
    }

    fn nvmlDeviceGetPowerUsage(device: Device, out: *mut c_uint) {
        give(out, reading(device, |gpu| gpu.power_milliwatts))
    }

    fn nvmlDeviceGetTotalEnergyConsumption(device: Device, out: *mut u64) {
        give(out, reading(device, |gpu| gpu.energy_millijoules))
    }

    fn nvmlDeviceGetTemperature(device: Device, sensor: c_uint, out: *mut c_uint) {
        give(out, reading(device, |gpu| gpu.temperature_celsius.filter(|_| sensor == 0)))
    }

    fn nvmlDeviceGetClockInfo(device: Device, clock: c_uint, out: *mut c_uint) {
        give(out, reading(device, |gpu| match clock {
            1 => gpu.sm_clock_megahertz,
            2 => gpu.memory_clock_megahertz,
            _ => None,
        }))
    }

    fn nvmlDeviceGetFieldValues(device: Device, count: c_int, values: *mut FieldValue) {
        if values.is_null() || count < 0 {
            return INVALID_ARGUMENT;
        } else if let Err(code) = gpu(device) {
            return code;
        }
        for field in std::slice::from_raw_parts_mut(values, count as usize) {
            let known = field.field_id == MEMORY_TEMPERATURE_FIELD;
            let value = reading(device, |gpu| gpu.memory_temperature_celsius.filter(|_| known));
            field.status = value.err().unwrap_or(SUCCESS);
            (field.value_type, field.value) = (UNSIGNED_INT, value.unwrap_or(0).into());
        }
        SUCCESS
    }
}
