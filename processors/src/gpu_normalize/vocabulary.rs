//! What the exporters' metric names mean.

use gpupipe_gpu::cards::{Unplaced, usable_uuid};
use gpupipe_gpu::catalogue::{Field, Scale};
use gpupipe_gpu::dcgm::{self, Computed, Meaning};
use gpupipe_model::store::SeriesView;

use super::xids::Witness;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Vendor {
    Nvidia,
    Amd,
}

/// How a line's value becomes a figure's.
#[derive(Clone, Copy, Debug)]
pub(super) enum Unit {
    Scaled(Scale),
    /// The same, of a sensor that reads 0 where there is none.
    NonZero(Scale),
    Micro,
    /// DCGM's 0, 10 and 20.
    HealthResult,
    /// AMD's 1 for healthy, and 0 for not.
    HealthFlag,
}

impl Unit {
    /// `None` for what a driver gives in place of a reading, and for what cannot be one.
    pub(super) fn read(self, raw: f64, field: Option<Field>, vendor: Vendor) -> Option<f64> {
        let is_blank = match vendor {
            Vendor::Nvidia => dcgm::is_blank(raw),
            // All ones, in 32 or 64 bits, or in 16 where the table has no more.
            Vendor::Amd => {
                raw == f64::from(u32::MAX)
                    || raw >= u64::MAX as f64
                    || raw == f64::from(u16::MAX) && matches!(self, Self::NonZero(_))
            }
        };
        let value = match self {
            _ if is_blank => return None,
            Self::NonZero(_) if raw == 0.0 => return None,
            Self::Scaled(scale) | Self::NonZero(scale) => scale.to_base(raw),
            Self::Micro => raw / 1e6,
            Self::HealthResult => raw / 10.0,
            Self::HealthFlag => 2.0 - 2.0 * raw,
        };
        field.map_or(Some(value), |field| field.row().accept(value))
    }
}

/// How a line contributes to a second figure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Secondary {
    /// A hotspot temperature stands in for the card's temperature, if no line gives that.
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

    /// The figure's value, from the line's.
    pub(super) fn read(self, value: f64) -> Option<f64> {
        match self {
            Self::Temperature => Some(value),
            Self::DieActivity => self.field().row().accept(Scale::Percent.to_base(value)),
        }
    }
}

/// One line's place in the portable schema.
#[derive(Clone, Debug)]
pub(super) struct Sense {
    pub vendor: Vendor,
    /// `None` for a metric that the catalogue lacks, which keeps its name.
    pub field: Option<Field>,
    /// A second figure that it gives.
    pub secondary: Option<Secondary>,
    pub unit: Unit,
    /// Of the lines that give one figure, the highest counts.
    pub preference: u8,
    /// Labels of the figure, beyond the device's.
    pub tags: Vec<(&'static str, String)>,
    /// The line's labels that those replace, or that say nothing more.
    pub consumed: &'static [&'static str],
    /// What it says about XIDs.
    pub xids: Option<Witness>,
}

impl Sense {
    fn of(vendor: Vendor, field: Option<Field>, unit: Unit) -> Self {
        Self {
            vendor,
            field,
            secondary: None,
            unit,
            preference: 1,
            tags: Vec::new(),
            consumed: &[],
            xids: None,
        }
    }
}

fn has_any(series: SeriesView<'_>, keys: &[&str]) -> bool {
    keys.iter().any(|key| !series.label(key).is_empty())
}

fn has_dcgm_name(series: SeriesView<'_>) -> bool {
    series.metric.name.starts_with("DCGM_") || series.metric.name.starts_with("dcgm_")
}

/// `None` for a series that is not a GPU exporter's, or that names no card.
pub(super) fn sense(series: SeriesView<'_>) -> Option<Sense> {
    let has = |keys: &[&str]| has_any(series, keys);
    if !has_dcgm_name(series) {
        let is_certain = has(&["GPU_UUID", "SERIAL_NUMBER"])
            || has(&["gpu_id"]) && has(&["serial_number", "card_model", "gpu_partition_id"]);
        return if is_certain || has(&["gpu_id"]) { amd(series, is_certain) } else { None };
    }
    let names_card = has(&["UUID", "uuid", "gpu", "device", "pci_bus_id"]);
    if has(&["nvswitch"]) || !names_card && usable_uuid(series).is_none() {
        return None;
    }
    let mut sense = nvidia(series);
    if has(&["nvlink"]) {
        // One link's figure is not its card's, so it keeps its name.
        sense = Sense::of(Vendor::Nvidia, None, Unit::Scaled(Scale::Base));
        sense.tags = vec![("nvlink", series.label("nvlink").into())];
        sense.consumed = &["nvlink"];
    }
    // A field that the catalogue lacks keeps its name here and in the `dcgm` receiver, so only its
    // labels show whether it has been through either.
    let is_portable = sense.field.is_none()
        && has(&["gpu_uuid"])
        && has(&["node", "model"])
        && !has(&["UUID", "uuid", "modelName", "model_name"]);
    (!is_portable).then_some(sense)
}

/// Why a series for which [`sense`] gives nothing cannot be placed, if it is a figure of some GPU.
pub(super) fn unplaced(series: SeriesView<'_>) -> Option<Unplaced> {
    let is_figure = if has_dcgm_name(series) {
        !has_any(series, &["nvswitch", "nvlink", "cpu"]) && nvidia(series).field.is_some()
    } else {
        // The portable schema shares some of AMD's names, so only the activity is a sure sign.
        series.metric.name.ends_with("gpu_gfx_activity")
    };
    is_figure.then_some(Unplaced::NoCardLabel)
}

