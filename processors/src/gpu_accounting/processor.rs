//! Routes samples to their cards, and settles and publishes the accounts at each interval.

use std::time::Duration;

use gpupipe_gpu::cards::{CardKey, CardRef, CardTable, Match, UnplacedCounter};
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, SeriesMap, SeriesView, Store};
use gpupipe_model::time::{LOOKBACK, MAX_AHEAD};
use gpupipe_model::{Batch, Labels, Timestamp};
use gpupipe_pipeline::component::{Processor, Stateful};
use gpupipe_pipeline::metrics::{Counter, Gauge, Meter};

use super::accounts::Accounts;
use super::card::{Card, Event, Input};
use super::device::Reading;
use super::route::{NoRoute, Route, input_of};
use super::settings::Settings;
use super::stored;

/// The most holders of one card, counting those that ended in the last `max_gap`.
const MAX_HOLDERS: usize = 1024;

/// A sample that waits until its card is known.
struct Deferred {
    series: SeriesId,
    reading: Reading,
    /// When the sample arrived, by the clock.
    arrived: Timestamp,
}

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
    routes: SeriesMap<Route>,
    cards: CardTable<Card>,
    deferred: Vec<Deferred>,
    /// The number of samples in all cards' buffers.
    waiting: usize,
    accounts: Accounts,
    /// When usage was last added up and a snapshot of the counters taken, by the clock.
    settled: Option<Timestamp>,
    /// Whether a snapshot of the usage counters has been taken and not yet published.
    is_unpublished: bool,
    /// The state has changed since the last checkpoint.
    is_unstored: bool,
    samples: SampleCounters,
    /// The number of cards. Copies of the processor share this gauge, and each adds its own cards.
    card_gauge: Gauge,
    cards_in_gauge: u64,
}

impl Drop for Accounting {
    fn drop(&mut self) {
        self.card_gauge.subtract(self.cards_in_gauge);
    }
}

/// The median timestamp of the samples in a card's buffer, or 0 if the buffer is empty.
fn median_time(card: &mut Card) -> Timestamp {
    if card.events.is_empty() {
        return Timestamp(0);
    }
    let middle = card.events.len() / 2;
    card.events.select_nth_unstable_by_key(middle, |event| event.reading.time).1.reading.time
}

impl Processor for Accounting {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        let mut taken = 0;
        for point in batch.iter() {
            let is_too_far_ahead = point.time > now + MAX_AHEAD;
            // A stale marker, or a timestamp far in the future, is no evidence of where a card is
            // installed. The table of cards is given the time 0 for such a sample.
            let seen = if point.is_stale() || is_too_far_ahead { Timestamp(0) } else { point.time };
            let route = self.route(point.series, seen, store, now, seen == Timestamp(0));
            let field = match route {
                Ok(Route::Card { field, .. }) | Err(NoRoute::Undecided(field)) => field,
                Ok(Route::Ignore) => continue,
                Ok(Route::Unplaced(reason)) => {
                    self.samples.unplaced.add(reason, &store.view(point.series).metric.name);
                    continue;
                }
                Err(NoRoute::NoRoom) => {
                    self.samples.no_room.add(1);
                    continue;
                }
            };
            if is_too_far_ahead {
                self.samples.too_far_ahead.add(1);
                continue;
            }
            let value = point.number().filter(|value| field.row().valid.contains(value));
            if value.is_none() && !point.is_stale() {
                self.samples.invalid.add(1);
            }
            let reading = Reading { time: point.time, value };
            match route {
                Ok(Route::Card { card, input, .. }) => self.push(card, input, reading, now),
                _ => self.deferred.push(Deferred { series: point.series, reading, arrived: now }),
            }
            taken += 1;
        }
        self.samples.taken.add(taken);
        let bytes = self.waiting * size_of::<Event>() + self.deferred.len() * size_of::<Deferred>();
        if bytes > store.max_bytes() / 8 {
            self.place_deferred(store, now, Duration::ZERO);
            self.advance(now, median_time);
        }
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.accounts.now = now;
        if std::mem::take(&mut self.is_unpublished) {
            let Settings { expire_after, replica, .. } = &self.settings;
            self.accounts.publish(*expire_after, replica.as_deref(), out, store);
        }
        if !self.is_settlement_due(now) {
            return;
        }
        self.settled = Some(now);
        self.place_deferred(store, now, LOOKBACK);
        let Settings { interval, is_replayed, .. } = self.settings;
        // Each card is counted up to its newest sample of an interval ago, so that earlier samples
        // have had time to arrive.
        self.advance(now, |card| {
            if card.is_on_hold {
                return Timestamp(0);
            }
            if is_replayed {
                return now - interval;
            }
            let newest = card.events.iter().map(|event| event.reading.time).max();
            std::mem::replace(&mut card.horizon, newest.unwrap_or_default())
        });
        self.forget(now);
        self.accounts.settle();
        self.is_unpublished = true;
        self.is_unstored = true;
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.place_deferred(store, now, Duration::ZERO);
        self.advance(now, |_| Timestamp(u64::MAX));
        self.accounts.settle();
        // Nothing expires here, because a shutdown must not write stale markers.
        self.accounts.publish(Duration::MAX, self.settings.replica.as_deref(), out, store);
        self.is_unstored = true;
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
        self.accounts.holds(keep);
        for card in self.cards.values() {
            let allocations = card.holders.iter().filter_map(|holder| holder.series);
            for series in allocations.chain(card.series) {
                keep(series);
            }
        }
        for sample in &self.deferred {
            keep(sample.series);
        }
    }

    fn delay(&self) -> Duration {
        self.settings.interval * 3
    }

    fn withhold_totals(&mut self, is_on: bool) {
        self.accounts.is_withholding = is_on;
    }

    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        Some(self)
    }
}

