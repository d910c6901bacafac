//! Projects what a fleet of nodes like those in the input would cost its backend.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;

use bytesize::ByteSize;
use clap::Args;
use gpupipe_gpu::catalogue::is_health_signal;
use gpupipe_model::store::{SeriesView, Store};
use gpupipe_processors::limits::Limits;
use serde::Serialize;

use super::before_after::BeforeAfter;
use super::config_summary::ConfigSummary;
use crate::label_roles;
use crate::replay::Replay;
use crate::tracker::SeriesTracker;

/// About how many hours Prometheus and Mimir keep a series in memory after it has ended.
pub(super) const HEAD_HOURS: f64 = 2.0;

/// The arguments of `gpupipe preview` that describe the fleet.
#[derive(Args)]
#[group(skip)]
pub(crate) struct FleetOptions {
    /// Project series and backend memory onto this many nodes
    #[arg(long, value_name = "NODES", value_parser = clap::value_parser!(u32).range(1..))]
    fleet: Option<u32>,
    /// How many times an hour each pod or job is replaced
    #[arg(long, value_name = "RATE", default_value = "0", requires = "fleet", value_parser = parse_rate)]
    churn: f64,
    /// The backend's memory for each series
    #[arg(long, value_name = "SIZE", default_value = "3KB", requires = "fleet", value_parser = parse_size)]
    bytes_per_series: u64,
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(rate) if (0.0..=3600.0).contains(&rate) => Ok(rate),
        _ => Err("write a number from 0 to 3600, such as 0.5 for pods that live two hours"),
    }
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    match text.parse() {
        Ok(ByteSize(bytes)) if bytes > 0 => Ok(bytes),
        _ => Err("write a size, such as 3000 or 4KiB"),
    }
}

/// The projected load of a fleet on its backend, and the assumptions behind it.
#[derive(Serialize)]
pub(super) struct Fleet {
    pub nodes: u32,
    /// How many times an hour each pod or job is replaced.
    pub churn: f64,
    pub bytes_per_series: u64,
    pub live_series: BeforeAfter<u64>,
    pub new_series_per_hour: BeforeAfter<u64>,
    pub memory_bytes: BeforeAfter<u64>,
    /// Whether the fleet would reach a budget's limits, which then lower the `after` values.
    pub limited: bool,
}

/// A number of series, and the rate at which they are replaced.
#[derive(Clone, Copy, Default)]
struct Load {
    live: f64,
    new_per_hour: f64,
}

impl Load {
    /// The part of this load that fits within a limit on live series and a limit on new series.
    fn capped(self, max_live: Option<u64>, max_new_per_hour: Option<u64>) -> Self {
        let share = max_live.map_or(1.0, |max| (max as f64 / self.live.max(1.0)).min(1.0));
        let max_new_per_hour = max_new_per_hour.map_or(f64::INFINITY, |max| max as f64);
        Self {
            live: self.live * share,
            new_per_hour: (self.new_per_hour * share).min(max_new_per_hour),
        }
    }

    /// How many series the backend holds in memory: the live ones, and those that ended lately.
    fn series_in_memory(self) -> f64 {
        self.live + HEAD_HOURS * self.new_per_hour
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.live += other.live;
        self.new_per_hour += other.new_per_hour;
    }
}

/// Scales the input's series up to the fleet.
struct Projection<'a> {
    store: &'a Store,
    /// The fleet's number of nodes divided by the input's.
    node_factor: f64,
    churn: f64,
    /// The names of the metrics in the input.
    input_metrics: BTreeSet<&'a str>,
    has_relabel: bool,
}

