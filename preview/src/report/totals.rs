//! Finds the metrics whose sum over all series differs after the processors.
//!
//! A GPU metric is followed across names and units. Gauges are compared at the end of the input.
//! Counters are compared by their increase, since those that a processor makes start from 0.

use std::collections::BTreeMap;

use gpupipe_gpu::catalogue::{self, Field, Fold};
use gpupipe_gpu::dcgm::{self, Meaning};
use gpupipe_model::store::Store;
use gpupipe_model::{FamilyType, Kind};
use serde::Serialize;

use super::double_counting::DoubleCount;
use crate::replay::Replay;
use crate::tracker::{SeriesTracker, TrackedSeries};

/// The relative error allowed in a sum, since adding floats in another order changes it slightly.
const RELATIVE_TOLERANCE: f64 = 1e-9;

/// Words in a metric's name that suggest that adding up its series is meaningless.
const NON_ADDITIVE_WORDS: [&str; 12] = [
    "max",
    "min",
    "avg",
    "ratio",
    "perc",
    "percent",
    "utilization",
    "celsius",
    "temp",
    "hertz",
    "timestamp",
    "created",
];

/// A metric whose sum the processors change.
#[derive(Serialize)]
pub(super) struct ChangedTotal {
    /// The metric's name in the input.
    pub metric: String,
    /// The metric's name in the output. `None` if the metric was not found there.
    pub becomes: Option<String>,
    /// The unit from the GPU catalogue. Empty for other metrics.
    pub unit: &'static str,
    /// Whether the metric is a counter, so that `before` and `after` are increases.
    pub counter: bool,
    pub before: f64,
    pub after: f64,
    /// Whether the only change is that double counting has ended.
    pub corrected: bool,
}

/// Identifies the series that are summed together: those with one metric name and, for a GPU
/// metric, one field of the catalogue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MetricKey<'a> {
    name: &'a str,
    /// The field's index in the GPU catalogue.
    field: Option<usize>,
}

impl MetricKey<'_> {
    fn field(self) -> Option<Field> {
        self.field.map(|index| Field::ALL[index])
    }
}

/// The sums over the series of one metric.
#[derive(Clone, Copy, Default)]
struct Sum {
    is_counter: bool,
    /// The sum of the live series' last values.
    value: f64,
    increase: f64,
    /// The most that the sum may have lost by values being cut to whole units, such as MiB.
    precision: f64,
}

/// Whether a series is a counter. An untyped series is judged by its name.
pub(super) fn is_counter(series: TrackedSeries<'_>) -> bool {
    if let Some(gpu) = &series.stats.gpu {
        return gpu.field.row().is_counter();
    }
    match series.view.metric.kind {
        Kind::Gauge => false,
        Kind::Sum { monotonic, .. } => monotonic,
        Kind::Prometheus(FamilyType::Unknown) => {
            let suffixes = ["_total", "_count", "_sum", "_bucket"];
            suffixes.iter().any(|suffix| series.name().ends_with(suffix))
        }
        Kind::Prometheus(family) => {
            matches!(family, FamilyType::Counter | FamilyType::Histogram | FamilyType::Summary)
        }
        _ => true,
    }
}

/// How the series of a metric are best combined: as the GPU catalogue says, or else as the metric's
/// name suggests.
pub(super) fn fold_of(series: TrackedSeries<'_>) -> Fold {
    if let Some(gpu) = &series.stats.gpu {
        return gpu.field.row().fold;
    }
    if let Some(row) = catalogue::row_of(series.name()) {
        return row.fold;
    }
    let name = series.name().to_lowercase();
    let is_non_additive = name.ends_with("_time_seconds")
        || name.split(['_', '.', ':']).any(|word| NON_ADDITIVE_WORDS.contains(&word));
    if is_non_additive && !is_counter(series) { Fold::Max } else { Fold::Sum }
}

/// Sums each metric whose series can be added up. Buckets and quantiles are left out.
fn sums<'a>(tracker: &'a SeriesTracker, store: &'a Store) -> BTreeMap<MetricKey<'a>, Sum> {
    let mut sums = BTreeMap::<_, Sum>::new();
    for series in tracker.iter(store) {
        let TrackedSeries { stats, view } = series;
        let is_bucket_or_quantile =
            !view.label("le").is_empty() || !view.label("quantile").is_empty();
        let is_additive = series.name().ends_with(":sum") || fold_of(series) == Fold::Sum;
        if is_bucket_or_quantile || !is_additive {
            continue;
        }
        let field = stats.gpu.as_ref().map(|gpu| gpu.field as usize);
        let sum = sums.entry(MetricKey { name: series.name(), field }).or_default();
        sum.is_counter |= is_counter(series);
        sum.increase += stats.increase;
        if stats.is_live {
            sum.value += stats.value.unwrap_or_default();
        }
        if let Some(gpu) = &stats.gpu {
            sum.precision += gpu.precision();
        }
    }
    sums
}

