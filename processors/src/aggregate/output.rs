//! The outputs that a rule can ask for, and which series each applies to.

use std::borrow::Cow;
use std::str::FromStr;

use gpupipe_pipeline::config::from_text;
use serde::{Deserialize, Deserializer};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Output {
    Sum,
    Avg,
    Min,
    Max,
    Count,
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
    ("count", Output::Count),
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
    /// Its place among `count` sorted values.
    pub(super) fn rank(self, count: usize) -> usize {
        (u64::from(self.0) * count.saturating_sub(1) as u64 / 100_000) as usize
    }
}

impl FromStr for Output {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let percentile = || {
            let percent = text.strip_prefix('p')?.replace('_', ".").parse().ok();
            let percent: f64 = percent.filter(|percent| (0.0..=100.0).contains(percent))?;
            Some(Self::Percentile(Percentile((percent * 1e3).round() as u32)))
        };
        let named = NAMED.iter().find(|(word, _)| *word == text).map(|&(_, output)| output);
        named.or_else(percentile).ok_or_else(|| {
            let words = NAMED.map(|(word, _)| word).join(", ");
            format!("{text:?} is not an output; use {words}, or a percentile such as p50 or p99.9")
        })
    }
}

impl<'de> Deserialize<'de> for Output {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer, "an output, such as \"sum\"")
    }
}
