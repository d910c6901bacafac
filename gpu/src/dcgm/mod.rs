//! DCGM's and dcgm-exporter's names, of every generation, and what each means.

mod counters;

use std::collections::HashMap;
use std::sync::LazyLock;

pub use counters::{Counter, Counters, CountersError, Role};

pub use crate::catalogue::row::is_profiling;
use serde::{Deserialize, Serialize};

use crate::catalogue::{DETAILS, Detail, Field, Scale};

/// The prefix of every DCGM field's name.
pub const PREFIX: &str = "DCGM_FI_";

/// A pod's labels, and dcgm-exporter 1.x's names for them.
pub const OLD_POD_LABELS: [(&str, &str); 3] =
    [("namespace", "pod_namespace"), ("pod", "pod_name"), ("container", "container_name")];

/// An alias that hides the reference from serde's derive, which would borrow it from the input.
type StaticDetail = &'static Detail;

/// What a DCGM or dcgm-exporter metric name refers to.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Meaning {
    /// The name refers to this row of the catalogue, and its values are in this unit.
    Field(Field, Scale),
    /// A label of `gpu_info`.
    Detail(StaticDetail),
    /// A field that the catalogue lacks, by id. It passes through under the name that was used.
    Other(u16),
    /// A series that dcgm-exporter computes from other fields.
    Computed(Computed),
}

/// The series that dcgm-exporter computes itself, whose names start with `DCGM_EXP_`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[allow(missing_docs)]
pub enum Computed {
    XidCount,
    XidTotal,
    ClockEventCount,
    ClockEventTotal,
    Health,
    PeerStatus,
}

impl Computed {
    /// Every computed series, with its name and help text.
    #[rustfmt::skip]
    pub const ALL: [(Self, &str, &str); 6] = [
        (Self::XidCount, "DCGM_EXP_XID_ERRORS_COUNT", "XID errors in the window, by code."),
        (Self::XidTotal, "DCGM_EXP_XID_ERRORS_TOTAL", "XID errors since gpupipe started, by code."),
        (Self::ClockEventCount, "DCGM_EXP_CLOCK_EVENTS_COUNT", "Readings in the window that had this clock event."),
        (Self::ClockEventTotal, "DCGM_EXP_CLOCK_EVENTS_TOTAL", "Times that this clock event began."),
        (Self::Health, "DCGM_EXP_GPU_HEALTH_STATUS", "The result of a health watch: 0 pass, 10 warning, 20 failure."),
        (Self::PeerStatus, "DCGM_EXP_P2P_STATUS", "0 if the GPU can reach this peer over NVLink."),
    ];

    /// The catalogue field that this series is computed from.
    pub fn source(self) -> Field {
        match self {
            Self::XidCount | Self::XidTotal => Field::XidErrors,
            Self::ClockEventCount | Self::ClockEventTotal => Field::ThrottleReasons,
            Self::Health => Field::HealthStatus,
            Self::PeerStatus => Field::PeerStatus,
        }
    }
}

impl Meaning {
    /// The DCGM field id. `None` for a series that dcgm-exporter computes.
    pub fn id(self) -> Option<u16> {
        match self {
            Self::Field(field, _) => field.row().dcgm.map(|dcgm| dcgm.id),
            Self::Detail(detail) => Some(detail.dcgm_id),
            Self::Other(id) => Some(id),
            Self::Computed(_) => None,
        }
    }

    fn of_id(id: u16) -> Self {
        if let Some(field) = Field::of_dcgm_id(id)
            && let Some(dcgm) = field.row().dcgm
        {
            return Self::Field(field, dcgm.classic.1);
        }
        match DETAILS.iter().find(|detail| detail.dcgm_id == id) {
            Some(detail) => Self::Detail(detail),
            None => Self::Other(id),
        }
    }
}

/// The first of four consecutive "blank" values that DCGM gives in place of a reading in a 32-bit
/// field.
pub const BLANK_32: i64 = 0x7fff_fff0;
/// The first of DCGM's four blank values for a 64-bit field.
pub const BLANK_64: i64 = 0x7fff_ffff_ffff_fff0;
/// The first of DCGM's four blank values for a floating-point field.
pub const BLANK_DOUBLE: f64 = (1u64 << 47) as f64;

/// Whether a value of unknown type is one of DCGM's blanks, which stand for a missing reading. Real
/// counters grow past the 32-bit and floating-point blanks, so those must match exactly.
pub fn is_blank(value: f64) -> bool {
    let is_one_of = |first: f64| (first..first + 4.0).contains(&value);
    value >= BLANK_64 as f64 || is_one_of(BLANK_32 as f64) || is_one_of(BLANK_DOUBLE)
}

