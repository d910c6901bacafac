//! Keeps the number of live series within exact limits, overall and for each tenant, and folds the
//! series that don't fit so that totals stay right.
//!
//! Invariants:
//! - Each live series that goes out is a [`Slot`] or a fold, and their costs never exceed a limit.
//! - A slot is freed only by its series' stale marker, after `expire_after` with no point, or when
//!   its own histogram outgrows the limit. So no series is displaced by another.
//! - A series has a slot or is folded, never both, and stays folded until it ends.
//! - A series with no slot is not held in the store. All that is kept of such series has a bound.

mod admission;
mod blame;
mod config;
mod ended;
mod explain;
mod families;
mod fold;
mod folding;
mod folds;
mod overflow;
mod parts;
mod quota;
mod report;
mod restart;
mod shed;
mod slots;
mod stored;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use admission::Arrival;
use ahash::HashMap;
use blame::{Blame, Culprit};
use config::Overflow;
pub use config::{Config, HEALTH_RESERVE};
use ended::Ended;
use families::Families;
use folding::{Health, Members};
use folds::Folds;
use gpupipe_model::counter::Increase;
use gpupipe_model::store::{Identities, SeriesId, SeriesMap, SeriesView, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::{Processor, Stateful};
use gpupipe_pipeline::metrics::Meter;
use overflow::Logs;
use quota::Quotas;
use report::Report;
use slab::Slab;
use slots::{Awaited, Charge, Slot};

use crate::handover::Handover;

const MAX_SCAN_INTERVAL: Duration = Duration::from_secs(10);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Plan {
    /// The position of its slot.
    Admitted(u32),
    /// The position of its member, if that is still this series.
    Folded(u32),
    /// The answer stands until the quotas' `epoch` changes.
    Refused { epoch: u32, fate: Fate, culprit: Culprit },
    /// For this point alone. Never remembered.
    Once(Fate),
}

/// What becomes of a point.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Passed,
    Folded,
    OverTotal,
    OverTenant,
    OverChurn,
    StoreFull,
    Unfoldable,
    TooFarAhead,
}

impl Fate {
    const ALL: [Self; 8] = {
        use Fate::*;
        [Passed, Folded, OverTotal, OverTenant, OverChurn, StoreFull, Unfoldable, TooFarAhead]
    };

    /// In the ledger. For a limit, its key.
    fn word(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Folded => "folded",
            Self::OverTotal => "max_series",
            Self::OverTenant => "max_series_per_tenant",
            Self::OverChurn => "max_new_per_hour",
            Self::StoreFull => "store_full",
            Self::Unfoldable => "unfoldable",
            Self::TooFarAhead => "too_far_ahead",
        }
    }
}

/// Says when something periodic is due. A clock that is set back doesn't stop it.
#[derive(Default)]
struct Timer(Option<u64>);

impl Timer {
    /// True once in each `period`, counted from the epoch.
    fn is_due(&mut self, period: Duration, now: Timestamp) -> bool {
        let nth = now.millis() / (period.as_millis() as u64).max(1);
        self.0.replace(nth) != Some(nth)
    }
}

struct Budget {
    config: Arc<Config>,
    quotas: Quotas,
    identities: Identities,
    /// By identity.
    plans: SeriesMap<Plan>,
    slots: Slab<Slot>,
    /// From a checkpoint: series by fingerprint, and the folds to end, with their shapes.
    awaited: HashMap<u64, Awaited>,
    farewells: Vec<(SeriesId, Increase)>,
    /// What the lines of an ended classic histogram had, and since when. Lines of the same scrape
    /// must not have it, or both would be live at that time.
    cooling: Vec<(Charge, Timestamp)>,
    /// The admitted series that look like a fold, by the key that it would have.
    foreign_folds: HashMap<u64, SeriesId>,
    members: Members,
    folds: Folds,
    families: Families,
    ended: Ended,
    blame: Blame,
    /// Since when it has seen every series, with its checkpoint; and when this process began.
    began: Option<Timestamp>,
    resumed: Timestamp,
    /// The time of the folds' last points.
    folded_at: Timestamp,
    /// Folded counters neither go out nor keep their rises.
    is_withholding: bool,
    /// The store's count when the folds last followed their metrics' types.
    revisions: u64,
    fold_timer: Timer,
    scan_timer: Timer,
    report_timer: Timer,
    handover: Handover<stored::State>,
    /// When the interim checkpoint was made, if one stands.
    interim_at: Option<Timestamp>,
    /// Of the batch at hand: what becomes of each point; the points to add, and the row that each
    /// goes before.
    fates: Vec<Fate>,
    added: Batch,
    added_at: Vec<usize>,
    /// What it has borrowed from the store.
    borrowed: usize,
    report: Report,
    name: String,
    logs: Logs,
}

