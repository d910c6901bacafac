//! The dialect of dcgm-exporter. The rows of a counters file say which metrics are emitted, and
//! under which names. Without such a file, the whole catalogue is emitted.

use std::time::Duration;

use gpupipe_gpu::catalogue::{DETAILS, Field, Scale};
use gpupipe_gpu::dcgm::{self, Computed, Counter, Meaning, OLD_POD_LABELS, PREFIX, Role};
use gpupipe_gpu::xid;
use gpupipe_model::store::SeriesView;
use gpupipe_model::{FamilyType, Labels, Metric};

use super::dcgm_labels::LabelStyle;
use super::dialect::Dialect;
use super::events::EventFormat;
use super::series::{Conversion, Input, OutputSpec};

/// The values of the `link_status` label, indexed by DCGM's `dcgmNvLinkGpuP2PStatus_t`.
const PEER_STATUSES: [&str; 6] = [
    "OK",
    "ChipsetNotSupported",
    "GPUNotSupported",
    "TopologyNotSupported",
    "DisabledByRegKey",
    "NotSupported",
];

/// The rows that are used when there is no counters file: the whole catalogue, and the driver version,
/// which is the only label in dcgm-exporter's default file. `has_new_names` selects the names of 4.9.
pub(super) fn default_counters(has_new_names: bool) -> Vec<Counter> {
    let field_counter = |&field: &Field| {
        let row = field.row();
        let dcgm = row.dcgm?;
        let (name, scale) = if has_new_names { dcgm.new } else { dcgm.classic };
        let unit = match scale {
            Scale::Base | Scale::Whole => "",
            Scale::Percent => " In %.",
            Scale::Milli => " In mJ.",
            Scale::Nano => " In ns.",
            Scale::Mega => " In MHz.",
            Scale::Kibi => " In KiB a second.",
            Scale::Mebi => " In MiB.",
            Scale::ThousandKibi => " In thousands of KiB a second.",
        };
        Some(Counter {
            name: format!("{PREFIX}{name}"),
            meaning: Meaning::Field(field, scale),
            role: Role::Metric(row.family()),
            help: format!("{}{unit}", row.help),
        })
    };
    let computed = Computed::ALL.map(|(computed, name, help)| {
        let family = if name.ends_with("_TOTAL") { FamilyType::Counter } else { FamilyType::Gauge };
        Counter {
            name: name.into(),
            meaning: Meaning::Computed(computed),
            role: Role::Metric(family),
            help: help.into(),
        }
    });
    let driver = DETAILS.iter().filter(|detail| detail.label == "driver_version").map(|detail| {
        let name = format!(
            "{PREFIX}{}",
            if has_new_names { detail.dcgm_new } else { detail.dcgm_classic }
        );
        Counter { name, meaning: Meaning::Detail(detail), role: Role::Label, help: String::new() }
    });
    Field::ALL.iter().filter_map(field_counter).chain(computed).chain(driver).collect()
}

/// The `dcgm` and `dcgm-4.9` dialects.
pub(super) struct Dcgm {
    /// The rows of the counters file.
    pub rows: Vec<Counter>,
    pub style: LabelStyle,
    pub xid_window: Duration,
    pub clock_events_window: Duration,
}

impl Dcgm {
    /// The output metric for a value that dcgm-exporter computes itself instead of reading it from
    /// DCGM. `None` if no row of the counters file asks for that value.
    fn metric(&self, computed: Computed) -> Option<Metric> {
        self.rows.iter().find(|row| row.meaning == Meaning::Computed(computed))?.metric()
    }
}

impl Dialect for Dcgm {
    fn covers(&self, name: &str, field: Option<Field>) -> bool {
        match field {
            Some(field) => {
                field.row().dcgm.is_some()
                    || Computed::ALL.iter().any(|(computed, ..)| computed.source() == field)
            }
            None => dcgm::meaning(name).is_some(),
        }
    }

    fn details(&self, info: SeriesView<'_>) -> Labels {
        let is_nvidia = ["", "nvidia"].contains(&info.label("vendor"));
        let device = if is_nvidia { format!("nvidia{}", info.label("gpu")) } else { String::new() };
        let listed =
            self.rows.iter().filter(|row| row.role == Role::Label).map(|row| match row.meaning {
                Meaning::Detail(detail) => (row.name.as_str(), info.label(detail.label)),
                _ => (row.name.as_str(), info.label(&row.name)),
            });
        Labels::from_pairs(
            [("pci_bus_id", info.label("pci_bus_id")), ("device", &device)]
                .into_iter()
                .chain(listed),
        )
    }

    fn holder_label<'a>(&self, key: &'a str) -> &'a str {
        if !self.style.has_old_names {
            return key;
        }
        OLD_POD_LABELS.iter().find(|(new, _)| *new == key).map_or(key, |(_, old)| old)
    }

    fn outputs(&self, input: Input<'_>, value: Option<f64>) -> Vec<OutputSpec> {
        let label = |key| input.series.label(key);
        let labels =
            |consumed: &[&str], added: &[(&str, &str)]| self.style.labels(input, consumed, added);
        let Some(field) = input.field else {
            // A DCGM field that the catalogue lacks keeps its name and its unit.
            let metric = input.series.metric.clone();
            let labels = labels(&[], &[]);
            return vec![OutputSpec {
                metric,
                labels,
                origin: None,
                conversion: Conversion::UNCHANGED,
            }];
        };
        let code = value.unwrap_or_default() as u32;
        let output = |row: &Counter| {
            let (labels, conversion) = match row.meaning {
                Meaning::Field(Field::LastXid, _) if field == Field::LastXid => {
                    let added = [
                        ("err_code", &*code.to_string()),
                        ("err_msg", xid::describe(code).meaning),
                    ];
                    (labels(&[], &added), Conversion::UNCHANGED)
                }
                Meaning::Field(listed, scale) if listed == field => {
                    (labels(&[], &[]), Conversion::Scale(scale))
                }
                Meaning::Computed(computed) if computed.source() != field => return None,
                Meaning::Computed(Computed::XidTotal) => (labels(&[], &[]), Conversion::UNCHANGED),
                Meaning::Computed(Computed::Health) => {
                    let error = if label("error").is_empty() { "ok" } else { label("error") };
                    let error = format!("DCGM_FR_{}", error.to_uppercase());
                    let added = [
                        ("health_watch", &*label("watch").to_uppercase()),
                        ("health_error_code", &error),
                    ];
                    (labels(&["watch", "error"], &added), Conversion::Multiply(10.0))
                }
                Meaning::Computed(Computed::PeerStatus) => {
                    let status = PEER_STATUSES.get(code as usize).unwrap_or(&"Unknown");
                    (labels(&[], &[("link_status", status)]), Conversion::UNCHANGED)
                }
                _ => return None,
            };
            Some(OutputSpec { metric: row.metric()?, labels, origin: None, conversion })
        };
        self.rows.iter().filter_map(output).collect()
    }

    fn event_format(&self, field: Field) -> Option<EventFormat> {
        let (window, count, total) = match field {
            Field::XidErrors => (self.xid_window, self.metric(Computed::XidCount), None),
            Field::ThrottleReasons => (
                self.clock_events_window,
                self.metric(Computed::ClockEventCount),
                self.metric(Computed::ClockEventTotal),
            ),
            _ => return None,
        };
        if count.is_none() && total.is_none() {
            return None;
        }
        Some(EventFormat { style: self.style, window, window_metric: count, total_metric: total })
    }
}
