//! The groups of all rules, and their output series.

use gpupipe_model::counter::Increase;
use gpupipe_model::store::{AttrsId, SeriesId, Store};
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::metrics::Gauge;
use gpupipe_pipeline::metrics::{Counter, Meter};
use slab::Slab;

use super::cell::Cell;
use super::completeness::Completeness;
use super::config::Rule;
use super::output::{Material, Output};
use super::target::{Form, Target};
use super::windows::Windows;

/// An output series by what a backend sees of it. One group owns it.
type OutputKey = (String, AttrsId);

/// The time from a group's first sample until one of its series has a second point.
///
/// Nodes report in turn, so a series that turns up in it was there all along, and counts from its
/// start. Otherwise every restart of a gateway would show as a dip in every sum.
pub(super) struct FirstRound {
    pub start: Timestamp,
    pub end: Timestamp,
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

pub(super) struct Group {
    pub rule: usize,
    pub material: Material,
    pub form: Form,
    /// Of its first member. Another would make the sum meaningless.
    pub unit: String,
    pub first_round: FirstRound,
    pub outputs: Vec<(Output, SeriesId, OutputKey)>,
    has_percentiles: bool,
    /// Its open windows, oldest first.
    pub cells: Vec<Cell>,
    pub members: u32,
    /// Live members that have no part in the window being closed.
    missing: u32,
    /// The rises of the closed windows, and the start of the first.
    pub total: Option<Increase>,
    pub since: Timestamp,
    /// Its last window gave points, so its end needs markers.
    pub emitting: bool,
}

impl Group {
    fn takes(&self, target: &Target, keys: &[OutputKey]) -> bool {
        self.rule == target.rule
            && self.outputs.iter().map(|(_, _, key)| key).eq(keys)
            && (self.material != Material::Buckets || self.form == target.form)
            && (self.unit == target.unit || self.unit.is_empty() || target.unit.is_empty())
    }

