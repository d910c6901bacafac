//! The fake NVML's objects that the caller must free: GPM samples and event sets.

use std::ffi::c_uint;
use std::time::{Duration, Instant};

use super::{
    Device, INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED, STATE, TIMEOUT, WRONG_VERSION, find, uuids,
};
use crate::scenario::{Gpu, Scenario};
use crate::{Code, Result, lock, write_out};

const XID: u64 = 8;

/// A GPM sample: the time at which it was taken, and the sampled device's readings.
pub struct Sample(Option<(Instant, Gpu)>);

/// An NVML event set. It holds the registered GPU's handle, and the position of the next XID to
/// deliver in the scenario's list for that GPU.
pub struct EventSet(Option<(Device, usize)>);

#[repr(C)]
pub struct Request {
    version: c_uint,
    count: c_uint,
    samples: [*const Sample; 2],
    metrics: [Metric; 0],
}

#[repr(C)]
pub struct Metric {
    id: c_uint,
    status: Code,
    value: f64,
    names: [usize; 3],
}

#[repr(C)]
pub struct Event {
    device: Device,
    kind: u64,
    data: u64,
    instances: [c_uint; 2],
}

fn metric(gpu: &Gpu, id: c_uint) -> Result<f64> {
    gpu.number(match id {
        1 => "engine_percent",
        2 => "sm_percent",
        3 => "occupancy_percent",
        5 => "tensor_percent",
        10 => "dram_percent",
        11 => "fp64_percent",
        12 => "fp32_percent",
        13 => "fp16_percent",
        20 => "pcie_tx_mib",
        21 => "pcie_rx_mib",
        60 => "link_rx_mib",
        61 => "link_tx_mib",
        _ => "",
    })
}

fn with_gpm(device: Device) -> Result<Gpu> {
    let gpu = find(device)?;
    gpu.number("gpm_status")
        .or_else(|code| if code == NOT_SUPPORTED { Ok(0.0) } else { Err(code) })?;
    if gpu.gpm { Ok(gpu) } else { Err(NOT_SUPPORTED) }
}

unsafe fn allocate<T>(out: *mut *mut T, object: T) -> Result<()> {
    lock(&STATE).objects += 1;
    // SAFETY: the caller gave room for a pointer.
    unsafe { write_out(out, Box::into_raw(Box::new(object))) }
}

unsafe fn free<T>(object: *mut T) -> Result<()> {
    lock(&STATE).objects -= 1;
    // SAFETY: the pointer came from `allocate`.
    drop(unsafe { Box::from_raw(object) });
    Ok(())
}

export! {
    // `out` holds the struct's version, and then whether the GPU supports GPM.
    fn nvmlGpmQueryDeviceSupport(device: Device, out: *mut [c_uint; 2]) {
        if (*out)[0] == 1 { write_out(out, [1, find(device)?.gpm.into()]) } else { Err(WRONG_VERSION) }
    }

    fn nvmlGpmSampleAlloc(out: *mut *mut Sample) { allocate(out, Sample(None)) }

    fn nvmlGpmSampleFree(sample: *mut Sample) { free(sample) }

    fn nvmlGpmSampleGet(device: Device, sample: *mut Sample) {
        (*sample).0 = Some((Instant::now(), with_gpm(device)?));
        Ok(())
    }

    fn nvmlGpmMigSampleGet(device: Device, id: c_uint, sample: *mut Sample) {
        let instance = with_gpm(device)?.instances.into_iter().find(|mig| mig.id == id).ok_or(NOT_FOUND)?;
        (*sample).0 = Some((Instant::now(), instance));
        Ok(())
    }

    fn nvmlGpmMetricsGet(request: *mut Request) {
        let [Some((before, earlier)), Some((after, gpu))] = (*request).samples.map(|s| (*s).0.as_ref()) else {
            return Err(INVALID_ARGUMENT);
        };
        if (*request).version != 1 {
            return Err(WRONG_VERSION);
        } else if *after <= *before + Duration::from_millis(100) {
            return Err(INVALID_ARGUMENT);
        }
        let metrics = (&raw mut (*request).metrics).cast::<Metric>();
        for out in std::slice::from_raw_parts_mut(metrics, (*request).count as usize) {
            // As in the real NVML, samples of two different devices give a wrong number, not an
            // error.
            let value = if earlier.uuid == gpu.uuid { metric(gpu, out.id) } else { Ok(66.6) };
            out.status = value.err().unwrap_or(0);
            out.value = value.unwrap_or(0.0);
        }
        Ok(())
    }

    fn nvmlEventSetCreate(out: *mut *mut EventSet) { allocate(out, EventSet(None)) }

    fn nvmlEventSetFree(set: *mut EventSet) { free(set) }

    fn nvmlDeviceRegisterEvents(device: Device, kinds: u64, set: *mut EventSet) {
        let gpu = find(device)?;
        if let Some(code) = gpu.events_error {
            return Err(code);
        }
        if kinds & XID == 0 {
            return Err(NOT_SUPPORTED);
        }
        (*set).0 = Some((device, gpu.xids.len()));
        Ok(())
    }

    // Events come through even when their GPU no longer answers.
    fn nvmlEventSetWait_v2(set: *mut EventSet, out: *mut Event, _millis: c_uint) {
        let (device, past) = (*set).0.as_mut().ok_or(TIMEOUT)?;
        let uuid = uuids()?.get(*device - 1).cloned().ok_or(INVALID_ARGUMENT)?;
        let code = *Scenario::now().gpu(&uuid).and_then(|gpu| gpu.xids.get(*past)).ok_or(TIMEOUT)?;
        *past += 1;
        write_out(out, Event { device: *device, kind: XID, data: code.into(), instances: [c_uint::MAX; 2] })
    }
}
