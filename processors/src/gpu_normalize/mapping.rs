//! Maps the exporters' metric names and units to the fields of the GPU catalogue.

use gpupipe_gpu::cards::{Unplaced, usable_uuid};
use gpupipe_gpu::catalogue::{Field, Scale};
use gpupipe_gpu::dcgm::{self, Computed, Meaning};
use gpupipe_model::store::SeriesView;
use serde::{Deserialize, Serialize};

use super::labels::has_any;
use super::xids::XidSource;

/// Whose exporter a line comes from.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(super) enum Vendor {
    Nvidia,
    Amd,
}

/// The unit of a line's values, which says how they are converted to the catalogue's base unit.
#[derive(Clone, Copy, Debug)]
pub(super) enum Unit {
    /// A multiple of the base unit.
    Scaled(Scale),
    /// A multiple of the base unit, where 0 means that the card has no such sensor.
    NonZero(Scale),
    /// Millionths of the base unit.
    Micro,
    /// DCGM's health result: 0 for a pass, 10 for a warning and 20 for a failure.
    HealthResult,
    /// AMD's health flag: 1 for a healthy card and 0 for an unhealthy card.
    HealthFlag,
}

impl Unit {
    /// Converts a line's value to the base unit. `None` for a placeholder that a driver gives when
    /// it has no reading, and for a value that is impossible for the field.
    pub(super) fn convert(self, raw: f64, field: Option<Field>, vendor: Vendor) -> Option<f64> {
        let is_blank = match vendor {
            Vendor::Nvidia => dcgm::is_blank(raw),
            // AMD's placeholder has all bits set: 32 or 64 bits, or 16 for the sensors that have
            // only 16 bits in the driver's metrics table.
            Vendor::Amd => {
                raw == f64::from(u32::MAX)
                    || raw >= u64::MAX as f64
                    || raw == f64::from(u16::MAX) && matches!(self, Self::NonZero(_))
            }
        };
        if is_blank {
            return None;
        }
        let value = match self {
            Self::NonZero(_) if raw == 0.0 => return None,
            Self::Scaled(scale) | Self::NonZero(scale) => scale.to_base(raw),
            Self::Micro => raw / 1e6,
            Self::HealthResult => raw / 10.0,
            Self::HealthFlag => 2.0 - 2.0 * raw,
        };
        field.map_or(Some(value), |field| field.row().accept(value))
    }
}

/// How a line contributes to a second output, besides the output for its own metric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Secondary {
    /// The hotspot temperature is also used as the card's temperature, if no other line gives that.
    Temperature,
    /// The activity of one of a partition's compute dies. Their mean is the partition's kernel
    /// activity, which AMD's exporter gives in no other way.
    DieActivity,
}

impl Secondary {
    pub(super) fn field(self) -> Field {
        match self {
            Self::Temperature => Field::Temperature,
            Self::DieActivity => Field::KernelActive,
        }
    }

    /// Converts the line's value to a value for the second output.
    pub(super) fn convert(self, value: f64) -> Option<f64> {
        match self {
            Self::Temperature => Some(value),
            Self::DieActivity => self.field().row().accept(Scale::Percent.to_base(value)),
        }
    }
}

/// How one of an exporter's lines maps to the portable schema.
#[derive(Clone, Debug)]
pub(super) struct Mapping {
    pub vendor: Vendor,
    /// The catalogue's field. `None` for a metric that the catalogue lacks, which keeps its name.
    pub field: Option<Field>,
    /// How the line contributes to a second output, if it does.
    pub secondary: Option<Secondary>,
    pub unit: Unit,
    /// The rank of this metric among the metrics that give the same field. The highest wins.
    pub preference: u8,
    /// The labels that the output has in addition to the device labels.
    pub extra_labels: Vec<(&'static str, String)>,
    /// The line's labels that are dropped, because `extra_labels` replace them or they add nothing.
    pub consumed: &'static [&'static str],
    /// How the line reports XID errors, if it does.
    pub xid_source: Option<XidSource>,
}

impl Mapping {
    fn of(vendor: Vendor, field: Option<Field>, unit: Unit) -> Self {
        Self {
            vendor,
            field,
            secondary: None,
            unit,
            preference: 1,
            extra_labels: Vec::new(),
            consumed: &[],
            xid_source: None,
        }
    }
}

