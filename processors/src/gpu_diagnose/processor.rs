//! Routes samples to their devices, and ends the verdicts of devices that have gone.

use std::time::Duration;

use gpupipe_gpu::cards::{CardKey, CardRef, CardTable};
use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::partition;
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesMap, SeriesView, Store};
use gpupipe_model::time::{EXPIRY, LOOKBACK, MAX_AHEAD};
use gpupipe_model::{Attribute, Batch, Labels, Point, Timestamp};
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::Counter;

use super::config::Config;
use super::device::{Ratio, Sample, Signal};
use super::subject::Subject;
use crate::sample_time::sort_rows;

/// The labels that tell one signal of a device from another.
const SIGNAL_LABELS: [&str; 4] = ["type", "reason", "xid", "severity"];

/// The most devices of one card: the card itself, and its partitions of the last quarter of an hour.
const MAX_SUBJECTS: usize = 128;

/// Where the samples of one series go.
#[derive(Clone, Copy)]
struct Route {
    card: CardRef,
    /// The device's position in its card's list of devices.
    subject: u8,
    /// A series that has only the device's labels, as the input series gives them. The device's
    /// verdict series are made from it.
    anchor: SeriesId,
    field: Field,
    signal: Signal,
}

/// The `gpu_diagnose` processor.
struct Diagnoser {
    config: Config,
    /// Each series' route, which is `None` for a series that no verdict depends on.
    routes: SeriesMap<Option<Route>>,
    cards: CardTable<Vec<Subject>>,
    /// When silent devices were last looked for.
    swept: Timestamp,
    /// Buffers for the batch at hand: the rows that verdicts depend on, and the verdicts.
    rows: Vec<usize>,
    out: Batch,
    produced: Counter,
    skipped: Counter,
}

impl component::Config<dyn Processor> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        self.check()?;
        crate::cards::require_whole(&context.shard, [])?;
        let help = "Samples that no verdict could use: out of range, far ahead, or with no room in the store.";
        Ok(Box::new(Diagnoser {
            config: self,
            routes: SeriesMap::default(),
            cards: CardTable::default(),
            swept: Timestamp(0),
            rows: Vec::new(),
            out: Batch::default(),
            produced: context.meter.produced(),
            skipped: context.meter.counter("gpupipe_diagnose_skipped_total", help, &[]),
        }))
    }
}

/// Whether a series is about a MIG instance. As in accounting, a partition with no profile is taken
/// to be a MIG instance.
fn is_mig_instance(series: SeriesView<'_>) -> bool {
    let is_partition = !series.first_label(&["gpu_instance", "mig_profile"]).is_empty();
    is_partition && partition::is_mig(series.label("mig_profile"))
}

/// What a series tells about its device. `None` if no verdict depends on it.
fn signal(series: SeriesView<'_>) -> Option<(Field, Signal)> {
    let field = Field::of_series(&series.metric.name, |key| series.label(key))?;
    let signal = match field {
        // A MIG instance's kernel activity is ignored, because it reads 0 whatever runs.
        Field::KernelActive if is_mig_instance(series) => return None,
        Field::KernelActive => Signal::Activity(Ratio::Kernel),
        Field::EngineActive => Signal::Activity(Ratio::Engine),
        Field::SmActive => Signal::Activity(Ratio::Sm),
        Field::TensorActive => Signal::Activity(Ratio::Tensor),
        Field::DramActive => Signal::Activity(Ratio::Dram),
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
        for (row, &series) in batch.series().iter().enumerate() {
            if !matches!(self.routes.get(series), Some(None)) {
                rows.push(row);
            }
        }
        sort_rows(&mut rows, batch);
        for &row in &rows {
            let point = batch.get(row);
            if let Some(route) = self.route(point, store, now) {
                self.observe(route, point, store, now);
            }
        }
        for row in rows.drain(..) {
            if let Some(Some(route)) = self.routes.get(batch.series()[row])
                && let Some(subjects) = self.cards.get_mut(route.card)
            {
                let subject = &mut subjects[usize::from(route.subject)];
                subject.show_if_due(&self.config, &mut self.out, store);
            }
        }
        self.produced.add(self.out.len() as u64);
        batch.extend(self.out.iter());
        self.out.clear();
        self.rows = rows;
    }

    fn tick(&mut self, out: &mut Batch, _: &mut Store, now: Timestamp) {
        // After a stale marker, a device keeps its verdicts for a grace period, so that one failed
        // scrape does not end them. The period is a fifth of the window, like the delay before a
        // verdict changes, and at most `LOOKBACK`.
        let grace = (self.config.window.0 / 5).min(LOOKBACK);
        if now.since(self.swept) < grace / 4 {
            return;
        }
        self.swept = now;
        let expiry = EXPIRY.max(self.config.window.0);
        self.cards.invalidate(|subjects| {
            let before = subjects.len();
            subjects.retain_mut(|subject| {
                let silence = now.since(subject.updated);
                if subject.has_ended && silence >= grace || silence >= LOOKBACK {
                    subject.end_verdicts(out);
                }
                silence < expiry
            });
            subjects.len() < before
        });
        self.cards.retain(|subjects| !subjects.is_empty());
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
        for subject in self.cards.values().flatten() {
            subject.holds(keep);
        }
    }
}

