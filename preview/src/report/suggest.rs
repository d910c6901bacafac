//! Suggests rules that would save series if they were added at the end of the pipeline.
//!
//! Invariants:
//! - No rule touches a health signal. Labels are removed only by `aggregate`, so no series collide.
//! - No two suggestions touch the same metric, so their savings add up.
//! - Each saving is measured: the rule is built, and the output's series are put through it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use gpupipe_gpu::catalogue::{self, Field, Fold, Scope};
use gpupipe_model::store::Store;
use gpupipe_model::{Batch, FamilyType, Kind, Point, Timestamp};
use serde::Serialize;

use super::config_summary::ConfigSummary;
use super::rule::{Candidate, DEVICE_LABELS, Rule};
use super::{labels, totals};
use crate::config::{ConfigInput, ConfigLoader, Stage};
use crate::gpu_metric::GpuMetric;
use crate::label_roles;
use crate::tracker::{SeriesTracker, TrackedSeries};

const MAX_SUGGESTIONS: usize = 3;
/// The most metrics in one suggestion. The metrics with the largest estimated savings are kept.
const MAX_METRICS: usize = 6;
/// How many rules are measured, of those with the largest estimated savings.
const MAX_TRIALS: usize = 8;
/// The fields that dashboards, joins and accounting need for each card, and not just for each node.
const PER_CARD_FIELDS: [Field; 7] = [
    Field::Power,
    Field::Energy,
    Field::MemoryUsed,
    Field::KernelActive,
    Field::EngineActive,
    Field::SmActive,
    Field::TensorActive,
];

/// A processor that the user could add.
#[derive(Serialize)]
pub(super) struct Suggestion {
    /// What the processor does, as a sentence.
    pub text: String,
    /// How many series the processor saved when it was tried.
    pub saves: u64,
    pub toml: String,
}

/// A rule that suits one metric.
struct Proposal {
    rule: Rule,
    /// The output of `aggregate` to use. `None` if the rule drops the metric.
    output: Option<&'static str>,
    estimated_saving: u64,
}

/// Whether a name can be written in a selector, a regular expression and TOML without quoting.
fn is_plain_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:.".contains(c))
}

/// Whether a metric is already an output of `aggregate`. A colon alone does not show that, since
/// other programs put colons in their names too.
fn is_rollup(name: &str) -> bool {
    const OUTPUTS: [&str; 9] =
        ["sum", "avg", "min", "max", "count", "samples", "sum_total", "rate", "histogram"];
    let Some((_, suffix)) = name.rsplit_once(':') else { return false };
    let is_quantile = suffix
        .strip_prefix('p')
        .is_some_and(|digits| digits.split('_').all(|part| part.parse::<u32>().is_ok()));
    is_quantile || OUTPUTS.contains(&suffix)
}

