//! One folded series, and what it sends.

use gpupipe_model::counter::Increase;
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Metric, Point, Timestamp};

use crate::nature::{Blend, Method, Nature};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    /// It blends its members' last values.
    Gauge,
    /// It adds up their rises.
    Cumulative,
    /// It sends their rises since its last point.
    Delta,
}

impl Way {
    pub(super) fn of(metric: &Metric) -> Self {
        match Nature::of(metric).rises() {
            true if metric.kind.is_delta() => Self::Delta,
            true => Self::Cumulative,
            false => Self::Gauge,
        }
    }
}

pub(super) struct Fold {
    pub series: SeriesId,
    /// Its [key](super::shed::Remains::key).
    pub key: u64,
    pub tenant: u32,
    /// The position of its metric's [`Tier`](super::folds::Tier).
    pub tier: u32,
    /// The series that Prometheus stores for it.
    pub cost: u32,
    pub way: Way,
    pub method: Method,
    /// The config says that it is a gauge, whatever its metric's type.
    pub is_gauge: bool,
    /// The rises that have gone out, in the shape of its first member; and those that have not.
    pub total: Increase,
    pub pending: Option<Increase>,
    /// What its points cover begins here. 0 until it has sent one.
    pub start: Timestamp,
    /// The time of its members' newest point.
    pub newest: Timestamp,
    /// It has sent a point, and no marker since.
    pub is_emitting: bool,
    /// It has lost more labels, and its members belong to that fold.
    pub merged_into: Option<u32>,
    pub census: Census,
}

/// What a walk over the members has found, for the point that is due.
#[derive(Default)]
pub(super) struct Census {
    pub members: u32,
    pub live: u32,
    pub blend: Blend,
}

impl Fold {
    #[inline]
    pub(super) fn add(&mut self, rise: &Increase) {
        self.pending.get_or_insert_with(|| self.total.zero()).add(rise);
    }

    fn has_rise(&self) -> bool {
        self.pending.as_ref().is_some_and(|rise| !rise.is_zero())
    }

    /// Whether it has something to say. Its members' last rises go out before it ends.
    pub(super) fn is_live(&self) -> bool {
        match self.way {
            _ if self.merged_into.is_some() => false,
            Way::Gauge => self.census.blend.result(self.method).is_some(),
            Way::Cumulative | Way::Delta => self.census.live > 0 || self.has_rise(),
        }
    }

    /// Its marker, if it needs one.
    pub(super) fn end(&mut self, stamp: Timestamp, out: &mut Batch) {
        if std::mem::take(&mut self.is_emitting) {
            self.total.push(Point::stale(self.series, stamp), out);
        }
    }

    /// Its point at `stamp`. The last was at `previous`, and if `is_last` there will be no other.
    pub(super) fn emit(
        &mut self,
        (previous, stamp): (Timestamp, Timestamp),
        is_last: bool,
        out: &mut Batch,
    ) {
        let point = |start, time| Point { start, ..Point::sample(self.series, time, 0.0) };
        match self.way {
            Way::Gauge => {
                self.total.number = self.census.blend.result(self.method).unwrap_or_default();
                self.total.push(point(Timestamp(0), stamp), out);
            }
            Way::Delta => {
                let Some(rise) = self.pending.take() else { return };
                rise.push(point(previous, stamp), out);
            }
            Way::Cumulative => {
                // A query takes a first value as a baseline, so that must not hold any rise yet.
                let is_first = self.start.0 == 0;
                if is_first {
                    self.start = stamp;
                    self.total.push(point(stamp, stamp), out);
                }
                if !is_first || is_last && self.has_rise() {
                    if let Some(rise) = self.pending.take() {
                        self.total.add(&rise);
                    }
                    self.total.push(
                        point(self.start, if is_first { stamp + MILLISECOND } else { stamp }),
                        out,
                    );
                }
            }
        }
        self.is_emitting = true;
    }
}