fn nvidia(series: SeriesView<'_>) -> Sense {
    let (name, label) = (series.metric.name.as_str(), |key| series.label(key));
    // OpenMetrics and the Collector add this to a counter's name.
    let meaning = dcgm::meaning(name).or_else(|| dcgm::meaning(name.strip_suffix("_total")?));
    let of = |field, unit| Sense::of(Vendor::Nvidia, field, unit);
    let same = Unit::Scaled(Scale::Base);
    match meaning {
        Some(Meaning::Figure(Field::LastXid, _)) => Sense {
            consumed: &["err_code", "err_msg"],
            xids: Some(Witness::LastCode),
            ..of(Some(Field::LastXid), Unit::NonZero(Scale::Whole))
        },
        Some(Meaning::Figure(field, scale)) => of(Some(field), Unit::Scaled(scale)),
        Some(Meaning::Computed(Computed::Health)) => {
            let error = label("health_error_code").trim_start_matches("DCGM_FR_").to_lowercase();
            let error = if error == "ok" { String::new() } else { error };
            Sense {
                tags: vec![("watch", label("health_watch").to_lowercase()), ("error", error)],
                consumed: &[
                    "health_watch",
                    "health_error_code",
                    "health_error_category",
                    "health_error_severity",
                ],
                ..of(Some(Field::HealthStatus), Unit::HealthResult)
            }
        }
        Some(Meaning::Computed(Computed::PeerStatus)) => Sense {
            tags: vec![("peer_gpu", label("peer_gpu").into())],
            consumed: &["peer_gpu", "link_status"],
            ..of(Some(Field::PeerStatus), same)
        },
        Some(Meaning::Computed(computed @ (Computed::XidTotal | Computed::XidCount))) => {
            let witness =
                if computed == Computed::XidTotal { Witness::Total } else { Witness::Window };
            const OWN: [&str; 3] = ["xid", "severity", "window_size_in_ms"];
            Sense {
                tags: OWN.map(|key| (key, label(key).into())).into(),
                consumed: &OWN,
                xids: label("xid").parse().ok().map(witness),
                ..of(None, same)
            }
        }
        _ => of(None, same),
    }
}

/// Its names may have a prefix of the operator's choice.
fn amd(series: SeriesView<'_>, is_certain: bool) -> Option<Sense> {
    use Scale::{Base, Mebi, Mega, Percent, Whole};
    use Unit::{NonZero, Scaled};
    let name = series.metric.name.as_str();
    let start = name.find("pcie_").or_else(|| name.rfind("gpu_"))?;
    let of = |field, unit| Sense::of(Vendor::Amd, Some(field), unit);
    let known = match &name[start..] {
        "gpu_gfx_activity" => of(Field::KernelActive, Scaled(Percent)),
        "gpu_usage" if is_certain => {
            Sense { preference: 0, ..of(Field::KernelActive, Scaled(Percent)) }
        }
        "gpu_gfx_busy_instantaneous" => Sense {
            secondary: Some(Secondary::DieActivity),
            tags: vec![("xcc_index", series.label("xcc_index").into())],
            consumed: &["xcc_index"],
            ..Sense::of(Vendor::Amd, None, Scaled(Base))
        },
        "gpu_umc_activity" => of(Field::MemoryActive, Scaled(Percent)),
        "gpu_total_vram" => of(Field::MemoryTotal, Scaled(Mebi)),
        // Its first versions counted in millions.
        "gpu_total_memory" if is_certain => {
            Sense { preference: 0, ..of(Field::MemoryTotal, Scaled(Mega)) }
        }
        "gpu_used_vram" => of(Field::MemoryUsed, Scaled(Mebi)),
        "gpu_free_vram" => of(Field::MemoryFree, Scaled(Mebi)),
        "gpu_edge_temperature" => of(Field::Temperature, NonZero(Whole)),
        // As in the `amd` receiver: MI300 has no edge sensor.
        "gpu_junction_temperature" => Sense {
            secondary: Some(Secondary::Temperature),
            ..of(Field::HotspotTemperature, NonZero(Whole))
        },
        "gpu_memory_temperature" => of(Field::MemoryTemperature, NonZero(Whole)),
        "gpu_power_usage" => Sense { preference: 2, ..of(Field::Power, NonZero(Base)) },
        "gpu_average_package_power" => of(Field::Power, NonZero(Base)),
        "gpu_package_power" => Sense { preference: 0, ..of(Field::Power, NonZero(Base)) },
        "gpu_energy_consumed" => of(Field::Energy, Unit::Micro),
        "gpu_ecc_correct_total" => of(Field::EccCorrectable, Scaled(Whole)),
        "gpu_ecc_uncorrect_total" => of(Field::EccUncorrectable, Scaled(Whole)),
        "pcie_replay_count" => of(Field::PcieReplays, Scaled(Whole)),
        "gpu_health" => Sense {
            tags: vec![("watch", "all".into())],
            ..of(Field::HealthStatus, Unit::HealthFlag)
        },
        "gpu_clock" => {
            let kind = series.label("clock_type").to_lowercase();
            let clocks = [("system", Field::SmClock), ("memory", Field::MemoryClock)];
            match clocks.into_iter().find(|(word, _)| kind.ends_with(word)) {
                Some((_, field)) => {
                    Sense { consumed: &["clock_type", "clock_index"], ..of(field, NonZero(Mega)) }
                }
                None => Sense::of(Vendor::Amd, None, Scaled(Base)),
            }
        }
        _ => Sense::of(Vendor::Amd, None, Scaled(Base)),
    };
    (is_certain || known.field.is_some()).then_some(known)
}
