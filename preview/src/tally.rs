//! What has passed one end of the chain, series by series.

use ahash::HashMap;
use gpupipe_model::store::{Identities, SeriesId, SeriesView, Store};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Point, Timestamp, Value};

use super::figure::{self, Figure};

pub(super) struct Series {
    pub id: SeriesId,
    pub figure: Option<Figure>,
    /// How many series Prometheus stores for it.
    pub cost: u64,
    /// The time of its newest sample.
    pub time: Timestamp,
    /// That sample in the base unit, or a histogram's count. `None` if it is no measurement.
    pub value: Option<f64>,
    /// The sum of its increases, were it a counter.
    pub rise: f64,
    pub is_always_zero: bool,
    pub is_live: bool,
    /// The last sample that was a measurement.
    baseline: Option<f64>,
    is_delta: bool,
    /// The clock at its last sample.
    heard: Timestamp,
}

#[derive(Default)]
pub(super) struct Tally {
    /// Every series that has had a value, in the order in which they came.
    pub series: Vec<Series>,
    /// The first point of each.
    pub firsts: Batch,
    pub samples: u64,
    /// The most series that were live at once.
    pub peak: u64,
    /// The series that had a second sample for one time, and how many of those each had.
    pub repeats: HashMap<SeriesId, u64>,
    /// Some series has had samples for two times.
    pub has_history: bool,
    identities: Identities,
    positions: HashMap<SeriesId, usize>,
    live: u64,
}

impl Series {
    fn new(id: SeriesId, view: SeriesView<'_>, now: Timestamp) -> Self {
        // These count from 0, so their first value is a rise too.
        let is_made = figure::is_folded(view) || view.metric.name.ends_with(":sum_total");
        Self {
            id,
            figure: Figure::of(view),
            cost: 0,
            time: Timestamp(0),
            value: None,
            rise: 0.0,
            is_always_zero: true,
            is_live: false,
            baseline: is_made.then_some(0.0),
            is_delta: view.metric.kind.is_delta(),
            heard: now,
        }
    }

    fn take(&mut self, point: &Point<'_>) {
        let raw = match point.value {
            Value::Histogram(own) => Some(own.stats.count as f64),
            Value::Exponential(own) => Some(own.stats.count as f64),
            Value::Summary(own) => Some(own.count as f64),
            Value::Number(_) | Value::None => point.number(),
        };
        let finite = raw.filter(|raw| raw.is_finite());
        self.value =
            finite.and_then(|raw| self.figure.as_ref().map_or(Some(raw), |own| own.value(raw)));
        self.is_always_zero &= raw == Some(0.0);
        self.time = point.time;
        if let Some(value) = self.value {
            self.rise += match self.baseline.replace(value) {
                _ if self.is_delta => value,
                Some(last) if value >= last => value - last,
                Some(_) => value,
                None => 0.0,
            };
        }
    }
}

impl Tally {
    /// Ends the series that have been silent for too long.
    pub(super) fn sweep(&mut self, now: Timestamp) {
        for series in self.series.iter_mut().filter(|own| now.since(own.heard) > LOOKBACK) {
            self.live -= series.cost * u64::from(std::mem::take(&mut series.is_live));
        }
    }

    pub(super) fn add(&mut self, batch: &Batch, store: &mut Store, now: Timestamp) {
        for point in batch.iter() {
            let identity = self.identities.of(point.series, store);
            let known = self.positions.get(&identity).copied();
            if known.is_none() && !point.is_stale() {
                self.positions.insert(identity, self.series.len());
                self.series.push(Series::new(point.series, store.view(point.series), now));
                self.firsts.push(point);
            } else if known.is_none() {
                continue;
            }
            let at = known.unwrap_or(self.series.len() - 1);
            let series = &mut self.series[at];
            self.samples += u64::from(!point.is_stale());
            // One sample from a clock that was ahead must not hide all that follow it.
            let is_superseded = known.is_some() && series.time <= now + LOOKBACK;
            if point.time == series.time && known.is_some() && !point.is_stale() {
                *self.repeats.entry(series.id).or_default() += 1;
                continue;
            } else if point.time < series.time && is_superseded {
                // A delta counts whenever it comes.
                if series.is_delta && !point.is_stale() {
                    let newest = series.time;
                    series.take(&point);
                    series.time = newest;
                }
                continue;
            }
            self.live -= series.cost * u64::from(series.is_live);
            (series.is_live, series.heard) = (!point.is_stale(), now);
            if series.is_live {
                series.cost = series.cost.max(point.prometheus_series() as u64);
                self.has_history |= known.is_some();
                series.take(&point);
                self.live += series.cost;
            }
        }
        self.peak = self.peak.max(self.live);
    }

    /// Each series, with its name and labels.
    pub(super) fn views<'a>(
        &'a self,
        store: &'a Store,
    ) -> impl Iterator<Item = (&'a Series, SeriesView<'a>)> + Clone {
        self.series.iter().map(|series| (series, store.view(series.id)))
    }

    /// How many series Prometheus would have stored.
    pub(super) fn cost(&self) -> u64 {
        self.series.iter().map(|series| series.cost).sum()
    }
}
