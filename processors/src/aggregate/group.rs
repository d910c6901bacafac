//! The groups of all rules, and their output series.

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::counter::Increase;
use gpupipe_model::state::Slab;
use gpupipe_model::store::{AttrsId, SeriesId, Store};
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::accumulator::Accumulator;
use super::group_spec::{Format, GroupSpec};
use super::output::{InputKind, Output};
use super::rule::Rule;
use super::warm_up::WarmUp;
use super::windows::{Window, Windows};

/// An output series as a backend sees it. Only one group may produce the series with a given key.
#[derive(Clone, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub(super) struct OutputKey {
    pub name: String,
    pub labels: AttrsId,
}

impl OutputKey {
    /// The keys of the output series of the group that `spec` describes.
    pub(super) fn all_of(spec: &GroupSpec, store: &mut Store) -> Vec<Self> {
        let labels = store.attrs.intern(spec.labels.clone());
        spec.names.iter().map(|name| Self { name: name.clone(), labels }).collect()
    }
}

/// The series that carries one output of one group.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct OutputSeries {
    pub function: Output,
    pub series: SeriesId,
    pub key: OutputKey,
    /// The time of the series' last point. Only later points are sent.
    pub sent_until: Timestamp,
}

impl OutputSeries {
    /// Sends a point. A cumulative output takes its value, its buckets and its start time from the
    /// running total, and sends nothing without one.
    fn send(
        &mut self,
        point: Point<'_>,
        total: Option<&Increase>,
        start: Timestamp,
        out: &mut Batch,
    ) {
        if point.time <= self.sent_until {
            return;
        }
        match total {
            _ if !self.function.is_cumulative() => out.push(point),
            Some(total) => total.push(Point { start, ..point }, out),
            None => return,
        }
        self.sent_until = point.time;
    }
}

/// The input series that one rule aggregates into the same output series.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Group {
    /// The index of the group's rule in the config.
    pub rule: usize,
    pub input_kind: InputKind,
    pub format: Format,
    /// The unit of the group's first series. Series with another unit are left out, since adding
    /// watts to milliwatts would make the sum meaningless.
    pub unit: String,
    pub outputs: Vec<OutputSeries>,
    pub has_percentiles: bool,
    /// The indexes of the group's members.
    pub members: Vec<u32>,
    /// The interval of one of the members, which stands in for that of a member with one sample.
    pub interval: Option<Duration>,
    pub warm_up: WarmUp,
    /// One accumulator for each open window that has data, oldest first.
    pub accumulators: Vec<Accumulator>,
    /// The sum of the increases in all closed windows, which `total` and `histogram` send.
    pub total: Option<Increase>,
    /// The start of the first window that `total` includes.
    pub total_start: Timestamp,
    /// Whether the last window gave points, so that the output series need stale markers to end.
    pub is_emitting: bool,

    /// The end of the last window that has closed. A sample up to this time is late.
    pub closed_until: Timestamp,
    /// Until the group has closed a window, the time of its oldest sample.
    pub oldest_sample: Option<Timestamp>,
    /// The service time at which the group was created.
    pub created_at: Timestamp,
    /// The service time until which a group that began with a backlog waits for further sources.
    pub settles_at: Timestamp,
    /// Whether the group is on the schedule's list of groups that have a window due.
    pub is_due: bool,
    /// The windows that end by this time wait for every member, however few are missing.
    pub waits_for_all_until: Timestamp,
    /// The position in `members` at which an awaited member was last found.
    pub awaited_position: usize,
}

impl Group {
    /// Creates a group that has no members, and takes samples from after `closed_until`.
    pub(super) fn new(
        spec: &GroupSpec,
        rule: &Rule,
        closed_until: Timestamp,
        store: &mut Store,
    ) -> Self {
        let mut outputs = Vec::with_capacity(spec.names.len());
        for (function, key) in rule.outputs_of(spec.input_kind).zip(OutputKey::all_of(spec, store))
        {
            let series_key =
                store.plain_key(spec.output_metric(&key.name, function), spec.labels.clone());
            let series = store.series(series_key);
            outputs.push(OutputSeries { function, series, key, sent_until: closed_until });
        }
        Self {
            rule: spec.rule,
            input_kind: spec.input_kind,
            format: spec.format,
            unit: spec.unit.clone(),
            has_percentiles: outputs.iter().any(|output| output.function.is_percentile()),
            outputs,
            members: Vec::new(),
            interval: None,
            warm_up: WarmUp::NOT_STARTED,
            accumulators: Vec::with_capacity(2),
            total: None,
            total_start: Timestamp(0),
            is_emitting: false,
            closed_until,
            oldest_sample: None,
            created_at: Timestamp(0),
            settles_at: Timestamp(0),
            is_due: false,
            waits_for_all_until: Timestamp(0),
            awaited_position: 0,
        }
    }

    /// Whether the group can add up series of this `spec` with its own.
    pub(super) fn is_compatible(&self, spec: &GroupSpec) -> bool {
        self.input_kind == spec.input_kind
            && (self.input_kind != InputKind::Buckets || self.format == spec.format)
            && (self.unit == spec.unit || self.unit.is_empty() || spec.unit.is_empty())
    }

    /// Whether the group's outputs are computed from increases, and not from values.
    pub(super) fn sums_increases(&self) -> bool {
        self.input_kind != InputKind::Values
    }

    pub(super) fn interval_or(&self, default: Duration) -> Duration {
        self.interval.unwrap_or(default)
    }

    /// The window that closes next.
    pub(super) fn next_window(&self, windows: &Windows) -> Window {
        match self.oldest_sample {
            Some(oldest) if oldest > self.closed_until => windows.containing(oldest),
            _ => windows.after(self.closed_until),
        }
    }