    /// The window's results, or with no `cell`, markers.
    fn emit(
        &self,
        mut cell: Option<Cell>,
        windows: &Windows,
        (stamp, is_withholding): (Timestamp, bool),
        out: &mut Batch,
    ) {
        for &(output, series, _) in &self.outputs {
            let point = match &mut cell {
                Some(cell) => Point::sample(series, stamp, cell.result(output, windows.length())),
                None => Point::stale(series, stamp),
            };
            match (output, &self.total) {
                (Output::Total | Output::Histogram, Some(total)) => {
                    total.push(Point { start: self.since, ..point }, out);
                }
                (Output::Total | Output::Histogram, None) if is_withholding && cell.is_some() => {}
                _ => out.push(point),
            }
        }
    }
}

pub(super) struct Groups {
    pub groups: Slab<Group>,
    owners: ahash::HashMap<OutputKey, u32>,
    /// Of their totals and open windows.
    pub histogram_bytes: usize,
    /// No rise is added to a total, and so none goes out.
    pub is_withholding: bool,
    live: Gauge,
    collisions: Counter,
}

impl Drop for Groups {
    fn drop(&mut self) {
        self.live.subtract(self.groups.len() as u64);
    }
}

impl Groups {
    pub(super) fn new(meter: &Meter) -> Self {
        Self {
            groups: Slab::new(),
            owners: Default::default(),
            histogram_bytes: 0,
            is_withholding: false,
            live: meter.gauge("gpupipe_aggregate_groups", "Groups being aggregated.", &[]),
            collisions: meter.counter(
                "gpupipe_aggregate_collisions_total",
                "Series left out of a rule, because another rule or unit has the same output series.",
                &[],
            ),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub(super) fn has_open_cells(&self) -> bool {
        self.groups.iter().any(|(_, group)| !group.cells.is_empty())
    }

    /// Finds or makes a group of `rule`. `None` if its outputs belong to another.
    pub(super) fn open(&mut self, target: Target, rule: &Rule, store: &mut Store) -> Option<u32> {
        let attrs = store.attrs.intern(target.labels.clone());
        let keys: Vec<_> = target.names.iter().map(|name| (name.clone(), attrs)).collect();
        if let Some(&index) = keys.iter().find_map(|key| self.owners.get(key)) {
            let fits = self.groups[index as usize].takes(&target, &keys);
            self.collisions.add(u64::from(!fits));
            return fits.then_some(index);
        }
        let index = self.groups.vacant_key() as u32;
        let output = |(output, key): (Output, OutputKey)| {
            self.owners.insert(key.clone(), index);
            let series = store.plain_key(target.metric(&key.0, output), target.labels.clone());
            (output, store.series(series), key)
        };
        let outputs: Vec<_> = rule.outputs_of(target.material).zip(keys).map(output).collect();
        let Target { rule, material, form, unit, .. } = target;
        self.groups.insert(Group {
            rule,
            material,
            form,
            unit,
            first_round: FirstRound { start: Timestamp(u64::MAX), end: Timestamp(u64::MAX) },
            has_percentiles: outputs.iter().any(|own| matches!(own.0, Output::Percentile(_))),
            outputs,
            cells: Vec::with_capacity(2),
            members: 0,
            missing: 0,
            total: None,
            since: Timestamp(0),
            emitting: false,
        });
        self.live.add(1);
        Some(index)
    }

    pub(super) fn enter(&mut self, group: u32) {
        self.groups[group as usize].members += 1;
    }

    pub(super) fn leave(&mut self, group: u32) {
        self.groups[group as usize].members -= 1;
    }

    pub(super) fn miss(&mut self, group: u32) {
        self.groups[group as usize].missing += 1;
    }

    pub(super) fn first_round(&mut self, group: u32) -> &mut FirstRound {
        &mut self.groups[group as usize].first_round
    }

    pub(super) fn has_percentiles(&self, group: u32) -> bool {
        self.groups[group as usize].has_percentiles
    }

    pub(super) fn has_rises(&self, group: u32) -> bool {
        self.groups[group as usize].material != Material::Values
    }

    #[inline]
    pub(super) fn add_rise(&mut self, group: u32, end: Timestamp, rise: &Increase) {
        if self.has_rises(group) {
            // In the shape of the total from the start, so that no bucket is moved twice.
            let shape = self.groups[group as usize].total.as_ref().map(Increase::zero);
            let is_first = shape.is_none();
            let sum = &mut self.cell(group, end).rise;
            let before = sum.as_ref().map_or(0, Increase::heap_bytes);
            *sum = sum.take().or(shape);
            rise.add_to(sum);
            let growth = sum.as_ref().map_or(0, Increase::heap_bytes).saturating_sub(before);
            // A group's first window will be its total too.
            self.histogram_bytes += growth * if is_first { 2 } else { 1 };
        }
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

    /// Emits the results of the oldest window, and if `ends`, markers for the outputs that stop.
    pub(super) fn close(
        &mut self,
        windows: &Windows,
        (stamp, ends): (Timestamp, bool),
        completeness: &mut Completeness,
        out: &mut Batch,
    ) {
        let (start, end) = (windows.closed(), windows.oldest_end());
        self.histogram_bytes = 0;
        self.groups.retain(|_, group| {
            let due = group.cells.first().is_some_and(|cell| cell.end <= end);
            let mut cell = due.then(|| group.cells.remove(0)).filter(Cell::has_result);
            let present = cell.as_ref().map_or(0, |cell| cell.series);
            completeness.add(
                group.rule,
                group.material,
                present,
                std::mem::take(&mut group.missing),
            );
            if let Some(cell) = &mut cell {
                cell.backdate(&group.first_round, start);
                group.since = if group.total.is_none() { start } else { group.since };
                let rise = cell.rise.iter().filter(|_| !self.is_withholding);
                rise.for_each(|rise| rise.add_to(&mut group.total));
            }
            let was_emitting = std::mem::replace(&mut group.emitting, cell.is_some());
            if group.emitting || was_emitting && ends {
                group.emit(cell, windows, (stamp, self.is_withholding), out);
            }
            let stays = group.emitting || group.members > 0 || !group.cells.is_empty();
            if stays {
                let amounts = group.cells.iter().map(|cell| &cell.rise).chain([&group.total]);
                self.histogram_bytes += amounts.flatten().map(Increase::heap_bytes).sum::<usize>();
            } else {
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
