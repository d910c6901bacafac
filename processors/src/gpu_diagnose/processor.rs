//! Routes samples to their devices, and ends the verdicts of devices that have gone.

use std::any::Any;
use std::time::Duration;

use gpupipe_gpu::cards::{CardKey, CardRef, CardTable};
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::state::{StateError, StateReader, StateWriter};
use gpupipe_model::store::{SeriesId, SeriesKey, SeriesMap, SeriesView, Store};
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Attribute, Batch, Labels, Point, Timestamp};
use gpupipe_pipeline::component::{self, Processor};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::Counter;
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::input::{Input, Reading, Signal};
use super::subject::{Context, Subject};
use crate::sample_time::sort_rows;
use crate::sources::Sources;

/// The labels that tell one signal of a device from another.
const SIGNAL_LABELS: [&str; 4] = ["type", "reason", "xid", "severity"];

/// The most devices of one card: the card itself, and its partitions of the last quarter of an hour.
const MAX_SUBJECTS: usize = 128;

/// An estimate of the memory of one held sample.
const HELD_SAMPLE_BYTES: usize = 48;
/// Held samples may take one part in this many of the store's limit. Past that, none is waited for.
const STORE_SHARE: usize = 4;

/// How often the devices that wait for samples are looked at again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The shortest pause after which senders are taken to have a backlog.
const MIN_OUTAGE: Duration = Duration::from_secs(5);

/// Where the samples of one series go.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct Route {
    card: CardRef,
    /// The device's position in its card's list of devices.
    subject: u8,
    /// The series' position among the device's inputs.
    input: u8,
}

/// All that the processor saves, apart from its routes.
#[derive(Default, Deserialize, Serialize)]
struct State {
    cards: CardTable<Vec<Subject>>,
    sources: Sources,
    /// The number of samples that the devices hold.
    held: usize,
    /// Whether any device may be waiting for a sample.
    is_waiting: bool,
    /// The service times at which waiting devices, and silent devices, were last looked for.
    retried: Timestamp,
    swept: Timestamp,
    /// Whether an outage has just ended, and the time at which the last one did.
    is_resuming: bool,
    resumed: Timestamp,
}

/// The `gpu_diagnose` processor.
struct Diagnoser {
    config: Config,
    state: State,
    /// Each series' route, which is `None` for a series that no verdict depends on.
    routes: SeriesMap<Option<Route>>,
    /// The bytes of held samples that the store has been told of.
    reserved: usize,
    /// Buffers for the batch at hand: the rows that verdicts depend on, and the verdicts.
    rows: Vec<usize>,
    out: Batch,
    produced: Counter,
    skipped: Counter,
    unwaited: Counter,
}

impl component::Config<dyn Processor> for Config {
    fn build(self, context: &component::Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        self.check()?;
        crate::cards::require_whole(&context.shard, [])?;
        let skipped = "Samples that no verdict could use: out of range, far ahead, or with no room in the store.";
        let unwaited = "Samples that were judged without waiting for their device's other series, for lack of memory.";
        Ok(Box::new(Diagnoser {
            config: self,
            state: State::default(),
            routes: SeriesMap::default(),
            reserved: 0,
            rows: Vec::new(),
            out: Batch::default(),
            produced: context.meter.produced(),
            skipped: context.meter.counter("gpupipe_diagnose_skipped_total", skipped, &[]),
            unwaited: context.meter.counter("gpupipe_diagnose_early_samples_total", unwaited, &[]),
        }))
    }
}

impl Processor for Diagnoser {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        self.state.resume(now);
        let mut rows = std::mem::take(&mut self.rows);
        for (row, &series) in batch.series().iter().enumerate() {
            if !matches!(self.routes.get(series), Some(None)) {
                rows.push(row);
            }
        }
        sort_rows(&mut rows, batch);
        rows.retain(|&row| {
            let point = batch.get(row);
            let Some(route) = self.route(point, store, now) else { return false };
            self.receive(route, point, store, now);
            true
        });

