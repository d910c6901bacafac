//! Rules that would save series, were they added at the end of the pipeline.
//!
//! Invariants:
//! - No rule touches a health signal, and a label goes only by `aggregate`, so nothing collides.
//! - No two suggestions touch one metric, so their savings add up.
//! - A saving is measured: the rule is built, and the result's series are put through it.

use std::collections::{BTreeMap, BTreeSet};
use std::slice::from_ref;

use gpupipe_gpu::catalogue::{self, Field, Fold, Scope};
use gpupipe_model::store::{SeriesView, Store};
use gpupipe_model::{Batch, FamilyType, Kind, Point, Timestamp};
use serde::Serialize;

use super::remedy::{CARD, Proposal, Remedy};
use super::{Setup, labels, totals};
use crate::config::{ConfigInput, ConfigLoader, Stage};
use crate::figure;
use crate::tally::{Series, Tally};

const MAX_SUGGESTIONS: usize = 3;
/// Of one suggestion, which takes the metrics with most series.
const MAX_METRICS: usize = 6;
/// How many are measured, of those that promise most.
const MAX_TRIALS: usize = 8;
/// What dashboards, joins and accounting need for each card.
const ESSENTIAL: [Field; 7] = [
    Field::Power,
    Field::Energy,
    Field::MemoryUsed,
    Field::KernelActive,
    Field::EngineActive,
    Field::SmActive,
    Field::TensorActive,
];

#[derive(Serialize)]
pub(super) struct Suggestion {
    pub text: String,
    pub saves: u64,
    pub toml: String,
}

type Members<'a> = [(&'a Series, SeriesView<'a>)];

/// Whether a name can stand in a selector, a pattern and TOML as it is.
fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:.".contains(c))
}

/// Whether `aggregate` has made it already. Other programs' names have colons too.
fn is_rollup(name: &str) -> bool {
    const OUTPUTS: [&str; 9] =
        ["sum", "avg", "min", "max", "count", "samples", "sum_total", "rate", "histogram"];
    let is_quantile = |word: &str| {
        word.strip_prefix('p')
            .is_some_and(|own| own.split('_').all(|part| part.parse::<u32>().is_ok()))
    };
    name.rsplit_once(':').is_some_and(|(_, word)| OUTPUTS.contains(&word) || is_quantile(word))
}

fn reason_to_drop(members: &Members<'_>) -> Option<Remedy> {
    let (first, view) = members.first()?;
    let (name, field) = (&view.metric.name, first.figure.as_ref().map(|own| own.field));
    let is_optional =
        matches!(field, Some(Field::EncoderActive | Field::DecoderActive | Field::VgpuLicensed));
    if is_optional && members.iter().all(|(own, _)| own.is_always_zero) {
        Some(Remedy::Drop("drop_unused", "video and vGPU figures, which are 0 on every card"))
    } else if ["go_", "promhttp_", "python_"].iter().any(|prefix| name.starts_with(prefix)) {
        Some(Remedy::Drop("drop_runtime", "the exporters' figures about their own runtime"))
    } else if name.ends_with("_created") {
        Some(Remedy::Drop("drop_created", "the times at which counters were created"))
    } else if name.ends_with("_bucket") && !view.label("le").is_empty() {
        Some(Remedy::Drop("drop_buckets", "histograms' buckets, if their means are enough"))
    } else {
        None
    }
}

/// How many series would go if only the labels that `stays` were left.
fn merging(members: &Members<'_>, stays: impl Fn(&str) -> bool) -> u64 {
    let key = |view: &SeriesView<'_>| -> Vec<String> {
        view.labels()
            .filter(|own| stays(own.key))
            .map(|own| [own.key, own.value].join("="))
            .collect()
    };
    (members.len() - members.iter().map(|(_, view)| key(view)).collect::<BTreeSet<_>>().len())
        as u64
}

