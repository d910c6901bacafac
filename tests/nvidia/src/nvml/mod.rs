//! The fake NVML's initialisation, shutdown and device handles. As in the real NVML, the first
//! `nvmlInit` fixes the list of GPUs until every `nvmlInit` has had its `nvmlShutdown`.

mod objects;
mod readings;

use std::ffi::{c_char, c_uint};
use std::sync::Mutex;

use crate::scenario::{Gpu, Scenario};
use crate::{Code, Result, lock, trace, write_out};

const UNINITIALIZED: Code = 1;
const INVALID_ARGUMENT: Code = 2;
const NOT_SUPPORTED: Code = 3;
const NOT_FOUND: Code = 6;
const INSUFFICIENT_SIZE: Code = 7;
const TIMEOUT: Code = 10;
const GPU_IS_LOST: Code = 15;
const WRONG_VERSION: Code = 25;
const UNKNOWN: Code = 999;

const MIG_SLOTS: usize = 14;

/// A device handle, which is a pointer in the real NVML. The low byte is the GPU's index plus one.
/// For a MIG device, the higher bits are the device's position plus one.
type Device = usize;

struct State {
    inits: u32,
    driver_version: String,
    uuids: Vec<String>,
    /// The number of GPM samples and event sets that have not been freed.
    objects: i64,
}

static STATE: Mutex<State> =
    Mutex::new(State { inits: 0, driver_version: String::new(), uuids: Vec::new(), objects: 0 });

fn uuids() -> Result<Vec<String>> {
    let scenario = Scenario::now();
    let state = lock(&STATE);
    scenario.error.map_or(Ok(()), Err)?;
    if state.inits == 0 { Err(UNINITIALIZED) } else { Ok(state.uuids.clone()) }
}

/// The GPU or MIG device behind a handle.
fn find(device: Device) -> Result<Gpu> {
    let uuid = uuids()?.get((device & 0xff).wrapping_sub(1)).cloned().ok_or(INVALID_ARGUMENT)?;
    let scenario = Scenario::unless(|scenario| scenario.gpu(&uuid).is_some_and(|gpu| gpu.hang));
    if scenario.driver_version != lock(&STATE).driver_version {
        return Err(UNKNOWN);
    }
    let gpu = scenario.gpu(&uuid).ok_or(GPU_IS_LOST)?;
    gpu.error.map_or(Ok(()), Err)?;
    match (device >> 8).checked_sub(1) {
        None => Ok(gpu.clone()),
        Some(nth) => gpu.instances.get(nth).cloned().ok_or(NOT_FOUND),
    }
}

unsafe fn write_text(out: *mut c_char, capacity: c_uint, text: String) -> Result<()> {
    let text = text + "\0";
    if text.len() > capacity as usize {
        return Err(INSUFFICIENT_SIZE);
    }
    // SAFETY: the caller gave `room` bytes, and the text is no longer.
    unsafe { out.copy_from_nonoverlapping(text.as_ptr().cast(), text.len()) };
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlErrorString(_: Code) -> *const c_char {
    c"an error of the test library".as_ptr()
}

export! {
    fn nvmlInit_v2() {
        let scenario = Scenario::unless(|scenario| scenario.hang);
        scenario.error.map_or(Ok(()), Err)?;
        let mut state = lock(&STATE);
        if state.inits == 0 {
            state.driver_version = scenario.driver_version.clone();
            state.uuids = scenario.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
        }
        state.inits += 1;
        trace(format_args!("nvmlInit"));
        Ok(())
    }

    fn nvmlInitWithFlags(_flags: c_uint) {
        match nvmlInit_v2() {
            0 => Ok(()),
            code => Err(code),
        }
    }

    fn nvmlShutdown() {
        let mut state = lock(&STATE);
        state.inits = state.inits.checked_sub(1).ok_or(UNINITIALIZED)?;
        trace(format_args!("nvmlShutdown leaving {} users and {} objects", state.inits, state.objects));
        Ok(())
    }

    fn nvmlSystemGetDriverVersion(out: *mut c_char, capacity: c_uint) {
        uuids()?;
        write_text(out, capacity, lock(&STATE).driver_version.clone())
    }

    fn nvmlSystemGetNVMLVersion(out: *mut c_char, capacity: c_uint) {
        uuids()?;
        write_text(out, capacity, format!("13.{}", lock(&STATE).driver_version))
    }

    fn nvmlDeviceGetCount_v2(out: *mut c_uint) { write_out(out, uuids()?.len() as c_uint) }

    fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, out: *mut Device) {
        find(index as usize + 1)?;
        write_out(out, index as usize + 1)
    }

    fn nvmlDeviceGetMigMode(device: Device, current: *mut c_uint, pending: *mut c_uint) {
        let mode = find(device)?.number("mig_mode")? as c_uint;
        write_out(current, mode).and(write_out(pending, mode))
    }

    fn nvmlDeviceGetMaxMigDeviceCount(device: Device, out: *mut c_uint) {
        write_out(out, find(device).map(|_| MIG_SLOTS as c_uint)?)
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(device: Device, slot: c_uint, out: *mut Device) {
        let mig = device | (slot as usize / 2 + 1) << 8;
        find(mig)?;
        if !slot.is_multiple_of(2) {
            return Err(NOT_FOUND);
        }
        write_out(out, mig)
    }

    fn nvmlDeviceGetGpuInstanceId(device: Device, out: *mut c_uint) { write_out(out, find(device)?.id) }

    fn nvmlDeviceGetComputeInstanceId(device: Device, out: *mut c_uint) { write_out(out, find(device)?.compute_id) }
}