        let mut previous = None;
        let State { cards, sources, held, is_waiting, resumed, .. } = &mut self.state;
        let (config, out) = (&self.config, &mut self.out);
        let mut context =
            Context { config, sources, resumed: *resumed, now, waits: true, out, store };
        for row in rows.drain(..) {
            if let Some(Some(route)) = self.routes.get(batch.series()[row])
                && previous.replace((route.card, route.subject))
                    != Some((route.card, route.subject))
                && let Some(subjects) = cards.get_mut(route.card)
            {
                let subject = &mut subjects[usize::from(route.subject)];
                *held -= subject.held();
                *is_waiting |= subject.settle(&mut context);
                *held += subject.held();
            }
        }
        if self.state.held * HELD_SAMPLE_BYTES > store.max_bytes() / STORE_SHARE {
            self.unwaited.add(self.state.held as u64);
            self.state.settle_all(&self.config, false, &mut self.out, store, now);
        }
        self.reserve(store);
        self.produced.add(self.out.len() as u64);
        batch.extend(self.out.iter());
        self.out.clear();
        self.rows = rows;
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.state.resume(now);
        let served = self.state.sources.clock.at(now);
        if self.state.is_waiting && served.since(self.state.retried) >= RETRY_INTERVAL {
            self.state.retried = served;
            self.state.settle_all(&self.config, true, out, store, now);
            self.reserve(store);
        }
        if served.since(self.state.swept) >= self.config.grace() / 4 {
            self.state.swept = served;
            self.state.sweep(&self.config, out, served);
        }
    }

    fn pause(&mut self, duration: Duration) {
        self.state.sources.clock.pause(duration);
        self.state.is_resuming |= duration >= MIN_OUTAGE;
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.state.settle_all(&self.config, false, out, store, now);
        self.reserve(store);
    }

    fn delay(&self) -> Duration {
        self.config.window.0
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        let sentence = match Signal::of(series) {
            Some(_) => "it is read for its device's gpu_verdict, which may take more samples",
            None => "no verdict depends on it",
        };
        vec![sentence.into()]
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for subject in self.state.cards.values().flatten() {
            subject.holds(keep);
        }
    }

    fn has_state(&self) -> bool {
        true
    }

    /// The routes are saved too, because planning a series again would change the table of cards.
    fn save(&self, state: &mut StateWriter) -> Result<(), StateError> {
        state.write(&self.state)?;
        let inputs = self.state.cards.values().flatten().flat_map(|subject| &subject.inputs);
        let route_of = |input: &Input| Some((input.series, self.routes.get(input.series)??));
        state.write(&inputs.filter_map(route_of).collect::<Vec<_>>())
    }

    fn load(&mut self, state: &mut StateReader<'_>, store: &mut Store) -> Result<(), StateError> {
        self.state = state.read()?;
        for (series, route) in state.read::<Vec<(SeriesId, Route)>>()? {
            self.routes.insert(series, Some(route));
        }
        self.reserve(store);
        Ok(())
    }

    fn inherit(&mut self, old: &mut dyn Any, _: &mut Batch, _: &mut Store, _: Timestamp) {
        let Some(old) = old.downcast_mut::<Self>() else { return };
        self.state = std::mem::take(&mut old.state);
        self.routes = std::mem::take(&mut old.routes);
        self.reserved = old.reserved;
        let (old_window, window) = (old.config.window.0, self.config.window.0);
        if window != old_window {
            for subject in self.state.cards.values_mut().flatten() {
                subject.device.resize_windows(old_window, window);
            }
        }
    }
}

impl State {
    /// Notes the time of the first call after an outage.
    fn resume(&mut self, now: Timestamp) {
        if std::mem::take(&mut self.is_resuming) {
            self.resumed = now;
        }
    }

    /// Lets every device go on as far as it can. Unless it `waits`, it reads all that it holds.
    fn settle_all(
        &mut self,
        config: &Config,
        waits: bool,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        let (sources, resumed) = (&self.sources, self.resumed);
        let mut context = Context { config, sources, resumed, now, waits, out, store };
        self.is_waiting = false;
        self.held = 0;
        for subject in self.cards.values_mut().flatten() {
            if subject.settle(&mut context) {
                subject.show_held_xid(&mut context);
                self.is_waiting = true;
                self.held += subject.held();
            }
        }
    }

    /// Ends the verdicts of silent devices, and forgets the devices that have long been silent.
    fn sweep(&mut self, config: &Config, out: &mut Batch, served: Timestamp) {
        self.cards.invalidate(|subjects| {
            let before = subjects.len();
            subjects.retain_mut(|subject| subject.sweep(served, config, out));
            subjects.len() < before
        });
        self.cards.retain(|subjects| !subjects.is_empty());
        self.sources.sweep(|keep| {
            for input in self.cards.values().flatten().flat_map(|subject| &subject.inputs) {
                keep(input.source);
            }
        });
    }
}

impl Diagnoser {
    /// Tells the store how much memory the held samples take.
    fn reserve(&mut self, store: &mut Store) {
        let bytes = self.state.held * HELD_SAMPLE_BYTES;
        store.reserve(std::mem::replace(&mut self.reserved, bytes), bytes);
    }