impl Budget {
    fn new(config: Config, meter: &Meter) -> Self {
        let config = Arc::new(config);
        Self {
            quotas: Quotas::new(config.clone()),
            folds: Folds::new(config.clone()),
            report: Report::new(&config, meter),
            config,
            identities: Identities::default(),
            plans: SeriesMap::default(),
            slots: Slab::new(),
            awaited: HashMap::default(),
            farewells: Vec::new(),
            cooling: Vec::new(),
            foreign_folds: HashMap::default(),
            members: Members::default(),
            families: Families::default(),
            ended: Ended::default(),
            blame: Blame::default(),
            began: None,
            resumed: Timestamp(0),
            folded_at: Timestamp(0),
            is_withholding: false,
            revisions: 0,
            fold_timer: Timer::default(),
            scan_timer: Timer::default(),
            report_timer: Timer::default(),
            handover: Handover::default(),
            interim_at: None,
            fates: Vec::new(),
            added: Batch::default(),
            added_at: Vec::new(),
            borrowed: 0,
            name: meter.name().into(),
            logs: Logs::default(),
        }
    }

    /// The plan that stands for a point of `identity`.
    #[inline]
    fn plan_of(&self, identity: SeriesId, is_marker: bool) -> Option<Plan> {
        self.plans.get(identity).filter(|&plan| match plan {
            Plan::Folded(at) => {
                self.members.all.get(at as usize).is_some_and(|own| own.identity == identity)
            }
            // A marker for a series that never went out would itself make a series.
            Plan::Refused { epoch, .. } => epoch == self.quotas.epoch || is_marker,
            Plan::Admitted(_) | Plan::Once(_) => true,
        })
    }

    #[inline]
    fn pass(&mut self, row: usize, arrival: &mut Arrival<'_>, store: &mut Store) -> Fate {
        let (point, now) = (arrival.batch.get(row), arrival.now);
        let identity = self.identities.of(point.series, store);
        let plan = self.plan_of(identity, point.is_stale());
        let mut plan = plan.unwrap_or_else(|| self.decide(row, None, arrival, store));
        loop {
            plan = match plan {
                Plan::Admitted(index) => match self.forward(index, &point, store, now) {
                    Ok(()) => return Fate::Passed,
                    Err(limit) if self.config.overflow == Overflow::Drop => return limit,
                    Err(limit) if point.time <= self.slots[index as usize].newest => return limit,
                    Err(limit) => {
                        self.evict(index, store, now);
                        if point.is_stale() {
                            return limit;
                        }
                        self.decide(row, Some(limit), arrival, store)
                    }
                },
                Plan::Folded(index) => {
                    let is_health = self.members.all[index as usize].health != Health::No;
                    match is_health.then(|| self.raise_alarm(index, &point, store, now)).flatten() {
                        Some(plan) => plan,
                        None => return self.absorb(index, &point, store, now),
                    }
                }
                Plan::Refused { fate, culprit, .. } => {
                    self.blame.count(culprit);
                    return fate;
                }
                Plan::Once(fate) => return fate,
            }
        }
    }

    /// Leaves in `batch` the points that have `passed`, and those that are added.
    fn apply(&mut self, batch: &mut Batch, passed: u64) {
        let is_real = self.config.overflow != Overflow::Report;
        let mut fates = self.fates.iter().map(|&fate| fate == Fate::Passed || !is_real);
        if is_real && !self.added.is_empty() {
            let (mut all, mut added) =
                (Batch::default(), self.added.iter().zip(&self.added_at).peekable());
            for (row, (point, passes)) in batch.iter().zip(fates).enumerate() {
                all.extend(
                    std::iter::from_fn(|| added.next_if(|own| *own.1 == row)).map(|own| own.0),
                );
                all.extend(passes.then_some(point));
            }
            all.set_whole(batch.is_whole());
            *batch = all;
            self.report.produced.add(self.added.len() as u64);
        } else if passed < batch.len() as u64 {
            batch.retain(|_| fates.next() == Some(true));
        }
        self.added.clear();
        self.added_at.clear();
        let before = batch.len();
        self.bid_farewell(batch);
        batch.rotate(batch.len() - before);
        self.report.produced.add((batch.len() - before) as u64);
    }

