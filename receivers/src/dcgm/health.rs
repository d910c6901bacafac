//! Reads DCGM's health watches, and the NVLink peer-to-peer status between GPUs.

use gpupipe_gpu::catalogue::Field;

use super::abi::{Incident, MAX_DEVICES};
use super::library::{Code, Engine, Group, Result};
use crate::devices::{Key, Report};

/// The mask of all health systems. DCGM also uses this value for an incident of the whole GPU.
const ALL: u32 = u32::MAX;
/// The health systems that DCGM implements, each with its `watch` label.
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

/// The `error` label for a `dcgmError_t`: DCGM's name without `DCGM_FR_`, or else the number.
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

/// The parts of a health incident that are reported.
struct Finding {
    system: u32,
    /// The incident's result: 0 for a pass, 10 for a warning, and 20 for a failure.
    health: u32,
    error: u32,
}

/// Lists the incidents since the last health check.
fn check(group: &Group) -> Result<Vec<Finding>> {
    let brief = |incidents: &[Incident], count: u32| {
        incidents
            .iter()
            .take(count as usize)
            .map(|incident| Finding {
                system: incident.system,
                health: incident.health,
                error: incident.code,
            })
            .collect()
    };
    match group.health::<1024>() {
        Err(Code::WRONG_VERSION) => {
            group.health::<64>().map(|old| brief(&old.incidents, old.count))
        }
        new => new.map(|new| brief(&new.incidents, new.count)),
    }
}

/// Starts the health watches, and runs the first check, which only sets DCGM's baseline.
pub(super) fn begin(group: &Group) -> Result<()> {
    group.watch_health(ALL)?;
    check(group).map(drop)
}

pub(super) fn read(group: &Group, report: &mut Report) -> Result<()> {
    let incidents = check(group)?;
    let watch_of =
        |system| if WATCHES.iter().any(|(known, _)| *known == system) { system } else { ALL };
    for (system, name) in WATCHES {
        let failed =
            incidents.iter().filter(|found| watch_of(found.system) == system && found.health > 0);
        let key = Key::from(Field::HealthStatus).tagged("watch", name);
        match failed.max_by_key(|found| found.health) {
            Some(worst) => {
                let key = key.tagged("error", error_name(worst.error));
                report.add(key, Ok(f64::from(worst.health) / 10.0))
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
