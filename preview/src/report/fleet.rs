//! What a fleet of nodes like those of the input would cost its backend.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use clap::Args;
use gpupipe_gpu::catalogue::is_health_signal;
use gpupipe_model::store::{SeriesView, Store};
use gpupipe_processors::limits::Limits;
use serde::Serialize;

use super::{Pair, Setup};
use crate::figure;
use crate::replay::Replay;
use crate::tally::Tally;

/// About how long Prometheus and Mimir keep a series in memory after it has ended.
pub(super) const HEAD_HOURS: f64 = 2.0;

#[derive(Args)]
#[group(skip)]
pub(crate) struct FleetOptions {
    /// Project series and backend memory onto this many nodes
    #[arg(long, value_name = "NODES", value_parser = clap::value_parser!(u32).range(1..))]
    fleet: Option<u32>,
    /// How many times an hour each pod or job is replaced
    #[arg(long, value_name = "RATE", default_value = "0", requires = "fleet", value_parser = rate)]
    churn: f64,
    /// The backend's memory for each series
    #[arg(long, value_name = "SIZE", default_value = "3KB", requires = "fleet", value_parser = size)]
    bytes_per_series: u64,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (0.0..=3600.0).contains(rate));
    rate.ok_or("write a number from 0 to 3600, such as 0.5 for pods that live two hours")
}

fn size(text: &str) -> Result<u64, &'static str> {
    let size = text.parse::<ByteSize>().ok().map(|size| size.0).filter(|&size| size > 0);
    size.ok_or("write a size, such as 3000 or 4KiB")
}

#[derive(Serialize)]
pub(super) struct Fleet {
    pub nodes: u32,
    pub churn: f64,
    pub bytes_per_series: u64,
    pub live_series: Pair<u64>,
    pub new_series_per_hour: Pair<u64>,
    pub memory_bytes: Pair<u64>,
    /// A budget's limits make the figures after it lower than they would be.
    pub limited: bool,
}

#[derive(Clone, Copy, Default)]
struct Load {
    live: f64,
    /// In an hour.
    new: f64,
}

impl Load {
    fn cap(self, live: Option<u64>, new: Option<u64>) -> Self {
        let share = live.map_or(1.0, |most| (most as f64 / self.live.max(1.0)).min(1.0));
        let new = (self.new * share).min(new.map_or(f64::INFINITY, |most| most as f64));
        Self { live: self.live * share, new }
    }

    fn plus(self, other: Self) -> Self {
        Self { live: self.live + other.live, new: self.new + other.new }
    }
}

struct Projection<'a> {
    store: &'a Store,
    /// Nodes of the fleet for each of the input.
    factor: f64,
    churn: f64,
    input_metrics: BTreeSet<&'a str>,
    relabels: bool,
}

impl Projection<'_> {
    /// Whether a processor made it of series from all nodes, so that more nodes don't multiply it.
    fn is_fleet_wide(&self, view: SeriesView<'_>) -> bool {
        let name = &*view.metric.name;
        // A new name may also be what a rule has called a metric of the input.
        let is_result = !self.relabels
            || name.contains(':')
            || ["gpu_usage_", "gpupipe_"].iter().any(|own| name.starts_with(own));
        let is_made = figure::is_folded(view) || is_result && !self.input_metrics.contains(name);
        is_made
            && !figure::follows_holder(view)
            && !view.labels().any(|label| figure::names_machine_or_card(label.key))
    }

    /// The load of the series that are live as the input ends, under one budget.
    fn load(&self, tally: &Tally, budget: &Limits) -> Load {
        let (mut tenants, mut protected) = (BTreeMap::<&str, Load>::new(), Load::default());
        for (series, view) in tally.views(self.store).filter(|(series, _)| series.is_live) {
            let live =
                series.cost as f64 * if self.is_fleet_wide(view) { 1.0 } else { self.factor };
            let new = if figure::follows_holder(view) { live * self.churn } else { 0.0 };
            let name = &view.metric.name;
            let is_health = is_health_signal(name) || name.starts_with("gpupipe_");
            let load = match budget.tenant_label.as_ref().map_or("", |key| view.label(key)) {
                _ if is_health && budget.protect_health != Some(false) => &mut protected,
                tenant => tenants.entry(tenant).or_default(),
            };
            *load = load.plus(Load { live, new });
        }
        // What the reserve has no room for competes like any other series.
        let reserved = protected.cap(budget.health_reserve, None);
        let rest = Load { live: protected.live - reserved.live, new: protected.new - reserved.new };
        let limited = tenants.into_iter().map(|(tenant, load)| {
            let limit = budget.tenants.get(tenant).copied().or(budget.max_series_per_tenant);
            match (tenant, &budget.tenant_label) {
                ("", Some(_)) => load,
                _ => load.cap(limit, budget.max_new_per_hour),
            }
        });
        limited.fold(rest, Load::plus).cap(budget.max_series, None).plus(reserved)
    }
}

pub(super) fn project(
    options: &FleetOptions,
    input_nodes: usize,
    replay: &Replay,
    setup: &Setup,
    store: &Store,
) -> Option<Fleet> {
    let &FleetOptions { fleet, churn, bytes_per_series } = options;
    let input_metrics = replay.before.views(store).map(|(_, view)| &*view.metric.name).collect();
    let factor = f64::from(fleet?) / input_nodes as f64;
    let projection = Projection { store, factor, churn, input_metrics, relabels: setup.relabels };
    let [before, free] =
        [&replay.before, &replay.after].map(|own| projection.load(own, &Limits::default()));
    let in_memory = |load: Load| load.live + HEAD_HOURS * load.new;
    let budgeted = setup.budgets.iter().map(|budget| projection.load(&replay.after, budget));
    let after = budgeted.min_by(|a, b| in_memory(*a).total_cmp(&in_memory(*b))).unwrap_or(free);
    let pair = |read: &dyn Fn(Load) -> f64| Pair {
        before: read(before).round() as u64,
        after: read(after).round() as u64,
    };
    Some(Fleet {
        nodes: fleet?,
        churn,
        bytes_per_series,
        live_series: pair(&|load| load.live),
        new_series_per_hour: pair(&|load| load.new),
        memory_bytes: pair(&|load| in_memory(load).round() * bytes_per_series as f64),
        limited: in_memory(after) + 0.5 < in_memory(free),
    })
}