impl Stateful for Accounting {
    fn restore(&mut self, state: &[u8], now: Timestamp) -> Result<(), String> {
        (self.accounts, self.cards) = stored::decode(state, &self.settings, now)
            .ok_or("it is not one of `gpu_accounting`")?;
        self.is_unstored = true;
        Ok(())
    }

    fn checkpoint(&mut self) -> Option<Vec<u8>> {
        if !std::mem::take(&mut self.is_unstored) {
            return None;
        }
        Some(stored::encode(&self.accounts, &self.cards))
    }
}

impl Accounting {
    pub(super) fn new(settings: Settings, meter: &Meter) -> Self {
        let help = "Samples that accounting reads. All are `taken` or refused, and some of those taken are `late` or `invalid`.";
        let counter =
            |outcome| meter.counter("gpupipe_accounting_samples_total", help, &[("fate", outcome)]);
        Self {
            settings,
            routes: SeriesMap::default(),
            cards: CardTable::default(),
            deferred: Vec::new(),
            waiting: 0,
            accounts: Accounts::default(),
            settled: None,
            is_unpublished: false,
            is_unstored: false,
            samples: SampleCounters {
                taken: counter("taken"),
                late: counter("late"),
                invalid: counter("invalid"),
                too_far_ahead: counter("too_far_ahead"),
                no_room: counter("store_full"),
                unplaced: UnplacedCounter::new(meter),
            },
            card_gauge: meter.gauge("gpupipe_accounting_cards", "Cards being accounted for.", &[]),
            cards_in_gauge: 0,
        }
    }

    fn is_settlement_due(&self, now: Timestamp) -> bool {
        let Some(last) = self.settled else { return true };
        let interval = self.settings.interval;
        if self.settings.is_replayed {
            // Usage is added up at fixed multiples of the interval, so that input that is read a
            // second time is counted at the same moments as the first time.
            let nanos = interval.as_nanos() as u64;
            return now.0 / nanos != last.0 / nanos;
        }
        // Usage is also added up if the clock has been set back. Otherwise the counters would stand
        // still until the clock had caught up.
        now < last || now.since(last) >= interval
    }

    /// Adds a sample to its card's buffer.
    #[inline]
    fn push(&mut self, card: CardRef, input: Input, reading: Reading, now: Timestamp) {
        if let Some(card) = self.cards.sampled(card, reading.time_of_value()) {
            card.events.push(Event { input, reading });
            card.updated = now;
            self.waiting += 1;
        }
    }

    /// Gives the deferred samples to their cards, where those are known by now. A sample that has
    /// waited for `timeout` goes to the card that has its UUID.
    fn place_deferred(&mut self, store: &Store, now: Timestamp, timeout: Duration) {
        if self.deferred.is_empty() {
            return;
        }
        for card in self.cards.values_mut() {
            card.is_on_hold = false;
        }
        for sample in std::mem::take(&mut self.deferred) {
            let is_overdue = now.since(sample.arrived) >= timeout;
            let seen = sample.reading.time_of_value();
            match self.route(sample.series, seen, store, now, is_overdue) {
                Ok(Route::Card { card, input, .. }) => self.push(card, input, sample.reading, now),
                Ok(Route::Ignore | Route::Unplaced(_)) => {}
                Err(NoRoute::NoRoom) => self.samples.no_room.add(1),
                Err(NoRoute::Undecided(_)) => self.deferred.push(sample),
            }
        }
    }

