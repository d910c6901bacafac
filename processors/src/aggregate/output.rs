//! The outputs that a rule can ask for, such as `sum` or `p99`, and what each is computed from.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// An aggregation function, as listed in a rule's `outputs`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Output {
    Sum,
    Avg,
    Min,
    Max,
    /// The number of series.
    Count,
    /// The number of samples.
    Samples,
    Percentile(Percentile),
    /// The newest sample of any series.
    Last,
    /// A counter that adds up the increases of the input counters.
    Total,
    /// The increase of the input counters in one window.
    Increase,
    /// The increase of the input counters in one window, per second.
    Rate,
    /// A cumulative histogram that adds up the increases of the input histograms.
    Histogram,
}

/// The outputs other than percentiles, by their names in the config.
const NAMED: [(&str, Output); 11] = [
    ("sum", Output::Sum),
    ("avg", Output::Avg),
    ("min", Output::Min),
    ("max", Output::Max),
    ("count", Output::Count),
    ("samples", Output::Samples),
    ("last", Output::Last),
    ("total", Output::Total),
    ("increase", Output::Increase),
    ("rate", Output::Rate),
    ("histogram", Output::Histogram),
];

/// What an output is computed from. All outputs of one group have the same kind of input, so a
/// rule with the outputs `max` and `total` puts a counter in two groups.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(super) enum InputKind {
    /// The samples' values.
    Values,
    /// The increases of counters from one sample to the next.
    Increases,
    /// The increases of histograms' buckets, sums and counts.
    Buckets,
}

impl InputKind {
    pub(super) const ALL: [Self; 3] = [Self::Values, Self::Increases, Self::Buckets];
}

impl Output {
    /// The text that fills `{output}` in a metric name, such as `max`, `p99_9` or `sum_total`.
    pub(super) fn name_suffix(self) -> Cow<'static, str> {
        match self {
            Self::Total => "sum_total".into(),
            Self::Percentile(Percentile(thousandths)) => {
                format!("p{}", f64::from(thousandths) / 1e3).replace('.', "_").into()
            }
            _ => {
                let named = NAMED.iter().find(|(_, output)| *output == self);
                named.map_or("", |(name, _)| name).into()
            }
        }
    }

    /// Whether the output is a running total over all windows so far.
    pub(super) fn is_cumulative(self) -> bool {
        matches!(self, Self::Total | Self::Histogram)
    }

    pub(super) fn is_percentile(self) -> bool {
        matches!(self, Self::Percentile(_))
    }

    pub(super) fn input_kind(self) -> InputKind {
        match self {
            Self::Total | Self::Increase | Self::Rate => InputKind::Increases,
            Self::Histogram => InputKind::Buckets,
            _ => InputKind::Values,
        }
    }
}

/// A percentile in thousandths of a percent, so that ranks are exact: `p99.9` is 99,900.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Percentile(u32);

impl Percentile {
    fn parse(text: &str) -> Option<Self> {
        let percent: f64 = text.strip_prefix('p')?.replace('_', ".").parse().ok()?;
        if !(0.0..=100.0).contains(&percent) {
            return None;
        }
        Some(Self((percent * 1e3).round() as u32))
    }

    /// The percentile's index among `count` sorted values, rounded down. Of 201 values, `p99.9` is
    /// the value at index 199.
    pub(super) fn rank(self, count: usize) -> usize {
        (u64::from(self.0) * count.saturating_sub(1) as u64 / 100_000) as usize
    }
}

gpupipe_model::schema!(Output, |_| { "type": "string", "title": "output" });

impl Serialize for Output {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Total => serializer.serialize_str("total"),
            _ => serializer.serialize_str(&self.name_suffix()),
        }
    }
}

impl<'de> Deserialize<'de> for Output {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXAMPLES: &[&str] = &[
            "sum",
            "avg",
            "min",
            "max",
            "count",
            "samples",
            "p50",
            "p99.9",
            "last",
            "total",
            "increase",
            "rate",
            "histogram",
        ];
        struct OutputVisitor;

        impl de::Visitor<'_> for OutputVisitor {
            type Value = Output;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an output, such as \"sum\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Output, E> {
                let named = NAMED.iter().find(|(name, _)| *name == text).map(|&(_, output)| output);
                let output = named.or_else(|| Percentile::parse(text).map(Output::Percentile));
                output.ok_or_else(|| E::unknown_variant(text, EXAMPLES))
            }
        }

        deserializer.deserialize_str(OutputVisitor)
    }
}
