//! How an exporter's line is understood, for the commands that tell people about it.

use std::collections::BTreeSet;

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::SeriesView;

use super::line::Line;
use super::owner::{self, Owner};
use super::portable;
use super::vocabulary::{self, Unit, Vendor};

/// A line of dcgm-exporter or AMD's exporter that gives a figure of the catalogue.
pub struct Reading {
    /// The figure.
    pub field: Field,
    /// Its card's UUID, or else its node and index.
    pub card: String,
    /// Its MIG instance or partition, or empty.
    pub instance: String,
    unit: Unit,
    vendor: Vendor,
}

impl Reading {
    /// `None` for any other series.
    pub fn of(series: SeriesView<'_>) -> Option<Self> {
        let sense = vocabulary::sense(series)?;
        let field = sense.field?;
        let Line { device, instance, .. } = Line::read(series, &sense, &BTreeSet::new());
        let label = |key| device.get(key).unwrap_or_default();
        let card = match label("gpu_uuid") {
            "" => [label("node"), series.label("instance"), label("gpu")].join("/"),
            uuid => uuid.into(),
        };
        let instance = instance.map(|own| own.id).unwrap_or_default();
        Some(Self { field, card, instance, unit: sense.unit, vendor: sense.vendor })
    }

    /// A value of the line, in the base unit. `None` for a blank or an impossible one.
    pub fn value(&self, raw: f64) -> Option<f64> {
        self.unit.read(raw, Some(self.field), self.vendor)
    }

    /// Whether the exporters use this label for a device's holder.
    pub fn names_holder(label: &str) -> bool {
        owner::is_label(label)
    }
}

pub(super) fn explain(series: SeriesView<'_>, owner_labels: &BTreeSet<String>) -> Vec<String> {
    let Some(sense) = vocabulary::sense(series) else {
        let sentence = if portable::names_holders(series) {
            "it is portable already, and only labels that a scraper has displaced are put back"
        } else if vocabulary::unplaced(series).is_some() {
            "it names no card: that takes a `UUID` or `gpu` label"
        } else {
            "it is not a line of dcgm-exporter or of AMD's exporter"
        };
        return vec![sentence.into()];
    };
    let Some(row) = sense.field.map(Field::row) else {
        return vec![
            "the catalogue lacks it, so it keeps its name, with the portable labels".into(),
        ];
    };
    let factor = match sense.unit {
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
    if Owner::of(series, owner::exporter(series).as_ref(), owner_labels).is_some() {
        sentences.push("its holder's labels move to gpu_allocation_ratio".into());
    }
    sentences
}
