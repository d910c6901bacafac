//! The state of the `budget` processor.

use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::counter::Increase;
use gpupipe_model::identity::Identities;
use gpupipe_model::store::{SeriesId, SeriesMap};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::metrics::Meter;
use slab::Slab;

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
use super::slot::{Charge, RestoredSlot, Slot};
use super::stored;
use super::warnings::Warnings;
use crate::handover::Handover;

/// Says when a periodic task is due. It keeps working if the clock is set back.
#[derive(Default)]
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
pub(super) struct DelayedRefund {
    pub charge: Charge,
    pub evicted_at: Timestamp,
}

/// A fold from a checkpoint that cannot be continued, and needs a stale marker.
pub(super) struct AbandonedFold {
    pub series: SeriesId,
    /// A value of zero that has the fold's histogram buckets, if any. The stale marker is sent with
    /// it, so that every bucket's series is ended.
    pub zero: Increase,
}

/// The `budget` processor.
pub(super) struct Budget {
    pub config: Arc<Config>,
    pub quotas: Quotas,
    pub identities: Identities,
    /// The plan for each input series, by the series' identity.
    pub plans: SeriesMap<Plan>,

    pub slots: Slab<Slot>,
    pub delayed_refunds: Vec<DelayedRefund>,
    /// The identities of the admitted series that an upstream budget has folded, by fold key.
    pub upstream_folds: HashMap<u64, SeriesId>,
    pub members: Members,
    pub folds: Folds,
    pub histograms: ClassicHistograms,
    pub recently_ended: RecentlyEnded,

    /// The time since which the budget has seen every series: when this process started, or when
    /// the checkpoint that it restored was written. `None` until the first batch or tick.
    pub watched_since: Option<Timestamp>,
    /// The time of this process's first batch or tick.
    pub started_at: Timestamp,
    /// The timestamp of the folds' last points.
    pub folds_sent_at: Timestamp,
    /// While true, folds of counters and histograms send nothing, and discard their increases.
    pub withholds_totals: bool,
    /// The store's count of changes to metrics' descriptions, when the folds' kinds were last
    /// updated.
    pub metric_revisions: u64,
    /// The memory that the budget has reserved from the store's limit.
    pub reserved_bytes: usize,
    pub fold_timer: Timer,
    pub expiry_timer: Timer,
    pub metrics_timer: Timer,

    pub handover: Handover<stored::State>,
    /// The admitted series from a checkpoint that have not been seen again yet, by fingerprint.
    pub restored_slots: HashMap<u64, RestoredSlot>,
    pub abandoned_folds: Vec<AbandonedFold>,
    /// When the last interim checkpoint was written; `None` if none is on disk.
    pub interim_checkpoint_at: Option<Timestamp>,

    /// The outcome of each point in the current batch.
    pub outcomes: Vec<Outcome>,
    /// The extra points to insert into the current batch: stale markers, and the last folded sample
    /// of a counter that has just been given a slot.
    pub inserted: Batch,
    /// For each point in `inserted`, the row of the current batch that it goes before.
    pub inserted_before: Vec<usize>,

    pub overflow_stats: OverflowStats,
    pub metrics: BudgetMetrics,
    pub warnings: Warnings,
}

impl Budget {
    pub(super) fn new(config: Config, meter: &Meter) -> Self {
        let config = Arc::new(config);
        Self {
            config: config.clone(),
            quotas: Quotas::new(config.clone()),
            identities: Identities::default(),
            plans: SeriesMap::default(),
            slots: Slab::new(),
            delayed_refunds: Vec::new(),
            upstream_folds: HashMap::default(),
            members: Members::default(),
            folds: Folds::new(config.clone()),
            histograms: ClassicHistograms::default(),
            recently_ended: RecentlyEnded::default(),
            watched_since: None,
            started_at: Timestamp(0),
            folds_sent_at: Timestamp(0),
            withholds_totals: false,
            metric_revisions: 0,
            reserved_bytes: 0,
            fold_timer: Timer::default(),
            expiry_timer: Timer::default(),
            metrics_timer: Timer::default(),
            handover: Handover::default(),
            restored_slots: HashMap::default(),
            abandoned_folds: Vec::new(),
            interim_checkpoint_at: None,
            outcomes: Vec::new(),
            inserted: Batch::default(),
            inserted_before: Vec::new(),
            overflow_stats: OverflowStats::default(),
            metrics: BudgetMetrics::new(&config, meter),
            warnings: Warnings::new(meter.span().clone()),
        }
    }

    /// The stored plan for a point of the series `identity`, unless that plan is out of date.
    #[inline]
    pub(super) fn valid_plan(&self, identity: SeriesId, is_stale_marker: bool) -> Option<Plan> {
        self.plans.get(identity).filter(|&plan| match plan {
            Plan::Folded(index) => {
                let member = self.members.all.get(index as usize);
                member.is_some_and(|member| member.identity == identity)
            }
            // A refused series' stale marker is refused too, even if there is room now. The series
            // never went out, so the marker would itself create a series in the backend.
            Plan::Refused { epoch, .. } => epoch == self.quotas.epoch || is_stale_marker,
            Plan::Admitted(_) | Plan::Once(_) => true,
        })
    }
}
