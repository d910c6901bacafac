//! A row of the catalogue of GPU metrics, and the builder methods that the table is written with.

use std::ops::RangeInclusive;

use gpupipe_model::{FamilyType, Kind, Metric, Temporality};
use serde::{Deserialize, Serialize};

/// The limit under which a profiling ratio over 1 is read as 1. Such ratios come from two counters
/// that are not read at the same instant, so a full load can read a little over 1.
const OVERSHOOT: f64 = 1.01;

/// The part of a GPU that a metric describes.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Scope {
    /// The metric describes the whole card, however the card is partitioned.
    Card,
    /// The metric is reported for each MIG instance, or for the card if it has no instances. It is
    /// never reported for both, so that a sum counts nothing twice.
    Device,
}

impl Scope {
    /// Whether a metric of this scope is reported for a device, which is a card or one of its
    /// instances.
    pub fn covers(self, is_instance: bool, card_has_instances: bool) -> bool {
        match self {
            Self::Card => !is_instance,
            Self::Device => is_instance || !card_has_instances,
        }
    }
}

/// How several series of a metric combine into one.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[allow(missing_docs)]
pub enum Fold {
    Sum,
    Mean,
    Max,
    /// The values are bit masks, and are combined with a bitwise or.
    Union,
}

/// The unit of another exporter's metric, as a multiple of the base unit.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[allow(missing_docs)]
pub enum Scale {
    /// The base unit, with fractional values. Values in every other scale are whole numbers.
    Base,
    Whole,
    Percent,
    Milli,
    Nano,
    Mega,
    Kibi,
    Mebi,
    /// A unit of 1,000 KiB. DCGM gives NVLink traffic in this unit, and calls it "MB".
    ThousandKibi,
}

impl Scale {
    /// The size of this unit as a numerator and a denominator. Dividing is more exact: 57 / 100 is
    /// nearer to 0.57 than 57 × 0.01 is.
    fn fraction(self) -> (f64, f64) {
        match self {
            Self::Base | Self::Whole => (1.0, 1.0),
            Self::Percent => (1.0, 1e2),
            Self::Milli => (1.0, 1e3),
            Self::Nano => (1.0, 1e9),
            Self::Mega => (1e6, 1.0),
            Self::Kibi => (1024.0, 1.0),
            Self::Mebi => (1024.0 * 1024.0, 1.0),
            Self::ThousandKibi => (1024e3, 1.0),
        }
    }

    /// Converts `value` from this unit to the base unit.
    pub fn to_base(self, value: f64) -> f64 {
        let (times, over) = self.fraction();
        value * times / over
    }

    /// Converts a value from the base unit to this unit. As in DCGM, a fraction of a large unit is
    /// cut off.
    pub fn in_units(self, base: f64) -> f64 {
        if self == Self::Base {
            return base;
        }
        let (times, over) = self.fraction();
        if times > 1.0 { (base / times).floor() } else { (base * over).round() }
    }
}

/// A metric's id, names and units in DCGM. The names are without `DCGM_FI_`.
#[derive(Clone, Copy, Debug)]
pub struct Dcgm {
    /// The field's original DCGM id. Every DCGM since 3.3 serves this id in the unit that `classic`
    /// gives.
    pub id: u16,
    /// The name and unit up to dcgm-exporter 4.8.
    pub classic: (&'static str, Scale),
    /// The name and unit from dcgm-exporter 4.9 on.
    pub new: (&'static str, Scale),
}

/// Whether the DCGM field with this id needs the profiling counters.
pub fn is_profiling(id: u16) -> bool {
    (1001..1100).contains(&id)
}

/// A metric's form in OpenTelemetry's hardware conventions, which also use base units.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Otel {
    pub name: &'static str,
    /// The unit, in UCUM notation.
    pub unit: &'static str,
    pub kind: Kind,
    pub attributes: &'static [(&'static str, &'static str)],
}

pub(super) const GAUGE: Kind = Kind::Gauge;
pub(super) const COUNTER: Kind =
    Kind::Sum { temporality: Temporality::CUMULATIVE, monotonic: true };
pub(super) const UP_DOWN: Kind =
    Kind::Sum { temporality: Temporality::CUMULATIVE, monotonic: false };

/// One metric of the portable schema.
#[derive(Debug)]
pub struct Row {
    /// The metric's name. A name that ends in `_total` is a counter's.
    pub name: &'static str,
    /// The label and value that distinguish this row from other rows with the same name.
    pub label: Option<(&'static str, &'static str)>,
    /// The metric's unit, as Prometheus spells it.
    pub unit: &'static str,
    /// The range of valid readings. A value outside it is a driver's placeholder or a fault.
    pub valid: RangeInclusive<f64>,
    /// Whether the metric describes the whole card or each device.
    pub scope: Scope,
    /// How several series of the metric combine into one.
    pub fold: Fold,
    /// Whether the metric signals a failing GPU, and so must get past a full budget.
    pub health: bool,
    /// The metric's help text.
    pub help: &'static str,
    /// The metric's form in DCGM, if DCGM has it.
    pub dcgm: Option<Dcgm>,
    /// The metric's form in OpenTelemetry, if the conventions have it.
    pub otel: Option<Otel>,
}

impl Row {
    /// Whether the metric is a counter, which only increases until the driver or gpupipe restarts.
    pub fn is_counter(&self) -> bool {
        self.name.ends_with("_total")
    }

