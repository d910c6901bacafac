//! Figures that the input has more than once for a device, so that their sum is too high.

use std::collections::{BTreeMap, BTreeSet};

use gpupipe_gpu::catalogue::{Field, Fold, Scope};
use gpupipe_model::store::{SeriesView, Store};
use gpupipe_terminal::quantity;
use serde::Serialize;

use crate::figure::{self, Figure};
use crate::tally::{Series, Tally};

#[derive(Serialize)]
pub(super) struct Double {
    pub metric: String,
    /// Of both values.
    pub unit: &'static str,
    pub sum: f64,
    /// The sum with each device counted once.
    pub actual: f64,
    pub text: String,
    #[serde(skip)]
    pub field: Field,
    /// How much it rose, with each device counted once.
    #[serde(skip)]
    pub rise: f64,
    /// What there is a copy for.
    #[serde(skip)]
    pub causes: BTreeSet<&'static str>,
}

type Copy<'a> = (&'a Series, &'a Figure, SeriesView<'a>);

fn sentence(field: Field, metric: &str, sum: f64, actual: f64) -> String {
    let (what, verb) = match field {
        Field::Power => ("power", "draw"),
        Field::Energy => ("energy", "have drawn"),
        Field::MemoryUsed => ("memory used", "use"),
        Field::MemoryFree => ("memory free", "have"),
        _ => (metric, "have"),
    };
    let [sum, actual] = [sum, actual].map(|value| quantity(value, field.row().unit));
    format!("{what} sums to {sum}; the cards {verb} {actual}")
}

fn holder<'a>(series: SeriesView<'a>) -> Vec<&'a str> {
    series.labels().filter(|own| figure::names_holder(own.key)).map(|own| own.value).collect()
}

fn cause(one: &Copy<'_>, other: &Copy<'_>) -> &'static str {
    if one.1.instance != other.1.instance {
        "MIG instance"
    } else if holder(one.2) != holder(other.2) {
        "pod or job that shares it"
    } else {
        "source that reports it"
    }
}

/// As the input ends.
pub(super) fn find(input: &Tally, store: &Store) -> Vec<Double> {
    let mut metrics = BTreeMap::<_, BTreeMap<_, Vec<Copy<'_>>>>::new();
    for (series, view) in input.views(store).filter(|(own, _)| own.is_live && own.value.is_some()) {
        let adds_up = |own: &&Figure| own.is_hardware() && own.field.row().fold == Fold::Sum;
        let Some(figure) = series.figure.as_ref().filter(adds_up) else { continue };
        let instance = if figure.field.row().scope == Scope::Card { "" } else { &figure.instance };
        if !figure.card.is_empty() {
            let devices = metrics.entry((&view.metric.name, figure.field as usize)).or_default();
            devices.entry((&figure.card, instance)).or_default().push((series, figure, view));
        }
    }
    let mut doubles = Vec::new();
    for ((metric, field), devices) in metrics {
        let (field, mut sum, mut actual) = (Field::ALL[field], 0.0, 0.0);
        let (mut rise, mut causes) = (0.0, BTreeSet::new());
        for mut copies in devices.into_values() {
            // A pod that has left is no copy of its successor.
            let newest = copies.iter().map(|copy| copy.0.time).max();
            copies.retain(|copy| Some(copy.0.time) == newest);
            // As in `gpu_normalize`: the device's own line if there is one, or else the first.
            let Some(own) = copies.iter().min_by_key(|copy| !holder(copy.2).is_empty()) else {
                continue;
            };
            actual += own.0.value.unwrap_or_default();
            rise += copies.iter().map(|copy| copy.0.rise).fold(0.0, f64::max);
            sum += copies.iter().filter_map(|copy| copy.0.value).sum::<f64>();
            causes.extend(
                copies.iter().filter(|copy| copy.0.id != own.0.id).map(|copy| cause(own, copy)),
            );
        }
        if sum > actual {
            let (unit, text) = (field.row().unit, sentence(field, metric, sum, actual));
            doubles.push(Double {
                metric: metric.clone(),
                unit,
                sum,
                actual,
                text,
                field,
                rise,
                causes,
            });
        }
    }
    doubles.sort_by_key(|own| {
        (own.field != Field::Power, own.field != Field::Energy, own.field as usize)
    });
    doubles
}
