//! Reads the values that NVML gives directly, and converts them to the catalogue's units.

use std::time::Duration;

use gpupipe_gpu::catalogue::Field::{self, *};
use gpupipe_gpu::catalogue::Scale::{self, Kibi, Mega, Milli, Nano, Percent, Whole};
use nvml_wrapper_sys::bindings::field_id::*;

use super::library::{self, Device};
use crate::devices::{Instance, Key, Missing, Rate, Report, sum_counters};

/// The scope of a field value that covers every NVLink.
const ALL_LINKS: u32 = u32::MAX;
const MAX_LINKS: f64 = 64.0;

/// The fields read with `nvmlDeviceGetFieldValues`, each with NVML's id, scope and unit. Ids from
/// 251 to 273 were renumbered in driver 580.82, and cannot simply be added here.
const FIELD_VALUES: [(Field, u32, u32, Scale); 26] = [
    (MemoryTemperature, NVML_FI_DEV_MEMORY_TEMP, 0, Whole),
    (PowerInstant, NVML_FI_DEV_POWER_INSTANT, 0, Milli),
    (ThrottlePower, NVML_FI_DEV_PERF_POLICY_POWER, 0, Nano),
    (ThrottleThermal, NVML_FI_DEV_PERF_POLICY_THERMAL, 0, Nano),
    (ThrottleSyncBoost, NVML_FI_DEV_PERF_POLICY_SYNC_BOOST, 0, Nano),
    (ThrottleBoardLimit, NVML_FI_DEV_PERF_POLICY_BOARD_LIMIT, 0, Nano),
    (ThrottleLowUtilization, NVML_FI_DEV_PERF_POLICY_LOW_UTILIZATION, 0, Nano),
    (ThrottleReliability, NVML_FI_DEV_PERF_POLICY_RELIABILITY, 0, Nano),
    (EccCorrectable, NVML_FI_DEV_ECC_SBE_VOL_TOTAL, 0, Whole),
    (EccUncorrectable, NVML_FI_DEV_ECC_DBE_VOL_TOTAL, 0, Whole),
    (LifetimeEccCorrectable, NVML_FI_DEV_ECC_SBE_AGG_TOTAL, 0, Whole),
    (LifetimeEccUncorrectable, NVML_FI_DEV_ECC_DBE_AGG_TOTAL, 0, Whole),
    (RetiredCorrectable, NVML_FI_DEV_RETIRED_SBE, 0, Whole),
    (RetiredUncorrectable, NVML_FI_DEV_RETIRED_DBE, 0, Whole),
    (RetirementPending, NVML_FI_DEV_RETIRED_PENDING, 0, Whole),
    (RemappedCorrectable, NVML_FI_DEV_REMAPPED_COR, 0, Whole),
    (RemappedUncorrectable, NVML_FI_DEV_REMAPPED_UNC, 0, Whole),
    (RemapPending, NVML_FI_DEV_REMAPPED_PENDING, 0, Whole),
    (RemapFailed, NVML_FI_DEV_REMAPPED_FAILURE, 0, Whole),
    (LinkFlitCrc, NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL, 0, Whole),
    (LinkDataCrc, NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL, 0, Whole),
    (LinkReplay, NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL, 0, Whole),
    (LinkRecovery, NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL, 0, Whole),
    (LinkRecovered, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS, ALL_LINKS, Whole),
    (LinkNotRecovered, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS, ALL_LINKS, Whole),
    (LinkRecoveryEvents, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, ALL_LINKS, Whole),
];

/// The NVLink error counters that Hopper keeps for each link, with no total.
const PER_LINK: [(Field, u32); 3] = [
    (LinkDlCrc, NVML_FI_DEV_NVLINK_ERROR_DL_CRC),
    (LinkDlRecovery, NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY),
    (LinkDlReplay, NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY),
];

fn scaled<T: Into<f64>>(reading: library::Result<T>, scale: Scale) -> Result<f64, Missing> {
    Ok(scale.to_base(reading?.into()))
}