    /// Whether the metric comes from the profiling counters.
    pub fn is_profiling(&self) -> bool {
        self.dcgm.is_some_and(|dcgm| is_profiling(dcgm.id))
    }

    /// Returns `value` if it is a valid reading. A profiling ratio slightly over 1 becomes 1.
    pub fn accept(&self, value: f64) -> Option<f64> {
        if self.valid.contains(&value) {
            return Some(value);
        }
        if self.is_profiling() && (1.0..OVERSHOOT).contains(&value) {
            return Some(1.0);
        }
        None
    }

    /// The metric's Prometheus type.
    pub fn family(&self) -> FamilyType {
        if self.is_counter() { FamilyType::Counter } else { FamilyType::Gauge }
    }

    /// The row's name, type, unit and help text as a [`Metric`].
    pub fn metric(&self) -> Metric {
        let metric = Metric::prometheus(self.name, self.family());
        Metric { description: self.help.into(), unit: self.unit.into(), ..metric }
    }

    /// An unnamed row for a kind of quantity, such as watts, which the table's rows start from.
    pub(super) const fn quantity(
        unit: &'static str,
        valid: RangeInclusive<f64>,
        fold: Fold,
    ) -> Self {
        Self {
            name: "",
            label: None,
            unit,
            valid,
            scope: Scope::Card,
            fold,
            health: false,
            help: "",
            dcgm: None,
            otel: None,
        }
    }

    pub(super) const fn named(self, name: &'static str, help: &'static str) -> Self {
        Self { name, help, ..self }
    }

    pub(super) const fn labelled(self, key: &'static str, value: &'static str) -> Self {
        Self { label: Some((key, value)), ..self }
    }

    pub(super) const fn per_device(self) -> Self {
        Self { scope: Scope::Device, ..self }
    }

    pub(super) const fn health(self) -> Self {
        Self { health: true, ..self }
    }

    /// Adds the row's DCGM id and names, for a field whose unit is the same under its old
    /// (`classic`) name and its new name.
    pub(super) const fn dcgm(
        self,
        id: u16,
        scale: Scale,
        classic: &'static str,
        new: &'static str,
    ) -> Self {
        Self { dcgm: Some(Dcgm { id, classic: (classic, scale), new: (new, scale) }), ..self }
    }

    /// Adds the row's DCGM id and names, for a field whose unit is `scale` under its old
    /// (`classic`) name, and the base unit under its new name.
    pub(super) const fn dcgm_rebased(
        self,
        id: u16,
        scale: Scale,
        classic: &'static str,
        new: &'static str,
    ) -> Self {
        Self { dcgm: Some(Dcgm { id, classic: (classic, scale), new: (new, Scale::Base) }), ..self }
    }

    pub(super) const fn otel(
        self,
        name: &'static str,
        unit: &'static str,
        kind: Kind,
        attributes: &'static [(&'static str, &'static str)],
    ) -> Self {
        Self { otel: Some(Otel { name, unit, kind, attributes }), ..self }
    }
}
