//! What a series measures, and of what, in any dialect.

use gpupipe_gpu::catalogue::{Field, Scale};
use gpupipe_gpu::dcgm::{self, Meaning};
use gpupipe_model::store::SeriesView;
use gpupipe_processors::gpu_normalize::Reading;

/// The labels that name a machine, the most telling first.
const NODE_LABELS: [&str; 8] = [
    "node",
    "Hostname",
    "hostname",
    "HOSTNAME",
    "k8s.node.name",
    "host.name",
    "instance",
    "service.instance.id",
];
const CARD_LABELS: [&str; 6] = ["gpu_uuid", "UUID", "uuid", "GPU_UUID", "hw.id", "serial_number"];
const INSTANCE_LABELS: [&str; 4] = ["gpu_instance", "mig_profile", "GPU_I_ID", "GPU_I_PROFILE"];

/// The value of the first of `keys` that it has, or empty.
pub(super) fn first<'a>(series: SeriesView<'a>, keys: &[&str]) -> &'a str {
    keys.iter().map(|key| series.label(key)).find(|value| !value.is_empty()).unwrap_or_default()
}

/// Empty if it names none.
pub(super) fn node<'a>(series: SeriesView<'a>) -> &'a str {
    first(series, &NODE_LABELS)
}

/// Empty if it names none.
pub(super) fn card<'a>(series: SeriesView<'a>) -> &'a str {
    first(series, &CARD_LABELS)
}

pub(super) fn names_machine_or_card(label: &str) -> bool {
    NODE_LABELS.contains(&label) || CARD_LABELS.contains(&label)
}

pub(super) fn names_instance(label: &str) -> bool {
    INSTANCE_LABELS.contains(&label)
}

pub(super) fn names_holder(label: &str) -> bool {
    Reading::names_holder(label)
        || ["k8s.pod.", "k8s.container.", "k8s.namespace."].iter().any(|own| label.starts_with(own))
}

/// Whether a new pod, job or process makes a new series of it.
pub(super) fn follows_holder(series: SeriesView<'_>) -> bool {
    let is_brief = |key: &str| {
        key == "pid"
            || names_holder(key)
                && ["pod", "job"].iter().any(|word| key.contains(word))
                && !key.contains("namespace")
    };
    series.labels().any(|label| is_brief(label.key))
}

/// Whether a budget made it of several series.
pub(super) fn is_folded(series: SeriesView<'_>) -> bool {
    series.label("otel_metric_overflow") == "true"
}

/// A series of the catalogue.
pub(crate) struct Figure {
    pub field: Field,
    /// Empty if it names none.
    pub card: String,
    /// Its MIG instance, or empty.
    pub instance: String,
    scale: Scale,
    /// For an exporter's line, which may hold a blank.
    reading: Option<Reading>,
}

impl Figure {
    pub(crate) fn of(series: SeriesView<'_>) -> Option<Self> {
        let name = series.metric.name.as_str();
        let in_dcgm = match dcgm::meaning(name) {
            Some(Meaning::Figure(field, scale)) => Some((field, scale)),
            _ => None,
        };
        let scale = in_dcgm.map_or(Scale::Base, |(_, scale)| scale);
        // A folded sum may be far outside what one card can read.
        if let Some(reading) =
            Reading::of(series).filter(|_| in_dcgm.is_none() || !is_folded(series))
        {
            let (card, instance) = (reading.card.clone(), reading.instance.clone());
            return Some(Self {
                field: reading.field,
                card,
                instance,
                scale,
                reading: Some(reading),
            });
        }
        let in_otel = |field: &Field| {
            let has = |&(key, value): &(&str, &str)| series.label(key) == value;
            field.row().otel.is_some_and(|own| own.name == name && own.attributes.iter().all(has))
        };
        let field = in_dcgm
            .map(|(field, _)| field)
            .or_else(|| Field::of_series(name, |key| series.label(key)))
            .or_else(|| Field::ALL.iter().copied().find(in_otel))?;
        let instance = first(series, &["gpu_instance", "GPU_I_ID"]).into();
        Some(Self { field, card: card(series).into(), instance, scale, reading: None })
    }

    /// A value in the base unit. `None` for a driver's blank.
    pub(super) fn value(&self, raw: f64) -> Option<f64> {
        match &self.reading {
            Some(reading) => reading.value(raw),
            None => Some(self.scale.to_base(raw)),
        }
    }

    /// How much of a value its unit may have cut off.
    pub(super) fn precision(&self) -> f64 {
        if self.scale == Scale::Base { 0.0 } else { self.scale.to_base(1.0) }
    }

    /// Whether the hardware has just one such reading for a device, whoever holds it.
    pub(super) fn is_hardware(&self) -> bool {
        self.field.row().dcgm.is_some()
    }
}
