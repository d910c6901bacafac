//! What the budget keeps for each admitted series, whose points pass unchanged.

use gpupipe_model::counter::CounterState;
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::bounds::SeenBounds;
use super::classic_histograms::NO_HISTOGRAM;
use super::tenant::Pool;
use crate::sources::SourceId;
use crate::stored::is_default;

/// The value of a series' id that is left out of a snapshot, until it has been looked up again.
pub(super) fn no_series() -> SeriesId {
    SeriesId::PENDING
}

/// The newest sample of a series.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct LastSample {
    /// The sample's timestamp, by its sender's clock; 0 if there has been no sample.
    pub time: Timestamp,
    /// The sample's value; NaN if the sample is not a number.
    pub value: f64,
}

impl LastSample {
    pub(super) const NONE: Self = Self { time: Timestamp(0), value: f64::NAN };

    pub(super) fn of(counter: &CounterState) -> Self {
        Self { time: counter.time(), value: counter.value }
    }

    pub(super) fn is_none(&self) -> bool {
        self.time == Timestamp(0)
    }
}

impl Default for LastSample {
    fn default() -> Self {
        Self::NONE
    }
}

/// The room in the budget that one slot takes up.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Charge {
    pub tenant: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub pool: Pool,
    /// The number of series that Prometheus stores for the slot.
    pub cost: u32,
}

/// A series from a checkpoint, which had a slot and has not been seen since.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct ImportedSlot {
    /// The room that is being kept for the series; `None` if the current limits have none for it.
    pub charge: Option<Charge>,
    pub last: LastSample,
}

/// The fields that few slots need, boxed to keep [`Slot`] small.
#[derive(Default, Deserialize, Serialize)]
struct Extra {
    /// The bounds of an OTLP histogram or summary.
    bounds: Option<Box<SeenBounds>>,
    /// The key of the series' classic histogram, or [`NO_HISTOGRAM`].
    histogram: u64,
    /// The time up to which a fold has counted the series' samples.
    #[serde(default, skip_serializing_if = "is_default")]
    folded_until: Timestamp,
}

/// An admitted series.
#[derive(Deserialize, Serialize)]
pub(super) struct Slot {
    #[serde(skip, default = "no_series")]
    pub identity: SeriesId,
    /// The series id of the last point, which a stale marker must use too. It can differ from
    /// `identity` in the metric's description.
    pub series: SeriesId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    extra: Option<Box<Extra>>,
    pub charge: Charge,
    /// The series' newest sample, from which a counter's increase is measured if it is folded
    /// later.
    pub last: LastSample,
    /// The service time at which the series' last point arrived.
    pub seen_at: Timestamp,
    pub source: SourceId,
}

impl Slot {
    pub(super) fn new(
        point: &Point<'_>,
        identity: SeriesId,
        histogram: u64,
        charge: Charge,
        source: SourceId,
        seen_at: Timestamp,
    ) -> Self {
        let bounds = SeenBounds::of(point);
        let needs_extra = bounds.is_some() || histogram != NO_HISTOGRAM;
        let extra = needs_extra.then(|| Box::new(Extra { bounds, histogram, ..Extra::default() }));
        Self {
            identity,
            series: point.series,
            extra,
            charge,
            last: LastSample::NONE,
            seen_at,
            source,
        }
    }

    #[inline]
    fn bounds(&self) -> Option<&SeenBounds> {
        self.extra.as_ref()?.bounds.as_deref()
    }

    /// The key of the series' classic histogram, or [`NO_HISTOGRAM`].
    pub(super) fn histogram(&self) -> u64 {
        self.extra.as_ref().map_or(NO_HISTOGRAM, |extra| extra.histogram)
    }

    /// Whether a fold has counted the series' sample at `time`, before the series got this slot.
    #[inline]
    pub(super) fn was_folded_at(&self, time: Timestamp) -> bool {
        self.extra
            .as_ref()
            .is_some_and(|extra| time <= extra.folded_until && extra.folded_until.0 > 0)
    }

    pub(super) fn set_folded_until(&mut self, time: Timestamp) {
        self.extra.get_or_insert_default().folded_until = time;
    }

    /// Makes the series' [stale marker](Self::emit_stale_marker) come at `time`.
    pub(super) fn end_at(&mut self, time: Timestamp) {
        self.last.time = self.last.time.max(time - MILLISECOND);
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
