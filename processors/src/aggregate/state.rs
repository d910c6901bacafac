//! The `aggregate` processor's struct, and the part of it that is saved.

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::Timestamp;
use gpupipe_model::counter::CounterState;
use gpupipe_model::identity::{Fingerprints, Identities};
use gpupipe_model::state::Slab;
use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::metrics::{Counter, Gauge, Meter};
use serde::{Deserialize, Serialize};

use super::cards::Cards;
use super::completeness::{Completeness, RatioLabels};
use super::config::Config;
use super::failures::Failures;
use super::group::Groups;
use super::member::Member;
use super::outcome::SampleCounters;
use super::plan::Plans;
use super::rule::{NamePattern, Rule};
use super::schedule::Schedule;
use super::windows::Windows;
use crate::sources::Sources;

/// All that the processor's results depend on, beside its config.
#[derive(Deserialize, Serialize)]
pub(super) struct State {
    pub windows: Windows,
    pub schedule: Schedule,
    pub sources: Sources,
    pub groups: Groups,
    pub members: Slab<Member>,
    pub cards: Cards,
    pub failures: Failures,
    /// One entry for each rule, in the config's order.
    pub completeness: Vec<Completeness>,
    /// The time of the last point of any ratio's series that a reload has ended.
    pub ratios_removed_until: Timestamp,
    pub fingerprints: Fingerprints,
    /// The last values of counters that have left a group, by the fingerprints of their series. A
    /// counter that joins a group goes on from its value here.
    pub baselines: HashMap<u64, CounterState>,
    /// The members from a checkpoint of version 1 whose series have not been seen again, by their
    /// series' fingerprints and their groups.
    pub imported_members: HashMap<(u64, u32), u32>,
    /// When the processor began to see samples.
    pub started_at: Option<Timestamp>,
    /// Whether samples were missed before the processor began, and `completeness` is yet to be told.
    pub has_missed_samples: bool,
    /// The number of samples that all inputs hold.
    pub held_samples: usize,
    /// The memory of the histograms in all inputs and groups.
    pub histogram_bytes: usize,
}

impl State {
    pub(super) fn new(window: Duration, rule_count: usize) -> Self {
        Self {
            windows: Windows::new(window),
            schedule: Schedule::default(),
            sources: Sources::default(),
            groups: Groups::default(),
            members: Slab::new(),
            cards: Cards::default(),
            failures: Failures::default(),
            completeness: vec![Completeness::default(); rule_count],
            ratios_removed_until: Timestamp(0),
            fingerprints: Fingerprints::default(),
            baselines: HashMap::default(),
            imported_members: HashMap::default(),
            started_at: None,
            has_missed_samples: false,
            held_samples: 0,
            histogram_bytes: 0,
        }
    }

    /// Records the time of the first call after a start, and returns when the processor began.
    pub(super) fn begin(&mut self, now: Timestamp) -> Timestamp {
        if std::mem::take(&mut self.has_missed_samples) {
            for rule in &mut self.completeness {
                rule.observed_since = now;
            }
        }
        *self.started_at.get_or_insert(now)
    }

    /// Counts the held samples and the histograms' memory afresh.
    pub(super) fn measure(&mut self) {
        let groups = self.groups.all.iter().map(|(_, group)| group.histogram_bytes());
        (self.held_samples, self.histogram_bytes) = (0, groups.sum());
        for (_, member) in self.members.iter() {
            self.held_samples += member.held_samples();
            self.histogram_bytes += member.histogram_bytes();
        }
    }
}

/// This processor's part of a gauge that its other copies, and its successor after a reload, add to.
pub(super) struct GaugeShare {
    gauge: Gauge,
    value: usize,
}

impl GaugeShare {
    fn new(meter: &Meter, name: &'static str, help: &'static str) -> Self {
        Self { gauge: meter.gauge(name, help, &[]), value: 0 }
    }

    fn set(&mut self, value: usize) {
        if value > self.value {
            self.gauge.add((value - self.value) as u64);
        } else if value < self.value {
            self.gauge.subtract((self.value - value) as u64);
        }
        self.value = value;
    }
}

impl Drop for GaugeShare {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// The processor's own metrics.
pub(super) struct Metrics {
    pub samples: SampleCounters,
    pub collisions: Counter,
    /// Input points that were dropped because they are of an output series.
    pub dropped_collisions: Counter,
    pub unheld_samples: Counter,
    pub unrecorded_failures: Counter,
    pub unkept_baselines: Counter,
    series: GaugeShare,
    groups: GaugeShare,
    waiting_groups: GaugeShare,
}

impl Metrics {
    fn new(meter: &Meter, keep_input: bool) -> Self {
        let overflows = |state| {
            let help = "Times that something was not remembered for lack of room, by what it was.";
            meter.counter("gpupipe_aggregate_overflows_total", help, &[("state", state)])
        };
        Self {
            samples: SampleCounters::new(meter, keep_input),
            collisions: meter.counter(
                "gpupipe_aggregate_collisions_total",
                "Series left out of a rule, because another rule or unit has the same output series.",
                &[],
            ),
            dropped_collisions: meter.dropped("same_as_output"),
            unheld_samples: overflows("held_sample"),
            unrecorded_failures: overflows("failure"),
            unkept_baselines: overflows("baseline"),
            series: GaugeShare::new(meter, "gpupipe_aggregate_series", "Series being aggregated."),
            groups: GaugeShare::new(meter, "gpupipe_aggregate_groups", "Groups being aggregated."),
            waiting_groups: GaugeShare::new(
                meter,
                "gpupipe_aggregate_waiting_groups",
                "Groups whose window is past its grace, and waits for a source.",
            ),
        }
    }
}

/// The `aggregate` processor.
pub(super) struct Aggregate {
    pub rules: Vec<Rule>,
    pub window: Duration,
    pub grace: Duration,
    pub max_wait: Duration,
    pub keep_input: bool,
    pub name_patterns: Vec<NamePattern>,
    pub ratio_labels: RatioLabels,
    pub state: State,
    pub identities: Identities,
    pub plans: Plans,
    /// A buffer for looking an input's name up among the outputs.
    pub name_buffer: String,
    pub metrics: Metrics,
}

impl Aggregate {
    pub(super) fn new(config: Config, context: &Context<'_>) -> Self {
        let Context { meter, shard, .. } = context;
        Self {
            window: config.window.0,
            grace: config.grace.0,
            max_wait: config.max_wait.0,
            keep_input: config.keep_input,
            name_patterns: config.rules.iter().flat_map(Rule::name_patterns).collect(),
            ratio_labels: RatioLabels::new(meter, &shard.replica()),
            state: State::new(config.window.0, config.rules.len()),
            rules: config.rules,
            identities: Identities::default(),
            plans: Plans::default(),
            name_buffer: String::new(),
            metrics: Metrics::new(meter, config.keep_input),
        }
    }

    pub(super) fn update_gauges(&mut self) {
        let State { groups, schedule, .. } = &self.state;
        let is_recovering = schedule.recovery.is_some();
        let waiting = if is_recovering { groups.all.len() } else { schedule.due_groups.len() };
        self.metrics.series.set(self.plans.aggregated_series);
        self.metrics.groups.set(groups.all.len());
        self.metrics.waiting_groups.set(waiting);
    }
}
