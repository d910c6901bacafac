//! What a series' values are, which decides how several series can become one.

use gpupipe_gpu::catalogue::{self, Fold};
use gpupipe_model::store::SeriesView;
use gpupipe_model::{FamilyType, Kind, Metric};
use schemars::JsonSchema;
use serde::Deserialize;

/// The label that tells a classic histogram's buckets apart.
pub(crate) const BOUND_LABEL: &str = "le";
const HISTOGRAM_SUFFIXES: [&str; 3] = ["_bucket", "_sum", "_count"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Nature {
    Gauge,
    /// Nothing says whether it is a gauge or a counter.
    Unknown,
    /// It only rises, or its points are the rises.
    Counter,
    /// A counter that is one line of a classic histogram.
    HistogramLine,
    /// An OTLP histogram, of either kind.
    Histogram,
    /// An OTLP summary.
    Summary,
    /// The line of a classic summary that has one quantile.
    Quantile,
}

impl Nature {
    /// By the catalogue, since dcgm-exporter's own types are often wrong; then by what the sender
    /// declared; then by the name.
    pub(crate) fn of(metric: &Metric) -> Self {
        let name = &*metric.name;
        let is_line = histogram_line(name).is_some();
        match (metric.kind, catalogue::row_of(name)) {
            (Kind::Histogram(_) | Kind::ExponentialHistogram(_), _) => Self::Histogram,
            (Kind::Summary, _) => Self::Summary,
            _ if metric.kind.is_delta() => Self::Counter,
            (_, Some(row)) if row.is_counter() => Self::Counter,
            (_, Some(_)) | (Kind::Gauge | Kind::Sum { monotonic: false, .. }, _) => Self::Gauge,
            (Kind::Sum { .. }, _) => Self::Counter,
            (Kind::Prometheus(family), _) => match family {
                FamilyType::Histogram | FamilyType::Unknown if is_line => Self::HistogramLine,
                FamilyType::Summary if !is_line => Self::Quantile,
                FamilyType::Counter | FamilyType::Histogram | FamilyType::Summary => Self::Counter,
                FamilyType::Unknown if name.ends_with("_total") => Self::Counter,
                FamilyType::Unknown => Self::Unknown,
                _ => Self::Gauge,
            },
        }
    }

    /// The same, but an untyped series with a `quantile` label is one.
    pub(crate) fn of_series(series: &SeriesView<'_>) -> Self {
        match Self::of(series.metric) {
            Self::Unknown if !series.label("quantile").is_empty() => Self::Quantile,
            nature => nature,
        }
    }

    /// Whether a point is one number.
    pub(crate) fn is_number(self) -> bool {
        !matches!(self, Self::Histogram | Self::Summary)
    }

    /// Whether what adds up is its rises, and not its values.
    pub(crate) fn rises(self) -> bool {
        !matches!(self, Self::Gauge | Self::Unknown | Self::Quantile)
    }
}

/// The family and the suffix of a name that could be a classic histogram's.
pub(crate) fn histogram_line(name: &str) -> Option<(&str, &'static str)> {
    HISTOGRAM_SUFFIXES.into_iter().find_map(|suffix| Some((name.strip_suffix(suffix)?, suffix)))
}

/// How the values that several gauges have at one time become one.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(crate) enum Method {
    Sum,
    Avg,
    Min,
    Max,
    /// Bitwise or.
    #[serde(skip)]
    Union,
}

impl Method {
    /// What suits the gauge `name`, which may be a result of `aggregate`.
    pub(crate) fn of(name: &str) -> Self {
        let is_percentile = |word: &str| {
            word.strip_prefix('p')
                .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        };
        match (catalogue::row_of(name).map(|row| row.fold), name.rsplit_once(':')) {
            // A sum would hide the one that is down.
            _ if catalogue::is_up_signal(name) => Self::Min,
            (Some(Fold::Mean), _) | (_, Some((_, "avg"))) => Self::Avg,
            (Some(Fold::Max), _) | (_, Some((_, "max"))) => Self::Max,
            (Some(Fold::Union), _) => Self::Union,
            (_, Some((_, "min"))) => Self::Min,
            (_, Some((_, output))) if is_percentile(output) => Self::Max,
            _ => Self::Sum,
        }
    }

    pub(crate) fn word(self) -> &'static str {
        ["sum", "avg", "min", "max", "bitwise or"][self as usize]
    }
}

/// Gauges on their way to one value. NaN and the infinities are left out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Blend {
    value: f64,
    count: u32,
}

impl Blend {
    #[inline]
    pub(crate) fn add(&mut self, method: Method, value: f64) {
        if !value.is_finite() {
            return;
        }
        self.value = match method {
            _ if self.count == 0 => value,
            Method::Sum | Method::Avg => self.value + value,
            Method::Min => self.value.min(value),
            Method::Max => self.value.max(value),
            Method::Union => (self.value as u64 | value as u64) as f64,
        };
        self.count += 1;
    }

    /// `None` if nothing counted.
    pub(crate) fn result(self, method: Method) -> Option<f64> {
        let divisor = if method == Method::Avg { self.count.into() } else { 1.0 };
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
            ("DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", Declared::Counter, Nature::Gauge),
            ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", Declared::Unknown, Nature::Counter),
            ("DCGM_FI_DEV_ECC_SBE_VOL_TOTAL", Declared::Gauge, Nature::Counter),
            ("memory_total", Declared::Gauge, Nature::Gauge),
            ("requests", Declared::Counter, Nature::Counter),
            ("requests_total", Declared::Unknown, Nature::Counter),
            ("wait_bucket", Declared::Unknown, Nature::HistogramLine),
            ("wait_count", Declared::Summary, Nature::Counter),
            ("wait", Declared::Summary, Nature::Quantile),
            ("wait", Declared::Unknown, Nature::Unknown),
        ] {
            assert_eq!(Nature::of(&Metric::prometheus(name, declared)), expected, "{name}");
        }
    }
}