    /// The accumulator for the window that ends at `window_end`, which is created if need be.
    #[inline]
    pub(super) fn accumulator(&mut self, window_end: Timestamp) -> &mut Accumulator {
        let found = self.accumulators.binary_search_by_key(&window_end, |open| open.window_end);
        let index = match found {
            Ok(index) => index,
            Err(index) => {
                self.accumulators.insert(index, Accumulator::new(window_end));
                index
            }
        };
        &mut self.accumulators[index]
    }

    /// Adds a member's increase to one window.
    #[inline]
    pub(super) fn add_increase(&mut self, window_end: Timestamp, increase: &Increase) {
        if let Some(sum) = &mut self.accumulator(window_end).increase {
            sum.add(increase);
            return;
        }
        // Start the window's histogram with the same bucket bounds as the group's running total.
        // The counts then need no second conversion when the window is added to that total.
        let mut sum = self.total.as_ref().map(Increase::zero);
        increase.add_to(&mut sum);
        self.accumulator(window_end).increase = sum;
    }

    /// Closes a window, and returns its accumulator if it has one.
    pub(super) fn take_window(&mut self, window: Window) -> Option<Accumulator> {
        self.closed_until = window.end;
        self.oldest_sample = None;
        let is_there = self.accumulators.first()?.window_end <= window.end;
        is_there.then(|| self.accumulators.remove(0))
    }

    /// Adds a closed window's increase to the running total, and sends the window's results.
    pub(super) fn send_results(
        &mut self,
        mut accumulator: Accumulator,
        window: Window,
        timestamp: Timestamp,
        out: &mut Batch,
    ) {
        accumulator.backdate_early_series(&self.warm_up, window.start);
        if let Some(increase) = &accumulator.increase {
            if self.total.is_none() {
                self.start_total(increase, window, timestamp, out);
            }
            increase.add_to(&mut self.total);
        }
        for output in &mut self.outputs {
            let value = accumulator.result(output.function, window.length());
            let point = Point::sample(output.series, timestamp, value);
            output.send(point, self.total.as_ref(), self.total_start, out);
        }
        self.is_emitting = true;
    }

    /// Sends the 0 that a total begins with, at the time of the group's first sample. Without it, a
    /// query would take the `first` window's increase for a baseline.
    fn start_total(
        &mut self,
        first: &Increase,
        window: Window,
        timestamp: Timestamp,
        out: &mut Batch,
    ) {
        self.total_start = window.start;
        if first.is_zero() && self.warm_up.start >= timestamp {
            return;
        }
        for output in self.outputs.iter_mut().filter(|output| output.function.is_cumulative()) {
            let earliest = window.start.max(output.sent_until) + MILLISECOND;
            let time = self.warm_up.start.max(earliest).min(timestamp - MILLISECOND);
            output.send(
                Point::sample(output.series, time, 0.0),
                Some(&first.zero()),
                window.start,
                out,
            );
        }
    }

    /// Ends the output series, if they have begun.
    pub(super) fn send_stale_markers(&mut self, timestamp: Timestamp, out: &mut Batch) {
        if std::mem::take(&mut self.is_emitting) {
            for output in &mut self.outputs {
                let marker = Point::stale(output.series, timestamp);
                output.send(marker, self.total.as_ref(), self.total_start, out);
            }
        }
    }

    /// The memory of the histogram buckets in the group's total and in its open windows. A group with
    /// no total yet will copy a window's histogram to start one, so that memory is counted already.
    pub(super) fn histogram_bytes(&self) -> usize {
        let open = self.accumulators.iter().filter_map(|open| open.increase.as_ref());
        let total = self.total.as_ref().or(open.clone().next());
        open.chain(total).map(Increase::heap_bytes).sum()
    }
}

/// What [`Groups::find`] found.
pub(super) enum Found {
    Group(u32),
    Nothing,
    /// A different group produces one of the output series.
    Collision,
}

/// The groups of all rules. Members refer to a group by its index in `all`.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Groups {
    pub all: Slab<Group>,
    /// The index of the group that produces each output series.
    #[serde(skip)]
    pub by_output: HashMap<OutputKey, u32>,
    /// The time of the last point of any group that has been removed. A new group may have the same
    /// output series, so it sends only later points.
    pub removed_until: Timestamp,
}

impl Groups {
    /// Looks for the group that `spec` describes.
    pub(super) fn find(&self, spec: &GroupSpec, store: &mut Store) -> Found {
        let keys = OutputKey::all_of(spec, store);
        let Some(&index) = keys.iter().find_map(|key| self.by_output.get(key)) else {
            return Found::Nothing;
        };
        let group = &self.all[index as usize];
        let has_keys = group.outputs.iter().map(|output| &output.key).eq(&keys);
        if has_keys && group.rule == spec.rule && group.is_compatible(spec) {
            Found::Group(index)
        } else {
            Found::Collision
        }
    }

    pub(super) fn insert(&mut self, group: Group) -> u32 {
        let index = self.all.vacant_key() as u32;
        self.by_output.extend(group.outputs.iter().map(|output| (output.key.clone(), index)));
        self.all.insert(group) as u32
    }

    pub(super) fn remove(&mut self, index: u32) {
        let Some(group) = self.all.remove(index as usize) else { return };
        for output in &group.outputs {
            self.by_output.remove(&output.key);
            self.removed_until = self.removed_until.max(output.sent_until);
        }
    }

    /// Fills `by_output`, which is not stored.
    pub(super) fn index_outputs(&mut self) {
        self.by_output.clear();
        for (index, group) in self.all.iter() {
            let keys = group.outputs.iter().map(|output| output.key.clone());
            self.by_output.extend(keys.map(|key| (key, index as u32)));
        }
    }
}