fn has_dcgm_name(series: SeriesView<'_>) -> bool {
    series.metric.name.starts_with("DCGM_") || series.metric.name.starts_with("dcgm_")
}

/// Finds how a series maps to the portable schema. `None` for a series that is not a GPU exporter's,
/// that names no card, or that is portable already.
pub(super) fn lookup(series: SeriesView<'_>) -> Option<Mapping> {
    let has = |keys: &[&str]| has_any(series, keys);
    if !has_dcgm_name(series) {
        let is_certainly_amd = has(&["GPU_UUID", "SERIAL_NUMBER"])
            || has(&["gpu_id"]) && has(&["serial_number", "card_model", "gpu_partition_id"]);
        return if is_certainly_amd || has(&["gpu_id"]) {
            amd(series, is_certainly_amd)
        } else {
            None
        };
    }
    let names_card = has(&["UUID", "uuid", "gpu", "device", "pci_bus_id"]);
    if has(&["nvswitch"]) || !names_card && usable_uuid(series).is_none() {
        return None;
    }
    let mut mapping = nvidia(series);
    if has(&["nvlink"]) {
        // A reading of one NVLink is not a reading of the whole card, so the metric keeps its name.
        mapping = Mapping::of(Vendor::Nvidia, None, Unit::Scaled(Scale::Base));
        mapping.extra_labels = vec![("nvlink", series.label("nvlink").into())];
        mapping.consumed = &["nvlink"];
    }
    // A field that the catalogue lacks keeps its name here and in the `dcgm` receiver, so only its
    // labels show whether the series has been converted already.
    let is_portable = mapping.field.is_none()
        && has(&["gpu_uuid"])
        && has(&["node", "model"])
        && !has(&["UUID", "uuid", "modelName", "model_name"]);
    if is_portable { None } else { Some(mapping) }
}

/// The reason to report for a GPU metric that [`lookup`] rejects because its labels name no card.
/// `None` if the series is not a GPU metric.
pub(super) fn unplaced(series: SeriesView<'_>) -> Option<Unplaced> {
    let is_gpu_metric = if has_dcgm_name(series) {
        !has_any(series, &["nvswitch", "nvlink", "cpu"]) && nvidia(series).field.is_some()
    } else {
        // The portable schema shares some metric names with AMD's exporter, so only
        // `gpu_gfx_activity` is taken as proof that a series comes from that exporter.
        series.metric.name.ends_with("gpu_gfx_activity")
    };
    is_gpu_metric.then_some(Unplaced::NoCardLabel)
}

/// Maps a metric of dcgm-exporter.
fn nvidia(series: SeriesView<'_>) -> Mapping {
    let name = series.metric.name.as_str();
    let label = |key| series.label(key);
    // OpenMetrics and the OpenTelemetry Collector add `_total` to a counter's name.
    let meaning = dcgm::meaning(name).or_else(|| dcgm::meaning(name.strip_suffix("_total")?));
    let of = |field, unit| Mapping::of(Vendor::Nvidia, field, unit);
    let unchanged = Unit::Scaled(Scale::Base);
    match meaning {
        Some(Meaning::Field(Field::LastXid, _)) => Mapping {
            consumed: &["err_code", "err_msg"],
            xid_source: Some(XidSource::LastCode),
            ..of(Some(Field::LastXid), Unit::NonZero(Scale::Whole))
        },
        Some(Meaning::Field(field, scale)) => of(Some(field), Unit::Scaled(scale)),
        Some(Meaning::Computed(Computed::Health)) => {
            let error = label("health_error_code").trim_start_matches("DCGM_FR_").to_lowercase();
            let error = if error == "ok" { String::new() } else { error };
            Mapping {
                extra_labels: vec![
                    ("watch", label("health_watch").to_lowercase()),
                    ("error", error),
                ],
                consumed: &[
                    "health_watch",
                    "health_error_code",
                    "health_error_category",
                    "health_error_severity",
                ],
                ..of(Some(Field::HealthStatus), Unit::HealthResult)
            }
        }
        Some(Meaning::Computed(Computed::PeerStatus)) => Mapping {
            extra_labels: vec![("peer_gpu", label("peer_gpu").into())],
            consumed: &["peer_gpu", "link_status"],
            ..of(Some(Field::PeerStatus), unchanged)
        },
        Some(Meaning::Computed(computed @ (Computed::XidTotal | Computed::XidCount))) => {
            let source =
                if computed == Computed::XidTotal { XidSource::Total } else { XidSource::Window };
            const XID_LABELS: [&str; 3] = ["xid", "severity", "window_size_in_ms"];
            Mapping {
                extra_labels: XID_LABELS.map(|key| (key, label(key).into())).into(),
                consumed: &XID_LABELS,
                xid_source: label("xid").parse().ok().map(source),
                ..of(None, unchanged)
            }
        }
        _ => of(None, unchanged),
    }
}

