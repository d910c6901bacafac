//! Turns delta sums and histograms into cumulative ones. Each delta gives one output point, or is
//! counted as dropped. A total begins with a point of 0.

use std::any::Any;
use std::time::Duration;

use gpupipe_model::cumulative::{Accumulator, OnGap, Refusal, with_zero};
use gpupipe_model::state::{StateError, StateReader, StateWriter};
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesMap, SeriesView, Store};
use gpupipe_model::time::SWEEP_INTERVAL;
use gpupipe_model::{Batch, Kind, Metric, Point, Temporality, Timestamp};
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::{Counter, Meter};
use schemars::JsonSchema;
use serde::Deserialize;

/// `type = "delta_to_cumulative"`
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// What happens when a point starts later than the last one ended. `restart` follows the
    /// OpenTelemetry data model, and `continue` goes on adding.
    on_gap: OnGap,
}

impl component::Config<dyn Processor> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        let meter = context.meter.clone();
        let help = "Totals of deltas that began again, at a gap, an overlap or new buckets.";
        Ok(Box::new(DeltaToCumulative {
            totals: Accumulator::new(self.on_gap),
            outputs: SeriesMap::default(),
            spare: Batch::default(),
            swept: Timestamp::default(),
            produced: meter.produced(),
            restarts: meter.counter("gpupipe_delta_restarts_total", help, &[]),
            meter,
        }))
    }
}

struct DeltaToCumulative {
    totals: Accumulator,
    /// The cumulative series that each input series becomes. `None` for an input that is not a delta.
    outputs: SeriesMap<Option<SeriesId>>,
    /// The output is built here and then swapped with the input, so that no batch is allocated.
    spare: Batch,
    /// When idle totals were last expired.
    swept: Timestamp,
    produced: Counter,
    restarts: Counter,
    meter: Meter,
}

/// The cumulative counterpart of a delta kind. `None` for any other kind.
fn cumulative(kind: Kind) -> Option<Kind> {
    if kind.temporality() != Some(Temporality::DELTA) {
        return None;
    }
    let temporality = Temporality::CUMULATIVE;
    match kind {
        Kind::Sum { monotonic, .. } => Some(Kind::Sum { temporality, monotonic }),
        Kind::Histogram(_) => Some(Kind::Histogram(temporality)),
        _ => Some(Kind::ExponentialHistogram(temporality)),
    }
}

impl DeltaToCumulative {
    /// The cumulative series for a delta series. `None` for any other series.
    #[inline]
    fn output(&mut self, series: SeriesId, store: &mut Store) -> Option<SeriesId> {
        if let Some(output) = self.outputs.get(series)
            && output.is_none_or(|output| store.renew(output))
        {
            return output;
        }
        let key = store.key(series);
        let output = cumulative(store.metrics[key.metric].kind).map(|kind| {
            let metric = Metric { kind, ..store.metrics[key.metric].clone() };
            let metric = store.metrics.intern(metric);
            store.series(SeriesKey { metric, ..key })
        });
        self.outputs.insert(series, output);
        output
    }

    /// Counts dropped points. A reason gets its counter only once it has occurred.
    fn count_dropped(&self, reason: &'static str, points: u64) {
        if points > 0 {
            self.meter.dropped(reason).add(points);
        }
    }
}

