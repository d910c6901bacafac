//! Routes samples to their cards, and counts and publishes usage several times in each interval.

use std::any::Any;
use std::time::Duration;

use gpupipe_gpu::cards::{CardKey, UnplacedCounter};
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::state::{StateError, StateReader, StateWriter};
use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::time::{LOOKBACK, MAX_AHEAD};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::metrics::{Counter, Gauge, Meter};

use super::card::FaultySamples;
use super::checkpoint_v1;
use super::device::Reading;
use super::progress::FleetProgress;
use super::route::{NoRoute, Route, input_of};
use super::settings::Settings;
use super::state::{Deferred, State};
use super::waiting::{Patience, Waiting};

/// How many times in each `interval` usage is counted and published.
const ROUNDS_PER_INTERVAL: u32 = 4;
/// About the most points that one tick publishes. The rest follow at the next tick.
const MAX_POINTS_PER_TICK: usize = 500_000;

/// The counters of what became of the samples that accounting reads.
struct SampleCounters {
    taken: Counter,
    late: Counter,
    invalid: Counter,
    too_far_ahead: Counter,
    no_room: Counter,
    unplaced: UnplacedCounter,
}

/// The `gpu_accounting` processor.
pub(super) struct Accounting {
    settings: Settings,
    state: State,
    samples: SampleCounters,
    postponed: Counter,
    /// The number of cards. Copies of the processor share this gauge, and each adds its own cards.
    card_gauge: Gauge,
    cards_in_gauge: u64,
}

impl Drop for Accounting {
    fn drop(&mut self) {
        self.card_gauge.subtract(self.cards_in_gauge);
    }
}

/// The most memory for waiting samples, and also for usage that waits to be published.
fn max_waiting_bytes(store: &Store) -> usize {
    store.max_bytes() / 8
}

impl Processor for Accounting {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        let Self { state, settings, samples, .. } = self;
        let mut taken = 0;
        for point in batch.iter() {
            let is_too_far_ahead = point.time > now + MAX_AHEAD;
            // A stale marker, or a timestamp far in the future, is no evidence of where a card is
            // installed. The table of cards is given the time 0 for such a sample.
            let seen = if point.is_stale() || is_too_far_ahead { Timestamp(0) } else { point.time };
            let route = state.route(point.series, seen, seen == Timestamp(0), settings, store, now);
            let field = match route {
                Ok(Route::Card(destination)) => destination.field,
                Err(NoRoute::Undecided(field)) => field,
                Ok(Route::Ignore) => continue,
                Ok(Route::Unplaced(reason)) => {
                    samples.unplaced.add(reason, &store.view(point.series).metric.name);
                    continue;
                }
                Err(NoRoute::NoRoom) => {
                    samples.no_room.add(1);
                    continue;
                }
            };
            if is_too_far_ahead {
                samples.too_far_ahead.add(1);
                continue;
            }
            let value = point.number().filter(|value| field.row().valid.contains(value));
            if value.is_none() && !point.is_stale() {
                samples.invalid.add(1);
            }
            let reading = Reading { time: point.time, value };
            if let Ok(Route::Card(destination)) = route {
                state.push(destination, reading, settings, now);
            } else {
                let arrived = state.sources.clock.at(now);
                state.deferred.push(Deferred { series: point.series, reading, arrived });
            }
            taken += 1;
        }
        samples.taken.add(taken);
        if state.waiting_bytes() > max_waiting_bytes(store) {
            self.count(Patience::KnownGaps, store, now);
            if self.state.waiting_bytes() > max_waiting_bytes(store) / 2 {
                self.count(Patience::NewerHalf, store, now);
            }
        }
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        let served = self.state.sources.clock.at(now);
        let interval = self.settings.interval;
        let is_due = |last: Timestamp, period: Duration| {
            let nanos = period.as_nanos().max(1);
            u128::from(served.0) / nanos != u128::from(last.0) / nanos
        };
        if !is_due(self.state.counted_at, interval / ROUNDS_PER_INTERVAL) {
            return;
        }
        let progress = self.count(Patience::Full, store, now);
        let accounts = &mut self.state.accounts;
        if accounts.publish(&progress, MAX_POINTS_PER_TICK, &self.settings, out, store) {
            self.state.counted_at = served;
        }
        if is_due(self.state.swept_at, interval) {
            self.state.swept_at = served;
            self.state.forget(&self.settings, out, now);
            self.update_gauge();
        }
    }

    fn pause(&mut self, duration: Duration) {
        self.state.sources.clock.pause(duration);
    }

    fn suspend(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.count(Patience::KnownGaps, store, now);
        self.publish_all(Patience::LongGaps, out, store, now);
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.publish_all(Patience::None, out, store, now);
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        let Some((_, field)) = input_of(series) else {
            return vec!["it is no allocation, activity, power or energy of a GPU".into()];
        };
        let tenant_label = &self.settings.tenant_label;
        let tenant = series.label(tenant_label);
        let sentence = if let Err(reason) = CardKey::of(series) {
            format!("it cannot be placed on a card: {reason}")
        } else if field != Field::Allocation {
            format!("it is read for its card's gpu_usage_* counters, by `{tenant_label}`")
        } else if tenant.is_empty() {
            format!("it has no `{tenant_label}`, so its share of the card has no tenant")
        } else {
            format!("its share of the card's time and energy goes to the tenant {tenant:?}")
        };
        vec![sentence]
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.state.holds(keep);
    }

    fn delay(&self) -> Duration {
        self.settings.interval * 3
    }

    fn has_state(&self) -> bool {
        true
    }

    fn save(&self, state: &mut StateWriter) -> Result<(), StateError> {
        state.write(&self.state)
    }

    fn load(&mut self, state: &mut StateReader<'_>, store: &mut Store) -> Result<(), StateError> {
        self.state = state.read()?;
        self.state.rebuild_indexes(store);
        self.update_gauge();
        Ok(())
    }

    fn import_checkpoint(
        &mut self,
        payload: &[u8],
        _store: &mut Store,
        now: Timestamp,
    ) -> Result<(), StateError> {
        self.state = checkpoint_v1::import(payload, &self.settings, now)
            .ok_or_else(|| StateError::invalid("it is not one of `gpu_accounting`"))?;
        self.update_gauge();
        Ok(())
    }

    fn inherit(&mut self, old: &mut dyn Any, out: &mut Batch, store: &mut Store, now: Timestamp) {
        let Some(old) = old.downcast_mut::<Self>() else { return };
        if old.settings.replica != self.settings.replica {
            // Every counter gets other labels, so the old series end and new ones begin at 0.
            let progress = old.count(Patience::Full, store, now).into_final(|_, _| false);
            old.state.accounts.publish(&progress, usize::MAX, &old.settings, out, store);
            old.state.accounts.end_counters(Duration::ZERO, out, now, Timestamp(u64::MAX));
        }
        self.state = std::mem::take(&mut old.state);
        let (new, old) = (&self.settings, &old.settings);
        if (&new.by, &new.tenant_label) != (&old.by, &old.tenant_label) {
            self.state.reassign_accounts(new, store);
        }
        self.update_gauge();
    }
}

