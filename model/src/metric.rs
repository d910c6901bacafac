//! A metric's name, type and description.

use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::Labels;

/// The OTLP metadata key that says a metric already has its Prometheus name.
pub const PROMETHEUS_TYPE_KEY: &str = "prometheus.type";

/// The OTLP metadata key that marks a Prometheus native histogram, so that it can be exported as one.
pub const PROMETHEUS_NATIVE_KEY: &str = "prometheus.native";

/// OTLP's aggregation temporality. It is an open enum, so unknown numbers pass through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Temporality(pub i32);

impl Temporality {
    /// Each point covers the time since the previous point.
    pub const DELTA: Self = Self(1);
    /// Each point covers the time since the series started.
    pub const CUMULATIVE: Self = Self(2);
}

/// The type of the Prometheus family that a sample belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum FamilyType {
    /// No type was declared.
    #[default]
    Unknown,
    /// A value that only increases, until it is reset.
    Counter,
    /// A value that can go up and down.
    Gauge,
    /// Counters of measurements by bucket.
    Histogram,
    /// A histogram whose bucket counts can fall.
    GaugeHistogram,
    /// Quantiles, with a count and a sum.
    Summary,
    /// A constant 1 whose labels carry the information.
    Info,
    /// One series for each possible state, with the value 0 or 1.
    StateSet,
}

impl FamilyType {
    /// Reads the word on a `# TYPE` line.
    pub fn parse(word: &str) -> Option<Self> {
        use FamilyType::*;
        if word == "untyped" {
            return Some(Unknown);
        }
        let all = [Unknown, Counter, Gauge, Histogram, GaugeHistogram, Summary, Info, StateSet];
        all.into_iter().find(|kind| kind.word() == word)
    }

    /// The word on an OpenMetrics `# TYPE` line.
    pub fn word(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Counter => "counter",
            Self::Gauge => "gauge",
            Self::Histogram => "histogram",
            Self::GaugeHistogram => "gaugehistogram",
            Self::Summary => "summary",
            Self::Info => "info",
            Self::StateSet => "stateset",
        }
    }

    /// The suffixes that a family's samples may add to its name. A `_created` sample holds a time, not
    /// a value of the family's type, so it is left untyped.
    pub fn suffixes(self) -> &'static [&'static str] {
        match self {
            Self::Unknown | Self::Gauge | Self::StateSet => &[""],
            Self::Counter => &["", "_total"],
            Self::Histogram => &["_bucket", "_count", "_sum"],
            Self::GaugeHistogram => &["_bucket", "_gcount", "_gsum"],
            Self::Summary => &["", "_count", "_sum"],
            Self::Info => &["", "_info"],
        }
    }
}

/// The data type of a metric: one of OTLP's, or Prometheus samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum Kind {
    /// An OTLP gauge.
    #[default]
    Gauge,
    /// An OTLP sum.
    Sum {
        /// What span of time a point covers.
        temporality: Temporality,
        /// Whether the sum can only increase.
        monotonic: bool,
    },
    /// An OTLP histogram with explicit bounds.
    Histogram(Temporality),
    /// An OTLP exponential histogram.
    ExponentialHistogram(Temporality),
    /// An OTLP summary.
    Summary,
    /// Prometheus samples: plain numbers under a final name, such as `x_bucket`.
    Prometheus(FamilyType),
}

impl Kind {
    /// The temporality of an OTLP sum or histogram. Other kinds have none.
    pub fn temporality(self) -> Option<Temporality> {
        match self {
            Self::Sum { temporality, .. }
            | Self::Histogram(temporality)
            | Self::ExponentialHistogram(temporality) => Some(temporality),
            Self::Gauge | Self::Summary | Self::Prometheus(_) => None,
        }
    }

    /// Whether each point covers only the time since the previous point. An unknown temporality
    /// counts as delta.
    pub fn is_delta(self) -> bool {
        self.temporality().is_some_and(|temporality| temporality != Temporality::CUMULATIVE)
    }
}

/// A metric's name and description.
///
/// A Prometheus metric is identified by its name alone: its type and help can arrive at any time,
/// or never, and must not make a second series. An OTLP metric is identified by every field.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Metric {
    /// The name, as received.
    pub name: String,
    /// The data type of the metric's points.
    pub kind: Kind,
    /// Help text.
    pub description: String,
    /// The unit: a UCUM code for OTLP (`By`), or a word for Prometheus (`bytes`).
    pub unit: String,
    /// OTLP's metric metadata.
    pub metadata: Labels,
}

impl Metric {
    /// A Prometheus metric with no help or unit.
    pub fn prometheus(name: impl Into<String>, family: FamilyType) -> Self {
        Self { name: name.into(), kind: Kind::Prometheus(family), ..Self::default() }
    }

    /// Whether the metric was received as a Prometheus native histogram.
    pub fn is_native(&self) -> bool {
        matches!(self.kind, Kind::Histogram(_) | Kind::ExponentialHistogram(_))
            && self.metadata.get(PROMETHEUS_NATIVE_KEY).is_some()
    }

    fn is_prometheus(&self) -> bool {
        matches!(self.kind, Kind::Prometheus(_))
    }
}

impl PartialEq for Metric {
    fn eq(&self, other: &Self) -> bool {
        if self.is_prometheus() && other.is_prometheus() {
            return self.name == other.name;
        }
        self.name == other.name
            && self.kind == other.kind
            && self.description == other.description
            && self.unit == other.unit
            && self.metadata == other.metadata
    }
}

impl Eq for Metric {}

impl Hash for Metric {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
        if !self.is_prometheus() {
            (self.kind, &self.description, &self.unit, &self.metadata).hash(state);
        }
    }
}
