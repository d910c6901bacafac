//! What a preview found. These structs are its JSON, so their fields' names are promised.

mod doubles;
mod fleet;
mod labels;
mod losses;
mod remedy;
mod shares;
mod suggest;
mod tables;
mod text;
mod totals;

use std::collections::BTreeSet;

pub(super) use fleet::FleetOptions;
use gpupipe_model::store::{SeriesView, Store};
use gpupipe_processors::budget;
use gpupipe_processors::limits::Limits;
use gpupipe_terminal::Failure;
use gpupipe_terminal::harmless_lines;
pub(super) use losses::Overflows;
use serde::Serialize;

use super::figure;
use super::input::Stream;
use super::replay::Replay;
use crate::config::{ConfigLoader, OfflinePipeline};

/// What the report must know of the config.
pub(super) struct Setup {
    pipeline: Option<String>,
    processors: Vec<String>,
    /// The names that a suggested processor cannot have.
    defined: Vec<String>,
    tenant_label: Option<String>,
    /// Those that hold series back.
    budgets: Vec<Limits>,
    normalizes: bool,
    relabels: bool,
    /// Builds suggested rules, to measure them.
    load: ConfigLoader,
}

impl Setup {
    pub(super) fn of(line: &OfflinePipeline, load: ConfigLoader) -> Self {
        let of_kind = |kind| line.stages.iter().filter(move |stage| stage.kind == kind);
        let limits = |kind| of_kind(kind).map(|stage| stage.limits.clone());
        let mut tenant_labels = limits("budget").chain(limits("gpu_accounting"));
        Self {
            pipeline: line.name.clone(),
            processors: line.stages.iter().map(|stage| stage.name.clone()).collect(),
            defined: line.defined_processors.clone(),
            load,
            tenant_label: tenant_labels
                .find_map(|own| own.tenant_label.filter(|own| !own.is_empty())),
            budgets: limits("budget")
                .filter(|own| own.overflow.as_deref() != Some("report"))
                .map(|own| Limits {
                    health_reserve: own.health_reserve.or(Some(budget::HEALTH_RESERVE)),
                    ..own
                })
                .collect(),
            normalizes: of_kind("gpu_normalize").next().is_some(),
            relabels: of_kind("relabel").next().is_some(),
        }
    }

    /// Empty if it has none. A scraper or `gpu_normalize` moves a tenant between the two labels.
    fn tenant<'a>(&self, series: SeriesView<'a>) -> &'a str {
        let own = self.tenant_label.as_deref().unwrap_or("namespace");
        let keys = ["exported_namespace", own, "k8s.namespace.name"];
        let keys = if own == "namespace" { &keys[..] } else { &keys[1..2] };
        figure::first(series, keys)
    }
}

pub(super) struct Findings<'a> {
    pub setup: Setup,
    pub stream: &'a Stream,
    pub replay: &'a Replay,
    pub skipped: u64,
}

/// Something on both sides of the processors.
#[derive(Clone, Copy, Default, PartialEq, Serialize)]
struct Pair<T> {
    before: T,
    after: T,
}

#[derive(Serialize)]
struct Input {
    pages: usize,
    recordings: usize,
    nodes: usize,
    cards: usize,
    samples: u64,
    seconds: f64,
    skipped_lines: u64,
}

#[derive(Serialize)]
pub(super) struct Report {
    pipeline: Option<String>,
    processors: Vec<String>,
    input: Input,
    /// Every series that there was.
    series: Pair<u64>,
    /// The most that were live at once.
    peak_series: Pair<u64>,
    metrics: Vec<shares::Share>,
    tenants: Vec<shares::Share>,
    labels: Pair<Vec<labels::Multiplier>>,
    double_counting: Vec<doubles::Double>,
    totals: Vec<totals::Total>,
    collisions: Vec<losses::Collision>,
    overflow: Vec<losses::Overflow>,
    dropped: Vec<losses::Dropped>,
    fleet: Option<fleet::Fleet>,
    suggestions: Vec<suggest::Suggestion>,
    #[serde(skip)]
    setup: Setup,
}

impl Report {
    pub(super) fn new(findings: Findings<'_>, fleet: &FleetOptions, store: &mut Store) -> Self {
        let Findings { setup, stream, replay, skipped } = findings;
        let registry = replay.registry.read();
        let Replay { before, after, .. } = replay;
        let suggestions = suggest::find(after, &setup, store);
        let store = &*store;
        let distinct = |name: for<'a> fn(SeriesView<'a>) -> &'a str| {
            // Where there are cards, other series may call the same machine by another name.
            let names = |is_card: bool| {
                let own = before.views(store).filter(|(own, _)| own.figure.is_some() == is_card);
                own.map(|(_, view)| name(view))
                    .filter(|name| !name.is_empty())
                    .collect::<BTreeSet<_>>()
                    .len()
            };
            Some(names(true)).filter(|&count| count > 0).unwrap_or_else(|| names(false))
        };
        let (named, cards) = (distinct(figure::node), distinct(figure::card));
        let input = Input {
            pages: stream.pages,
            recordings: stream.recordings,
            // The first of several pages that name no node is given no `instance`.
            nodes: if named == 0 || cards == 0 { named.max(stream.targets).max(1) } else { named },
            cards,
            samples: before.samples,
            seconds: replay.duration().as_secs_f64(),
            skipped_lines: skipped,
        };
        let double_counting = doubles::find(before, store);
        Self {
            pipeline: setup.pipeline.clone(),
            processors: setup.processors.clone(),
            series: Pair { before: before.cost(), after: after.cost() },
            peak_series: Pair { before: before.peak, after: after.peak },
            metrics: shares::by_metric(replay, store),
            tenants: shares::by_tenant(replay, &setup, store),
            labels: Pair { before: labels::find(before, store), after: labels::find(after, store) },
            totals: totals::find(replay, &double_counting, store),
            double_counting,
            collisions: losses::collisions(&registry, replay, store),
            overflow: replay.overflows.rows(),
            dropped: losses::dropped(&registry),
            fleet: fleet::project(fleet, input.nodes, replay, &setup, store),
            suggestions,
            input,
            setup,
        }
    }

    pub(super) fn json(&self) -> Result<String, Failure> {
        let json = serde_json::to_string_pretty(self);
        let json = json.map_err(|cause| Failure::Runtime(format!("error: {cause}")))?;
        Ok(harmless_lines(&json) + "\n")
    }
}