/// The metric of the output that an input metric became.
struct Counterpart<'a> {
    name: &'a str,
    sum: Sum,
    /// Whether the output's metric is a sum that `aggregate` made of the input's series, rather
    /// than those series themselves.
    is_rollup: bool,
}

/// The sums of the output's metrics.
struct Output<'a> {
    sums: BTreeMap<MetricKey<'a>, Sum>,
    /// The first of `sums` for each metric name.
    by_name: BTreeMap<&'a str, Sum>,
}

impl<'a> Output<'a> {
    fn new(sums: BTreeMap<MetricKey<'a>, Sum>) -> Self {
        let mut by_name = BTreeMap::new();
        for (key, &sum) in &sums {
            by_name.entry(key.name).or_insert(sum);
        }
        Self { sums, by_name }
    }

    /// Finds what an input metric became: the same metric, the same GPU field under another name, or
    /// a rollup of either.
    fn counterpart(&self, input: MetricKey<'a>, is_counter: bool) -> Option<Counterpart<'a>> {
        if let Some(&sum) = self.sums.get(&input) {
            return Some(Counterpart { name: input.name, sum, is_rollup: false });
        }
        if input.field.is_some()
            && let Some((key, &sum)) = self.sums.iter().find(|(key, _)| key.field == input.field)
        {
            return Some(Counterpart { name: key.name, sum, is_rollup: false });
        }
        if let Some(rollup) = self.rollup_of(input.name, is_counter) {
            return Some(rollup);
        }
        let row = input.field()?.row();
        // Some GPU fields share one metric name, and differ by a label. A sum under that name is
        // not the sum of any one of them, so it cannot be compared with the input.
        if row.label.is_some() {
            return None;
        }
        self.rollup_of(row.name, is_counter)
    }

    /// Finds the sum that `aggregate` made of the metric `name`.
    fn rollup_of(&self, name: &str, is_counter: bool) -> Option<Counterpart<'a>> {
        let rollup_name = if is_counter {
            format!("{}:sum_total", name.trim_end_matches("_total"))
        } else {
            format!("{name}:sum")
        };
        let (&name, &sum) = self.by_name.get_key_value(rollup_name.as_str())?;
        Some(Counterpart { name, sum, is_rollup: true })
    }
}

/// The factor that converts a counterpart's values to the base unit. It is 1, except for the rollup
/// of a DCGM metric, which keeps DCGM's unit.
fn scale_to_base(input: MetricKey<'_>, counterpart: &Counterpart<'_>) -> f64 {
    if counterpart.is_rollup
        && input.field.is_some()
        && counterpart.name.starts_with(input.name)
        && let Some(Meaning::Field(_, scale)) = dcgm::meaning(input.name)
    {
        return scale.to_base(1.0);
    }
    1.0
}

/// Finds the metrics whose sums change. Unexpected changes come before corrected double counting.
pub(super) fn find(
    replay: &Replay,
    double_counts: &[DoubleCount],
    store: &Store,
) -> Vec<ChangedTotal> {
    let output = Output::new(sums(&replay.after, store));
    let has_history = replay.before.has_history;
    let mut totals = Vec::new();
    for (key, input) in sums(&replay.before, store) {
        let is_counter = input.is_counter;
        let measure = |sum: Sum| if is_counter { sum.increase } else { sum.value };
        let before = measure(input);
        // Counters are compared by their increase. Skip one that has none because the input covers
        // only one moment.
        if is_counter && !has_history && before == 0.0 {
            continue;
        }
        let counterpart = output.counterpart(key, is_counter);
        let mut after = 0.0;
        let mut tolerance = 0.0;
        if let Some(counterpart) = &counterpart {
            // If the input spans time, skip a gauge that `aggregate` has summed. That result is a
            // mean over a window, and need not equal the sum of the last values.
            if counterpart.is_rollup && !is_counter && has_history {
                continue;
            }
            after = measure(counterpart.sum) * scale_to_base(key, counterpart);
            if counterpart.name != key.name {
                tolerance = counterpart.sum.precision;
            }
        }
        let equals_after =
            |value: f64| (value - after).abs() <= tolerance + RELATIVE_TOLERANCE * value.abs();
        if equals_after(before) || !(before + after).is_finite() {
            continue;
        }
        let counted_once = double_counts
            .iter()
            .find(|double| double.metric == key.name)
            .map(|double| if is_counter { double.actual_increase } else { double.actual });
        totals.push(ChangedTotal {
            metric: key.name.into(),
            corrected: counterpart.is_some() && counted_once.is_some_and(equals_after),
            becomes: counterpart.map(|counterpart| counterpart.name.into()),
            unit: key.field().map_or("", |field| field.row().unit),
            counter: is_counter,
            before,
            after,
        });
    }
    totals.sort_by_key(|total| (total.corrected, total.becomes.is_none(), total.unit.is_empty()));
    totals
}
