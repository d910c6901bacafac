//! dcgm-exporter's names and labels. A counters file, given or made up, says what goes out.

use std::time::Duration;

use gpupipe_gpu::catalogue::{DETAILS, Field, Scale};
use gpupipe_gpu::dcgm::{self, Computed, Counter, Meaning, OLD_POD_LABELS, PREFIX, Role};
use gpupipe_gpu::xid;
use gpupipe_model::store::SeriesView;
use gpupipe_model::{FamilyType, Labels, Metric};

use super::events::Events;
use super::{Convert, Dialect, Input, Target};

/// By `dcgmNvLinkGpuP2PStatus_t`.
const PEER_STATUSES: [&str; 6] = [
    "OK",
    "ChipsetNotSupported",
    "GPUNotSupported",
    "TopologyNotSupported",
    "DisabledByRegKey",
    "NotSupported",
];

/// How a device's labels are written.
#[derive(Clone, Copy)]
pub(super) struct Style {
    pub uuid: &'static str,
    pub host: Option<&'static str>,
    pub hyphens: bool,
}

impl Style {
    pub(super) fn labels(
        self,
        input: Input<'_>,
        consumed: &[&str],
        more: &[(&str, &str)],
    ) -> Labels {
        let label = |key| input.series.label(key);
        let words: Vec<_> = label("model").split_whitespace().collect();
        let model = if self.hyphens { words.join("-") } else { label("model").into() };
        let mut own = vec![
            ("gpu", label("gpu")),
            (self.uuid, label("gpu_uuid")),
            ("pci_bus_id", label("pci_bus_id")),
            ("modelName", &model),
            ("GPU_I_PROFILE", label("mig_profile")),
            ("GPU_I_ID", label("gpu_instance")),
        ];
        own.extend(self.host.map(|key| (key, label("node"))));
        input.labels(consumed, &[&own, more].concat())
    }
}

/// A counters file with the whole catalogue, and the one label that dcgm-exporter's own has.
pub(super) fn every_row(is_new: bool) -> Vec<Counter> {
    let figure = |&field: &Field| {
        let (row, dcgm) = (field.row(), field.row().dcgm?);
        let (name, scale) = if is_new { dcgm.new } else { dcgm.classic };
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
        let (meaning, role) = (Meaning::Figure(field, scale), Role::Metric(row.family()));
        Some(Counter {
            name: format!("{PREFIX}{name}"),
            meaning,
            role,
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
        let name =
            format!("{PREFIX}{}", if is_new { detail.dcgm_new } else { detail.dcgm_classic });
        Counter { name, meaning: Meaning::Detail(detail), role: Role::Label, help: String::new() }
    });
    Field::ALL.iter().filter_map(figure).chain(computed).chain(driver).collect()
}

pub(super) struct Dcgm {
    pub rows: Vec<Counter>,
    pub style: Style,
    pub xid_window: Duration,
    pub clock_events_window: Duration,
}

impl Dcgm {
    fn metric(&self, computed: Computed) -> Option<Metric> {
        self.rows.iter().find(|row| row.meaning == Meaning::Computed(computed))?.metric()
    }
}

impl Dialect for Dcgm {
    fn covers(&self, name: &str, field: Option<Field>) -> bool {
        match field {
            Some(field) => {
                field.row().dcgm.is_some()
                    || Computed::ALL.iter().any(|(c, ..)| c.source() == field)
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

    fn owner_label<'a>(&self, key: &'a str) -> &'a str {
        let old = OLD_POD_LABELS.iter().find(|(new, _)| *new == key && self.style.uuid == "uuid");
        old.map_or(key, |(_, old)| old)
    }

    fn targets(&self, input: Input<'_>, value: Option<f64>) -> Vec<Target> {
        let label = |key| input.series.label(key);
        let labels =
            |consumed: &[&str], more: &[(&str, &str)]| self.style.labels(input, consumed, more);
        let unchanged = Convert::Scale(Scale::Base);
        let Some(field) = input.field else {
            let (metric, labels) = (input.series.metric.clone(), labels(&[], &[]));
            return vec![Target { metric, labels, origin: None, convert: unchanged }];
        };
        let code = value.unwrap_or_default() as u32;
        let target = |row: &Counter| {
            let (labels, convert) = match row.meaning {
                Meaning::Figure(Field::LastXid, _) if field == Field::LastXid => {
                    let more = [
                        ("err_code", &*code.to_string()),
                        ("err_msg", xid::describe(code).meaning),
                    ];
                    (labels(&[], &more), unchanged)
                }
                Meaning::Figure(own, scale) if own == field => {
                    (labels(&[], &[]), Convert::Scale(scale))
                }
                Meaning::Computed(computed) if computed.source() != field => return None,
                Meaning::Computed(Computed::XidTotal) => (labels(&[], &[]), unchanged),
                Meaning::Computed(Computed::Health) => {
                    let error =
                        Some(label("error")).filter(|error| !error.is_empty()).unwrap_or("ok");
                    let error = format!("DCGM_FR_{}", error.to_uppercase());
                    let more = [
                        ("health_watch", &*label("watch").to_uppercase()),
                        ("health_error_code", &error),
                    ];
                    (labels(&["watch", "error"], &more), Convert::Times(10.0))
                }
                Meaning::Computed(Computed::PeerStatus) => {
                    let status = PEER_STATUSES.get(code as usize).unwrap_or(&"Unknown");
                    (labels(&[], &[("link_status", status)]), unchanged)
                }
                _ => return None,
            };
            Some(Target { metric: row.metric()?, labels, origin: None, convert })
        };
        self.rows.iter().filter_map(target).collect()
    }

    fn events(&self, field: Field) -> Option<Events> {
        let (window, count, total) = match field {
            Field::XidErrors => (self.xid_window, self.metric(Computed::XidCount), None),
            Field::ThrottleReasons => (
                self.clock_events_window,
                self.metric(Computed::ClockEventCount),
                self.metric(Computed::ClockEventTotal),
            ),
            _ => return None,
        };
        (count.is_some() || total.is_some())
            .then(|| Events::new(field, self.style, window, count, total))
    }
}
