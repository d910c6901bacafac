//! Sums that differ after the processors. A figure is followed across names and units.
//!
//! Gauges are compared as the input ends. Counters are compared by their rise, since those that a
//! processor makes begin at 0.

use std::collections::BTreeMap;

use gpupipe_gpu::catalogue::{self, Field, Fold};
use gpupipe_gpu::dcgm::{self, Meaning};
use gpupipe_model::store::{SeriesView, Store};
use gpupipe_model::{FamilyType, Kind};
use serde::Serialize;

use super::doubles::Double;
use crate::replay::Replay;
use crate::tally::{Series, Tally};

/// Adding in another order changes a sum by less than this share.
const ROUNDING: f64 = 1e-9;

#[derive(Serialize)]
pub(super) struct Total {
    /// Its name in the input.
    pub metric: String,
    /// Its name in the result. `None` if it is gone.
    pub becomes: Option<String>,
    /// The catalogue's, or empty.
    pub unit: &'static str,
    /// The values are how much it rose.
    pub counter: bool,
    pub before: f64,
    pub after: f64,
    /// The change is just that double counting has ended.
    pub corrected: bool,
}

#[derive(Clone, Copy, Default)]
struct Sum {
    is_counter: bool,
    level: f64,
    rise: f64,
    /// What whole units may have cut off.
    slack: f64,
}

pub(super) fn is_counter(series: &Series, view: SeriesView<'_>) -> bool {
    let name = &view.metric.name;
    match (&series.figure, view.metric.kind) {
        (Some(figure), _) => figure.field.row().is_counter(),
        (_, Kind::Gauge | Kind::Prometheus(FamilyType::Gauge)) => false,
        (_, Kind::Sum { monotonic, .. }) => monotonic,
        (_, Kind::Prometheus(FamilyType::Unknown)) => {
            ["_total", "_count", "_sum", "_bucket"].iter().any(|suffix| name.ends_with(suffix))
        }
        (_, Kind::Prometheus(family)) => {
            matches!(family, FamilyType::Counter | FamilyType::Histogram | FamilyType::Summary)
        }
        _ => true,
    }
}

/// How the series of a metric combine: by the catalogue, or else by what its name suggests.
pub(super) fn fold(series: &Series, view: SeriesView<'_>) -> Fold {
    const LEVELS: [&str; 12] = [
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
    let name = view.metric.name.to_lowercase();
    let is_level = name.split(['_', '.', ':']).any(|word| LEVELS.contains(&word))
        || name.ends_with("_time_seconds");
    let row = series.figure.as_ref().map(|own| own.field.row());
    match row.or_else(|| catalogue::row_of(&view.metric.name)) {
        Some(row) => row.fold,
        None if is_level && !is_counter(series, view) => Fold::Max,
        None => Fold::Sum,
    }
}

fn sums<'a>(tally: &'a Tally, store: &'a Store) -> BTreeMap<(&'a str, Option<usize>), Sum> {
    let mut sums = BTreeMap::<_, Sum>::new();
    for (series, view) in tally.views(store) {
        let is_part = ["le", "quantile"].iter().any(|key| !view.label(key).is_empty());
        let is_rollup = view.metric.name.ends_with(":sum");
        if is_part || !is_rollup && fold(series, view) != Fold::Sum {
            continue;
        }
        let field = series.figure.as_ref().map(|own| own.field as usize);
        let sum = sums.entry((view.metric.name.as_str(), field)).or_default();
        sum.is_counter |= is_counter(series, view);
        sum.level += series.value.filter(|_| series.is_live).unwrap_or_default();
        sum.rise += series.rise;
        sum.slack += series.figure.as_ref().map_or(0.0, |own| own.precision());
    }
    sums
}

pub(super) fn find(replay: &Replay, doubles: &[Double], store: &Store) -> Vec<Total> {
    let (inputs, results) = (sums(&replay.before, store), sums(&replay.after, store));
    let names: BTreeMap<_, _> = results.iter().rev().map(|own| (own.0.0, own)).collect();
    let mut totals = Vec::new();
    for (&(metric, field), input) in &inputs {
        let row = field.map(|field| Field::ALL[field].row());
        let same = || results.get_key_value(&(metric, field));
        let renamed = || field.and_then(|_| results.iter().find(|((_, own), _)| *own == field));
        let rollup = |name: &str| {
            let rollup = match input.is_counter {
                true => format!("{}:sum_total", name.trim_end_matches("_total")),
                false => format!("{name}:sum"),
            };
            names.get(&*rollup).copied()
        };
        let portable = row.filter(|row| row.label.is_none()).map(|row| row.name);
        let kept = same().or_else(renamed);
        let result = kept.or_else(|| rollup(metric)).or_else(|| rollup(portable?));
        // A rollup is in the unit of what it was made from.
        let scale = match (result, row.and_then(|_| dcgm::meaning(metric))) {
            (Some(((name, _), _)), Some(Meaning::Figure(_, scale)))
                if kept.is_none() && name.starts_with(metric) =>
            {
                scale.to_base(1.0)
            }
            _ => 1.0,
        };
        let output = result.map_or(Sum::default(), |(_, sum)| *sum);
        let (before, after) = match input.is_counter {
            true => (input.rise, output.rise * scale),
            false => (input.level, output.level * scale),
        };
        let is_renamed = result.is_some_and(|((name, _), _)| *name != metric);
        let slack = if is_renamed { output.slack } else { 0.0 };
        let is_near = |value: f64| (value - after).abs() <= slack + ROUNDING * value.abs();
        // A rollup is a mean over its window, which a gauge's last value need not equal.
        let is_mean =
            kept.is_none() && result.is_some() && !input.is_counter && replay.before.has_history;
        let has_no_rise = input.is_counter && !replay.before.has_history && before == 0.0;
        if is_near(before) || is_mean || has_no_rise || !(before + after).is_finite() {
            continue;
        }
        let double = doubles.iter().find(|own| own.metric == metric);
        let corrected = result.is_some()
            && double
                .is_some_and(|own| is_near(if input.is_counter { own.rise } else { own.actual }));
        totals.push(Total {
            metric: metric.into(),
            becomes: result.map(|((name, _), _)| name.to_string()),
            unit: row.map_or("", |row| row.unit),
            counter: input.is_counter,
            before,
            after,
            corrected,
        });
    }
    // Surprises first.
    totals.sort_by_key(|own| (own.corrected, own.becomes.is_none(), own.unit.is_empty()));
    totals
}
