//! Prometheus samples as OTLP, by the OpenTelemetry compatibility specification.
//!
//! Invariants:
//! - No point waits for a later batch, and none is dropped. A line that cannot be merged with those
//!   of its own batch goes out as a number, under its own name.
//! - A point that was made of several counts as all of them, so the ledger stays exact.
//! - The translated series are in a store of their own, which only caches.

mod merge;
mod plan;
mod targets;

use gpupipe_model::store::{Store, Sweep};
use gpupipe_model::{Batch, Point, Timestamp};
use merge::{Line, Merger};
use plan::{Plan, Planner, Role};

use super::OtlpEncoder;
use crate::{Chunk, Encoder, Rejections};

/// 2001. A `_created` sample with less is some other figure.
const EARLIEST_CREATED: f64 = 1e9;

/// Writes OTLP, translating Prometheus samples on the way.
#[derive(Default)]
pub struct TranslatingEncoder {
    planner: Planner,
    merger: Merger,
    encoder: OtlpEncoder,
    /// Made for the first batch, whose store gives its size.
    store: Option<Store>,
    work: Work,
}

/// What is worked out for one batch.
#[derive(Default)]
struct Work {
    /// By row of the input.
    plans: Vec<Plan>,
    lines: Vec<Line>,
    /// The rows of `target_info` that are in their resource, and of `_created` samples.
    absorbed: Vec<usize>,
    /// By family and time: the start, and the output row that has it.
    created: ahash::HashMap<(u64, Timestamp), (Timestamp, Option<usize>)>,
    /// By target: an output row that has its resource.
    carriers: ahash::HashMap<u64, Option<usize>>,
    out: Batch,
    /// By row of the output: the points that it was made of.
    weights: Vec<u32>,
}

/// The time that a `_created` sample holds. A marker holds the unknown one.
fn created(point: &Point<'_>) -> Option<Timestamp> {
    let Some(seconds) = point.number() else { return Some(Timestamp(0)) };
    let start = Timestamp::from_millis((seconds * 1e3).round() as i64)?;
    (seconds >= EARLIEST_CREATED && start <= point.time).then_some(start)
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

    /// Sets aside the rows that only describe others.
    fn absorb(&mut self, batch: &Batch) {
        for (row, plan) in self.plans.iter().enumerate() {
            match plan.role {
                Role::TargetInfo => drop(self.carriers.insert(plan.target, None)),
                Role::Created if let Some(start) = created(&batch.get(row)) => {
                    self.created.insert((plan.family, batch.get(row).time), (start, None));
                }
                _ => continue,
            }
            self.absorbed.push(row);
        }
    }

    fn push(&mut self, mut point: Point<'_>, plan: &Plan, weight: usize) {
        let row = Some(self.out.len());
        if matches!(plan.role, Role::Counter | Role::Line(..))
            && let Some((start, carrier)) = self.created.get_mut(&(plan.family, point.time))
        {
            (point.start, *carrier) = (*start, row);
        }
        if let Some(carrier) = self.carriers.get_mut(&plan.target) {
            *carrier = row;
        }
        self.out.push(point);
        self.weights.push(weight as u32);
    }

    /// Sends a row as it is.
    fn pass(&mut self, batch: &Batch, row: usize) {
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
                _ => self.pass(batch, row),
            }
        }

        let mut lines = std::mem::take(&mut self.lines);
        for group in merger.groups(&mut lines) {
            let plan = self.plans[group[0].row];
            match merger.merge(group, batch, plan.is_summary) {
                Some(point) => self.push(point, &plan, group.len()),
                None => group.iter().for_each(|line| self.pass(batch, line.row)),
            }
        }
        self.lines = lines;

        for nth in 0..self.absorbed.len() {
            let (row, plan) = (self.absorbed[nth], self.plans[self.absorbed[nth]]);
            let carrier = match plan.role {
                Role::Created => {
                    self.created.get(&(plan.family, batch.get(row).time)).map(|own| own.1)
                }
                _ => self.carriers.get(&plan.target).copied(),
            };
            match carrier.flatten() {
                Some(carrier) => self.weights[carrier] += 1,
                None => self.pass(batch, row),
            }
        }
    }
}

impl Encoder for TranslatingEncoder {
    fn encode(&mut self, batch: &Batch, store: &Store, emit: &mut dyn FnMut(Chunk)) -> Rejections {
        let Self { planner, merger, encoder, work, .. } = self;
        let own = self.store.get_or_insert_with(|| Store::new(store.max_bytes() / 2));
        work.clear();
        planner.plan_all(batch, (store, own), &mut work.plans);
        work.translate(batch, merger);
        encoder.encode_weighted((&work.out, &work.weights), own, emit);
        if own.is_full() {
            own.sweep(Sweep::Full, |_| {});
        }
        Rejections::default()
    }

    fn sweep(&mut self) {
        if let Some(own) = &mut self.store {
            own.sweep(Sweep::Periodic, |_| {});
        }
        self.planner.sweep();
        self.merger.sweep();
        self.encoder.sweep();
        self.work = Work::default();
    }
}
