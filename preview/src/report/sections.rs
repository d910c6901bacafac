//! Gathers all sections of the report, and writes them as JSON.

use gpupipe_model::store::Store;
use gpupipe_terminal::{Failure, harmless_lines};
use serde::Serialize;

use super::before_after::BeforeAfter;
use super::config_summary::ConfigSummary;
use super::double_counting::{self, DoubleCount};
use super::fleet::{self, Fleet, FleetOptions};
use super::input_summary::InputSummary;
use super::labels::{self, Multiplier};
use super::losses::{self, Collision, Dropped};
use super::series_counts::{self, SeriesCount};
use super::suggest::{self, Suggestion};
use super::totals::{self, ChangedTotal};
use super::unplaced::{self, Unplaced};
use crate::config::ConfigLoader;
use crate::overflow::Overflow;
use crate::replay::Replay;

/// Everything that a preview found.
#[derive(Serialize)]
pub(crate) struct Report {
    pub(super) pipeline: Option<String>,
    pub(super) processors: Vec<String>,
    pub(super) input: InputSummary,
    /// The number of series, including those that ended during the input.
    pub(super) series: BeforeAfter<u64>,
    /// The most series that were live at once.
    pub(super) peak_series: BeforeAfter<u64>,
    pub(super) metrics: Vec<SeriesCount>,
    pub(super) tenants: Vec<SeriesCount>,
    pub(super) labels: BeforeAfter<Vec<Multiplier>>,
    pub(super) unplaced: Vec<Unplaced>,
    pub(super) double_counting: Vec<DoubleCount>,
    pub(super) totals: Vec<ChangedTotal>,
    pub(super) collisions: Vec<Collision>,
    pub(super) overflow: Vec<Overflow>,
    pub(super) dropped: Vec<Dropped>,
    /// The projection onto a fleet, if `--fleet` was given.
    pub(super) fleet: Option<Fleet>,
    pub(super) suggestions: Vec<Suggestion>,
}

impl Report {
    /// Analyses a finished replay. `load` builds the suggested rules, so that they can be measured.
    pub(crate) fn new(
        input: InputSummary,
        replay: &Replay,
        config: &ConfigSummary,
        fleet_options: &FleetOptions,
        load: ConfigLoader,
        store: &mut Store,
    ) -> Self {
        let readings = replay.registry.read();
        let Replay { before, after, .. } = replay;
        let suggestions = suggest::find(after, config, load, store);
        let double_counting = double_counting::find(before, store);
        Self {
            pipeline: config.pipeline.clone(),
            processors: config.processors.clone(),
            series: BeforeAfter { before: before.cost(), after: after.cost() },
            peak_series: BeforeAfter { before: before.peak, after: after.peak },
            metrics: series_counts::by_metric(replay, store),
            tenants: series_counts::by_tenant(replay, config, store),
            labels: BeforeAfter {
                before: labels::multipliers(&Vec::from_iter(before.iter(store))),
                after: labels::multipliers(&Vec::from_iter(after.iter(store))),
            },
            unplaced: unplaced::find(&readings),
            totals: totals::find(replay, &double_counting, store),
            double_counting,
            collisions: losses::collisions(&readings, replay, store),
            overflow: replay.overflows.rows(),
            dropped: losses::dropped(&readings),
            fleet: fleet::project(fleet_options, input.nodes, replay, config, store),
            suggestions,
            input,
        }
    }

    /// The report for `--json`.
    pub(crate) fn json(&self) -> Result<String, Failure> {
        let json = serde_json::to_string_pretty(self)
            .map_err(|cause| Failure::Runtime(format!("error: {cause}")))?;
        Ok(harmless_lines(&json) + "\n")
    }
}
