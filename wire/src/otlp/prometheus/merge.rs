//! The lines of a classic histogram or summary, as one point.
//!
//! A scraped page has all of them. A sender of remote write may cut between any two, and a part can
//! look whole while it lacks buckets. So pushed lines are merged only if none has come before for
//! their time, and they are no fewer than came for the time before.

use gpupipe_model::store::{SeriesId, SeriesMap};
use gpupipe_model::{Batch, Exemplar, Histogram, Point, Stats, Summary, Timestamp, Value};

use crate::translate::Part;

/// A row of the input.
pub(super) struct Line {
    whole: SeriesId,
    /// The first row of the same whole, its time, and whether it is a marker.
    group: (usize, Timestamp, bool),
    part: Part,
    pub row: usize,
}

impl Line {
    pub(super) fn new(whole: SeriesId, part: Part, row: usize, batch: &Batch) -> Self {
        let point = batch.get(row);
        Self { whole, group: (row, point.time, point.is_stale()), part, row }
    }

    fn bound(&self) -> f64 {
        if let Part::Bucket(bound) | Part::Quantile(bound) = self.part { bound } else { 0.0 }
    }
}

/// The lines that have come for a series' newest time, and for the one before.
#[derive(Clone, Copy, Default)]
struct Seen {
    time: Timestamp,
    lines: u32,
    before: u32,
    was_merged: bool,
}

#[derive(Default)]
pub(super) struct Merger {
    seen: SeriesMap<Seen>,
    first_rows: ahash::HashMap<SeriesId, usize>,
    bounds: Vec<f64>,
    counts: Vec<u64>,
    quantiles: Vec<[f64; 2]>,
    exemplars: Vec<Exemplar>,
}

fn whole_number(value: f64) -> Option<u64> {
    (value as u64 as f64 == value).then_some(value as u64)
}

impl Merger {
    /// The lines of each series and time, oldest first and with their bounds rising.
    pub(super) fn groups<'a>(
        &mut self,
        lines: &'a mut [Line],
    ) -> impl Iterator<Item = &'a [Line]> + use<'a> {
        self.first_rows.clear();
        for line in &mut *lines {
            line.group.0 = *self.first_rows.entry(line.whole).or_insert(line.row);
        }
        lines.sort_unstable_by(|a, b| {
            a.group.cmp(&b.group).then(a.bound().total_cmp(&b.bound())).then(a.row.cmp(&b.row))
        });
        lines.chunk_by(|a, b| a.group == b.group)
    }

    /// `None` if some of the lines may be missing, or if they contradict each other.
    pub(super) fn merge<'a>(
        &'a mut self,
        group: &[Line],
        batch: &Batch,
        is_summary: bool,
    ) -> Option<Point<'a>> {
        let (Line { whole, group: (_, time, is_stale), row, .. }, lines) =
            (group.first()?, group.len() as u32);
        let mut seen = self.seen.get(*whole).unwrap_or_default();
        if *time > seen.time {
            seen = Seen { time: *time, lines: 0, before: seen.lines, was_merged: false };
        }
        let has = |part| group.iter().any(|line| line.part == part);
        let looks_whole = has(Part::Sum) && (is_summary || has(Part::Bucket(f64::INFINITY)));
        let is_whole = if *time < seen.time || seen.was_merged && lines == seen.lines {
            // Sent again, or late.
            lines >= seen.lines.max(seen.before) && (looks_whole || seen.was_merged)
        } else {
            let is_first = seen.lines == 0;
            seen.lines = seen.lines.saturating_add(lines);
            seen.was_merged =
                is_first && (lines == seen.before || lines > seen.before && looks_whole);
            seen.was_merged
        };
        self.seen.insert(*whole, seen);
        // OTLP cannot say that a summary's sum is unknown, so a 0 would stand for one still to come.
        if !(batch.is_whole() || is_whole && (looks_whole || !is_summary)) {
            return None;
        }

        let (sum, count) = self.read(group, batch)?;
        let Self { bounds, counts, quantiles, exemplars, .. } = self;
        let value = if is_summary {
            Value::Summary(Summary { count, sum: sum.unwrap_or(0.0), quantiles })
        } else {
            let stats = Stats { count, sum, ..Stats::default() };
            Value::Histogram(Histogram { stats, bounds, counts })
        };
        let flags = if *is_stale { Point::stale(*whole, *time).flags } else { 0 };
        Some(Point {
            series: *whole,
            time: *time,
            start: batch.get(*row).start,
            flags,
            value,
            exemplars,
        })
    }

    /// Fills its lists, and returns the sum and the count.
    fn read(&mut self, group: &[Line], batch: &Batch) -> Option<(Option<f64>, u64)> {
        self.bounds.clear();
        self.counts.clear();
        self.quantiles.clear();
        self.exemplars.clear();
        let (mut sum, mut count, mut top, mut below) = (None, None, None, 0);
        for line in group {
            let point = batch.get(line.row);
            let value = point.number().unwrap_or(0.0);
            self.exemplars.extend_from_slice(point.exemplars);
            let is_repeat = match line.part {
                Part::Sum => sum.replace(value).is_some(),
                Part::Counter => count.replace(whole_number(value)?).is_some(),
                Part::Bucket(f64::INFINITY) => top.replace(whole_number(value)?).is_some(),
                Part::Bucket(bound) => {
                    let total = whole_number(value)?;
                    self.counts.push(total.checked_sub(std::mem::replace(&mut below, total))?);
                    self.bounds.push(bound);
                    self.bounds.iter().nth_back(1) == Some(&bound)
                }
                Part::Quantile(rank) => {
                    self.quantiles.push([rank, value]);
                    self.quantiles.iter().nth_back(1).is_some_and(|last| last[0] == rank)
                }
                Part::Whole => true,
            };
            if is_repeat {
                return None;
            }
        }
        let count = count.filter(|&count| top.is_none_or(|top| top == count))?;
        self.counts.push(count.checked_sub(below)?);
        Some((sum, count))
    }

    pub(super) fn sweep(&mut self) {
        *self = Self { seen: std::mem::take(&mut self.seen), ..Self::default() };
    }
}