/// Whether a rule may be suggested for a metric. Health signals, info metrics and what gpupipe
/// itself produces are left alone.
fn may_reduce(name: &str, series: &[TrackedSeries<'_>]) -> bool {
    let mut gpu_metrics = series.iter().filter_map(|series| series.stats.gpu.as_ref());
    let is_health =
        catalogue::is_health_signal(name) || gpu_metrics.any(|gpu| gpu.field.row().health);
    let is_generated =
        name.starts_with("gpupipe_") || name.starts_with("gpu_usage_") || is_rollup(name);
    is_plain_name(name) && !is_health && !is_generated && !name.ends_with("_info")
}

/// The rule that drops a metric, if the metric is of a kind that is seldom needed.
fn drop_rule(series: &[TrackedSeries<'_>]) -> Option<Rule> {
    let first = series.first()?;
    let name = first.name();
    let field = first.stats.gpu.as_ref().map(|gpu| gpu.field);
    let is_video_or_vgpu =
        matches!(field, Some(Field::EncoderActive | Field::DecoderActive | Field::VgpuLicensed));
    let rule = |processor_name, description| Some(Rule::Drop { processor_name, description });
    if is_video_or_vgpu && series.iter().all(|series| series.stats.is_always_zero) {
        rule("drop_unused", "video and vGPU figures, which are 0 on every card")
    } else if ["go_", "promhttp_", "python_"].iter().any(|prefix| name.starts_with(prefix)) {
        rule("drop_runtime", "the exporters' figures about their own runtime")
    } else if name.ends_with("_created") {
        rule("drop_created", "the times at which counters were created")
    } else if name.ends_with("_bucket") && !first.view.label("le").is_empty() {
        rule("drop_buckets", "histograms' buckets, if their means are enough")
    } else {
        None
    }
}

/// The output of `aggregate` that suits a series. `None` if such series cannot be rolled up.
fn rollup_output(series: TrackedSeries<'_>) -> Option<&'static str> {
    match series.view.metric.kind {
        Kind::Histogram(_) | Kind::ExponentialHistogram(_) => return Some("histogram"),
        Kind::Summary | Kind::Prometheus(FamilyType::Summary | FamilyType::Histogram) => {
            return None;
        }
        _ => {}
    }
    match totals::fold_of(series) {
        Fold::Union => None,
        _ if totals::is_counter(series) => Some("total"),
        Fold::Sum => Some("sum"),
        Fold::Mean => Some("avg"),
        Fold::Max => Some("max"),
    }
}

/// How many of a metric's series would be merged away if the labels that `is_removed` selects went.
fn saving_without(series: &[TrackedSeries<'_>], is_removed: impl Fn(&str) -> bool) -> u64 {
    let mut remaining = BTreeSet::new();
    for tracked in series {
        let kept = tracked.view.labels().filter(|label| !is_removed(label.key));
        remaining.insert(kept.map(|label| (label.key, label.value)).collect::<Vec<_>>());
    }
    (series.len() - remaining.len()) as u64
}

/// Proposes a rule for the series of one metric.
fn propose(series: &[TrackedSeries<'_>], config: &ConfigSummary) -> Option<Proposal> {
    let first = *series.first()?;
    if let Some(rule) = drop_rule(series) {
        let estimated_saving = series.iter().map(|series| series.stats.cost).sum();
        return Some(Proposal { rule, output: None, estimated_saving });
    }
    let output = rollup_output(first)?;
    if let Some(gpu) = &first.stats.gpu {
        return propose_for_gpu_metric(series, gpu, output);
    }
    // No rule is proposed for a card's metric that the GPU catalogue lacks. An exporter may repeat
    // such a metric for each holder of the card, and a sum would then count the card twice.
    if !label_roles::card(first.view).is_empty() {
        return None;
    }
    let must_stay = |key: &String| {
        key.contains(&config.tenant_label)
            || key == "le"
            || key == "quantile"
            || !is_plain_name(key)
    };
    let mut multipliers = labels::multipliers(series).into_iter();
    let best = multipliers.find(|multiplier| !multiplier.labels.iter().any(must_stay))?;
    Some(Proposal {
        rule: Rule::Without(best.labels),
        output: Some(output),
        estimated_saving: best.adds,
    })
}

/// Proposes a rule for a metric of the GPU catalogue: merge each device's copies if there are any,
/// and otherwise roll up by node.
fn propose_for_gpu_metric(
    series: &[TrackedSeries<'_>],
    gpu: &GpuMetric,
    output: &'static str,
) -> Option<Proposal> {
    if !gpu.is_hardware() {
        return None;
    }
    let is_per_card = gpu.field.row().scope == Scope::Card;
    let makes_copies = |key: &str| {
        label_roles::names_holder(key) || (is_per_card && label_roles::names_instance(key))
    };
    let copies = saving_without(series, makes_copies);
    if copies > 0 {
        let keys = series.iter().flat_map(|series| series.view.labels().map(|label| label.key));
        let keys: BTreeSet<_> =
            keys.filter(|key| makes_copies(key) && is_plain_name(key)).collect();
        return Some(Proposal {
            rule: Rule::OncePerDevice(keys.into_iter().map(String::from).collect()),
            output: Some("max"),
            estimated_saving: copies,
        });
    }
    let view = series.first()?.view;
    let is_normalized = !view.label("gpu_uuid").is_empty() && !view.label("node").is_empty();
    if !is_normalized || PER_CARD_FIELDS.contains(&gpu.field) {
        return None;
    }
    Some(Proposal {
        rule: Rule::PerNode,
        output: Some(output),
        estimated_saving: saving_without(series, |key| DEVICE_LABELS.contains(&key)),
    })
}

/// A rule, and the metrics that it would be applied to.
struct Trial {
    rule: Rule,
    candidates: Vec<Candidate>,
}

/// Groups the output's metrics by the rule proposed for them, and returns the rules with the largest
/// estimated savings.
fn plan_trials(output: &SeriesTracker, config: &ConfigSummary, store: &Store) -> Vec<Trial> {
    let mut by_metric = BTreeMap::<&str, Vec<_>>::new();
    for series in output.iter(store) {
        by_metric.entry(series.name()).or_default().push(series);
    }
    let mut by_rule = BTreeMap::<Rule, Vec<Candidate>>::new();
    for (name, series) in by_metric {
        if may_reduce(name, &series)
            && let Some(Proposal { rule, output, estimated_saving }) = propose(&series, config)
            && estimated_saving > 0
        {
            let candidate = Candidate { metric: name.into(), output, estimated_saving };
            by_rule.entry(rule).or_default().push(candidate);
        }
    }
    let mut trials = Vec::new();
    for (rule, mut candidates) in by_rule {
        candidates.sort_by_key(|candidate| Reverse(candidate.estimated_saving));
        candidates.truncate(MAX_METRICS);
        trials.push(Trial { rule, candidates });
    }
    trials.sort_by_key(|trial| {
        Reverse(trial.candidates.iter().map(|candidate| candidate.estimated_saving).sum::<u64>())
    });
    trials.truncate(MAX_TRIALS);
    trials
}

/// Builds the processor in `toml`, runs it on one point of each of the candidates' series, and
/// returns how many series it saves. `None` if it saves none, or if a rollup loses a whole metric.
fn measure_saving(
    toml: &str,
    candidates: &[Candidate],
    output: &SeriesTracker,
    load: ConfigLoader,
    store: &mut Store,
) -> Option<u64> {
    let pipeline = load(ConfigInput::Text(toml)).ok()?.pop()?;
    // What `intake` would merge is no saving of the rule.
    let mut chain = Stage::chain(pipeline.stages.into_iter().filter(|stage| !stage.is_implicit));
    let now = Timestamp::now();
    let mut batch = Batch::default();
    let mut cost_before = 0;
    for (point, series) in output.first_points.iter().zip(output.iter(store)) {
        if !candidates.iter().any(|candidate| candidate.metric == series.name()) {
            continue;
        }
        // NaN and infinities are replaced with 0 for this trial of the rule. `aggregate` would
        // leave them out, and their series would wrongly count as saved.
        if point.number().is_some_and(|value| !value.is_finite()) {
            batch.push(Point::sample(point.series, now, 0.0));
        } else {
            batch.push(Point { time: now, ..point });
        }
        cost_before += series.stats.cost;
    }

    let mut remaining = SeriesTracker::default();
    chain.process(&mut batch, store, now);
    remaining.add(&batch, store, now);
    batch.clear();
    chain.flush(&mut batch, store, now);
    remaining.add(&batch, store, now);

    for rolled_up in candidates.iter().filter(|candidate| candidate.output.is_some()) {
        let stem = rolled_up.metric.trim_end_matches("_total");
        if !remaining.iter(store).any(|series| series.name().starts_with(stem)) {
            return None;
        }
    }
    cost_before.checked_sub(remaining.cost()).filter(|&saving| saving > 0)
}

/// Finds the rules that would save most of the output's series, with the largest saving first.
pub(super) fn find(
    output: &SeriesTracker,
    config: &ConfigSummary,
    load: ConfigLoader,
    store: &mut Store,
) -> Vec<Suggestion> {
    let mut used_names = config.defined_processors.clone();
    let mut suggestions = Vec::new();
    for Trial { rule, mut candidates } in plan_trials(output, config, store) {
        candidates.retain(|candidate| {
            let alone = std::slice::from_ref(candidate);
            measure_saving(&rule.toml("trial", alone), alone, output, load, store).is_some()
        });
        let mut name = rule.processor_name();
        while used_names.contains(&name) {
            name += "_2";
        }
        let toml = rule.toml(&name, &candidates);
        used_names.push(name);
        if let Some(saves) = measure_saving(&toml, &candidates, output, load, store) {
            suggestions.push(Suggestion { text: rule.description(), saves, toml });
        }
    }
    suggestions.sort_by_key(|suggestion| Reverse(suggestion.saves));
    suggestions.truncate(MAX_SUGGESTIONS);
    suggestions
}