impl Diagnoser {
    /// Gives a sample to its device.
    #[inline]
    fn observe(&mut self, route: Route, point: Point<'_>, store: &mut Store, now: Timestamp) {
        let is_time_plausible = point.time <= now + MAX_AHEAD;
        let value = point.number().and_then(|value| route.field.row().accept(value));
        let value = value.filter(|_| is_time_plausible);
        let seen = if value.is_some() { point.time } else { Timestamp(0) };
        let Some(subjects) = self.cards.sampled(route.card, seen) else { return };
        let subject = &mut subjects[usize::from(route.subject)];
        // All samples of the device's previous timestamp have arrived, so that moment can be
        // judged.
        if point.time > subject.device.time && is_time_plausible {
            subject.show_if_due(&self.config, &mut self.out, store);
        }
        if let Some(value) = value {
            subject.updated = now;
            subject.has_ended = false;
            let source_since = subject.record_source(route.anchor, point.time);
            let sample =
                Sample { series: point.series, signal: route.signal, time: point.time, value };
            subject.is_urgent |= subject.device.observe(sample, source_since, &self.config);
        } else if point.is_stale() {
            subject.has_ended |= point.time > subject.device.time;
        } else {
            self.skipped.add(1);
        }
    }

    /// The route of a point's series, from the cache if that is still valid.
    #[inline]
    fn route(&mut self, point: Point<'_>, store: &mut Store, now: Timestamp) -> Option<Route> {
        match self.routes.get(point.series) {
            Some(None) => None,
            Some(Some(route))
                if self.cards.is_current(route.card) && store.contains(route.anchor) =>
            {
                Some(route)
            }
            _ => self.plan(point, store, now),
        }
    }

    /// Works out and remembers a series' route. `None` if no verdict depends on the series, if there
    /// is no room for its device, or if its card is not known for sure yet.
    #[cold]
    fn plan(&mut self, point: Point<'_>, store: &mut Store, now: Timestamp) -> Option<Route> {
        let view = store.view(point.series);
        let Some((field, signal)) = signal(view) else {
            self.routes.insert(point.series, None);
            return None;
        };
        self.routes.remove(point.series);
        let labels = view.attrs.as_received().filter(|label| !SIGNAL_LABELS.contains(&label.key));
        let labels: Labels = labels.map(Attribute::from).collect();
        let instance = [view.label("gpu_instance"), view.label("mig_profile")].join(" ");

        // A series with no card labels still gets verdicts, as a device of its own.
        let name;
        let key = match CardKey::of(view) {
            Ok(key) => key,
            Err(_) => {
                name = format!("{labels:?} {:?}", store.key(point.series).origin);
                CardKey::named(&name)
            }
        };
        let is_seen = !point.is_stale() && point.time <= now + MAX_AHEAD;
        let seen = if is_seen { point.time } else { Timestamp(0) };
        let has_room = store.has_room();
        let Some(found) = self.cards.find_or_insert(&key, seen, |_| has_room.then(Vec::new)) else {
            self.skipped.add(1);
            return None;
        };
        if found.is_provisional {
            return None;
        }
        let subjects = self.cards.get_mut(found.card)?;
        let subject = match subjects.iter().position(|subject| *subject.instance == *instance) {
            Some(position) => position,
            None if has_room && subjects.len() < MAX_SUBJECTS => {
                subjects.reserve_exact(1);
                subjects.push(Subject::new(&instance, now));
                subjects.len() - 1
            }
            None => {
                self.skipped.add(1);
                return None;
            }
        };
        let metric = store.describe(Field::Verdict.row().metric());
        let attrs = store.attrs.intern(labels);
        let anchor = store.series(SeriesKey { metric, attrs, ..store.key(point.series) });
        let route = Route { card: found.card, subject: subject as u8, anchor, field, signal };
        self.routes.insert(point.series, Some(route));
        Some(route)
    }
}
