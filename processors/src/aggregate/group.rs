//! The groups of all rules, and their output series.

use ahash::HashMap;
use gpupipe_model::counter::Increase;
use gpupipe_model::store::{AttrsId, SeriesId, Store};
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::metrics::{Counter, Gauge, Meter};
use slab::Slab;

use super::accumulator::Accumulator;
use super::completeness::Completeness;
use super::group_spec::{Format, GroupSpec};
use super::output::{InputKind, Output};
use super::rule::Rule;
use super::warm_up::WarmUp;
use super::windows::{Closing, Windows};

/// An output series as a backend sees it. Only one group may produce the series with a given key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct OutputKey {
    pub name: String,
    pub labels: AttrsId,
}

/// The series that carries one output of one group.
pub(super) struct OutputSeries {
    function: Output,
    series: SeriesId,
    pub key: OutputKey,
}

/// The input series that one rule aggregates into the same output series.
pub(super) struct Group {
    /// The index of the group's rule in the config.
    pub rule: usize,
    pub input_kind: InputKind,
    pub format: Format,
    /// The unit of the group's first series. Series with another unit are left out, since adding
    /// watts to milliwatts would make the sum meaningless.
    pub unit: String,
    pub warm_up: WarmUp,
    pub outputs: Vec<OutputSeries>,
    pub has_percentiles: bool,
    /// One accumulator for each open window that has data, oldest first.
    pub accumulators: Vec<Accumulator>,
    /// The number of input series in the group.
    pub members: u32,
    /// The number of live input series that do not count in the closing window.
    pub missing: u32,
    /// The sum of the increases in all closed windows, which `total` and `histogram` send.
    pub total: Option<Increase>,
    /// The start of the first window that `total` includes.
    pub total_start: Timestamp,
    /// Whether the last window gave points, so that the output series need stale markers to end.
    pub is_emitting: bool,
}

impl Group {
    /// Whether a series with this `spec`, and with the output series `keys`, may join the group.
    fn accepts(&self, spec: &GroupSpec, keys: &[OutputKey]) -> bool {
        self.rule == spec.rule
            && self.outputs.iter().map(|output| &output.key).eq(keys)
            && (self.input_kind != InputKind::Buckets || self.format == spec.format)
            && (self.unit == spec.unit || self.unit.is_empty() || spec.unit.is_empty())
    }

    /// Whether the group's outputs are computed from increases, and not from values.
    pub(super) fn sums_increases(&self) -> bool {
        self.input_kind != InputKind::Values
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

    /// Removes the accumulator of the oldest open window, and returns it if it has a result.
    fn take_oldest(&mut self, windows: &Windows) -> Option<Accumulator> {
        if self.accumulators.first()?.window_end > windows.oldest_end() {
            return None;
        }
        Some(self.accumulators.remove(0)).filter(Accumulator::has_result)
    }

    /// Adds the oldest open window's increase to the running total, and sends the window's results.
    fn emit_results(
        &mut self,
        mut accumulator: Accumulator,
        windows: &Windows,
        timestamp: Timestamp,
        withholds_totals: bool,
        out: &mut Batch,
    ) {
        let window_start = windows.closed_until();
        accumulator.backdate_early_series(&self.warm_up, window_start);
        if self.total.is_none() {
            self.total_start = window_start;
        }
        if !withholds_totals && let Some(increase) = &accumulator.increase {
            increase.add_to(&mut self.total);
        }
        for output in &self.outputs {
            if withholds_totals && output.function.is_cumulative() && self.total.is_none() {
                continue;
            }
            let value = accumulator.result(output.function, windows.length());
            self.emit(output.function, Point::sample(output.series, timestamp, value), out);
        }
    }

    fn emit_stale_markers(&self, timestamp: Timestamp, out: &mut Batch) {
        for output in &self.outputs {
            self.emit(output.function, Point::stale(output.series, timestamp), out);
        }
    }

    /// Sends a point of one output. A cumulative output takes its value, its buckets and its start
    /// time from the running total.
    fn emit(&self, function: Output, point: Point<'_>, out: &mut Batch) {
        match &self.total {
            Some(total) if function.is_cumulative() => {
                total.push(Point { start: self.total_start, ..point }, out);
            }
            _ => out.push(point),
        }
    }

    /// The memory of the histogram buckets in the group's total and in its open windows.
    fn histogram_bytes(&self) -> usize {
        let open: usize = self.accumulators.iter().map(|open| heap_bytes(&open.increase)).sum();
        open + heap_bytes(&self.total)
    }
}

#[inline]
fn heap_bytes(increase: &Option<Increase>) -> usize {
    increase.as_ref().map_or(0, Increase::heap_bytes)
}

/// The groups of all rules. Members refer to a group by its index in `all`.
pub(super) struct Groups {
    pub all: Slab<Group>,
    /// The index of the group that produces each output series.
    by_output: HashMap<OutputKey, u32>,
    /// The memory of the histogram buckets in all groups' totals and open windows.
    pub histogram_bytes: usize,
    /// While true, increases are not added to totals, and a group with no total yet sends none.
    pub withholds_totals: bool,
    group_gauge: Gauge,
    collisions: Counter,
}

impl Drop for Groups {
    fn drop(&mut self) {
        self.group_gauge.subtract(self.all.len() as u64);
    }
}

impl Groups {
    pub(super) fn new(meter: &Meter) -> Self {
        Self {
            all: Slab::new(),
            by_output: HashMap::default(),
            histogram_bytes: 0,
            withholds_totals: false,
            group_gauge: meter.gauge("gpupipe_aggregate_groups", "Groups being aggregated.", &[]),
            collisions: meter.counter(
                "gpupipe_aggregate_collisions_total",
                "Series left out of a rule, because another rule or unit has the same output series.",
                &[],
            ),
        }
    }