/// Adds the readings that belong to the whole card, even under MIG.
pub(super) fn card(device: Device<'_>, report: &mut Report) {
    const GPU_SENSOR: u32 = 0;
    const SM_CLOCK: u32 = 1;
    const MEMORY_CLOCK: u32 = 2;
    let utilization = device.utilization();
    for (field, reading) in [
        (KernelActive, scaled(utilization.map(|both| both.gpu), Percent)),
        (MemoryActive, scaled(utilization.map(|both| both.memory), Percent)),
        (EncoderActive, scaled(device.encoder_percent(), Percent)),
        (DecoderActive, scaled(device.decoder_percent(), Percent)),
        (Power, scaled(device.milliwatts(), Milli)),
        (PowerLimit, scaled(device.enforced_limit(), Milli)),
        (PowerLimitRequested, scaled(device.requested_limit(), Milli)),
        (Energy, scaled(device.millijoules().map(|total| total as f64), Milli)),
        (Temperature, scaled(device.celsius(GPU_SENSOR), Whole)),
        (FanSpeed, scaled(device.fan_percent(), Percent)),
        (SmClock, scaled(device.megahertz(SM_CLOCK), Mega)),
        (MemoryClock, scaled(device.megahertz(MEMORY_CLOCK), Mega)),
        (PerformanceState, scaled(device.performance_state(), Whole)),
        (ThrottleReasons, scaled(device.clock_events().map(|mask| mask as f64), Whole)),
        (PcieReplays, scaled(device.pcie_replays(), Whole)),
        (VgpuLicensed, scaled(device.is_licensed(), Whole)),
    ] {
        report.add(field, reading);
    }
    let values = device.fields(FIELD_VALUES.iter().map(|&(_, id, scope, _)| (id, scope)));
    for (&(field, .., scale), value) in FIELD_VALUES.iter().zip(values) {
        report.add(field, scaled(value, scale));
    }
}

/// Adds the memory readings of a whole card or of one MIG instance.
pub(super) fn memory(device: Device<'_>, instance: Option<&Instance>, report: &mut Report) {
    let memory = device.memory().map_err(Missing::from);
    let reserved = memory.and_then(|m| m.reserved.ok_or(Missing::Unsupported));
    let usable = memory.and_then(|m| Ok(m.total.saturating_sub(reserved?) as f64));
    for (field, reading) in [
        (MemoryUsed, memory.map(|m| m.used as f64)),
        (MemoryFree, memory.map(|m| m.free as f64)),
        (MemoryTotal, memory.map(|m| m.total as f64)),
        (MemoryReserved, reserved.map(|bytes| bytes as f64)),
        (MemoryUsedRatio, memory.and_then(|m| Ok(m.used as f64 / usable?))),
    ] {
        report.add(Key::on(field, instance), reading);
    }
}

/// Adds PCIe throughput as NVML samples it, for cards that lack GPM's more exact value. Each
/// direction takes 20 ms to sample.
pub(super) fn sampled_pcie(device: Device<'_>, report: &mut Report) {
    report.add(PcieTransmitSampled, scaled(device.pcie_throughput(0), Kibi));
    report.add(PcieReceiveSampled, scaled(device.pcie_throughput(1), Kibi));
}

/// Reads a GPU's NVLink traffic and errors, and keeps the totals from which rates are computed.
#[derive(Default)]
pub(super) struct Links {
    all: Rate,
    first: Rate,
}

impl Links {
    pub(super) fn read(&mut self, device: Device<'_>, interval: Duration, report: &mut Report) {
        for (field, scope, rate) in
            [(Link, ALL_LINKS, &mut self.all), (FirstLink, 0, &mut self.first)]
        {
            let directions =
                [NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX];
            let total =
                device.fields(directions.into_iter().map(|id| (id, scope))).into_iter().sum();
            if let Some(reading) = rate.update(scaled::<f64>(total, Kibi), interval) {
                report.add(field, reading);
            }
        }
        let links = device.fields([(NVML_FI_DEV_NVLINK_LINK_COUNT, 0)].into_iter());
        let links = links[0].map_or(0, |count| count.min(MAX_LINKS) as u32);
        for (field, id) in PER_LINK {
            let values = if links > 0 {
                device.fields((0..links).map(|link| (id, link)))
            } else {
                Vec::new()
            };
            let values = values.into_iter().map(|value| value.map_err(Missing::from));
            report.add(field, sum_counters(values));
        }
    }
}
