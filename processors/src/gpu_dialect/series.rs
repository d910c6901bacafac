//! The input series that a dialect is given, and the output series that the dialect makes of it.

use gpupipe_gpu::catalogue::{Field, Scale};
use gpupipe_gpu::holder::DEVICE_LABELS;
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesView, Store};
use gpupipe_model::{Attribute, Labels, Metric, Origin};
use serde::{Deserialize, Serialize};

/// A portable GPU series, together with what is known about its card.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub series: SeriesView<'a>,
    /// The catalogue's field. `None` for a metric that the catalogue lacks.
    pub field: Option<Field>,
    /// The labels that the dialect took from the card's `gpu_info`.
    pub details: &'a Labels,
}

impl Input<'_> {
    /// Builds the labels of an output series: the input's point attributes without the device labels
    /// and the `consumed` labels, then the `added` labels that have a value, then the card's details.
    pub(super) fn output_labels(&self, consumed: &[&str], added: &[(&str, &str)]) -> Labels {
        // A label such as `reason="thermal"` only says which field of the catalogue a series is. It
        // is dropped, because the output's name says the same.
        let field_label = self.field.and_then(|field| field.row().label).map(|(key, _)| key);
        let is_device = |key| DEVICE_LABELS.contains(&key) || key == "pci_bus_id";
        let is_kept = |key| !is_device(key) && !consumed.contains(&key) && Some(key) != field_label;
        let kept = self.series.attrs.iter().filter(|label| is_kept(label.key));
        let added = added.iter().filter(|(_, value)| !value.is_empty());
        kept.map(Attribute::from)
            .chain(added.map(|&(key, value)| Attribute::text(key, value)))
            .chain(self.details.iter().map(Attribute::from))
            .collect()
    }
}

/// How the value of an input series becomes the value of an output series.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) enum Conversion {
    /// The value is converted from the portable schema's base unit to this unit.
    Scale(Scale),
    /// The value is multiplied by this factor.
    Multiply(f64),
    /// The value is subtracted from 1.
    Complement,
}

impl Conversion {
    pub(super) const UNCHANGED: Self = Self::Scale(Scale::Base);

    #[inline]
    pub(super) fn apply(self, value: f64) -> f64 {
        match self {
            Self::Scale(scale) => scale.in_units(value),
            Self::Multiply(factor) => value * factor,
            Self::Complement => 1.0 - value,
        }
    }
}

/// The description of an output series that is not in the store yet.
#[derive(Clone)]
pub(super) struct OutputSpec {
    pub metric: Metric,
    pub labels: Labels,
    /// The output's resource and scope. `None` keeps those of the input series.
    pub origin: Option<Origin>,
    pub conversion: Conversion,
}

/// An output series in the store, and how its values are made from the input's values.
#[derive(Deserialize, Serialize)]
pub(super) struct Output {
    pub series: SeriesId,
    pub conversion: Conversion,
}

impl OutputSpec {
    /// Finds or adds the output series in the store.
    pub(super) fn intern(self, input: SeriesKey, store: &mut Store) -> Output {
        let key = SeriesKey {
            metric: store.describe(self.metric),
            origin: self.origin.map_or(input.origin, |origin| store.origins.intern(origin)),
            attrs: store.attrs.intern(self.labels),
        };
        Output { series: store.series(key), conversion: self.conversion }
    }
}
