//! Says what each GPU is doing and what is wrong with it, as `gpu_verdict`, by the samples' time.
//!
//! A verdict has a series only while it holds, so a healthy, busy GPU costs one.

mod config;
mod device;
#[cfg(test)]
mod tests;
mod verdict;
mod window;

use std::time::Duration;

use ahash::HashMap;
pub use config::Config;
use device::{Device, Signal};
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesMap, SeriesView, Store};
use gpupipe_model::time::{EXPIRY, LOOKBACK, MAX_AHEAD, MILLISECOND};
use gpupipe_model::{Attribute, Batch, Point, Timestamp};
use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::metrics::{Counter, Meter};
use slab::Slab;
use verdict::Verdict;
use window::{BUCKETS, bucket};

use crate::sample_time::sort_rows;

/// The labels that tell one signal of a device from another.
const OWN_LABELS: [&str; 4] = ["type", "reason", "xid", "severity"];
/// Verdicts are repeated at least this often, however long the window.
const REPEAT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
struct Route {
    position: u32,
    anchor: SeriesId,
    field: Field,
    signal: Signal,
}

struct Subject {
    /// A series with just its labels, which no point ever has.
    anchor: SeriesId,
    device: Device,
    shown: Vec<(Verdict, SeriesId)>,
    /// The times of its last points, and of the samples that they were for.
    emitted: Timestamp,
    judged: Timestamp,
    is_urgent: bool,
    /// When it last had a value, by the clock, and whether a marker has come since.
    updated: Timestamp,
    has_ended: bool,
}

struct Diagnoser {
    config: Config,
    routes: SeriesMap<Option<Route>>,
    subjects: Slab<Subject>,
    by_anchor: HashMap<SeriesId, usize>,
    swept: Timestamp,
    /// Of the batch at hand.
    rows: Vec<usize>,
    out: Batch,
    produced: Counter,
    skipped: Counter,
}

fn signal(series: SeriesView<'_>) -> Option<(Field, Signal)> {
    let field = Field::of_series(&series.metric.name, |key| series.label(key))?;
    let signal = match field {
        Field::KernelActive => Signal::Activity(0),
        Field::EngineActive => Signal::Activity(1),
        Field::SmActive => Signal::Activity(2),
        Field::TensorActive => Signal::Activity(3),
        Field::DramActive => Signal::Activity(4),
        Field::ThrottleReasons => Signal::ThrottleReasons,
        Field::ThrottleThermal => Signal::ThermalSeconds,
        Field::ThrottlePower => Signal::PowerSeconds,
        Field::EccCorrectable => Signal::CorrectableErrors,
        Field::RemapFailed => Signal::RemapFailed,
        Field::XidErrors if series.label("severity") == "critical" => Signal::CriticalXids,
        Field::ProfilingUp if series.label("reason") == "silent" => Signal::Silence,
        _ => return None,
    };
    Some((field, signal))
}

impl Processor for Diagnoser {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        let mut rows = std::mem::take(&mut self.rows);
        rows.extend(
            (0..batch.len()).filter(|&row| self.route(batch.series()[row], store, now).is_some()),
        );
        sort_rows(&mut rows, batch);
        for point in rows.iter().map(|&row| batch.get(row)) {
            let Some(Some(Route { position, field, signal, .. })) = self.routes.get(point.series)
            else {
                continue;
            };
            let subject = &mut self.subjects[position as usize];
            // All samples of the last time have come, so it can be judged.
            if point.time > subject.device.time && point.time <= now + MAX_AHEAD {
                subject.show_if_due(&self.config, &mut self.out, store);
            }
            match point.number().and_then(|value| field.row().accept(value)) {
                Some(value) if point.time <= now + MAX_AHEAD => {
                    (subject.updated, subject.has_ended) = (now, false);
                    subject.is_urgent |= subject.device.observe(
                        signal,
                        point.series,
                        point.time,
                        value,
                        &self.config,
                    );
                }
                _ if point.is_stale() => subject.has_ended |= point.time > subject.device.time,
                _ => self.skipped.add(1),
            }
        }
        for row in rows.drain(..) {
            if let Some(Some(route)) = self.routes.get(batch.series()[row]) {
                self.subjects[route.position as usize].show_if_due(
                    &self.config,
                    &mut self.out,
                    store,
                );
            }
        }
        self.produced.add(self.out.len() as u64);
        batch.extend(self.out.iter());
        self.out.clear();
        self.rows = rows;
    }

    fn tick(&mut self, out: &mut Batch, _: &mut Store, now: Timestamp) {
        // As long as a change of verdict must last, so that one failed scrape ends nothing.
        let patience = (self.config.window.0 / 5).min(LOOKBACK);
        if now.since(self.swept) < patience / 4 {
            return;
        }
        self.swept = now;
        self.subjects.retain(|_, subject| {
            let silence = now.since(subject.updated);
            if subject.has_ended && silence >= patience || silence >= LOOKBACK {
                subject.emitted =
                    subject.emitted + MILLISECOND * u32::from(!subject.shown.is_empty());
                out.extend(
                    subject
                        .shown
                        .drain(..)
                        .map(|(_, series)| Point::stale(series, subject.emitted)),
                );
            }
            let stays = silence < EXPIRY.max(self.config.window.0);
            if !stays {
                self.by_anchor.remove(&subject.anchor);
            }
            stays
        });
    }

    fn delay(&self) -> Duration {
        self.config.window.0
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        let sentence = match signal(series) {
            Some(_) => "it is read for its device's gpu_verdict, which may take more samples",
            None => "no verdict depends on it",
        };
        vec![sentence.into()]
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for (_, subject) in &self.subjects {
            subject
                .shown
                .iter()
                .map(|&(_, series)| series)
                .chain([subject.anchor])
                .for_each(&mut *keep);
            subject.device.holds(keep);
        }
    }
}

