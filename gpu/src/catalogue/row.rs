//! What a row of the catalogue holds, and the words that the table is written in.

use std::ops::RangeInclusive;

use gpupipe_model::{FamilyType, Kind, Metric, Temporality};

/// Profiling ratios come from two counters that are not read at the same instant, so a full load
/// can read a little over 1.
const OVERSHOOT: f64 = 1.01;

/// What a figure belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// The whole card, however it is partitioned.
    Card,
    /// Each MIG instance, or the card if it has none. Never both, so that sums are right.
    Device,
}

impl Scope {
    /// Whether a card, or else one of its instances, has such a figure.
    pub fn covers(self, is_instance: bool, card_has_instances: bool) -> bool {
        match self {
            Self::Card => !is_instance,
            Self::Device => is_instance || !card_has_instances,
        }
    }
}

/// How several series of a figure combine into one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Fold {
    Sum,
    Mean,
    Max,
    /// Bitwise or.
    Union,
}

/// The unit of a foreign figure, as a multiple of the base unit.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Scale {
    /// The base unit, with fractions. All the others are whole numbers.
    Base,
    Whole,
    Percent,
    Milli,
    Nano,
    Mega,
    Kibi,
    Mebi,
    /// DCGM's "MB" of NVLink traffic: NVML's KiB, divided by 1,000.
    ThousandKibi,
}

impl Scale {
    /// A fraction, since 57 / 100 is nearer to 0.57 than 57 × 0.01 is.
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

    /// `value` of these units, in the base unit.
    pub fn to_base(self, value: f64) -> f64 {
        let (times, over) = self.fraction();
        value * times / over
    }

    /// `base` in these units. As in DCGM, a part of a large unit is cut off.
    pub fn in_units(self, base: f64) -> f64 {
        match (self, self.fraction()) {
            (Self::Base, _) => base,
            (_, (times, _)) if times > 1.0 => (base / times).floor(),
            (_, (_, over)) => (base * over).round(),
        }
    }
}

/// A figure in DCGM. Names lack their `DCGM_FI_`.
#[derive(Clone, Copy, Debug)]
pub struct Dcgm {
    /// The classic id, which every DCGM since 3.3 serves in the classic unit.
    pub id: u16,
    /// The name and unit up to dcgm-exporter 4.8.
    pub classic: (&'static str, Scale),
    /// The name and unit from 4.9 on.
    pub new: (&'static str, Scale),
}

/// A figure in OpenTelemetry's hardware conventions, whose units are the base units too.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Otel {
    pub name: &'static str,
    /// In UCUM.
    pub unit: &'static str,
    pub kind: Kind,
    pub attributes: &'static [(&'static str, &'static str)],
}

pub(super) const GAUGE: Kind = Kind::Gauge;
pub(super) const COUNTER: Kind =
    Kind::Sum { temporality: Temporality::CUMULATIVE, monotonic: true };
pub(super) const UP_DOWN: Kind =
    Kind::Sum { temporality: Temporality::CUMULATIVE, monotonic: false };

/// One figure of the portable schema.
#[derive(Debug)]
pub struct Row {
    /// Its name. One that ends in `_total` is a counter.
    pub name: &'static str,
    /// What tells it from the other rows of that name.
    pub label: Option<(&'static str, &'static str)>,
    /// Its unit, as Prometheus spells it.
    pub unit: &'static str,
    /// A reading outside this range is a driver's blank or a fault, not a measurement.
    pub valid: RangeInclusive<f64>,
    /// What it belongs to.
    pub scope: Scope,
    /// How it combines.
    pub fold: Fold,
    /// Whether it tells of a failing GPU, and so must get past a full budget.
    pub health: bool,
    /// What it means.
    pub help: &'static str,
    /// Its form in DCGM.
    pub dcgm: Option<Dcgm>,
    /// Its form in OpenTelemetry.
    pub otel: Option<Otel>,
}

impl Row {
    /// Whether it only rises, until the driver or gpupipe starts again.
    pub fn is_counter(&self) -> bool {
        self.name.ends_with("_total")
    }

    /// Whether it comes from the profiling counters.
    pub fn is_profiling(&self) -> bool {
        self.dcgm.is_some_and(|dcgm| crate::dcgm::is_profiling(dcgm.id))
    }

    /// `value`, if it can be a measurement.
    pub fn accept(&self, value: f64) -> Option<f64> {
        if self.valid.contains(&value) {
            return Some(value);
        }
        (self.is_profiling() && (1.0..OVERSHOOT).contains(&value)).then_some(1.0)
    }

    /// Its Prometheus type.
    pub fn family(&self) -> FamilyType {
        if self.is_counter() { FamilyType::Counter } else { FamilyType::Gauge }
    }

    /// The metric that it describes.
    pub fn metric(&self) -> Metric {
        let metric = Metric::prometheus(self.name, self.family());
        Metric { description: self.help.into(), unit: self.unit.into(), ..metric }
    }

    /// A kind of quantity, for rows to start from.
    pub(super) const fn quantity(
        unit: &'static str,
        valid: RangeInclusive<f64>,
        fold: Fold,
    ) -> Self {
        let (label, dcgm, otel) = (None, None, None);
        let scope = Scope::Card;
        Self { name: "", label, unit, valid, scope, fold, health: false, help: "", dcgm, otel }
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

    /// DCGM has it in one unit, under two names or the same one twice.
    pub(super) const fn dcgm(
        self,
        id: u16,
        scale: Scale,
        classic: &'static str,
        new: &'static str,
    ) -> Self {
        Self { dcgm: Some(Dcgm { id, classic: (classic, scale), new: (new, scale) }), ..self }
    }

    /// DCGM's new name for it is in the base unit.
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
