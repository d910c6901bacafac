//! Merges the samples of a classic histogram or summary into one OTLP point. Each `_bucket`,
//! `_sum`, `_count` or quantile sample is called a line.
//!
//! A scraped page has all of a histogram's lines. A remote write sender may split them between two
//! requests, and a part can look complete while it lacks buckets. So pushed lines are merged only
//! if they are the first for their timestamp, and are no fewer than came for the timestamp before.

use gpupipe_model::store::{SeriesId, SeriesMap};
use gpupipe_model::{Batch, Exemplar, Histogram, Point, Stats, Summary, Timestamp, Value};

use crate::translate::Part;

/// The sort key that brings together the samples that make one histogram or summary point.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    /// The first row in the batch of the same histogram or summary.
    first_row: usize,
    time: Timestamp,
    is_stale: bool,
}

/// One sample of a classic histogram or summary.
pub(super) struct Line {
    /// The series of the merged point.
    merged_series: SeriesId,
    group: Group,
    part: Part,
    /// The sample's row in the input batch.
    pub row: usize,
}

impl Line {
    pub(super) fn new(merged_series: SeriesId, part: Part, row: usize, batch: &Batch) -> Self {
        let point = batch.get(row);
        let group = Group { first_row: row, time: point.time, is_stale: point.is_stale() };
        Self { merged_series, group, part, row }
    }

    fn bound(&self) -> f64 {
        if let Part::Bucket(bound) | Part::Quantile(bound) = self.part { bound } else { 0.0 }
    }
}

/// How many samples of one classic histogram or summary arrived for its last two timestamps.
#[derive(Clone, Copy, Default)]
struct Arrivals {
    /// The newest timestamp among the samples of this histogram or summary.
    time: Timestamp,
    /// The number of the histogram's or summary's samples that have the newest timestamp.
    lines: u32,
    /// The number of the histogram's or summary's samples that had the timestamp before the newest.
    previous_lines: u32,
    /// Whether the samples with the newest timestamp were merged into one OTLP point.
    was_merged: bool,
}

/// Merges the samples of classic histograms and summaries into OTLP points. Each point borrows its
/// buckets, quantiles and exemplars from the merger.
#[derive(Default)]
pub(super) struct Merger {
    arrivals: SeriesMap<Arrivals>,
    first_rows: ahash::HashMap<SeriesId, usize>,
    bounds: Vec<f64>,
    counts: Vec<u64>,
    quantiles: Vec<[f64; 2]>,
    exemplars: Vec<Exemplar>,
}

fn whole_number(value: f64) -> Option<u64> {
    if value as u64 as f64 == value { Some(value as u64) } else { None }
}

impl Merger {
    /// Groups histogram and summary samples by their merged series and timestamp. A series' groups
    /// come oldest first, and a group's buckets or quantiles are in rising order.
    pub(super) fn groups<'a>(
        &mut self,
        lines: &'a mut [Line],
    ) -> impl Iterator<Item = &'a [Line]> + use<'a> {
        self.first_rows.clear();
        for line in &mut *lines {
            line.group.first_row = *self.first_rows.entry(line.merged_series).or_insert(line.row);
        }
        lines.sort_unstable_by(|a, b| {
            a.group.cmp(&b.group).then(a.bound().total_cmp(&b.bound())).then(a.row.cmp(&b.row))
        });
        lines.chunk_by(|a, b| a.group == b.group)
    }

    /// Merges the samples that a histogram or summary has for one timestamp into one point. Returns
    /// `None` if some samples may be missing, or if they contradict each other.
    pub(super) fn merge<'a>(
        &'a mut self,
        group: &[Line],
        batch: &Batch,
        is_summary: bool,
    ) -> Option<Point<'a>> {
        let Line { merged_series, group: Group { time, is_stale, .. }, row, .. } = group.first()?;
        let lines = group.len() as u32;
        let mut arrivals = self.arrivals.get(*merged_series).unwrap_or_default();
        if *time > arrivals.time {
            arrivals = Arrivals {
                time: *time,
                lines: 0,
                previous_lines: arrivals.lines,
                was_merged: false,
            };
        }
        let has = |part| group.iter().any(|line| line.part == part);
        let looks_complete = has(Part::Sum) && (is_summary || has(Part::Bucket(f64::INFINITY)));
        let is_complete = if *time < arrivals.time || arrivals.was_merged && lines == arrivals.lines
        {
            // These samples were sent again in a retry, or have arrived after newer ones.
            lines >= arrivals.lines.max(arrivals.previous_lines)
                && (looks_complete || arrivals.was_merged)
        } else {
            let is_first = arrivals.lines == 0;
            arrivals.lines = arrivals.lines.saturating_add(lines);
            arrivals.was_merged = is_first
                && (lines == arrivals.previous_lines
                    || lines > arrivals.previous_lines && looks_complete);
            arrivals.was_merged
        };
        self.arrivals.insert(*merged_series, arrivals);
        // A summary needs its `_sum` line. OTLP cannot mark the sum as unknown, so a sum that is
        // still to come would be sent as 0.
        if !(batch.is_whole() || is_complete && (looks_complete || !is_summary)) {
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
        let flags = if *is_stale { Point::stale(*merged_series, *time).flags } else { 0 };
        Some(Point {
            series: *merged_series,
            time: *time,
            start: batch.get(*row).start,
            flags,
            value,
            exemplars,
        })
    }

    /// Reads the buckets, quantiles and exemplars of one point's samples into the merger's buffers.
    /// Returns the point's sum and count.
    fn read(&mut self, group: &[Line], batch: &Batch) -> Option<(Option<f64>, u64)> {
        self.bounds.clear();
        self.counts.clear();
        self.quantiles.clear();
        self.exemplars.clear();
        let mut sum = None;
        let mut count = None;
        let mut infinite_bucket = None;
        let mut previous_total = 0;
        for line in group {
            let point = batch.get(line.row);
            let value = point.number().unwrap_or(0.0);
            self.exemplars.extend_from_slice(point.exemplars);
            let is_repeat = match line.part {
                Part::Sum => sum.replace(value).is_some(),
                Part::Count => count.replace(whole_number(value)?).is_some(),
                Part::Bucket(f64::INFINITY) => {
                    infinite_bucket.replace(whole_number(value)?).is_some()
                }
                Part::Bucket(bound) => {
                    let total = whole_number(value)?;
                    self.counts
                        .push(total.checked_sub(std::mem::replace(&mut previous_total, total))?);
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
        let count = count.filter(|&count| {
            infinite_bucket.is_none_or(|infinite_bucket| infinite_bucket == count)
        })?;
        self.counts.push(count.checked_sub(previous_total)?);
        Some((sum, count))
    }

    pub(super) fn sweep(&mut self) {
        *self = Self { arrivals: std::mem::take(&mut self.arrivals), ..Self::default() };
    }
}
