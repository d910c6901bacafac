//! One fold, which is an output series that combines series with no slot, and the points it sends.

use gpupipe_model::counter::Increase;
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Metric, Point, Timestamp};

use crate::value_type::{GaugeMerger, MergeMethod, ValueType};

/// How a fold computes its value from its members, the input series that it combines.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FoldKind {
    /// The fold combines its members' last values by a [`MergeMethod`], such as their sum or maximum.
    Gauge,
    /// The fold is a counter or a histogram that starts at 0, and adds up its members' increases.
    Cumulative,
    /// Each of the fold's points is the sum of its members' deltas since the point before.
    Delta,
}

impl FoldKind {
    pub(super) fn of(metric: &Metric) -> Self {
        if !ValueType::of(metric).sums_increases() {
            Self::Gauge
        } else if metric.kind.is_delta() {
            Self::Delta
        } else {
            Self::Cumulative
        }
    }
}

/// A summary of a fold's members, which is computed afresh before each of the fold's points.
#[derive(Default)]
pub(super) struct MemberStats {
    pub count: u32,
    /// The number of members that have had a point in the last five minutes.
    pub live: u32,
    /// The live members' last values, combined by the fold's method.
    pub combined: GaugeMerger,
}

/// An output series that combines input series with no slot.
pub(super) struct Fold {
    pub series: SeriesId,
    /// The hash of the fold's name and labels, from [`super::shed::FoldLabels::key`].
    pub key: u64,
    pub tenant: u32,
    /// The index of the [`FoldSet`](super::folds::FoldSet) for the fold's tenant and metric.
    pub set: u32,
    /// The number of series that Prometheus stores for the fold.
    pub cost: u32,
    pub kind: FoldKind,
    pub method: MergeMethod,
    /// Whether a rule in `folds` makes the fold a gauge, whatever its metric's type.
    pub is_forced_gauge: bool,
    /// The value of the fold's last point. A histogram has the buckets of the fold's first member.
    pub total: Increase,
    /// The sum of the members' increases that have not been sent yet.
    pub pending: Option<Increase>,
    /// The start time of a cumulative fold's points; 0 until the fold has sent a point.
    pub start: Timestamp,
    /// The timestamp of the newest point of any member.
    pub newest: Timestamp,
    /// Whether the fold has sent a point, and no stale marker since.
    pub is_emitting: bool,
    /// The index of the fold with fewer labels that has taken over this fold's members, if any.
    pub merged_into: Option<u32>,
    pub members: MemberStats,
}

impl Fold {
    #[inline]
    pub(super) fn add_increase(&mut self, increase: &Increase) {
        self.pending.get_or_insert_with(|| self.total.zero()).add(increase);
    }

    fn has_pending_increase(&self) -> bool {
        self.pending.as_ref().is_some_and(|increase| !increase.is_zero())
    }

    /// Whether the fold has a point to send. A counter whose members have all ended stays live
    /// until their last increases have been sent.
    pub(super) fn is_live(&self) -> bool {
        if self.merged_into.is_some() {
            return false;
        }
        match self.kind {
            FoldKind::Gauge => self.members.combined.result(self.method).is_some(),
            FoldKind::Cumulative | FoldKind::Delta => {
                self.members.live > 0 || self.has_pending_increase()
            }
        }
    }

    /// Ends the fold's series with a stale marker, unless it has sent no point since its last
    /// marker.
    pub(super) fn emit_stale_marker(&mut self, time: Timestamp, out: &mut Batch) {
        if self.is_emitting {
            self.is_emitting = false;
            self.total.push(Point::stale(self.series, time), out);
        }
    }

    /// Sends the fold's point for the interval from `previous_time` to `time`. `is_final` says that
    /// the process is stopping, so that nothing can be left for a later point.
    pub(super) fn emit(
        &mut self,
        previous_time: Timestamp,
        time: Timestamp,
        is_final: bool,
        out: &mut Batch,
    ) {
        match self.kind {
            FoldKind::Gauge => {
                self.total.number = self.members.combined.result(self.method).unwrap_or_default();
                self.total.push(self.point(Timestamp(0), time), out);
            }
            FoldKind::Delta => {
                let Some(increase) = self.pending.take() else { return };
                increase.push(self.point(previous_time, time), out);
            }
            FoldKind::Cumulative if self.start.0 == 0 => {
                // A query takes a counter's first value as its baseline, so the first point is 0.
                // A pending increase of 5 waits for the second point, and then shows as 5.
                self.start = time;
                self.total.push(self.point(time, time), out);
                if is_final && self.has_pending_increase() {
                    self.emit_total(time + MILLISECOND, out);
                }
            }
            FoldKind::Cumulative => self.emit_total(time, out),
        }
        self.is_emitting = true;
    }

    /// Adds the pending increase to the total, and sends the total.
    fn emit_total(&mut self, time: Timestamp, out: &mut Batch) {
        if let Some(increase) = self.pending.take() {
            self.total.add(&increase);
        }
        self.total.push(self.point(self.start, time), out);
    }

    /// A point of the fold's series, whose value [`Increase::push`] fills in.
    fn point(&self, start: Timestamp, time: Timestamp) -> Point<'static> {
        Point { start, ..Point::sample(self.series, time, 0.0) }
    }
}
