//! Describes how `gpu_normalize` reads an exporter's line, for commands such as `preview`.

use std::collections::BTreeSet;

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::SeriesView;

use super::line::Line;
use super::mapping::{self, Unit, Vendor};
use super::owner::{self, Owner};
use super::portable;

/// A line of dcgm-exporter or AMD's exporter that gives a field of the catalogue.
pub struct Reading {
    /// The catalogue's field that the line measures.
    pub field: Field,
    /// The card's identifier: the `gpu_uuid` that `gpu_normalize` gives to the card. If the labels
    /// are not enough for a `gpu_uuid`, the line's node, scrape target and card index.
    pub card: String,
    /// The id of the line's MIG instance or partition. Empty for a whole card.
    pub instance: String,
    unit: Unit,
    vendor: Vendor,
}

impl Reading {
    /// Reads a series. `None` if the series is not an exporter's line for a field of the catalogue.
    pub fn of(series: SeriesView<'_>) -> Option<Self> {
        let mapping = mapping::lookup(series)?;
        let field = mapping.field?;
        let Line { device, instance, .. } = Line::read(series, &mapping, &BTreeSet::new());
        let label = |key| device.get(key).unwrap_or_default();
        let card = match label("gpu_uuid") {
            "" => [label("node"), series.label("instance"), label("gpu")].join("/"),
            uuid => uuid.into(),
        };
        let instance = instance.map(|instance| instance.id).unwrap_or_default();
        Some(Self { field, card, instance, unit: mapping.unit, vendor: mapping.vendor })
    }

    /// Converts a value of the line to the base unit. `None` for a driver's placeholder, and for an
    /// impossible value.
    pub fn value(&self, raw: f64) -> Option<f64> {
        self.unit.convert(raw, Some(self.field), self.vendor)
    }

    /// Whether the exporters use this label for a device's holder.
    pub fn names_holder(label: &str) -> bool {
        owner::is_holder_label(label)
    }
}

/// Sentences that tell a user what `gpu_normalize` does with a series.
pub(super) fn explain(series: SeriesView<'_>, owner_labels: &BTreeSet<String>) -> Vec<String> {
    let Some(mapping) = mapping::lookup(series) else {
        let sentence = if portable::names_holders(series) {
            "it is portable already, and only labels that a scraper has displaced are put back"
        } else if mapping::unplaced(series).is_some() {
            "it names no card: that takes a `UUID` or `gpu` label"
        } else {
            "it is not a line of dcgm-exporter or of AMD's exporter"
        };
        return vec![sentence.into()];
    };
    let Some(row) = mapping.field.map(Field::row) else {
        return vec![
            "the catalogue lacks it, so it keeps its name, with the portable labels".into(),
        ];
    };
    let factor = match mapping.unit {
        Unit::Scaled(scale) | Unit::NonZero(scale) => scale.to_base(1.0),
        Unit::Micro => 1e-6,
        Unit::HealthResult | Unit::HealthFlag => 1.0,
    };
    let scaled = if factor == 1.0 { String::new() } else { format!(", at {factor} × its value") };
    let subject = match row.scope {
        Scope::Card => "the card: copies for pods and MIG instances become one series",
        Scope::Device => "the MIG instance, or else the card: copies for pods become one series",
    };
    let mut sentences = vec![
        format!("the catalogue has it as {}{scaled}", row.name),
        format!("it belongs to {subject}"),
    ];
    if Owner::of(series, owner::exporter_pod(series).as_ref(), owner_labels).is_some() {
        sentences.push("its holder's labels move to gpu_allocation_ratio".into());
    }
    sentences
}