    fn catch_up(&mut self, store: &mut Store, now: Timestamp) {
        if self.began.is_none() {
            (self.began, self.resumed, self.folded_at) = (Some(now), now, now);
            self.fold_timer.is_due(self.config.fold_interval.0, now);
            self.ended.age(now);
            if let Some(state) = self.handover.take() {
                self.take_up(state, store, now);
            }
        }
        let bytes = self.quotas.bytes() + self.folds.all.len() * 2 * size_of::<fold::Fold>();
        store.reserve(std::mem::replace(&mut self.borrowed, bytes), bytes);
        if std::mem::replace(&mut self.revisions, store.metrics.revisions()) != self.revisions {
            self.retype_folds(store);
        }
    }

    fn scan(&mut self, out: &mut Batch, store: &Store, now: Timestamp) {
        self.ended.age(now);
        self.expire_slots(out, store, now);
        if now.since(self.resumed) >= self.config.expire_after.0 {
            let charges =
                std::mem::take(&mut self.awaited).into_values().filter_map(|own| own.charge);
            for Charge { tenant, class, cost } in charges {
                self.quotas.refund(tenant, class, cost.into());
            }
        }
        let cooled =
            self.cooling.extract_if(.., |(_, since)| now.since(*since) >= MAX_SCAN_INTERVAL);
        cooled.for_each(|(own, _)| self.quotas.refund(own.tenant, own.class, own.cost.into()));
        self.foreign_folds
            .retain(|_, &mut own| matches!(self.plans.get(own), Some(Plan::Admitted(_))));
        self.quotas.sweep(now);
    }

    /// Runs `work`, whose output is thrown away under `report`.
    fn produce(&mut self, out: &mut Batch, work: impl FnOnce(&mut Self, &mut Batch)) {
        let is_real = self.config.overflow != Overflow::Report;
        if is_real {
            work(self, out)
        } else {
            work(self, &mut Batch::default())
        }
        self.report.set_pools(&self.quotas);
    }
}

impl Processor for Budget {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        let (mut arrival, mut counts) = (Arrival { batch, now, lines: None }, [0; Fate::ALL.len()]);
        self.fates.clear();
        for row in 0..batch.len() {
            let fate = self.pass(row, &mut arrival, store);
            counts[fate as usize] += 1;
            self.fates.push(fate);
            self.added_at.resize(self.added.len(), row);
        }
        self.apply(batch, counts[Fate::Passed as usize]);
        self.report.count(counts);
        self.report.set_pools(&self.quotas);
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        if !self.handover.is_done() {
            return;
        }
        self.bid_farewell(out);
        self.produce(out, |own, out| {
            if own.scan_timer.is_due((own.config.expire_after.0 / 20).min(MAX_SCAN_INTERVAL), now) {
                own.scan(out, store, now);
            }
            if own.fold_timer.is_due(own.config.fold_interval.0, now) {
                own.emit_folds(false, out, now);
            }
        });
        if self.report_timer.is_due(REPORT_INTERVAL, now) {
            self.report.publish(&mut self.quotas, &mut self.blame, &self.config, now);
        }
        self.store_interim(store, now);
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.catch_up(store, now);
        self.bid_farewell(out);
        self.produce(out, |own, out| own.emit_folds(true, out, now));
        self.report.publish(&mut self.quotas, &mut self.blame, &self.config, now);
        if self.handover.is_kept() {
            self.handover.leave(self.encode(store, false));
        }
        store.reserve(std::mem::take(&mut self.borrowed), 0);
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        let slots = self.slots.iter().flat_map(|(_, slot)| [slot.identity, slot.series]);
        let folds = self.folds.all.iter().map(|(_, fold)| fold.series);
        slots.chain(folds).chain(self.farewells.iter().map(|own| own.0)).for_each(keep);
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        self.config.explain(&series)
    }

    fn delay(&self) -> Duration {
        self.config.fold_interval.0
    }

    fn withhold_totals(&mut self, is_on: bool) {
        self.is_withholding = is_on;
        // Rises count when they arrive, so the last fold of an earlier process may have had these.
        self.folds.all.iter_mut().for_each(|(_, fold)| fold.pending = None);
    }

    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        Some(&mut self.handover)
    }
}
