//! The type of a series' values, and the ways to merge several gauges into one.

use gpupipe_gpu::catalogue::{self, Fold};
use gpupipe_model::store::SeriesView;
use gpupipe_model::{FamilyType, Kind, Metric};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The label that tells a classic histogram's buckets apart.
pub(crate) const BOUND_LABEL: &str = "le";
const HISTOGRAM_SUFFIXES: [&str; 3] = ["_bucket", "_sum", "_count"];

/// The type of a series' values, which decides how several series can be merged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ValueType {
    /// A value that can go up and down.
    Gauge,
    /// A number that nothing identifies as a gauge or as a counter.
    Unknown,
    /// A value that only increases, or a series of deltas.
    Counter,
    /// The `_bucket`, `_sum` or `_count` series of a classic Prometheus histogram.
    HistogramPart,
    /// An OTLP histogram, of either kind.
    Histogram,
    /// An OTLP summary.
    Summary,
    /// The series of a classic Prometheus summary that holds one quantile.
    Quantile,
}

impl ValueType {
    /// The type of a metric. The GPU catalogue decides first, since dcgm-exporter's own types are often
    /// wrong; then the type that the sender declared; then the name's suffix.
    pub(crate) fn of(metric: &Metric) -> Self {
        let name = &*metric.name;
        let is_histogram_part = split_histogram_suffix(name).is_some();
        match (metric.kind, catalogue::row_of(name)) {
            (Kind::Histogram(_) | Kind::ExponentialHistogram(_), _) => Self::Histogram,
            (Kind::Summary, _) => Self::Summary,
            _ if metric.kind.is_delta() => Self::Counter,
            (_, Some(row)) if row.is_counter() => Self::Counter,
            (_, Some(_)) | (Kind::Gauge | Kind::Sum { monotonic: false, .. }, _) => Self::Gauge,
            (Kind::Sum { .. }, _) => Self::Counter,
            (Kind::Prometheus(family), _) => match family {
                FamilyType::Histogram | FamilyType::Unknown if is_histogram_part => {
                    Self::HistogramPart
                }
                FamilyType::Summary if !is_histogram_part => Self::Quantile,
                FamilyType::Counter | FamilyType::Histogram | FamilyType::Summary => Self::Counter,
                FamilyType::Unknown if name.ends_with("_total") => Self::Counter,
                FamilyType::Unknown => Self::Unknown,
                _ => Self::Gauge,
            },
        }
    }

    /// The type of a series: that of its metric, except that an untyped series with a `quantile` label
    /// is a quantile.
    pub(crate) fn of_series(series: &SeriesView<'_>) -> Self {
        match Self::of(series.metric) {
            Self::Unknown if !series.label("quantile").is_empty() => Self::Quantile,
            value_type => value_type,
        }
    }

    /// Whether each point is a single number.
    pub(crate) fn is_number(self) -> bool {
        !matches!(self, Self::Histogram | Self::Summary)
    }

    /// Whether series of this type are summed by their increases, and not by their values.
    pub(crate) fn sums_increases(self) -> bool {
        !matches!(self, Self::Gauge | Self::Unknown | Self::Quantile)
    }
}

/// Splits a name that ends in `_bucket`, `_sum` or `_count` into the histogram's name and the suffix.
pub(crate) fn split_histogram_suffix(name: &str) -> Option<(&str, &'static str)> {
    HISTOGRAM_SUFFIXES.into_iter().find_map(|suffix| Some((name.strip_suffix(suffix)?, suffix)))
}

/// How the simultaneous values of several gauges are merged into one.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(crate) enum MergeMethod {
    Sum,
    Avg,
    Min,
    Max,
    /// The bitwise or of the values, for gauges that hold flags.
    #[serde(skip)]
    Union,
}

impl MergeMethod {
    /// The method that suits the gauge `name`. A GPU metric's method comes from the catalogue. A
    /// result of the `aggregate` processor gets its method from its name's suffix, such as `:max`.
    pub(crate) fn of(name: &str) -> Self {
        let is_percentile = |word: &str| {
            word.strip_prefix('p')
                .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        };
        match (catalogue::row_of(name).map(|row| row.fold), name.rsplit_once(':')) {
            // Take the minimum of `up` series, since their sum would hide a target that is down.
            _ if catalogue::is_up_signal(name) => Self::Min,
            (Some(Fold::Mean), _) | (_, Some((_, "avg"))) => Self::Avg,
            (Some(Fold::Max), _) | (_, Some((_, "max"))) => Self::Max,
            (Some(Fold::Union), _) => Self::Union,
            (_, Some((_, "min"))) => Self::Min,
            (_, Some((_, output))) if is_percentile(output) => Self::Max,
            _ => Self::Sum,
        }
    }

    /// The method's name, in explanations and in checkpoints.
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Avg => "avg",
            Self::Min => "min",
            Self::Max => "max",
            Self::Union => "bitwise or",
        }
    }
}

/// Merges the values of several gauges into one. NaN and the infinities are left out.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(crate) struct GaugeMerger {
    value: f64,
    count: u32,
}

impl GaugeMerger {
    #[inline]
    pub(crate) fn add(&mut self, method: MergeMethod, value: f64) {
        if !value.is_finite() {
            return;
        }
        self.value = match method {
            _ if self.count == 0 => value,
            MergeMethod::Sum | MergeMethod::Avg => self.value + value,
            MergeMethod::Min => self.value.min(value),
            MergeMethod::Max => self.value.max(value),
            MergeMethod::Union => (self.value as u64 | value as u64) as f64,
        };
        self.count += 1;
    }

    /// Adds all of the values that `other` has.
    pub(crate) fn merge(&mut self, method: MergeMethod, other: Self) {
        if other.count > 0 {
            self.add(method, other.value);
            self.count += other.count - 1;
        }
    }

    /// The merged value. `None` if no finite value was added.
    pub(crate) fn result(self, method: MergeMethod) -> Option<f64> {
        let divisor = if method == MergeMethod::Avg { self.count.into() } else { 1.0 };
        (self.count > 0).then_some(self.value / divisor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_catalogue_comes_before_metadata_and_metadata_before_the_suffix() {
        use FamilyType as Declared;
        for (name, declared, expected) in [
            ("DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", Declared::Counter, ValueType::Gauge),
            ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", Declared::Unknown, ValueType::Counter),
            ("DCGM_FI_DEV_ECC_SBE_VOL_TOTAL", Declared::Gauge, ValueType::Counter),
            ("memory_total", Declared::Gauge, ValueType::Gauge),
            ("requests", Declared::Counter, ValueType::Counter),
            ("requests_total", Declared::Unknown, ValueType::Counter),
            ("wait_bucket", Declared::Unknown, ValueType::HistogramPart),
            ("wait_count", Declared::Summary, ValueType::Counter),
            ("wait", Declared::Summary, ValueType::Quantile),
            ("wait", Declared::Unknown, ValueType::Unknown),
        ] {
            assert_eq!(ValueType::of(&Metric::prometheus(name, declared)), expected, "{name}");
        }
    }
}
