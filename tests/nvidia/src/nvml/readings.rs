//! The fake NVML's functions that read a value.

use std::ffi::{c_char, c_int, c_uint};
use std::sync::LazyLock;
use std::time::Instant;

use super::{Device, INSUFFICIENT_SIZE, NOT_FOUND, NOT_SUPPORTED, WRONG_VERSION, find, write_text};
use crate::scenario::Gpu;
use crate::{Code, Result, now_micros, write_out};

const ALL_LINKS: c_uint = c_uint::MAX;

#[repr(C)]
pub struct Memory {
    version: c_uint,
    /// The total, reserved, free and used memory, in that order.
    bytes: [u64; 4],
}

#[repr(C)]
pub struct PciInfo {
    bus_id_legacy: [u8; 16],
    /// The PCI domain, bus, device, device id and subsystem id.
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

#[repr(C)]
pub struct ProcessInfo {
    pid: c_uint,
    used_bytes: u64,
    instances: [c_uint; 2],
}

#[repr(C)]
pub struct ProcessSample {
    pid: c_uint,
    micros: u64,
    percents: [c_uint; 4],
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().filter(|_| at < N - 1).unwrap_or(0))
}

fn pick(gpu: &Gpu, keys: &[&str], nth: c_uint) -> Result<c_uint> {
    Ok(gpu.number(keys.get(nth as usize).ok_or(NOT_SUPPORTED)?)? as c_uint)
}

fn memory(gpu: &Gpu) -> Result<[u64; 4]> {
    let [total, reserved, used] =
        ["total", "reserved", "used"].map(|p| gpu.number(&format!("memory_{p}_bytes")));
    let (total, reserved, used) = (total?, reserved?, used?);
    Ok([total, reserved, gpu.number("memory_free_bytes").unwrap_or(total - reserved - used), used]
        .map(|n| n as u64))
}

fn field(gpu: &Gpu, id: c_uint, scope: c_uint) -> Result<f64> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let key = match id {
        3 => "ecc_corrected",
        4 => "ecc_uncorrected",
        5 => "ecc_corrected_lifetime",
        6 => "ecc_uncorrected_lifetime",
        29 => "retired_single_bit",
        30 => "retired_double_bit",
        31 => "retired_pending",
        38 => "link_flit_crc",
        45 => "link_data_crc",
        52 => "link_replay",
        59 => "link_recovery",
        74 => "power_violation_ns",
        75 => "thermal_violation_ns",
        76 => "sync_boost_violation_ns",
        77 => "board_limit_violation_ns",
        78 => "low_utilization_violation_ns",
        79 => "reliability_violation_ns",
        82 => "memory_celsius",
        91 => "links",
        142 => "remapped_correctable",
        143 => "remapped_uncorrectable",
        144 => "remap_pending",
        145 => "remap_failure",
        186 => "instant_milliwatts",
        // The scenario's error count applies to each link separately.
        161..=163 if f64::from(scope) < gpu.number("links")? => {
            ["link_dl_replay", "link_dl_recovery", "link_dl_crc"][id as usize - 161]
        }
        213..=215 if scope == ALL_LINKS => {
            ["link_recovered", "link_not_recovered", "link_recoveries"][id as usize - 213]
        }
        // The scenario's traffic rate applies to each link, in each direction.
        138 | 139 => {
            let links = if scope == ALL_LINKS { gpu.number("links")? } else { 1.0 };
            return Ok(links * gpu.number("link_kib_per_second")? * START.elapsed().as_secs_f64());
        }
        _ => return Err(NOT_SUPPORTED),
    };
    gpu.number(key)
}

unsafe fn write_list<T>(count: *mut c_uint, out: *mut T, items: Vec<T>) -> Result<()> {
    // SAFETY: the caller gave room for `count` items.
    unsafe {
        if (count.replace(items.len() as c_uint) as usize) < items.len() {
            return Err(INSUFFICIENT_SIZE);
        }
        items.into_iter().enumerate().try_for_each(|(nth, item)| write_out(out.add(nth), item))
    }
}

/// Exports functions that each return the number or the text under one key of the scenario.
macro_rules! simple {
    ($($name:ident: $key:literal as $kind:ty;)* @text $($text_name:ident: $text_key:literal;)*) => {
        export! {
            $(fn $name(device: Device, out: *mut $kind) { write_out(out, find(device)?.number($key)? as $kind) })*
            $(fn $text_name(device: Device, out: *mut c_char, capacity: c_uint) {
                write_text(out, capacity, find(device)?.text($text_key)?)
            })*
        }
    };
}

simple! {
    nvmlDeviceGetBrand: "brand" as c_uint;
    nvmlDeviceGetMinorNumber: "minor_number" as c_uint;
    nvmlDeviceGetPowerUsage: "milliwatts" as c_uint;
    nvmlDeviceGetPowerManagementLimit: "requested_limit_milliwatts" as c_uint;
    nvmlDeviceGetEnforcedPowerLimit: "enforced_limit_milliwatts" as c_uint;
    nvmlDeviceGetTotalEnergyConsumption: "millijoules" as u64;
    nvmlDeviceGetFanSpeed: "fan_percent" as c_uint;
    nvmlDeviceGetPerformanceState: "performance_state" as c_uint;
    nvmlDeviceGetPcieReplayCounter: "pcie_replays" as c_uint;
    nvmlDeviceGetCurrentClocksEventReasons: "clock_events" as u64;
    nvmlDeviceGetCurrentClocksThrottleReasons: "clock_events" as u64;
    @text
    nvmlDeviceGetName: "name";
    nvmlDeviceGetSerial: "serial";
    nvmlDeviceGetVbiosVersion: "vbios";
    nvmlDeviceGetInforomImageVersion: "inforom_image";
}