    /// Counts each card's time, up to the moment that `limit` gives for it.
    fn advance(&mut self, now: Timestamp, limit: impl Fn(&mut Card) -> Timestamp) {
        self.accounts.now = now;
        self.waiting = 0;
        for card in self.cards.values_mut() {
            let limit = limit(card);
            let faulty = card.advance(limit, &self.settings, &mut self.accounts);
            self.samples.late.add(faulty.late);
            self.samples.invalid.add(faulty.invalid);
            self.waiting += card.events.len();
        }
    }

    /// Forgets the holders and instances that have ended, and the cards that have left the fleet.
    fn forget(&mut self, now: Timestamp) {
        let settings = &self.settings;
        self.cards.invalidate(|card| card.prune(settings));
        self.cards.retain(|card| {
            !card.events.is_empty() || now.since(card.updated) < settings.expire_after
        });
        let count = self.cards.len() as u64;
        self.card_gauge.add(count);
        self.card_gauge.subtract(std::mem::replace(&mut self.cards_in_gauge, count));
    }

    /// Finds where a series' samples go. `seen` is the sample's time, or 0 if the sample has no
    /// usable value. With `accepts_provisional`, a card is chosen even if the series may belong to
    /// another card with the same UUID.
    #[inline]
    fn route(
        &mut self,
        series: SeriesId,
        seen: Timestamp,
        store: &Store,
        now: Timestamp,
        accepts_provisional: bool,
    ) -> Result<Route, NoRoute> {
        match self.routes.get(series) {
            Some(Route::Card { card, .. }) if !self.cards.is_current(card) => {}
            Some(route) => return Ok(route),
            None => {}
        }
        self.plan(series, seen, store, now, accepts_provisional)
    }

    /// Works out where a series' samples go. The result is cached, unless it is still uncertain
    /// which card the series belongs to.
    #[cold]
    fn plan(
        &mut self,
        series: SeriesId,
        seen: Timestamp,
        store: &Store,
        now: Timestamp,
        accepts_provisional: bool,
    ) -> Result<Route, NoRoute> {
        let view = store.view(series);
        let Some((position, field)) = input_of(view) else {
            self.routes.insert(series, Route::Ignore);
            return Ok(Route::Ignore);
        };
        let key = match CardKey::of(view) {
            Ok(key) => key,
            Err(reason) => {
                self.routes.insert(series, Route::Unplaced(reason));
                return Ok(Route::Unplaced(reason));
            }
        };
        let found =
            self.cards.find_or_insert(&key, seen, |_| store.has_room().then(|| Card::new(now)));
        let Match { card: handle, is_provisional } = found.ok_or(NoRoute::NoRoom)?;
        let card = self.cards.get_mut(handle).ok_or(NoRoute::NoRoom)?;
        if is_provisional && !accepts_provisional {
            card.is_on_hold = true;
            return Err(NoRoute::Undecided(field));
        }
        card.series.get_or_insert(series);
        card.describe(view, field == Field::Allocation, &self.settings);
        let device = card.place(view, field).ok_or(NoRoute::NoRoom)?;
        let labels = || Labels::from_pairs(view.labels().map(|label| (label.key, label.value)));
        let input = match field {
            Field::Allocation => {
                let labels = labels();
                let known = card.holders.iter().position(|holder| holder.labels == labels);
                if known.is_none() {
                    if card.holders.len() >= MAX_HOLDERS || !store.has_room() {
                        return Err(NoRoute::NoRoom);
                    }
                    card.holders.push(card.holder(labels, device, &self.settings));
                }
                let holder = known.unwrap_or(card.holders.len() - 1);
                card.holders[holder].series = Some(series);
                Input::Share(holder as u16)
            }
            Field::Energy => {
                Input::Energy(ahash::RandomState::with_seeds(1, 2, 3, 4).hash_one(labels()) as u32)
            }
            _ => Input::Reading(device as u16, position as u8),
        };
        let route = Route::Card { card: handle, field, input };
        if !is_provisional {
            self.routes.insert(series, route);
        }
        Ok(route)
    }
}