impl Diagnoser {
    fn new(config: Config, meter: &Meter) -> Self {
        let (routes, subjects, by_anchor, swept, rows, out) = Default::default();
        let help = "Samples that no verdict could use: out of range, far ahead, or with no room in the store.";
        let (produced, skipped) =
            (meter.produced(), meter.counter("gpupipe_diagnose_skipped_total", help, &[]));
        Self { config, routes, subjects, by_anchor, swept, rows, out, produced, skipped }
    }

    #[inline]
    fn route(&mut self, series: SeriesId, store: &mut Store, now: Timestamp) -> Option<Route> {
        let is_current = |route: Route| {
            self.subjects.get(route.position as usize).is_some_and(|own| own.anchor == route.anchor)
        };
        match self.routes.get(series) {
            Some(route) if route.is_none_or(is_current) => route,
            _ => self.plan(series, store, now),
        }
    }

    #[cold]
    fn plan(&mut self, series: SeriesId, store: &mut Store, now: Timestamp) -> Option<Route> {
        let view = store.view(series);
        self.routes.insert(series, None);
        let (field, signal) = signal(view)?;
        let labels = view.attrs.as_received().filter(|label| !OWN_LABELS.contains(&label.key));
        let labels = labels.map(Attribute::from).collect();
        let (metric, attrs) =
            (store.describe(Field::Verdict.row().metric()), store.attrs.intern(labels));
        let anchor = store.series(SeriesKey { metric, attrs, ..store.key(series) });
        if !store.has_room() && !self.by_anchor.contains_key(&anchor) {
            self.routes.remove(series);
            self.skipped.add(1);
            return None;
        }
        let position = *self.by_anchor.entry(anchor).or_insert_with(|| {
            let (device, shown, emitted, judged, is_urgent, has_ended) = Default::default();
            self.subjects.insert(Subject {
                anchor,
                device,
                shown,
                emitted,
                judged,
                is_urgent,
                updated: now,
                has_ended,
            })
        });
        let route = Some(Route { position: position as u32, anchor, field, signal });
        self.routes.insert(series, route);
        route
    }
}

impl Subject {
    fn show_if_due(&mut self, config: &Config, out: &mut Batch, store: &mut Store) {
        let beat = config.window.0.min(REPEAT * BUCKETS);
        if !std::mem::take(&mut self.is_urgent)
            && bucket(self.device.time, beat) == bucket(self.judged, beat)
        {
            return;
        }
        let verdicts = self.device.judge(config);
        (self.judged, self.emitted) =
            (self.device.time, self.device.time.max(self.emitted + MILLISECOND));
        let ended = self.shown.extract_if(.., |(verdict, _)| !verdicts.contains(verdict));
        out.extend(ended.map(|(_, series)| Point::stale(series, self.emitted)));
        for verdict in verdicts {
            if self.shown.iter().all(|&(known, _)| known != verdict) {
                let metric = Field::Verdict.row().metric();
                self.shown.push((verdict, store.extend(self.anchor, metric, verdict.labels())));
            }
        }
        out.extend(self.shown.iter().map(|&(_, series)| Point::sample(series, self.emitted, 1.0)));
    }
}