    /// Gives a sample to its device.
    #[inline]
    fn receive(&mut self, route: Route, point: Point<'_>, store: &mut Store, now: Timestamp) {
        let State { cards, sources, held, is_waiting, resumed, .. } = &mut self.state;
        let Some(subjects) = cards.sampled(route.card, time_of_value(point, now)) else { return };
        let subject = &mut subjects[usize::from(route.subject)];
        let input = &subject.inputs[usize::from(route.input)];
        if point.time > now + MAX_AHEAD {
            return self.skipped.add(1);
        }
        let reading = match point.number().and_then(|value| input.field.row().accept(value)) {
            Some(value) => Reading::Value(value),
            None if point.is_stale() => Reading::Stale,
            None => {
                self.skipped.add(1);
                Reading::Unusable
            }
        };
        sources.observe(input.source, point.time, now);
        let (config, out) = (&self.config, &mut self.out);
        let mut context =
            Context { config, sources, resumed: *resumed, now, waits: true, out, store };
        *held -= subject.held();
        subject.receive(route.input, point.time, reading, &mut context);
        *held += subject.held();
        *is_waiting |= subject.held() > 0;
    }

    /// The route of a point's series, from the cache if that is still valid.
    #[inline]
    fn route(&mut self, point: Point<'_>, store: &mut Store, now: Timestamp) -> Option<Route> {
        if let Some(route) = self.routes.get(point.series) {
            let route = route?;
            let subjects = self.state.cards.get_mut(route.card);
            let inputs = subjects.map(|subjects| &subjects[usize::from(route.subject)].inputs);
            let input = inputs.and_then(|inputs| inputs.get(usize::from(route.input)));
            if input.is_some_and(|input| input.series == point.series) {
                return Some(route);
            }
        }
        self.plan(point, store, now)
    }

    /// Works out and remembers a series' route. `None` if no verdict depends on the series, if there
    /// is no room for it, or if its card is not known for sure yet.
    #[cold]
    fn plan(&mut self, point: Point<'_>, store: &mut Store, now: Timestamp) -> Option<Route> {
        let view = store.view(point.series);
        let Some((field, signal)) = Signal::of(view) else {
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
            Err(_) if signal.is_holder() => {
                self.routes.insert(point.series, None);
                return None;
            }
            Err(_) => {
                let resource = view.origin.attributes().into_iter().flat_map(Labels::pairs);
                name = format!("{:?}", labels.pairs().chain(resource).collect::<Vec<_>>());
                CardKey::named(&name)
            }
        };
        let State { cards, sources, .. } = &mut self.state;
        let has_room = store.has_room();
        let new_card = |_: &str| has_room.then(Vec::new);
        let Some(found) = cards.find_or_insert(&key, time_of_value(point, now), new_card) else {
            self.skipped.add(1);
            return None;
        };
        if found.is_provisional {
            return None;
        }
        let subjects = cards.get_mut(found.card)?;
        let subject = match subjects.iter().position(|subject| *subject.instance == *instance) {
            Some(position) => position,
            None if has_room && subjects.len() < MAX_SUBJECTS => {
                subjects.reserve_exact(1);
                subjects.push(Subject::new(&instance, sources.clock.at(now)));
                subjects.len() - 1
            }
            None => {
                self.skipped.add(1);
                return None;
            }
        };

        // A known device takes new series even when the store is full, so that it misses no XID.
        let device = &mut subjects[subject];
        let known = device.inputs.iter().position(|input| input.series == point.series);
        let Some(input) = known.or_else(|| {
            let source = sources.of(&store.view(point.series));
            let anchor = (!signal.is_holder()).then(|| intern_anchor(point.series, labels, store));
            device.add_input(Input::new(point.series, anchor, source, field, signal))
        }) else {
            self.skipped.add(1);
            return None;
        };
        let route = Route { card: found.card, subject: subject as u8, input: input as u8 };
        self.routes.insert(point.series, Some(route));
        Some(route)
    }
}

/// Interns the series from which verdicts are made: it has the origin of `input`, and these `labels`.
fn intern_anchor(input: SeriesId, labels: Labels, store: &mut Store) -> SeriesId {
    let metric = store.describe(Field::Verdict.row().metric());
    let attrs = store.attrs.intern(labels);
    store.series(SeriesKey { metric, attrs, ..store.key(input) })
}

/// The time of a point as the table of cards expects it: 0 for a stale marker or a wrong clock.
fn time_of_value(point: Point<'_>, now: Timestamp) -> Timestamp {
    if point.is_stale() || point.time > now + MAX_AHEAD { Timestamp(0) } else { point.time }
}