/// Maps a metric of AMD's exporter, whose names may have a prefix of the operator's choice. A name
/// that other programs could use too is accepted only if the labels show that the series is AMD's.
fn amd(series: SeriesView<'_>, is_certainly_amd: bool) -> Option<Mapping> {
    use Scale::{Base, Mebi, Mega, Percent, Whole};
    use Unit::{NonZero, Scaled};
    let name = series.metric.name.as_str();
    let start = name.find("pcie_").or_else(|| name.rfind("gpu_"))?;
    let of = |field, unit| Mapping::of(Vendor::Amd, Some(field), unit);
    let known = match &name[start..] {
        "gpu_gfx_activity" => of(Field::KernelActive, Scaled(Percent)),
        "gpu_usage" if is_certainly_amd => {
            Mapping { preference: 0, ..of(Field::KernelActive, Scaled(Percent)) }
        }
        "gpu_gfx_busy_instantaneous" => Mapping {
            secondary: Some(Secondary::DieActivity),
            extra_labels: vec![("xcc_index", series.label("xcc_index").into())],
            consumed: &["xcc_index"],
            ..Mapping::of(Vendor::Amd, None, Scaled(Base))
        },
        "gpu_umc_activity" => of(Field::MemoryActive, Scaled(Percent)),
        "gpu_total_vram" => of(Field::MemoryTotal, Scaled(Mebi)),
        // The first versions of AMD's exporter gave the total memory in millions of bytes.
        "gpu_total_memory" if is_certainly_amd => {
            Mapping { preference: 0, ..of(Field::MemoryTotal, Scaled(Mega)) }
        }
        "gpu_used_vram" => of(Field::MemoryUsed, Scaled(Mebi)),
        "gpu_free_vram" => of(Field::MemoryFree, Scaled(Mebi)),
        "gpu_edge_temperature" => of(Field::Temperature, NonZero(Whole)),
        // MI300 has no edge sensor, so the junction temperature serves for both, as it does in
        // the `amd` receiver.
        "gpu_junction_temperature" => Mapping {
            secondary: Some(Secondary::Temperature),
            ..of(Field::HotspotTemperature, NonZero(Whole))
        },
        "gpu_memory_temperature" => of(Field::MemoryTemperature, NonZero(Whole)),
        "gpu_power_usage" => Mapping { preference: 2, ..of(Field::Power, NonZero(Base)) },
        "gpu_average_package_power" => of(Field::Power, NonZero(Base)),
        "gpu_package_power" => Mapping { preference: 0, ..of(Field::Power, NonZero(Base)) },
        "gpu_energy_consumed" => of(Field::Energy, Unit::Micro),
        "gpu_ecc_correct_total" => of(Field::EccCorrectable, Scaled(Whole)),
        "gpu_ecc_uncorrect_total" => of(Field::EccUncorrectable, Scaled(Whole)),
        "pcie_replay_count" => of(Field::PcieReplays, Scaled(Whole)),
        "gpu_health" => Mapping {
            extra_labels: vec![("watch", "all".into())],
            ..of(Field::HealthStatus, Unit::HealthFlag)
        },
        "gpu_clock" => {
            let kind = series.label("clock_type").to_lowercase();
            let clocks = [("system", Field::SmClock), ("memory", Field::MemoryClock)];
            match clocks.into_iter().find(|(word, _)| kind.ends_with(word)) {
                Some((_, field)) => {
                    Mapping { consumed: &["clock_type", "clock_index"], ..of(field, NonZero(Mega)) }
                }
                None => Mapping::of(Vendor::Amd, None, Scaled(Base)),
            }
        }
        _ => Mapping::of(Vendor::Amd, None, Scaled(Base)),
    };
    (is_certainly_amd || known.field.is_some()).then_some(known)
}
