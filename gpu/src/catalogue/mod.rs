//! The portable schema: one row for each GPU metric, whatever its source. Units are base units.

mod details;
pub(crate) mod row;
mod rows;

pub use details::{DETAILS, Detail};
pub use row::{Dcgm, Fold, Otel, Row, Scale, Scope};
pub use rows::{Field, ROWS};

use crate::dcgm::{self, Meaning};

/// Finds a catalogue row by a metric's name in the portable schema, DCGM or OpenTelemetry. If
/// several rows share the name, the first is returned: they agree on the metric's type and on how
/// its series are combined.
pub fn row_of(name: &str) -> Option<&'static Row> {
    match dcgm::meaning(name) {
        Some(Meaning::Field(field, _)) => Some(field.row()),
        _ => ROWS.iter().find(|row| row.name == name || row.otel.is_some_and(|o| o.name == name)),
    }
}

/// The name prefixes of other exporters' health signals that have no row in the catalogue.
const FOREIGN_HEALTH_PREFIXES: [&str; 7] = [
    "DCGM_EXP_XID_",
    "DCGM_EXP_GPU_HEALTH_",
    "DCGM_FI_DEV_ECC_",
    "gpu_ecc_",
    "gpu_health",
    "hw_errors",
    "hw_status",
];

/// Whether the metric `name`, in any dialect, tells of failing hardware or a failing target.
pub fn is_health_signal(name: &str) -> bool {
    let unprefixed = name.strip_prefix("amd_").unwrap_or(name);
    name == "up"
        || row_of(name).is_some_and(|row| row.health)
        || FOREIGN_HEALTH_PREFIXES.iter().any(|prefix| unprefixed.starts_with(prefix))
}

/// Whether the metric `name` is 1 while all is well, and 0 when it is not.
pub fn is_up_signal(name: &str) -> bool {
    let rows = [Field::Up, Field::SourceUp, Field::ProfilingUp].map(|field| field.row().name);
    name == "up" || rows.contains(&name)
}

/// Whether this one value of the metric `name` says that something has failed.
pub fn is_alarm(name: &str, value: f64) -> bool {
    if is_up_signal(name) {
        return value == 0.0;
    }
    let faults = [Field::XidErrors, Field::LastXid, Field::RemapFailed, Field::HealthStatus];
    let is_fault =
        row_of(name).is_some_and(|row| faults.iter().any(|fault| fault.row().name == row.name));
    value > 0.0 && (is_fault || name.starts_with("DCGM_EXP_") && is_health_signal(name))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_rows_share_a_series_or_a_dcgm_field() {
        let series: HashSet<_> = ROWS.iter().map(|row| (row.name, row.label)).collect();
        assert_eq!(series.len(), ROWS.len());
        for &field in Field::ALL {
            let row = field.row();
            let label = |_: &str| row.label.unwrap_or_default().1;
            assert_eq!(Field::of_series(row.name, label), Some(field));
            for name in row.otel.iter().map(|otel| otel.name).chain([row.name]) {
                let kind = |row: &Row| (row.is_counter(), row.fold, row.health);
                assert_eq!(row_of(name).map(kind), Some(kind(row)), "{name}");
            }
            assert!(row.dcgm.is_none_or(|dcgm| Field::of_dcgm_id(dcgm.id) == Some(field)));
        }
    }

    #[test]
    fn health_signals_are_known_in_every_dialect() {
        for name in [
            "gpu_up",
            "gpu_row_remap_failed",
            "DCGM_FI_DEV_XID_ERRORS",
            "DCGM_FI_DEV_XID_ERROR",
            "dcgm_xid_errors",
            "DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL",
            "DCGM_FI_DEV_ECC_DBE_VOL_L2",
            "amd_gpu_ecc_uncorrect_total",
            "hw.errors",
            "hw.status",
            "hw_errors_total",
        ] {
            assert!(is_health_signal(name), "{name}");
        }
        assert!(!is_health_signal("DCGM_FI_DEV_GPU_TEMP") && !is_health_signal("hw.power"));
    }

    #[test]
    fn whole_numbers_survive_the_way_to_base_units_and_back() {
        use Scale::*;
        for scale in [Whole, Percent, Milli, Nano, Mega, Kibi, Mebi, ThousandKibi] {
            for value in (0..2000).chain([6_890_956, 5_000_000_000_123]).map(|n: u64| n as f64) {
                assert_eq!(scale.in_units(scale.to_base(value)), value, "{scale:?}");
            }
        }
        assert_eq!(Mebi.in_units(2_097_151.0), 1.0);
    }
}