    #[inline]
    pub(super) fn get_mut(&mut self, index: u32) -> &mut Group {
        &mut self.all[index as usize]
    }

    /// Whether any group has data in a window that has not closed yet.
    pub(super) fn has_pending_data(&self) -> bool {
        self.all.iter().any(|(_, group)| !group.accumulators.is_empty())
    }

    /// Returns the index of the group that `spec` describes, creating the group if need be. `None`
    /// if a different group already produces one of its output series.
    pub(super) fn find_or_create(
        &mut self,
        spec: GroupSpec,
        rule: &Rule,
        store: &mut Store,
    ) -> Option<u32> {
        let labels = store.attrs.intern(spec.labels.clone());
        let keys: Vec<_> =
            spec.names.iter().map(|name| OutputKey { name: name.clone(), labels }).collect();
        if let Some(&index) = keys.iter().find_map(|key| self.by_output.get(key)) {
            if self.all[index as usize].accepts(&spec, &keys) {
                return Some(index);
            }
            self.collisions.add(1);
            return None;
        }

        let index = self.all.vacant_key() as u32;
        let mut outputs = Vec::with_capacity(keys.len());
        for (function, key) in rule.outputs_of(spec.input_kind).zip(keys) {
            self.by_output.insert(key.clone(), index);
            let metric = spec.output_metric(&key.name, function);
            let series_key = store.plain_key(metric, spec.labels.clone());
            outputs.push(OutputSeries { function, series: store.series(series_key), key });
        }
        let has_percentiles =
            outputs.iter().any(|output| matches!(output.function, Output::Percentile(_)));
        self.all.insert(Group {
            rule: spec.rule,
            input_kind: spec.input_kind,
            format: spec.format,
            unit: spec.unit,
            warm_up: WarmUp::NOT_STARTED,
            outputs,
            has_percentiles,
            accumulators: Vec::with_capacity(2),
            members: 0,
            missing: 0,
            total: None,
            total_start: Timestamp(0),
            is_emitting: false,
        });
        self.group_gauge.add(1);
        Some(index)
    }

    /// Adds a series' increase to one window of a group, if the group sums increases.
    #[inline]
    pub(super) fn add_increase(&mut self, index: u32, window_end: Timestamp, increase: &Increase) {
        let group = &mut self.all[index as usize];
        if !group.sums_increases() {
            return;
        }
        // Start the window's histogram with the same bucket bounds as the group's running total.
        // The counts then need no second conversion when the window is added to that total.
        let empty_total = group.total.as_ref().map(Increase::zero);
        // A group with no running total yet will copy this window's histogram to start one, so the
        // memory of the buckets is counted twice.
        let copies = if empty_total.is_none() { 2 } else { 1 };
        let sum = &mut group.accumulator(window_end).increase;
        let bytes_before = heap_bytes(sum);
        if sum.is_none() {
            *sum = empty_total;
        }
        increase.add_to(sum);
        self.histogram_bytes += copies * heap_bytes(sum).saturating_sub(bytes_before);
    }

    /// Sends every group's results for the oldest window, or stale markers for a group that has
    /// stopped. Removes the groups that have nothing left to send.
    pub(super) fn close_window(
        &mut self,
        windows: &Windows,
        closing: Closing,
        completeness: &mut Completeness,
        out: &mut Batch,
    ) {
        self.histogram_bytes = 0;
        self.all.retain(|_, group| {
            let accumulator = group.take_oldest(windows);
            let present = accumulator.as_ref().map_or(0, |accumulator| accumulator.series);
            let missing = std::mem::take(&mut group.missing);
            completeness.add(group.rule, group.input_kind, present, missing);

            let was_emitting = std::mem::replace(&mut group.is_emitting, accumulator.is_some());
            if let Some(accumulator) = accumulator {
                let timestamp = closing.timestamp;
                group.emit_results(accumulator, windows, timestamp, self.withholds_totals, out);
            } else if was_emitting && closing.sends_stale_markers {
                group.emit_stale_markers(closing.timestamp, out);
            }

            if group.is_emitting || group.members > 0 || !group.accumulators.is_empty() {
                self.histogram_bytes += group.histogram_bytes();
                return true;
            }
            for output in &group.outputs {
                self.by_output.remove(&output.key);
            }
            self.group_gauge.subtract(1);
            false
        });
    }

    /// The output series of all groups.
    pub(super) fn output_series(&self) -> impl Iterator<Item = SeriesId> {
        self.all.iter().flat_map(|(_, group)| &group.outputs).map(|output| output.series)
    }
}
