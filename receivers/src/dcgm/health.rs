//! DCGM's health watches, and its view of which GPUs reach each other.

use gpupipe_gpu::catalogue::Field;

use super::abi::{Incident, MAX_DEVICES};
use super::library::{Code, Engine, Group, Result};
use crate::devices::{Key, Report};

/// Every system; an incident of the GPU as a whole has this too.
const ALL: u32 = u32::MAX;
/// Those that DCGM implements.
const WATCHES: [(u32, &str); 8] = [
    (0x1, "pcie"),
    (0x2, "nvlink"),
    (0x10, "mem"),
    (0x40, "inforom"),
    (0x80, "thermal"),
    (0x100, "power"),
    (0x200, "driver"),
    (ALL, "all"),
];

/// The `dcgmError_t` values that a health watch gives, without their `DCGM_FR_`.
fn error_name(code: u32) -> String {
    let name = match code {
        1 => "unknown",
        3 => "pci_replay_rate",
        4 => "volatile_dbe_detected",
        5 => "volatile_sbe_detected",
        6 => "pending_page_retirements",
        7 => "retired_pages_limit",
        8 => "retired_pages_dbe_limit",
        9 => "corrupt_inforom",
        10 => "clocks_event_thermal",
        11 => "power_unreadable",
        12 => "clocks_event_power",
        13 => "nvlink_error_threshold",
        14 => "nvlink_down",
        52 => "faulty_memory",
        70 => "nvlink_crc_error_threshold",
        71 => "nvlink_error_critical",
        80 => "row_remap_failure",
        81 => "uncontained_error",
        84 => "uncorrectable_row_remap",
        85 => "pending_row_remap",
        101 => "xid_error",
        118 => "sram_threshold",
        119 => "nvlink_effective_ber_threshold",
        120 => "fallen_off_bus",
        121 => "nvlink_symbol_ber_threshold",
        122 => "imex_unhealthy",
        123 => "fabric_probe_state",
        125 => "gpu_recovery_reset",
        126 => "gpu_recovery_reboot",
        127 => "gpu_recovery_drain_p2p",
        128 => "gpu_recovery_drain_reset",
        131 => "contained_error",
        132 => "uncorrectable_row_remap_limit",
        _ => return code.to_string(),
    };
    name.into()
}

/// The system, result and error of each incident since the last check.
fn check(group: &Group) -> Result<Vec<(u32, u32, u32)>> {
    let brief = |incidents: &[Incident], count: u32| {
        incidents.iter().take(count as usize).map(|i| (i.system, i.health, i.code)).collect()
    };
    match group.health::<1024>() {
        Err(Code::WRONG_VERSION) => {
            group.health::<64>().map(|old| brief(&old.incidents, old.count))
        }
        new => new.map(|new| brief(&new.incidents, new.count)),
    }
}

/// The first check only sets a baseline.
pub(super) fn begin(group: &Group) -> Result<()> {
    group.watch_health(ALL)?;
    check(group).map(drop)
}

pub(super) fn read(group: &Group, report: &mut Report) -> Result<()> {
    let incidents = check(group)?;
    let watch_of =
        |system| if WATCHES.iter().any(|(known, _)| *known == system) { system } else { ALL };
    for (system, name) in WATCHES {
        let own =
            incidents.iter().filter(|&&(other, result, _)| watch_of(other) == system && result > 0);
        let key = Key::from(Field::HealthStatus).tagged("watch", name);
        match own.max_by_key(|(_, result, _)| result) {
            Some(&(_, result, code)) => {
                report.add(key.tagged("error", error_name(code)), Ok(f64::from(result) / 10.0))
            }
            None => report.add(key, Ok(0.0)),
        };
    }
    Ok(())
}

pub(super) fn read_peers(engine: &Engine, gpu: u32, report: &mut Report) -> Result<()> {
    let peers = engine.peers()?;
    let gpus = &peers.gpus[..MAX_DEVICES.min(peers.count as usize)];
    for [_, statuses @ ..] in gpus.iter().filter(|[id, ..]| *id == gpu) {
        for ([peer, ..], &status) in
            gpus.iter().zip(statuses).filter(|([peer, ..], _)| *peer != gpu)
        {
            report.add(Key::from(Field::PeerStatus).tagged("peer_gpu", peer), Ok(status.into()));
        }
    }
    Ok(())
}