impl Accounting {
    pub(super) fn new(settings: Settings, meter: &Meter) -> Self {
        let help = "Samples that accounting reads. All are `taken` or refused, and some of those taken are `late` or `invalid`.";
        let counter =
            |outcome| meter.counter("gpupipe_accounting_samples_total", help, &[("fate", outcome)]);
        let postponed_help = "Amounts of usage that were moved to a later point, because too many intervals were waiting.";
        Self {
            settings,
            state: State::default(),
            samples: SampleCounters {
                taken: counter("taken"),
                late: counter("late"),
                invalid: counter("invalid"),
                too_far_ahead: counter("too_far_ahead"),
                no_room: counter("store_full"),
                unplaced: UnplacedCounter::new(meter),
            },
            postponed: meter.counter("gpupipe_accounting_postponed_total", postponed_help, &[]),
            card_gauge: meter.gauge("gpupipe_accounting_cards", "Cards being accounted for.", &[]),
            cards_in_gauge: 0,
        }
    }

    /// Counts each card's samples that need wait no longer, and returns how far the cards have got.
    fn count(&mut self, patience: Patience, store: &Store, now: Timestamp) -> FleetProgress {
        let Self { state, settings, .. } = self;
        let is_forced = matches!(patience, Patience::NewerHalf | Patience::None);
        let timeout = if is_forced { Duration::ZERO } else { LOOKBACK };
        self.samples.no_room.add(state.place_deferred(timeout, settings, store, now));

        let served = state.sources.clock.at(now);
        state.accounts.begin_round(settings.interval, max_waiting_bytes(store), served);
        let waiting = Waiting { patience, sources: &state.sources, settings, now };
        let mut progress = FleetProgress::new(now);
        let mut faulty = FaultySamples::default();
        state.waiting = 0;
        for card in state.cards.values_mut() {
            card.sort_events();
            let readiness = waiting.readiness(card);
            card.advance(readiness.samples, settings, &mut state.accounts, &mut faulty);
            progress.add(card.account, waiting.progress(card, readiness.is_awaited));
            state.waiting += card.events.len();
        }
        self.samples.late.add(faulty.late);
        self.samples.invalid.add(faulty.invalid);
        self.postponed.add(state.accounts.take_postponed());
        progress
    }

    /// Counts what `patience` allows, and publishes all usage that has been counted.
    fn publish_all(
        &mut self,
        patience: Patience,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        // A regular point must not go out without a card that the next process will still count.
        let interval = (self.settings.interval.as_nanos() as u64).max(1);
        let must_wait = |awaited: Timestamp, latest: Timestamp| {
            patience != Patience::None && awaited.0 / interval < latest.0 / interval
        };
        let progress = self.count(patience, store, now).into_final(must_wait);
        self.state.accounts.publish(&progress, usize::MAX, &self.settings, out, store);
    }

    fn update_gauge(&mut self) {
        let count = self.state.cards.len() as u64;
        self.card_gauge.add(count);
        self.card_gauge.subtract(std::mem::replace(&mut self.cards_in_gauge, count));
    }
}
