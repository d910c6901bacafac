//! Finds GPU readings that the input has more than once for a device, so that their sum is too high.

use std::collections::{BTreeMap, BTreeSet};

use gpupipe_gpu::catalogue::{Field, Fold, Scope};
use gpupipe_model::store::{SeriesView, Store};
use gpupipe_terminal::quantity;
use serde::Serialize;

use crate::gpu_metric::GpuMetric;
use crate::label_roles;
use crate::tracker::{SeriesStats, SeriesTracker};

/// A metric whose sum over all series counts some devices more than once.
#[derive(Serialize)]
pub(super) struct DoubleCount {
    pub metric: String,
    /// The unit of `sum` and `actual`.
    pub unit: &'static str,
    /// The sum over all series, as a query would give it.
    pub sum: f64,
    /// The sum with each device counted once.
    pub actual: f64,
    /// A sentence for the user that gives the sum over all series, and the sum with each device
    /// counted once.
    pub text: String,
    #[serde(skip)]
    pub field: Field,
    /// The metric's increase over the input, with each device counted once.
    #[serde(skip)]
    pub actual_increase: f64,
    /// What the readings are repeated for, such as "MIG instance".
    #[serde(skip)]
    pub causes: BTreeSet<&'static str>,
}

/// One of the series that report the same reading of a device.
struct DeviceSeries<'a> {
    stats: &'a SeriesStats,
    gpu: &'a GpuMetric,
    /// The values of the labels that say who holds the device.
    holder: Vec<&'a str>,
}

/// A card, or one of its MIG instances.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Device<'a> {
    card: &'a str,
    instance: &'a str,
}

type SeriesByDevice<'a> = BTreeMap<Device<'a>, Vec<DeviceSeries<'a>>>;

fn sentence(field: Field, metric: &str, sum: f64, actual: f64) -> String {
    let (subject, verb) = match field {
        Field::Power => ("power", "draw"),
        Field::Energy => ("energy", "have drawn"),
        Field::MemoryUsed => ("memory used", "use"),
        Field::MemoryFree => ("memory free", "have"),
        _ => (metric, "have"),
    };
    let sum = quantity(sum, field.row().unit);
    let actual = quantity(actual, field.row().unit);
    format!("{subject} sums to {sum}; the cards {verb} {actual}")
}

fn holder_labels(series: SeriesView<'_>) -> Vec<&str> {
    let labels = series.labels().filter(|label| label_roles::names_holder(label.key));
    labels.map(|label| label.value).collect()
}

/// What differs between two series of one device, to end the sentence "repeated for each …".
fn cause(original: &DeviceSeries<'_>, copy: &DeviceSeries<'_>) -> &'static str {
    if original.gpu.instance != copy.gpu.instance {
        "MIG instance"
    } else if original.holder != copy.holder {
        "pod or job that shares it"
    } else {
        "source that reports it"
    }
}

/// Sums one metric with and without its copies. `None` if the copies add nothing.
fn compare_sums(metric: &str, field: Field, devices: SeriesByDevice<'_>) -> Option<DoubleCount> {
    let mut sum = 0.0;
    let mut actual = 0.0;
    let mut actual_increase = 0.0;
    let mut causes = BTreeSet::new();
    for mut copies in devices.into_values() {
        // Of a device's series, only those with the newest timestamp count. An older one may be
        // that of a pod that has left, which does not duplicate the series of the next pod.
        let newest = copies.iter().map(|copy| copy.stats.time).max();
        copies.retain(|copy| Some(copy.stats.time) == newest);
        // Choose the one series that counts for the device, as `gpu_normalize` does: the one that
        // names no holder, or else the first.
        let without_holder = copies.iter().find(|copy| copy.holder.is_empty());
        let Some(original) = without_holder.or(copies.first()) else { continue };
        actual += original.stats.value.unwrap_or_default();
        actual_increase += copies.iter().map(|copy| copy.stats.increase).fold(0.0, f64::max);
        sum += copies.iter().filter_map(|copy| copy.stats.value).sum::<f64>();
        for copy in copies.iter().filter(|copy| copy.stats.id != original.stats.id) {
            causes.insert(cause(original, copy));
        }
    }
    (sum > actual).then(|| DoubleCount {
        metric: metric.into(),
        unit: field.row().unit,
        sum,
        actual,
        text: sentence(field, metric, sum, actual),
        field,
        actual_increase,
        causes,
    })
}

/// Finds the metrics that are double counted at the end of the input. Power and energy come first.
pub(super) fn find(input: &SeriesTracker, store: &Store) -> Vec<DoubleCount> {
    let mut metrics = BTreeMap::<_, SeriesByDevice<'_>>::new();
    for series in input.iter(store) {
        let stats = series.stats;
        let Some(gpu) = &stats.gpu else { continue };
        let row = gpu.field.row();
        let is_additive = gpu.is_hardware() && row.fold == Fold::Sum;
        if !is_additive || !stats.is_live || stats.value.is_none() || gpu.card.is_empty() {
            continue;
        }
        let instance = if row.scope == Scope::Card { "" } else { &gpu.instance };
        let devices = metrics.entry((series.name(), gpu.field as usize)).or_default();
        let copies = devices.entry(Device { card: &gpu.card, instance }).or_default();
        copies.push(DeviceSeries { stats, gpu, holder: holder_labels(series.view) });
    }
    let mut found = Vec::new();
    for ((metric, field_index), devices) in metrics {
        if let Some(double_count) = compare_sums(metric, Field::ALL[field_index], devices) {
            found.push(double_count);
        }
    }
    found.sort_by_key(|double_count| match double_count.field {
        Field::Power => 0,
        Field::Energy => 1,
        other => 2 + other as usize,
    });
    found
}
