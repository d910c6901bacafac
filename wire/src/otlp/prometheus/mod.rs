//! Translates Prometheus samples to OTLP, by the OpenTelemetry compatibility specification.
//!
//! Invariants:
//! - No point waits for a later batch, and none is dropped. A histogram's or summary's sample that
//!   cannot be merged with the others in its batch is sent as a number, under its own name.
//! - A point that was merged from several samples counts as all of them, so that the counts of
//!   points received and sent agree.
//! - The translated series are kept in a separate store, which is only a cache.

mod merge;
mod plan;
mod targets;

use gpupipe_model::store::{Store, Sweep};
use gpupipe_model::{Batch, Point, Timestamp};
use merge::{Line, Merger};
use plan::{Plan, Planner, Role};

use super::OtlpEncoder;
use crate::{Chunk, Encoder, Rejections};

/// The smallest `_created` value that is taken for a time, in seconds: the year 2001. A smaller
/// value belongs to an unrelated metric whose name ends in `_created`.
const EARLIEST_CREATED: f64 = 1e9;

/// Writes OTLP, translating Prometheus samples on the way.
#[derive(Default)]
pub struct TranslatingEncoder {
    planner: Planner,
    merger: Merger,
    encoder: OtlpEncoder,
    /// The store of translated series. It is made for the first batch, at half the limit of that
    /// batch's store.
    store: Option<Store>,
    work: Work,
}

/// The start time that a `_created` sample gives its family.
struct Created {
    start: Timestamp,
    /// The output row that carries the start time, once there is one.
    carrier: Option<usize>,
}

/// The working state for translating one batch.
#[derive(Default)]
struct Work {
    /// The plan for each row of the input.
    plans: Vec<Plan>,
    lines: Vec<Line>,
    /// The input rows that only describe other rows: `target_info` samples whose labels are in a
    /// resource, and `_created` samples.
    absorbed: Vec<usize>,
    /// The `_created` samples, by their family's hash and their timestamp.
    created: ahash::HashMap<(u64, Timestamp), Created>,
    /// For each target with a `target_info` sample, an output row that carries its resource.
    carriers: ahash::HashMap<u64, Option<usize>>,
    out: Batch,
    /// For each row of the output, the number of input points that it was made of.
    weights: Vec<u32>,
}

/// The start time that a `_created` sample holds, if it is plausible. A stale marker gives the
/// unknown time, 0.
fn created(point: &Point<'_>) -> Option<Timestamp> {
    let Some(seconds) = point.number() else { return Some(Timestamp(0)) };
    let start = Timestamp::from_millis((seconds * 1e3).round() as i64)?;
    if seconds >= EARLIEST_CREATED && start <= point.time { Some(start) } else { None }
}

impl Work {
    fn clear(&mut self) {
        self.plans.clear();
        self.lines.clear();
        self.absorbed.clear();
        self.created.clear();
        self.carriers.clear();
        self.out.clear();
        self.weights.clear();
    }

    /// Finds the rows that only describe other rows, and so need no output point of their own.
    fn absorb(&mut self, batch: &Batch) {
        for (row, plan) in self.plans.iter().enumerate() {
            match plan.role {
                Role::TargetInfo => {
                    self.carriers.insert(plan.target, None);
                }
                Role::Created if let Some(start) = created(&batch.get(row)) => {
                    self.created.insert(
                        (plan.family, batch.get(row).time),
                        Created { start, carrier: None },
                    );
                }
                _ => continue,
            }
            self.absorbed.push(row);
        }
    }

    /// Appends an output point that was made of `weight` input points.
    fn push(&mut self, mut point: Point<'_>, plan: &Plan, weight: usize) {
        let row = Some(self.out.len());
        if matches!(plan.role, Role::Counter | Role::Line(..))
            && let Some(created) = self.created.get_mut(&(plan.family, point.time))
        {
            point.start = created.start;
            created.carrier = row;
        }
        if let Some(carrier) = self.carriers.get_mut(&plan.target) {
            *carrier = row;
        }
        self.out.push(point);
        self.weights.push(weight as u32);
    }

    /// Appends an input row as a point of its own, without merging it.
    fn push_unmerged(&mut self, batch: &Batch, row: usize) {
        let plan = self.plans[row];
        self.push(Point { series: plan.series, ..batch.get(row) }, &plan, 1);
    }

    fn translate(&mut self, batch: &Batch, merger: &mut Merger) {
        self.absorb(batch);
        let mut absorbed = 0;
        for row in 0..batch.len() {
            match self.plans[row].role {
                Role::Line(whole, part) => self.lines.push(Line::new(whole, part, row, batch)),
                _ if self.absorbed.get(absorbed) == Some(&row) => absorbed += 1,
                _ => self.push_unmerged(batch, row),
            }
        }

        let mut lines = std::mem::take(&mut self.lines);
        for group in merger.groups(&mut lines) {
            let plan = self.plans[group[0].row];
            match merger.merge(group, batch, plan.is_summary) {
                Some(point) => self.push(point, &plan, group.len()),
                None => {
                    for line in group {
                        self.push_unmerged(batch, line.row);
                    }
                }
            }
        }
        self.lines = lines;

        // A `target_info` or `_created` sample is counted as part of the output point that carries
        // its data. If there is no such point, the sample is sent as a point of its own.
        for nth in 0..self.absorbed.len() {
            let row = self.absorbed[nth];
            let plan = self.plans[row];
            let carrier = match plan.role {
                Role::Created => self
                    .created
                    .get(&(plan.family, batch.get(row).time))
                    .map(|created| created.carrier),
                _ => self.carriers.get(&plan.target).copied(),
            };
            match carrier.flatten() {
                Some(carrier) => self.weights[carrier] += 1,
                None => self.push_unmerged(batch, row),
            }
        }
    }
}

impl Encoder for TranslatingEncoder {
    fn encode(&mut self, batch: &Batch, store: &Store, emit: &mut dyn FnMut(Chunk)) -> Rejections {
        let Self { planner, merger, encoder, work, .. } = self;
        let translated = self.store.get_or_insert_with(|| Store::new(store.max_bytes() / 2));
        work.clear();
        planner.plan_all(batch, store, translated, &mut work.plans);
        work.translate(batch, merger);
        encoder.encode_weighted(&work.out, &work.weights, translated, emit);
        if translated.is_full() {
            translated.sweep(Sweep::Full, |_| {});
        }
        Rejections::default()
    }

    fn sweep(&mut self) {
        if let Some(translated) = &mut self.store {
            translated.sweep(Sweep::Periodic, |_| {});
        }
        self.planner.sweep();
        self.merger.sweep();
        self.encoder.sweep();
        self.work = Work::default();
    }
}
