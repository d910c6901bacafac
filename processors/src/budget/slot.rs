//! What the budget keeps for each admitted series, whose points pass unchanged.

use gpupipe_model::store::SeriesId;
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Point, Timestamp};

use super::bounds::SeenBounds;
use super::classic_histograms::NO_HISTOGRAM;
use super::ended::LastSample;
use super::tenant::Pool;

/// The room in the budget that one slot takes up.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    pub tenant: u32,
    pub pool: Pool,
    /// The number of series that Prometheus stores for the slot.
    pub cost: u32,
}

/// A series from a checkpoint, which the previous process passed on and this one has yet to see.
#[derive(Clone, Copy)]
pub(super) struct RestoredSlot {
    /// The room that is being kept for the series; `None` if the current limits have none for it.
    pub charge: Option<Charge>,
    pub last: LastSample,
}

/// The fields that only histograms and summaries need, boxed to keep [`Slot`] small.
#[derive(Default)]
struct Extra {
    /// The bounds of an OTLP histogram or summary.
    bounds: Option<Box<SeenBounds>>,
    /// The key of the series' classic histogram, or [`NO_HISTOGRAM`].
    histogram: u64,
}

/// An admitted series.
pub(super) struct Slot {
    pub identity: SeriesId,
    /// The series id of the last point, which a stale marker must use too. It can differ from
    /// `identity` in the metric's description.
    pub series: SeriesId,
    extra: Option<Box<Extra>>,
    pub charge: Charge,
    /// The series' newest sample, from which a counter's increase is measured if it is folded
    /// later.
    pub last: LastSample,
    /// When the series' last point arrived, by gpupipe's clock.
    pub seen_at: Timestamp,
}

impl Slot {
    pub(super) fn new(
        point: &Point<'_>,
        identity: SeriesId,
        histogram: u64,
        charge: Charge,
        now: Timestamp,
    ) -> Self {
        let bounds = SeenBounds::of(point);
        let needs_extra = bounds.is_some() || histogram != NO_HISTOGRAM;
        let extra = needs_extra.then(|| Box::new(Extra { bounds, histogram }));
        Self { identity, series: point.series, extra, charge, last: LastSample::NONE, seen_at: now }
    }

    #[inline]
    fn bounds(&self) -> Option<&SeenBounds> {
        self.extra.as_ref()?.bounds.as_deref()
    }

    /// The key of the series' classic histogram, or [`NO_HISTOGRAM`].
    pub(super) fn histogram(&self) -> u64 {
        self.extra.as_ref().map_or(NO_HISTOGRAM, |extra| extra.histogram)
    }

    /// The number of series that `point` would add to the backend, by having new buckets.
    #[inline]
    pub(super) fn extra_cost(&self, point: &Point<'_>) -> u32 {
        match self.bounds() {
            Some(bounds) => bounds.extra_cost(point),
            None => (point.prometheus_series() as u32).saturating_sub(self.charge.cost),
        }
    }

    /// Records the new buckets of `point`, which have been charged as `extra_cost` more series.
    pub(super) fn grow(&mut self, point: &Point<'_>, extra_cost: u32) {
        self.charge.cost += extra_cost;
        let extra = self.extra.get_or_insert_default();
        match &mut extra.bounds {
            Some(bounds) => bounds.add(point),
            None => extra.bounds = SeenBounds::of(point),
        }
    }

    /// Ends the series with a stale marker, if it has had a sample. The marker is one millisecond
    /// after the last sample, so that the backend will still accept the sender's backlog.
    pub(super) fn emit_stale_marker(&self, out: &mut Batch) {
        if self.last.time.0 == 0 {
            return;
        }
        let marker = Point::stale(self.series, self.last.time + MILLISECOND);
        match self.bounds() {
            Some(bounds) => bounds.emit_stale_marker(marker, out),
            None => out.push(marker),
        }
    }
}