fn propose(members: &Members<'_>, setup: &Setup) -> Option<(Remedy, &'static str, u64)> {
    let &(first, view) = members.first()?;
    if let Some(remedy) = reason_to_drop(members) {
        return Some((remedy, "", members.iter().map(|(own, _)| own.cost).sum()));
    }
    let output = match (view.metric.kind, totals::fold(first, view)) {
        (Kind::Histogram(_) | Kind::ExponentialHistogram(_), _) => "histogram",
        (Kind::Summary | Kind::Prometheus(FamilyType::Summary | FamilyType::Histogram), _) => {
            return None;
        }
        (_, Fold::Union) => return None,
        _ if totals::is_counter(first, view) => "total",
        (_, Fold::Sum) => "sum",
        (_, Fold::Mean) => "avg",
        (_, Fold::Max) => "max",
    };
    let Some(figure) = &first.figure else {
        let tenant = setup.tenant_label.as_deref().unwrap_or("namespace");
        let must_stay = |key: &String| {
            key.contains(tenant) || ["le", "quantile"].contains(&&**key) || !is_plain(key)
        };
        let mut found = labels::among(members).into_iter();
        let best = found.find(|own| !own.labels.iter().any(must_stay))?;
        // A sum over an exporter's lines would count a shared card twice.
        return figure::card(view).is_empty().then_some((
            Remedy::Without(best.labels),
            output,
            best.adds,
        ));
    };
    if !figure.is_hardware() {
        return None;
    }
    let is_cards = figure.field.row().scope == Scope::Card;
    let makes_copies =
        |key: &str| figure::names_holder(key) || is_cards && figure::names_instance(key);
    let copies = merging(members, |key| !makes_copies(key));
    if copies > 0 {
        let keys = members.iter().flat_map(|(_, view)| view.labels().map(|label| label.key));
        let keys: BTreeSet<_> = keys.filter(|key| makes_copies(key) && is_plain(key)).collect();
        return Some((Remedy::Once(keys.into_iter().map(String::from).collect()), "max", copies));
    }
    let is_portable = !view.label("gpu_uuid").is_empty() && !view.label("node").is_empty();
    (is_portable && !ESSENTIAL.contains(&figure.field))
        .then(|| (Remedy::PerNode, output, merging(members, |key| !CARD.contains(&key))))
}

/// How many series `toml` saves of `metrics`. `None` if it saves none, or loses them all by mistake.
fn measure(
    load: ConfigLoader,
    toml: &str,
    metrics: &[Proposal],
    result: &Tally,
    store: &mut Store,
) -> Option<u64> {
    let mut chain = Stage::chain(load(ConfigInput::Text(toml)).ok()?.pop()?.stages);
    let (now, mut batch, mut cost) = (Timestamp::now(), Batch::default(), 0);
    for (point, series) in result.firsts.iter().zip(&result.series) {
        if metrics.iter().any(|own| own.metric == store.view(series.id).metric.name) {
            let is_odd = point.number().is_some_and(|value| !value.is_finite());
            batch.push(if is_odd {
                Point::sample(point.series, now, 0.0)
            } else {
                Point { time: now, ..point }
            });
            cost += series.cost;
        }
    }
    let mut left = Tally::default();
    chain.process(&mut batch, store, now);
    left.add(&batch, store, now);
    batch.clear();
    chain.flush(&mut batch, store, now);
    left.add(&batch, store, now);
    let is_kept = |own: &Proposal| {
        let stem = own.metric.trim_end_matches("_total");
        own.output.is_empty()
            || left.views(store).any(|(_, view)| view.metric.name.starts_with(stem))
    };
    cost.checked_sub(left.cost()).filter(|&saves| saves > 0 && metrics.iter().all(is_kept))
}

/// Those that save most first.
pub(super) fn find(result: &Tally, setup: &Setup, store: &mut Store) -> Vec<Suggestion> {
    let mut metrics = BTreeMap::<&str, Vec<_>>::new();
    result.views(store).for_each(|own| metrics.entry(&own.1.metric.name).or_default().push(own));
    let mut remedies = BTreeMap::<Remedy, Vec<Proposal>>::new();
    for (name, members) in metrics {
        let is_health = catalogue::is_health_signal(name)
            || members
                .iter()
                .any(|(own, _)| own.figure.as_ref().is_some_and(|own| own.field.row().health));
        let is_made = name.starts_with("gpupipe_")
            || name.starts_with("gpu_usage_")
            || name.ends_with("_info");
        if is_plain(name)
            && !is_health
            && !is_made
            && !is_rollup(name)
            && let Some((remedy, output, promise @ 1..)) = propose(&members, setup)
        {
            remedies.entry(remedy).or_default().push(Proposal {
                metric: name.into(),
                output,
                promise,
            });
        }
    }
    let mut remedies: Vec<_> = remedies.into_iter().collect();
    for (_, proposals) in &mut remedies {
        proposals.sort_by_key(|own| std::cmp::Reverse(own.promise));
        proposals.truncate(MAX_METRICS);
    }
    remedies
        .sort_by_key(|(_, all)| std::cmp::Reverse(all.iter().map(|own| own.promise).sum::<u64>()));

    let (mut taken, mut found) = (setup.defined.clone(), Vec::new());
    for (remedy, mut proposals) in remedies.into_iter().take(MAX_TRIALS) {
        proposals.retain(|own| {
            let (alone, keys) = (from_ref(own), remedy.write(from_ref(own)).2);
            measure(setup.load, &format!("[processors.trial]\n{keys}"), alone, result, store)
                .is_some()
        });
        let (text, mut name, keys) = remedy.write(&proposals);
        while taken.contains(&name) {
            name += "_2";
        }
        let toml = format!("[processors.{name}]\n{keys}");
        taken.push(name);
        found.extend(
            measure(setup.load, &toml, &proposals, result, store).map(|saves| Suggestion {
                text,
                saves,
                toml,
            }),
        );
    }
    found.sort_by_key(|own| std::cmp::Reverse(own.saves));
    found.truncate(MAX_SUGGESTIONS);
    found
}