export! {
    fn nvmlDeviceGetUUID(device: Device, out: *mut c_char, capacity: c_uint) {
        write_text(out, capacity, find(device)?.reported_uuid()?)
    }

    fn nvmlDeviceGetInforomVersion(device: Device, object: c_uint, out: *mut c_char, capacity: c_uint) {
        let key = ["inforom_oem", "inforom_ecc", "inforom_power"].get(object as usize).ok_or(NOT_SUPPORTED)?;
        write_text(out, capacity, find(device)?.text(key)?)
    }

    fn nvmlDeviceGetPciInfo_v3(device: Device, out: *mut PciInfo) {
        let id = find(device)?.text("pci_bus_id")?;
        write_out(out, PciInfo { bus_id_legacy: padded(id.get(4..).unwrap_or_default()), numbers: [0; 5], bus_id: padded(&id) })
    }

    fn nvmlDeviceGetUtilizationRates(device: Device, out: *mut [c_uint; 2]) {
        let gpu = find(device)?;
        write_out(out, [gpu.number("gpu_percent")? as c_uint, gpu.number("memory_percent")? as c_uint])
    }

    fn nvmlDeviceGetEncoderUtilization(device: Device, out: *mut c_uint, period: *mut c_uint) {
        write_out(out, find(device)?.number("encoder_percent")? as c_uint).and(write_out(period, 200_000))
    }

    fn nvmlDeviceGetDecoderUtilization(device: Device, out: *mut c_uint, period: *mut c_uint) {
        write_out(out, find(device)?.number("decoder_percent")? as c_uint).and(write_out(period, 200_000))
    }

    fn nvmlDeviceGetMemoryInfo(device: Device, out: *mut [u64; 3]) {
        let [total, reserved, free, used] = memory(&find(device)?)?;
        write_out(out, [total, free, reserved + used])
    }

    fn nvmlDeviceGetMemoryInfo_v2(device: Device, out: *mut Memory) {
        let version = size_of::<Memory>() as c_uint | 2 << 24;
        if (*out).version != version {
            return Err(WRONG_VERSION);
        }
        write_out(out, Memory { version, bytes: memory(&find(device)?)? })
    }

    fn nvmlDeviceGetTemperature(device: Device, sensor: c_uint, out: *mut c_uint) {
        write_out(out, pick(&find(device)?, &["celsius"], sensor)?)
    }

    fn nvmlDeviceGetClockInfo(device: Device, clock: c_uint, out: *mut c_uint) {
        write_out(out, pick(&find(device)?, &["", "sm_megahertz", "memory_megahertz"], clock)?)
    }

    fn nvmlDeviceGetPcieThroughput(device: Device, way: c_uint, out: *mut c_uint) {
        write_out(out, pick(&find(device)?, &["pcie_tx_kib", "pcie_rx_kib"], way)?)
    }

    // `out` holds whether licensing is supported, the number of features, and the first feature's
    // code and state.
    fn nvmlDeviceGetGridLicensableFeatures_v4(device: Device, out: *mut [c_uint; 4]) {
        let licensed = find(device)?.number("vgpu_licensed")? as c_uint;
        write_out(out, [licensed, licensed, 1, licensed])
    }

    fn nvmlDeviceGetFieldValues(device: Device, count: c_int, values: *mut FieldValue) {
        const UNSIGNED_LONG_LONG: c_uint = 3;
        let gpu = find(device)?;
        for out in std::slice::from_raw_parts_mut(values, count as usize) {
            let value = field(&gpu, out.field_id, out.scope_id);
            out.status = value.err().unwrap_or(0);
            out.value = value.unwrap_or(0.0) as u64;
            out.value_type = UNSIGNED_LONG_LONG;
        }
        Ok(())
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(device: Device, count: *mut c_uint, out: *mut ProcessInfo) {
        let gpu = find(device)?;
        let instances = [gpu.id, gpu.compute_id];
        let infos = gpu.processes.iter().map(|p| ProcessInfo { pid: p.pid, used_bytes: p.used_bytes, instances });
        write_list(count, out, infos.collect())
    }

    // The first compute process is also listed as a graphics process, to test duplicates.
    fn nvmlDeviceGetGraphicsRunningProcesses_v3(device: Device, count: *mut c_uint, out: *mut ProcessInfo) {
        let gpu = find(device)?;
        let first = gpu.processes.first().map(|p| ProcessInfo { pid: p.pid, used_bytes: p.used_bytes, instances: [0; 2] });
        write_list(count, out, first.into_iter().collect())
    }

    fn nvmlDeviceGetProcessUtilization(device: Device, out: *mut ProcessSample, count: *mut c_uint, since: u64) {
        let gpu = find(device)?;
        let micros = now_micros() as u64;
        let samples = gpu.processes.iter().filter(|_| since < micros).flat_map(|process| {
            process.percents.iter().map(|&percents| ProcessSample { pid: process.pid, micros, percents })
        });
        let samples: Vec<_> = samples.collect();
        if samples.is_empty() { Err(NOT_FOUND) } else { write_list(count, out, samples) }
    }
}