impl Processor for DeltaToCumulative {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        if batch.series().iter().all(|&series| self.output(series, store).is_none()) {
            return;
        }
        let mut refused = [0; Refusal::ALL.len()];
        for point in batch.iter() {
            let Some(series) = self.output(point.series, store) else {
                self.spare.push(point);
                continue;
            };
            match self.totals.add(&point, store, now) {
                Ok(added) => {
                    if added.is_restart {
                        self.restarts.add(1);
                    }
                    if let Some(time) = added.zero_time {
                        let start = added.point.start;
                        with_zero(&added.point, time, |zero| {
                            self.spare.push(Point { series, start, ..zero });
                        });
                        self.produced.add(1);
                    }
                    self.spare.push(Point { series, ..added.point });
                }
                Err(refusal) => refused[refusal as usize] += 1,
            }
        }
        for (refusal, points) in Refusal::ALL.into_iter().zip(refused) {
            self.count_dropped(refusal.reason(), points);
        }
        self.spare.set_whole(batch.is_whole());
        std::mem::swap(batch, &mut self.spare);
        self.spare.clear();
    }

    fn tick(&mut self, _: &mut Batch, _: &mut Store, now: Timestamp) {
        if now.since(self.swept) >= SWEEP_INTERVAL {
            self.swept = now;
            self.spare = Batch::default();
            self.totals.expire(now);
        }
    }

    fn pause(&mut self, duration: Duration) {
        self.totals.pause(duration);
    }

    fn has_state(&self) -> bool {
        true
    }

    fn save(&self, state: &mut StateWriter) -> Result<(), StateError> {
        self.totals.save(state)?;
        state.write(&self.swept)
    }

    fn load(&mut self, state: &mut StateReader<'_>, _: &mut Store) -> Result<(), StateError> {
        self.totals.load(state)?;
        self.swept = state.read()?;
        Ok(())
    }

    fn inherit(&mut self, old: &mut dyn Any, _: &mut Batch, _: &mut Store, _: Timestamp) {
        if let Some(old) = old.downcast_mut::<Self>() {
            self.totals.take_over(&mut old.totals);
        }
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.totals.holds(keep);
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        match cumulative(series.metric.kind) {
            Some(_) => vec!["its deltas become a running total".into()],
            None => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{Harness, at};

    #[test]
    fn deltas_become_totals_and_the_rest_pass() {
        for (config, last, restarts) in
            [("", &[0.0, 4.0][..], 1.0), ("on_gap = 'continue'", &[7.0], 0.0)]
        {
            let mut harness = Harness::new::<Config>(config);
            let kind = Kind::Sum { temporality: Temporality::DELTA, monotonic: true };
            let (tokens, plain) = (harness.series_of("tokens", kind), harness.series("plain"));
            let mut values = Vec::new();
            for (start, time, value) in [(0, 1, 1.0), (1, 2, 2.0), (1, 2, 2.0), (5, 6, 4.0)] {
                let delta = Point { start: at(start), ..Point::sample(tokens, at(time), value) };
                let batch = harness.process(time, [delta, Point::sample(plain, at(time), 9.0)]);
                assert!(
                    batch.series().iter().all(|&id| !harness.store.view(id).metric.kind.is_delta())
                );
                values.extend(batch.iter().filter_map(|point| point.number()));
            }
            assert_eq!(values, [&[0.0, 1.0, 9.0, 3.0, 9.0, 9.0], last, &[9.0]].concat());
            assert_eq!(harness.dropped("repeated"), 1.0);
            assert_eq!(harness.metric("gpupipe_delta_restarts_total", "test"), restarts);
        }
    }

    /// Sends the delta that ends at second `10 * nth`, and returns the output.
    fn send(harness: &mut Harness, nth: i64, value: f64, now: i64) -> Vec<String> {
        let kind = Kind::Sum { temporality: Temporality::DELTA, monotonic: true };
        let sample = Point::sample(harness.series_of("tokens", kind), at(10 * nth), value);
        let batch = harness.process(now, [Point { start: at(10 * nth - 10), ..sample }]);
        harness.lines(&batch)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

        /// Deltas come in any order and any number of times, between crashes, reloads and outages.
        #[test]
        fn each_delta_counts_once(steps in vec((1..12i64, 0..5u8), 1..30)) {
            let mut steady = Harness::new::<Config>("");
            let mut disturbed = Harness::new::<Config>("");
            let mut now = 200;
            let mut increase = 0.0;
            let mut last = f64::NAN;
            for &(nth, event) in &steps {
                match event {
                    0 => disturbed.recover(),
                    1 => prop_assert!(disturbed.reload::<Config>("on_gap = 'restart'", now).is_empty()),
                    2 => {
                        disturbed.pause(4 * 3600);
                        now += 4 * 3600;
                        prop_assert!(disturbed.tick(now).is_empty());
                    }
                    _ => {}
                }
                let lines = send(&mut disturbed, nth, nth as f64, now);
                prop_assert_eq!(&lines, &send(&mut steady, nth, nth as f64, 200));
                for line in lines {
                    let value: f64 = line.rsplit(' ').next().unwrap().parse().unwrap();
                    increase += if value == 0.0 { 0.0 } else { value - last };
                    last = value;
                }
            }
            let distinct: std::collections::BTreeSet<_> = steps.iter().map(|step| step.0).collect();
            prop_assert_eq!(increase, distinct.iter().sum::<i64>() as f64);
        }
    }
}
