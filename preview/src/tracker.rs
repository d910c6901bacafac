//! Keeps statistics on each series that enters, or leaves, the chain of processors.

use ahash::HashMap;
use gpupipe_model::counter::increase;
use gpupipe_model::identity::Identities;
use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Point, Timestamp, Value};

use crate::gpu_metric::GpuMetric;
use crate::label_roles;

/// What is known about one series from its samples so far.
pub(crate) struct SeriesStats {
    pub id: SeriesId,
    /// What the series measures, if the GPU catalogue has its metric.
    pub gpu: Option<GpuMetric>,
    /// How many series Prometheus stores for this one. A classic histogram takes one for each bucket.
    pub cost: u64,
    /// The timestamp of the newest sample.
    pub time: Timestamp,
    /// The newest sample in the base unit, or a histogram's count. `None` if that sample is not a
    /// measurement, such as NaN or a driver's placeholder.
    pub value: Option<f64>,
    /// The total increase over the input. It means something only if the series is a counter.
    pub increase: f64,
    pub is_always_zero: bool,
    /// Whether the series has neither had a stale marker nor been silent for [`LOOKBACK`].
    pub is_live: bool,
    /// The last sample that was a measurement, from which the next increase is counted.
    baseline: Option<f64>,
    is_delta: bool,
    /// The replay clock's time when the last sample arrived.
    last_seen: Timestamp,
}

impl SeriesStats {
    fn new(id: SeriesId, view: SeriesView<'_>, now: Timestamp) -> Self {
        // Counters that a processor makes start from 0, so their first value is an increase too.
        let starts_at_zero =
            label_roles::is_folded(view) || view.metric.name.ends_with(":sum_total");
        Self {
            id,
            gpu: GpuMetric::of(view),
            cost: 0,
            time: Timestamp(0),
            value: None,
            increase: 0.0,
            is_always_zero: true,
            is_live: false,
            baseline: starts_at_zero.then_some(0.0),
            is_delta: view.metric.kind.is_delta(),
            last_seen: now,
        }
    }

    /// Makes `point` the series' newest sample, and adds its increase.
    fn record(&mut self, point: &Point<'_>) {
        let raw = match point.value {
            Value::Histogram(histogram) => Some(histogram.stats.count as f64),
            Value::Exponential(histogram) => Some(histogram.stats.count as f64),
            Value::Summary(summary) => Some(summary.count as f64),
            Value::Number(_) | Value::None => point.number(),
        };
        self.is_always_zero &= raw == Some(0.0);
        self.time = point.time;
        self.value = raw.filter(|raw| raw.is_finite());
        if let Some(gpu) = &self.gpu {
            self.value = self.value.and_then(|raw| gpu.to_base_unit(raw));
        }
        let Some(value) = self.value else { return };
        if self.is_delta {
            self.increase += value;
        } else if let Some(previous) = self.baseline {
            self.increase += increase(previous, value);
        }
        self.baseline = Some(value);
    }
}

/// A series' statistics, together with its name and labels.
#[derive(Clone, Copy)]
pub(crate) struct TrackedSeries<'a> {
    pub stats: &'a SeriesStats,
    pub view: SeriesView<'a>,
}

impl<'a> TrackedSeries<'a> {
    /// The name of the series' metric.
    pub(crate) fn name(&self) -> &'a str {
        &self.view.metric.name
    }
}

/// The statistics of all series at one end of the chain of processors.
#[derive(Default)]
pub(crate) struct SeriesTracker {
    /// Every series that has had a sample, in order of first appearance.
    pub series: Vec<SeriesStats>,
    /// The first point of each series, in the same order as `series`.
    pub first_points: Batch,
    pub samples: u64,
    /// The most series that were live at once.
    pub peak: u64,
    /// For each series, how many samples repeated the timestamp of its previous sample.
    pub repeats: HashMap<SeriesId, u64>,
    /// Whether any series has had samples for two different times.
    pub has_history: bool,
    identities: Identities,
    /// Each series' index in `series`.
    positions: HashMap<SeriesId, usize>,
    /// The number of live series, as Prometheus counts them.
    live: u64,
}

impl SeriesTracker {
    /// Ends the series that have been silent for longer than [`LOOKBACK`].
    pub(crate) fn sweep(&mut self, now: Timestamp) {
        for series in &mut self.series {
            if series.is_live && now.since(series.last_seen) > LOOKBACK {
                series.is_live = false;
                self.live -= series.cost;
            }
        }
    }

    /// Records the points of a batch that arrived at `now`.
    pub(crate) fn add(&mut self, batch: &Batch, store: &mut Store, now: Timestamp) {
        for point in batch.iter() {
            if !point.is_stale() {
                self.samples += 1;
            }
            let identity = self.identities.of(point.series, store);
            if let Some(&position) = self.positions.get(&identity) {
                self.add_to_known_series(position, &point, now);
            } else if !point.is_stale() {
                let position = self.series.len();
                self.positions.insert(identity, position);
                self.series.push(SeriesStats::new(point.series, store.view(point.series), now));
                self.first_points.push(point);
                self.set_newest(position, &point, now);
            }
        }
        self.peak = self.peak.max(self.live);
    }

    /// Records a point of a series that has had one before. It may be a repeat, or out of order.
    fn add_to_known_series(&mut self, position: usize, point: &Point<'_>, now: Timestamp) {
        let series = &mut self.series[position];
        if point.time == series.time && !point.is_stale() {
            *self.repeats.entry(series.id).or_default() += 1;
            return;
        }
        // A point older than the series' newest sample is out of order, unless that sample is far
        // ahead of the replay's clock. Otherwise one sample from a wrong clock would make all later
        // samples look out of order.
        let is_newest_plausible = series.time <= now + LOOKBACK;
        if point.time < series.time && is_newest_plausible {
            // A point with delta temporality adds to the increase even if it arrives out of order.
            if series.is_delta && !point.is_stale() {
                let newest = series.time;
                series.record(point);
                series.time = newest;
            }
            return;
        }
        self.has_history |= !point.is_stale();
        self.set_newest(position, point, now);
    }

    /// Applies a series' newest point, which is a sample or a stale marker.
    fn set_newest(&mut self, position: usize, point: &Point<'_>, now: Timestamp) {
        let series = &mut self.series[position];
        if series.is_live {
            self.live -= series.cost;
        }
        series.last_seen = now;
        series.is_live = !point.is_stale();
        if series.is_live {
            series.cost = series.cost.max(point.prometheus_series() as u64);
            series.record(point);
            self.live += series.cost;
        }
    }

    /// Each series, with its name and labels.
    pub(crate) fn iter<'a>(&'a self, store: &'a Store) -> impl Iterator<Item = TrackedSeries<'a>> {
        self.series.iter().map(|stats| TrackedSeries { stats, view: store.view(stats.id) })
    }

    /// How many series Prometheus would have stored, including those that have ended.
    pub(crate) fn cost(&self) -> u64 {
        self.series.iter().map(|series| series.cost).sum()
    }
}
