//! Converts a scenario's NVML readings to the values of DCGM's fields.

use crate::Result;
use crate::scenario::{Gpu, Scenario};

const MIB: f64 = 1_048_576.0;

pub(super) enum Value {
    Whole(Result<i64>),
    Real(Result<f64>),
    Text(Result<String>),
}

/// Whether the fake DCGM knows a field. DCGM 3 lacks the newer NVLink fields, and the fields added
/// in DCGM 4.7 are never known.
pub(super) fn exists(scenario: &Scenario, id: u16) -> bool {
    id < 1600 && !(scenario.dcgm.old && matches!(id, 497..=499 | 1200..))
}

/// The value of field `id` on `device`, which is `gpu` or one of its MIG instances. A field of the
/// whole GPU has the same value on each instance.
pub(super) fn value(scenario: &Scenario, index: u32, gpu: &Gpu, device: &Gpu, id: u16) -> Value {
    let whole = |key| Value::Whole(gpu.number(key).map(|number| number as i64));
    let watts = |key| Value::Real(gpu.number(key).map(|milliwatts| milliwatts / 1e3));
    let ratio = |key| Value::Real(device.number(key).map(|percent| percent / 100.0));
    let bytes = |key| Value::Whole(gpu.number(key).map(|mib| (mib * MIB).round() as i64));
    let memory = |part| device.number(&format!("memory_{part}_bytes"));
    let mib = |bytes: Result<f64>| Value::Whole(bytes.map(|bytes| (bytes / MIB) as i64));
    let traffic =
        |links: Result<f64>| {
            Value::Whole(links.and_then(|links| {
                Ok((2.0 * links * gpu.number("link_kib_per_second")? / 1e3) as i64)
            }))
        };
    let usable = || Ok(memory("total")? - memory("reserved")?);
    match id {
        1 => Value::Text(Ok(scenario.driver_version.clone())),
        2 => Value::Text(Ok(format!("13.{}", scenario.driver_version))),
        // Field 50 is the device's name. For a MIG instance, DCGM gives only the profile.
        50 => Value::Text(
            device.text("name").map(|name| name.rsplit("MIG ").next().unwrap_or_default().into()),
        ),
        51 => Value::Text(gpu.text("brand_name")),
        52 => Value::Whole(Ok(index.into())),
        53 => Value::Text(gpu.text("serial")),
        54 => Value::Text(gpu.reported_uuid()),
        55 => whole("minor_number"),
        56 => Value::Text(gpu.text("inforom_oem")),
        57 => Value::Text(gpu.text("pci_bus_id")),
        80 => Value::Text(gpu.text("inforom_ecc")),
        81 => Value::Text(gpu.text("inforom_power")),
        82 => Value::Text(gpu.text("inforom_image")),
        85 => Value::Text(gpu.text("vbios")),
        100 => whole("sm_megahertz"),
        101 => whole("memory_megahertz"),
        112 => whole("clock_events"),
        // The real DCGM gives 0 when NVML cannot read the memory's temperature.
        140 => Value::Whole(Ok(gpu.number("memory_celsius").unwrap_or(0.0) as i64)),
        150 => whole("celsius"),
        155 => watts("milliwatts"),
        156 => whole("millijoules"),
        157 => watts("instant_milliwatts"),
        160 => watts("requested_limit_milliwatts"),
        164 => watts("enforced_limit_milliwatts"),
        190 => whole("performance_state"),
        191 => whole("fan_percent"),
        202 => whole("pcie_replays"),
        203 => whole("gpu_percent"),
        204 => whole("memory_percent"),
        206 => whole("encoder_percent"),
        207 => whole("decoder_percent"),
        230 => Value::Whole(Ok(gpu.xids.last().copied().unwrap_or(0).into())),
        237 => whole("pcie_generation"),
        240 => whole("power_violation_ns"),
        241 => whole("thermal_violation_ns"),
        242 => whole("sync_boost_violation_ns"),
        243 => whole("board_limit_violation_ns"),
        244 => whole("low_utilization_violation_ns"),
        245 => whole("reliability_violation_ns"),
        250 => mib(memory("total")),
        251 => mib(memory("free").or_else(|_| Ok(usable()? - memory("used")?))),
        252 => mib(memory("used")),
        253 => mib(memory("reserved")),
        254 => Value::Real(usable().and_then(|usable| Ok(memory("used")? / usable))),
        310 => whole("ecc_corrected"),
        311 => whole("ecc_uncorrected"),
        312 => whole("ecc_corrected_lifetime"),
        313 => whole("ecc_uncorrected_lifetime"),
        390 => whole("retired_single_bit"),
        391 => whole("retired_double_bit"),
        392 => whole("retired_pending"),
        393 => whole("remapped_uncorrectable"),
        394 => whole("remapped_correctable"),
        395 => whole("remap_failure"),
        396 => whole("remap_pending"),
        409 => whole("link_flit_crc"),
        419 => whole("link_data_crc"),
        429 => whole("link_replay"),
        439 => whole("link_recovery"),
        440 => traffic(Ok(1.0)),
        449 => traffic(gpu.number("links")),
        497 => whole("link_dl_crc"),
        498 => whole("link_dl_recovery"),
        499 => whole("link_dl_replay"),
        526 => whole("vgpu_licensed"),
        1001 => ratio("engine_percent"),
        1002 => ratio("sm_percent"),
        1003 => ratio("occupancy_percent"),
        1004 => ratio("tensor_percent"),
        1005 => ratio("dram_percent"),
        1006 => ratio("fp64_percent"),
        1007 => ratio("fp32_percent"),
        1008 => ratio("fp16_percent"),
        1009 => bytes("pcie_tx_mib"),
        1010 => bytes("pcie_rx_mib"),
        1011 => bytes("link_tx_mib"),
        1012 => bytes("link_rx_mib"),
        1211 => whole("link_recovered"),
        1212 => whole("link_not_recovered"),
        1213 => whole("link_recoveries"),
        _ => whole(""),
    }
}

impl Value {
    /// Encodes a value as DCGM's type letter and bytes. An NVML error becomes the matching blank.
    pub(super) fn encode(self, blanked: bool) -> (u16, Vec<u8>) {
        let offset = |code| match code {
            _ if blanked => 0,
            6 => 1,
            3 => 2,
            4 => 3,
            _ => 0,
        };
        fn gate<T>(value: Result<T>, blanked: bool) -> Result<T> {
            if blanked { Err(0) } else { value }
        }
        match self {
            Self::Whole(value) => {
                let value = gate(value, blanked)
                    .unwrap_or_else(|code| 0x7fff_ffff_ffff_fff0 + offset(code));
                (b'i'.into(), value.to_ne_bytes().into())
            }
            Self::Real(value) => {
                let value =
                    gate(value, blanked).unwrap_or_else(|code| ((1 << 47) + offset(code)) as f64);
                (b'd'.into(), value.to_ne_bytes().into())
            }
            Self::Text(value) => {
                let blanks =
                    ["<<<NULL>>>", "<<<NOT_FOUND>>>", "<<<NOT_SUPPORTED>>>", "<<<NOT_PERM>>>"];
                let text = gate(value, blanked)
                    .unwrap_or_else(|code| blanks[offset(code) as usize].into());
                (b's'.into(), (text + "\0").into())
            }
        }
    }
}
