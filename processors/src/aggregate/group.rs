//! The groups of all rules, and their output series.

use gpupipe_pipeline::ledger::{Count, Meter};
use gpupipe_pipeline::model::{FamilyType, Kind, Labels, Metric, PROMETHEUS_TYPE_KEY, Timestamp};
use gpupipe_pipeline::store::{AttrsId, SeriesId, Store};
use slab::Slab;

use super::cell::Cell;
use super::config::{Output, Rule};

/// An output series by what a backend sees of it. One group owns it.
type OutputKey = (String, AttrsId);

/// The time from a group's first sample until one of its series has a second point.
///
/// Nodes report in turn, so a series that turns up in it was there all along, and counts from its
/// start. Otherwise every restart of a gateway would show as a dip in every sum.
pub(super) struct FirstRound {
    pub start: Timestamp,
    end: Timestamp,
}

impl FirstRound {
    pub(super) fn note(&mut self, time: Timestamp, first_of_series: bool) {
        let bound = if first_of_series { &mut self.start } else { &mut self.end };
        *bound = time.min(*bound);
    }

    pub(super) fn includes(&self, time: Timestamp) -> bool {
        time < self.end
    }
}

struct Group {
    rule: usize,
    /// Of its first member. Another would make the sum meaningless.
    unit: String,
    first_round: FirstRound,
    outputs: Vec<(Output, SeriesId, OutputKey)>,
    /// Its open windows, oldest first.
    cells: Vec<Cell>,
    members: u32,
    /// Its last window gave points, so its end needs markers.
    emitting: bool,
}

pub(super) struct Groups {
    groups: Slab<Group>,
    owners: ahash::HashMap<OutputKey, u32>,
    live: Count,
    collisions: Count,
}

fn output_metric(input: &Metric, name: &str, output: Output) -> Metric {
    let counts = matches!(output, Output::Count | Output::Samples);
    let unit = if counts { String::new() } else { input.unit.clone() };
    match input.kind {
        Kind::Prometheus(_) => Metric { unit, ..Metric::prometheus(name, FamilyType::Gauge) },
        // The name is final: a Prometheus exporter escapes it, and adds no suffix.
        _ => {
            let metadata = Labels::from_pairs([(PROMETHEUS_TYPE_KEY, FamilyType::Gauge.word())]);
            Metric { name: name.into(), kind: Kind::Gauge, unit, metadata, ..Metric::default() }
        }
    }
}

impl Groups {
    pub(super) fn new(meter: &Meter) -> Self {
        Self {
            groups: Slab::new(),
            owners: Default::default(),
            live: meter.count("gpupipe_aggregate_groups", "Groups being aggregated.", &[]),
            collisions: meter.count(
                "gpupipe_aggregate_collisions_total",
                "Series left out of a rule, because another rule or unit has the same output series.",
                &[],
            ),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Adds `series` to its group under the rule with that `number`. `None` if the group's outputs
    /// belong to another.
    pub(super) fn join(
        &mut self,
        number: usize,
        rule: &Rule,
        series: SeriesId,
        store: &mut Store,
    ) -> Option<u32> {
        let view = store.view(series);
        let kept = view.labels().filter(|label| rule.keeps(label.key));
        let mut pairs: Vec<_> = kept.map(|label| (label.key, label.value)).collect();
        pairs.sort_unstable();
        let (labels, metric) = (Labels::from_pairs(pairs), store.key(series).metric);
        let attrs = store.attrs.intern(labels);
        let key = |output| (rule.output_name(&store.metrics[metric].name, output), attrs);
        let keys: Vec<_> = rule.outputs.iter().copied().map(key).collect();

        let unit = store.metrics[metric].unit.clone();
        let fits = |group: &Group| {
            group.rule == number && (group.unit == unit || group.unit.is_empty() || unit.is_empty())
        };
        let index = match keys.iter().find_map(|key| self.owners.get(key)) {
            Some(&index) if fits(&self.groups[index as usize]) => index,
            Some(_) => {
                self.collisions.add(1);
                return None;
            }
            None => {
                let index = self.groups.vacant_key() as u32;
                let output = |(&output, key): (&Output, OutputKey)| {
                    self.owners.insert(key.clone(), index);
                    let metric = output_metric(&store.metrics[metric], &key.0, output);
                    let series = store.plain_key(metric, store.attrs[attrs].clone());
                    (output, store.series(series), key)
                };
                let outputs = rule.outputs.iter().zip(keys).map(output).collect();
                let cells = Vec::with_capacity(2);
                self.groups.insert(Group {
                    rule: number,
                    unit,
                    first_round: FirstRound {
                        start: Timestamp(u64::MAX),
                        end: Timestamp(u64::MAX),
                    },
                    outputs,
                    cells,
                    members: 0,
                    emitting: false,
                });
                self.live.add(1);
                index
            }
        };
        self.groups[index as usize].members += 1;
        Some(index)
    }

    pub(super) fn leave(&mut self, group: u32) {
        self.groups[group as usize].members -= 1;
    }

    pub(super) fn first_round(&mut self, group: u32) -> &mut FirstRound {
        &mut self.groups[group as usize].first_round
    }

    /// The group's cell for the window that ends at `end`.
    #[inline]
    pub(super) fn cell(&mut self, group: u32, end: Timestamp) -> &mut Cell {
        let cells = &mut self.groups[group as usize].cells;
        let at = cells.binary_search_by_key(&end, |cell| cell.end).unwrap_or_else(|at| {
            cells.insert(at, Cell::new(end));
            at
        });
        &mut cells[at]
    }

    /// Emits the results of the window from `start` to `end`, and `None` for the outputs that stop.
    pub(super) fn close(
        &mut self,
        start: Timestamp,
        end: Timestamp,
        mut emit: impl FnMut(SeriesId, Option<f64>),
    ) {
        self.groups.retain(|_, group| {
            let due = group.cells.first().is_some_and(|cell| cell.end == end);
            let mut cell = due.then(|| group.cells.remove(0)).filter(Cell::has_result);
            if let Some(cell) = &mut cell {
                cell.backdate(&group.first_round, start);
            }
            if cell.is_some() || group.emitting {
                for &(output, series, _) in &group.outputs {
                    emit(series, cell.as_ref().map(|cell| cell.result(output)));
                }
            }
            group.emitting = cell.is_some();
            let stays = group.emitting || group.members > 0 || !group.cells.is_empty();
            if !stays {
                for (_, _, key) in &group.outputs {
                    self.owners.remove(key);
                }
                self.live.subtract(1);
            }
            stays
        });
    }

    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        let outputs = self.groups.iter().flat_map(|(_, group)| &group.outputs);
        outputs.for_each(|&(_, series, _)| keep(series));
    }
}