/// The meaning of every DCGM field, by its name without [`PREFIX`].
static FIELDS: LazyLock<HashMap<&str, Meaning>> = LazyLock::new(|| {
    let mut fields = HashMap::new();
    for line in include_str!("fields.txt").lines() {
        let mut words = line.split(' ');
        if let Some(Ok(id)) = words.next().map(str::parse) {
            let meaning = Meaning::of_id(id);
            fields.extend(words.map(|name| (name, meaning)));
        }
    }
    // Where the catalogue and the list of DCGM's fields give a name different units, the catalogue
    // wins. For example, DCGM 4.6 gave `DEV_GPU_UTIL_RATIO` in percent, but no exporter's counters
    // file used the name for a percentage.
    for &field in Field::ALL {
        if let Some(dcgm) = field.row().dcgm {
            let (name, scale) = dcgm.new;
            fields.insert(name, Meaning::Field(field, scale));
        }
    }
    fields
});

/// Whether `name` is from dcgm-exporter 1.x, whose names do not have [`PREFIX`].
fn is_legacy(name: &str) -> bool {
    name.starts_with("dcgm_")
}

/// Looks up a DCGM or dcgm-exporter metric name. `None` if no version has that name.
pub fn meaning(name: &str) -> Option<Meaning> {
    if is_legacy(name) {
        return FIELDS.get(name).copied();
    }
    if let Some(key) = name.strip_prefix(PREFIX)
        && !is_legacy(key)
    {
        return FIELDS.get(key).copied();
    }
    let (computed, ..) = Computed::ALL.iter().find(|(_, known, _)| *known == name)?;
    Some(Meaning::Computed(*computed))
}

/// Names that published guides give and DCGM does not have, with what was meant.
const MISPRINTS: [(&str, &str); 6] = [
    ("DEV_SM_UTIL", "`DCGM_FI_PROF_SM_ACTIVE`, from 0 to 1"),
    (
        "DEV_MEMORY_UTIL",
        "`DCGM_FI_DEV_MEM_COPY_UTIL` (time busy) or `DCGM_FI_DEV_FB_USED_PERCENT` (share filled)",
    ),
    ("DEV_MEMORY_CLOCK", "`DCGM_FI_DEV_MEM_CLOCK`"),
    ("DEV_TEMPERATURE", "`DCGM_FI_DEV_GPU_TEMP`"),
    ("DEV_NVLINK_RX", "`DCGM_FI_PROF_NVLINK_RX_BYTES`, in bytes a second"),
    ("DEV_NVLINK_TX", "`DCGM_FI_PROF_NVLINK_TX_BYTES`, in bytes a second"),
];

/// A "did you mean" hint with the real DCGM name that is nearest to `wrong`.
fn suggest(wrong: &str) -> String {
    let upper: String = wrong.chars().take(80).collect::<String>().to_uppercase();
    let bare = upper.strip_prefix(PREFIX).unwrap_or(&upper);
    if let Some((_, meant)) = MISPRINTS.iter().find(|(misprint, _)| *misprint == bare) {
        return format!("did you mean {meant}?");
    }
    let whole =
        |key: &&str| if is_legacy(key) { key.to_string() } else { format!("{PREFIX}{key}") };
    let names = FIELDS.keys().map(whole).chain(Computed::ALL.map(|(_, name, _)| name.into()));
    let distance = |name: &String| {
        let is_other_generation = is_legacy(name) != is_legacy(wrong);
        let name = name.to_uppercase();
        let edits = strsim::osa_distance(bare, name.strip_prefix(PREFIX).unwrap_or(&name));
        (edits, is_other_generation)
    };
    let nearest = names.min_by_key(|name| (distance(name), name.clone()));
    format!("did you mean `{}`?", nearest.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_catalogue_agrees_with_the_list_of_ids() {
        let named = |name: &str| meaning(&format!("{PREFIX}{name}"));
        for &field in Field::ALL {
            for (name, scale) in field.row().dcgm.iter().flat_map(|dcgm| [dcgm.classic, dcgm.new]) {
                assert_eq!(named(name), Some(Meaning::Field(field, scale)), "{name}");
            }
        }
        for detail in DETAILS {
            assert_eq!(named(detail.dcgm_classic), Some(Meaning::Detail(detail)));
            assert_eq!(named(detail.dcgm_new), Some(Meaning::Detail(detail)));
        }
    }

    #[test]
    fn a_name_brings_its_own_unit() {
        for (name, field, scale) in [
            ("dcgm_gpu_utilization", Field::KernelActive, Scale::Percent),
            ("DCGM_FI_DEV_GPU_UTIL_RATIO", Field::KernelActive, Scale::Base),
            ("DCGM_FI_DEV_NVLINK_THROUGHPUT_TOTAL", Field::Link, Scale::ThousandKibi),
        ] {
            assert_eq!(meaning(name), Some(Meaning::Field(field, scale)));
        }
        assert_eq!(meaning("DCGM_FI_DEV_PCIE_LINK_GEN"), Some(Meaning::Other(237)));
        assert_eq!(meaning("DEV_GPU_TEMP"), None);
    }
}
