//! The state of the `budget` processor.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::identity::Identities;
use gpupipe_model::state::{OrderedMap, Slab};
use gpupipe_model::store::{SeriesId, SeriesMap, SeriesView, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::metrics::Meter;
use serde::{Deserialize, Serialize};

use super::classic_histograms::ClassicHistograms;
use super::config::Config;
use super::ended::RecentlyEnded;
use super::folds::Folds;
use super::member::Members;
use super::metrics::BudgetMetrics;
use super::outcome::Outcome;
use super::overflow_stats::OverflowStats;
use super::plan::Plan;
use super::quota::Quotas;
use super::slot::{Charge, ImportedSlot, Slot};
use super::warnings::Warnings;
use crate::sources::{SourceId, Sources};

/// An estimate of the memory of one source.
const SOURCE_BYTES: usize = 160;

/// Says when a periodic task is due. It keeps working if the clock is set back.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Timer {
    /// The number of the period, counted from 1970, in which the task was last due.
    last_period: Option<u64>,
}

impl Timer {
    /// Returns true on the first call in each `period`.
    pub(super) fn is_due(&mut self, period: Duration, now: Timestamp) -> bool {
        let current = now.millis() / (period.as_millis() as u64).max(1);
        self.last_period.replace(current) != Some(current)
    }
}

/// The room of a classic histogram's series that has lost its slot, which still counts against the
/// limit for a few seconds. If another series of the same scrape took the room at once, both would
/// be live in the backend at that timestamp.
#[derive(Deserialize, Serialize)]
pub(super) struct DelayedRefund {
    pub charge: Charge,
    pub evicted_at: Timestamp,
}

/// A member's sample that waits behind a [gap](super::gaps).
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct HeldSample {
    pub time: Timestamp,
    pub start: Timestamp,
    /// `None` for a stale marker.
    pub value: Option<f64>,
}

/// All that the budget's output depends on, which a snapshot stores.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct State {
    pub quotas: Quotas,
    pub slots: Slab<Slot>,
    pub delayed_refunds: Vec<DelayedRefund>,
    /// The identities of the admitted series that an upstream budget has folded, by fold key.
    pub upstream_folds: HashMap<u64, SeriesId>,
    /// The admitted series from a checkpoint that have not been seen again yet, by fingerprint.
    pub imported_slots: OrderedMap<u64, ImportedSlot>,
    pub members: Members,
    /// The samples that wait behind a gap, oldest first, by their member's index.
    pub held_samples: OrderedMap<u32, VecDeque<HeldSample>>,
    pub folds: Folds,
    pub histograms: ClassicHistograms,
    pub recently_ended: RecentlyEnded,
    pub sources: Sources,

    /// The service time of the first batch or tick.
    pub started_at: Option<Timestamp>,
    /// The time for which the pipeline has been paused since the last batch or tick.
    pub paused_for: Duration,
    /// When the last outage ended, until every source has caught up with that time.
    pub outage_end: Option<Timestamp>,
    /// The time that every source had reached when steps were last closed.
    pub sources_reached: Timestamp,
    /// Whether any fold has a step that is due and not complete.
    pub is_waiting: bool,
    pub fold_timer: Timer,
    /// Paces the attempts to close steps while folds are waiting.
    pub retry_timer: Timer,
    pub expiry_timer: Timer,
}

impl State {
    /// Gives the config to the parts of the state that use it.
    pub(super) fn set_config(&mut self, config: &Arc<Config>) {
        self.quotas.set_config(config.clone());
        self.folds.set_config(config.clone());
    }

    /// The source of a series. Sources take at most a 32nd of the store's memory, and the series of
    /// further ones are not waited for.
    pub(super) fn source_of(&mut self, series: &SeriesView<'_>, store: &Store) -> SourceId {
        self.sources.of_at_most(series, store.max_bytes() / 32 / SOURCE_BYTES)
    }

    /// An estimate of the memory that is not part of a series in the store.
    pub(super) fn bytes(&self) -> usize {
        let sources = self.sources.len() * SOURCE_BYTES;
        self.quotas.bytes() + self.folds.bytes() + self.recently_ended.bytes() + sources
    }
}

/// The `budget` processor.
pub(super) struct Budget {
    pub config: Arc<Config>,
    pub state: State,

    pub identities: Identities,
    /// The plan for each input series, by the series' identity.
    pub plans: SeriesMap<Plan>,
    /// The store's count of changes to metrics' descriptions, when the folds' kinds were last
    /// updated.
    pub metric_revisions: Option<u64>,
    /// The memory that the budget has reserved from the store's limit.
    pub reserved_bytes: usize,

    /// The outcome of each point in the current batch.
    pub outcomes: Vec<Outcome>,
    /// The series whose refusal holds only for the current batch.
    pub refused_for_batch: Vec<SeriesId>,
    /// The extra points to insert into the current batch: stale markers, and the last folded sample
    /// of a counter that has just been given a slot.
    pub inserted: Batch,
    /// For each point in `inserted`, the row of the current batch that it goes before.
    pub inserted_before: Vec<usize>,

    pub overflow_stats: OverflowStats,
    pub metrics: BudgetMetrics,
    pub metrics_timer: Timer,
    pub warnings: Warnings,
}

impl Budget {
    pub(super) fn new(config: Config, meter: &Meter) -> Self {
        let config = Arc::new(config);
        let mut state = State::default();
        state.set_config(&config);
        Self {
            state,
            identities: Identities::default(),
            plans: SeriesMap::default(),
            metric_revisions: None,
            reserved_bytes: 0,
            outcomes: Vec::new(),
            refused_for_batch: Vec::new(),
            inserted: Batch::default(),
            inserted_before: Vec::new(),
            overflow_stats: OverflowStats::default(),
            metrics: BudgetMetrics::new(&config, meter),
            metrics_timer: Timer::default(),
            warnings: Warnings::new(meter.span().clone()),
            config,
        }
    }

    /// The stored plan for a point of the series `identity`, unless that plan is out of date.
    #[inline]
    pub(super) fn valid_plan(&self, identity: SeriesId, is_stale_marker: bool) -> Option<Plan> {
        self.plans.get(identity).filter(|&plan| match plan {
            Plan::Folded(index) => {
                let member = self.state.members.all.get(index as usize);
                member.is_some_and(|member| member.identity == identity)
            }
            Plan::Refused(refusal) => refusal.epoch == self.state.quotas.epoch && !is_stale_marker,
            Plan::Admitted(_) | Plan::Once(_) => true,
        })
    }

    /// The outcome of a point that a fold has counted, and that must not pass.
    #[inline]
    pub(super) fn folded_outcome(&self) -> Outcome {
        if self.config.is_report_only() { Outcome::FoldedUnderReport } else { Outcome::Folded }
    }
}
