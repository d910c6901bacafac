use std::hash::{Hash, Hasher};

use crate::Labels;

/// The OTLP metadata key that says a metric already has its Prometheus name.
pub const PROMETHEUS_TYPE_KEY: &str = "prometheus.type";

/// The OTLP metadata key that says a histogram came as a native one, and may leave as one.
pub const PROMETHEUS_NATIVE_KEY: &str = "prometheus.native";

/// OTLP's aggregation temporality. It is an open enum, so unknown numbers pass through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Temporality(pub i32);

impl Temporality {
    /// Each point covers the time since the last.
    pub const DELTA: Self = Self(1);
    /// Each point covers the time since the start.
    pub const CUMULATIVE: Self = Self(2);
}

/// The type of the Prometheus family that a sample belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum FamilyType {
    #[default]
    Unknown,
    Counter,
    Gauge,
    Histogram,
    GaugeHistogram,
    Summary,
    Info,
    StateSet,
}

impl FamilyType {
    /// Reads the word on a `# TYPE` line.
    pub fn parse(word: &str) -> Option<Self> {
        use FamilyType::*;
        let all = [Unknown, Counter, Gauge, Histogram, GaugeHistogram, Summary, Info, StateSet];
        all.into_iter().find(|kind| kind.word() == word).or((word == "untyped").then_some(Unknown))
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

    /// What the family's samples may add to its name. A `_created` sample holds a time, not a
    /// value of the family's type, so it is left untyped.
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

/// What a metric's points are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Kind {
    /// An OTLP gauge.
    #[default]
    Gauge,
    /// An OTLP sum.
    Sum {
        /// What span of time a point covers.
        temporality: Temporality,
        /// Whether it only rises.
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
    /// That of an OTLP sum or histogram.
    pub fn temporality(self) -> Option<Temporality> {
        match self {
            Self::Sum { temporality, .. }
            | Self::Histogram(temporality)
            | Self::ExponentialHistogram(temporality) => Some(temporality),
            Self::Gauge | Self::Summary | Self::Prometheus(_) => None,
        }
    }

    /// Whether each point covers only the time since the last.
    pub fn is_delta(self) -> bool {
        self.temporality().is_some_and(|own| own != Temporality::CUMULATIVE)
    }
}

/// A metric's name and description.
///
/// A Prometheus metric is identified by its name alone: its type and help can arrive at any time,
/// or never, and must not make a second series. An OTLP metric is identified by every field.
#[derive(Clone, Debug, Default)]
pub struct Metric {
    /// The name, as received.
    pub name: String,
    /// What its points are.
    pub kind: Kind,
    /// Help text.
    pub description: String,
    /// UCUM for OTLP (`By`), a word for Prometheus (`bytes`).
    pub unit: String,
    /// OTLP's metric metadata.
    pub metadata: Labels,
}

impl Metric {
    /// A Prometheus metric with no help or unit.
    pub fn prometheus(name: impl Into<String>, family: FamilyType) -> Self {
        Self { name: name.into(), kind: Kind::Prometheus(family), ..Self::default() }
    }

    /// Whether it came as a Prometheus native histogram.
    pub fn is_native(&self) -> bool {
        matches!(self.kind, Kind::Histogram(_) | Kind::ExponentialHistogram(_))
            && self.metadata.get(PROMETHEUS_NATIVE_KEY).is_some()
    }

    fn identity(&self) -> (&str, Option<(Kind, &str, &str, &Labels)>) {
        let otlp = !matches!(self.kind, Kind::Prometheus(_));
        (&self.name, otlp.then_some((self.kind, &self.description, &self.unit, &self.metadata)))
    }
}

impl PartialEq for Metric {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Metric {}

impl Hash for Metric {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
