//! Recognises which field of the GPU catalogue a series measures, and on which device, in any dialect.

use gpupipe_gpu::catalogue::{Field, Scale};
use gpupipe_gpu::dcgm::{self, Meaning};
use gpupipe_model::store::SeriesView;
use gpupipe_processors::gpu_normalize::Reading;

use crate::label_roles;

/// What a GPU series measures, and on which device.
pub(crate) struct GpuMetric {
    pub field: Field,
    /// The card's identifier. Empty if no label names a card.
    pub card: String,
    /// The id of the MIG instance. Empty for a whole card.
    pub instance: String,
    scale: Scale,
    /// How `gpu_normalize` reads the series, if it comes from a vendor's exporter. Such a series may
    /// hold a driver's placeholder instead of a measurement.
    reading: Option<Reading>,
}

/// The catalogue field that a series measures under OpenTelemetry's semantic conventions.
fn otel_field(series: SeriesView<'_>) -> Option<Field> {
    Field::ALL.iter().copied().find(|field| {
        field.row().otel.is_some_and(|otel| {
            otel.name == series.metric.name
                && otel.attributes.iter().all(|&(key, value)| series.label(key) == value)
        })
    })
}

impl GpuMetric {
    /// Looks a series up in the GPU catalogue. `None` if the catalogue does not have its metric.
    pub(crate) fn of(series: SeriesView<'_>) -> Option<Self> {
        let name = series.metric.name.as_str();
        let (dcgm_field, scale) = match dcgm::meaning(name) {
            Some(Meaning::Field(field, scale)) => (Some(field), scale),
            _ => (None, Scale::Base),
        };
        // A DCGM series that a budget has folded is not parsed with `Reading`. It is a sum over
        // many cards, and may be far outside the range that `Reading` accepts for one card.
        let is_folded_dcgm = dcgm_field.is_some() && label_roles::is_folded(series);
        if !is_folded_dcgm && let Some(reading) = Reading::of(series) {
            return Some(Self {
                field: reading.field,
                card: reading.card.clone(),
                instance: reading.instance.clone(),
                scale,
                reading: Some(reading),
            });
        }
        let field = dcgm_field
            .or_else(|| Field::of_series(name, |key| series.label(key)))
            .or_else(|| otel_field(series))?;
        Some(Self {
            field,
            card: label_roles::card(series).into(),
            instance: series.first_label(&["gpu_instance", "GPU_I_ID"]).into(),
            scale,
            reading: None,
        })
    }

    /// Converts a sample to the field's base unit. `None` if the sample is a driver's placeholder.
    pub(crate) fn to_base_unit(&self, raw: f64) -> Option<f64> {
        match &self.reading {
            Some(reading) => reading.value(raw),
            None => Some(self.scale.to_base(raw)),
        }
    }

    /// The most that a sample loses by being cut to whole units such as MiB, in the base unit.
    pub(crate) fn precision(&self) -> f64 {
        if self.scale == Scale::Base { 0.0 } else { self.scale.to_base(1.0) }
    }

    /// Whether the field is a hardware reading, of which a device has just one, whoever holds it.
    pub(crate) fn is_hardware(&self) -> bool {
        self.field.row().dcgm.is_some()
    }
}