impl Projection<'_> {
    /// Whether a processor made a series from those of all nodes, so that more nodes do not
    /// multiply it.
    fn is_fleet_wide(&self, series: SeriesView<'_>) -> bool {
        let name = series.metric.name.as_str();
        // A metric name that the input lacks normally means that a processor made the series. A
        // `relabel` processor may just have renamed a metric, so with one in the pipeline the name
        // must also look like those that gpupipe generates.
        let has_generated_name =
            name.contains(':') || name.starts_with("gpu_usage_") || name.starts_with("gpupipe_");
        let is_new_metric =
            !self.input_metrics.contains(name) && (has_generated_name || !self.has_relabel);
        (is_new_metric || label_roles::is_folded(series))
            && !label_roles::churns_with_holder(series)
            && !series.labels().any(|label| label_roles::names_node_or_card(label.key))
    }

    /// Projects the series that are live at the end of the input, and applies one budget's limits.
    fn load(&self, tracker: &SeriesTracker, budget: &Limits) -> Load {
        let mut by_tenant = BTreeMap::<&str, Load>::new();
        let mut health = Load::default();
        for series in tracker.iter(self.store).filter(|series| series.stats.is_live) {
            let factor = if self.is_fleet_wide(series.view) { 1.0 } else { self.node_factor };
            let churn = if label_roles::churns_with_holder(series.view) { self.churn } else { 0.0 };
            let live = series.stats.cost as f64 * factor;
            let load = Load { live, new_per_hour: live * churn };
            let is_health =
                is_health_signal(series.name()) || series.name().starts_with("gpupipe_");
            if is_health && budget.protect_health != Some(false) {
                health += load;
            } else {
                let tenant = budget.tenant_label.as_ref().map_or("", |key| series.view.label(key));
                *by_tenant.entry(tenant).or_default() += load;
            }
        }

        // A budget has extra room for series about hardware health, set by `health_reserve`. Those
        // that do not fit there count against `max_series` like any other series.
        let reserved = health.capped(budget.health_reserve, None);
        let mut total = Load {
            live: health.live - reserved.live,
            new_per_hour: health.new_per_hour - reserved.new_per_hour,
        };
        for (tenant, load) in by_tenant {
            let lacks_tenant_label = tenant.is_empty() && budget.tenant_label.is_some();
            if lacks_tenant_label {
                total += load;
            } else {
                let limit = budget.tenants.get(tenant).copied().or(budget.max_series_per_tenant);
                total += load.capped(limit, budget.max_new_per_hour);
            }
        }
        total = total.capped(budget.max_series, None);
        total += reserved;
        total
    }
}

/// Projects the input and the output onto the fleet. `None` unless `--fleet` was given.
pub(super) fn project(
    options: &FleetOptions,
    input_nodes: usize,
    replay: &Replay,
    config: &ConfigSummary,
    store: &Store,
) -> Option<Fleet> {
    let nodes = options.fleet?;
    let projection = Projection {
        store,
        node_factor: f64::from(nodes) / input_nodes as f64,
        churn: options.churn,
        input_metrics: replay.before.iter(store).map(|series| series.name()).collect(),
        has_relabel: config.has_relabel,
    };
    let before = projection.load(&replay.before, &Limits::default());
    let unlimited = projection.load(&replay.after, &Limits::default());
    let budgeted = config.budgets.iter().map(|budget| projection.load(&replay.after, budget));
    let strictest = budgeted.min_by(|a, b| a.series_in_memory().total_cmp(&b.series_in_memory()));
    let after = strictest.unwrap_or(unlimited);
    let compare = |measure: &dyn Fn(Load) -> f64| BeforeAfter {
        before: measure(before).round() as u64,
        after: measure(after).round() as u64,
    };
    let bytes_per_series = options.bytes_per_series;
    Some(Fleet {
        nodes,
        churn: options.churn,
        bytes_per_series,
        live_series: compare(&|load| load.live),
        new_series_per_hour: compare(&|load| load.new_per_hour),
        memory_bytes: compare(&|load| load.series_in_memory().round() * bytes_per_series as f64),
        limited: after.series_in_memory() + 0.5 < unlimited.series_in_memory(),
    })
}
