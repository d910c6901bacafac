//! The outputs that a rule can ask for, and which series each applies to.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Deserializer, de};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Output {
    Sum,
    Avg,
    Min,
    Max,
    Counter,
    Samples,
    Percentile(Percentile),
    Total,
    Rate,
    Histogram,
}

const NAMED: [(&str, Output); 9] = [
    ("sum", Output::Sum),
    ("avg", Output::Avg),
    ("min", Output::Min),
    ("max", Output::Max),
    ("count", Output::Counter),
    ("samples", Output::Samples),
    ("total", Output::Total),
    ("rate", Output::Rate),
    ("histogram", Output::Histogram),
];

/// What outputs are made from. A group has outputs of one kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Material {
    Values,
    Rises,
    Buckets,
}

impl Material {
    pub(super) const ALL: [Self; 3] = [Self::Values, Self::Rises, Self::Buckets];
}

impl Output {
    /// What it adds to a name.
    pub(super) fn word(self) -> Cow<'static, str> {
        match self {
            Self::Total => "sum_total".into(),
            Self::Percentile(Percentile(thousandths)) => {
                format!("p{}", f64::from(thousandths) / 1e3).replace('.', "_").into()
            }
            _ => NAMED.iter().find(|(_, own)| *own == self).map_or("", |(word, _)| word).into(),
        }
    }

    pub(super) fn material(self) -> Material {
        match self {
            Self::Total | Self::Rate => Material::Rises,
            Self::Histogram => Material::Buckets,
            _ => Material::Values,
        }
    }
}

/// In thousandths of a percent, so that ranks are exact.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Percentile(u32);

impl Percentile {
    fn parse(text: &str) -> Option<Self> {
        let percent: f64 = text.strip_prefix('p')?.replace('_', ".").parse().ok()?;
        (0.0..=100.0).contains(&percent).then(|| Self((percent * 1e3).round() as u32))
    }

    /// Its place among `count` sorted values.
    pub(super) fn rank(self, count: usize) -> usize {
        (u64::from(self.0) * count.saturating_sub(1) as u64 / 100_000) as usize
    }
}

gpupipe_model::schema!(Output, |_| { "type": "string", "title": "output" });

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
            "total",
            "rate",
            "histogram",
        ];
        struct Word;

        impl de::Visitor<'_> for Word {
            type Value = Output;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an output, such as \"sum\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Output, E> {
                let named = NAMED.iter().find(|(word, _)| *word == text).map(|&(_, own)| own);
                let output = named.or_else(|| Percentile::parse(text).map(Output::Percentile));
                output.ok_or_else(|| E::unknown_variant(text, EXAMPLES))
            }
        }

        deserializer.deserialize_str(Word)
    }
}
