//! Turns readings and allocations into counters by tenant: card time, activity and energy.
//!
//! Invariants:
//! - Each moment between a card's first sample and its last is counted once, in shares that add up
//!   to 1, and each joule of its counter's rise likewise.
//! - Time is the samples' own. The clock only says when to settle, and what to forget.
//! - A value goes out one tick after it was settled, by when its checkpoint is on the disk. So no
//!   restart makes a counter fall.

mod accounts;
mod card;
mod config;
mod energy;
#[cfg(test)]
mod histories;
mod labels;
mod stored;
#[cfg(test)]
mod tests;

use std::time::Duration;

use accounts::Accounts;
use ahash::HashMap;
use card::{Card, Event, FIELDS, Input, Reading};
pub use config::Config;
use config::Settings;
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, SeriesMap, SeriesView, Store};
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Batch, Labels, Timestamp};
use gpupipe_pipeline::component::{Processor, Stateful};
use gpupipe_pipeline::metrics::Gauge;
use gpupipe_pipeline::metrics::{Counter, Meter};
use slab::Slab;

/// Of one card, the ended ones of the last `max_gap` included.
const MAX_HOLDERS: usize = 1024;

#[derive(Clone, Copy)]
enum Route {
    Ignore,
    Card { position: u32, serial: u32, field: Field, input: Input },
}

struct Fates {
    taken: Counter,
    late: Counter,
    invalid: Counter,
    too_far_ahead: Counter,
    no_room: Counter,
}

struct Accounting {
    settings: Settings,
    routes: SeriesMap<Route>,
    cards: Slab<Card>,
    /// A card is one card, whatever its other labels and however many sources report it.
    by_uuid: HashMap<String, usize>,
    serials: u32,
    /// In all cards' buffers.
    waiting: usize,
    accounts: Accounts,
    settled: Option<Timestamp>,
    is_unpublished: bool,
    is_unstored: bool,
    fates: Fates,
    /// The gauge that it shares with its copies, and its own part in that.
    card_count: (Gauge, u64),
}

impl Drop for Accounting {
    fn drop(&mut self) {
        self.card_count.0.subtract(self.card_count.1);
    }
}

/// The field of a series that accounting reads, and its position in [`FIELDS`].
fn input_of(series: SeriesView<'_>) -> Option<(usize, Field)> {
    let mut fields = FIELDS.into_iter().chain([Field::Allocation]).enumerate();
    let found = fields.find(|(_, field)| field.row().name == series.metric.name);
    found.filter(|_| !series.label("gpu_uuid").is_empty())
}

impl Processor for Accounting {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        let mut taken = 0;
        for point in batch.iter() {
            let Route::Card { position, field, input, .. } = self.route(point.series, store, now)
            else {
                continue;
            };
            if point.time > now + MAX_AHEAD {
                self.fates.too_far_ahead.add(1);
                continue;
            }
            let value = point.number().filter(|value| field.row().valid.contains(value));
            self.fates.invalid.add(u64::from(value.is_none() && !point.is_stale()));
            let card = &mut self.cards[position as usize];
            card.events.push(Event { input, reading: Reading { time: point.time, value } });
            card.updated = now;
            taken += 1;
        }
        self.fates.taken.add(taken as u64);
        self.waiting += taken;
        if self.waiting * size_of::<Event>() > store.max_bytes() / 8 {
            self.advance(now, |card| {
                let middle = card.events.len() / 2;
                let times = card.events.get(middle).is_some().then(|| {
                    card.events.select_nth_unstable_by_key(middle, |event| event.reading.time)
                });
                times.map_or(Timestamp(0), |(_, middle, _)| middle.reading.time)
            });
        }
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.accounts.now = now;
        if std::mem::take(&mut self.is_unpublished) {
            self.accounts.publish(
                self.settings.expire_after,
                self.settings.replica.as_deref(),
                out,
                store,
            );
        }
        let Settings { interval, is_replayed, .. } = self.settings;
        let nth = |time: Timestamp| time.0 / interval.as_nanos() as u64;
        let is_due = |last| match is_replayed {
            true => nth(now) != nth(last),
            // A clock that has been set back must not stop the counters.
            false => now < last || now.since(last) >= interval,
        };
        if self.settled.is_none_or(is_due) {
            self.settled = Some(now);
            // Up to the newest sample of an interval ago, so that earlier ones have had time to come.
            self.advance(now, |card| {
                if is_replayed {
                    return now - interval;
                }
                let newest = card.events.iter().map(|event| event.reading.time).max();
                std::mem::replace(&mut card.horizon, newest.unwrap_or_default())
            });
            self.forget(now);
            self.accounts.settle();
            (self.is_unpublished, self.is_unstored) = (true, true);
        }
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.advance(now, |_| Timestamp(u64::MAX));
        self.accounts.settle();
        // Shutting down ends nothing.
        self.accounts.publish(Duration::MAX, self.settings.replica.as_deref(), out, store);
        self.is_unstored = true;
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        let tenant = &self.settings.tenant_label;
        vec![match input_of(series) {
            None => "it is no allocation, activity, power or energy with a `gpu_uuid`".into(),
            Some((_, Field::Allocation)) => match series.label(tenant) {
                "" => format!("it has no `{tenant}`, so its share of the card has no tenant"),
                name => {
                    format!("its share of the card's time and energy goes to the tenant {name:?}")
                }
            },
            Some(_) => format!("it is read for its card's gpu_usage_* counters, by `{tenant}`"),
        }]
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.accounts.holds(keep);
        for (_, card) in &self.cards {
            card.holders
                .iter()
                .map(|holder| holder.series)
                .chain([card.series])
                .flatten()
                .for_each(&mut *keep);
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
        let (accounts, cards) = stored::decode(state, &self.settings, now)
            .ok_or("it is not one of `gpu_accounting`")?;
        (self.accounts, self.is_unstored) = (accounts, true);
        for (uuid, card) in cards {
            self.by_uuid.insert(uuid, self.cards.insert(card));
        }
        Ok(())
    }

    fn checkpoint(&mut self) -> Option<Vec<u8>> {
        let cards = self.by_uuid.iter().map(|(uuid, &position)| (&**uuid, &self.cards[position]));
        std::mem::take(&mut self.is_unstored).then(|| stored::encode(&self.accounts, cards))
    }
}

impl Accounting {
    fn new(settings: Settings, meter: &Meter) -> Self {
        let help = "Samples that accounting reads. All are `taken` or refused, and some of those taken are `late` or `invalid`.";
        let fate =
            |fate| meter.counter("gpupipe_accounting_samples_total", help, &[("fate", fate)]);
        let [taken, late, invalid, too_far_ahead, no_room] =
            ["taken", "late", "invalid", "too_far_ahead", "store_full"].map(fate);
        let (routes, cards, by_uuid, serials, waiting, accounts, settled) = Default::default();
        Self {
            settings,
            routes,
            cards,
            by_uuid,
            serials,
            waiting,
            accounts,
            settled,
            is_unpublished: false,
            is_unstored: false,
            fates: Fates { taken, late, invalid, too_far_ahead, no_room },
            card_count: (
                meter.gauge("gpupipe_accounting_cards", "Cards being accounted for.", &[]),
                0,
            ),
        }
    }

    /// Takes each card's samples up to its `limit`.
    fn advance(&mut self, now: Timestamp, limit: impl Fn(&mut Card) -> Timestamp) {
        (self.accounts.now, self.waiting) = (now, 0);
        for (_, card) in &mut self.cards {
            let limit = limit(card);
            let (late, invalid) = card.advance(limit, &self.settings, &mut self.accounts);
            self.fates.late.add(late);
            self.fates.invalid.add(invalid);
            self.waiting += card.events.len();
        }
    }

    fn forget(&mut self, now: Timestamp) {
        self.by_uuid.retain(|_, &mut position| {
            let card = &mut self.cards[position];
            if card.prune(&self.settings) {
                self.serials = self.serials.wrapping_add(1);
                card.serial = self.serials;
            }
            let stays =
                !card.events.is_empty() || now.since(card.updated) < self.settings.expire_after;
            if !stays {
                self.cards.remove(position);
            }
            stays
        });
        let (gauge, own) = &mut self.card_count;
        gauge.add(self.cards.len() as u64);
        gauge.subtract(std::mem::replace(own, self.cards.len() as u64));
    }

    #[inline]
    fn route(&mut self, series: SeriesId, store: &Store, now: Timestamp) -> Route {
        let is_current = |route: &Route| match *route {
            Route::Ignore => true,
            Route::Card { position, serial, .. } => {
                self.cards.get(position as usize).is_some_and(|card| card.serial == serial)
            }
        };
        self.routes.get(series).filter(is_current).unwrap_or_else(|| {
            let route = self.plan(series, store, now);
            route.into_iter().for_each(|route| self.routes.insert(series, route));
            self.fates.no_room.add(route.is_none().into());
            route.unwrap_or(Route::Ignore)
        })
    }

    /// `None` if there is no room for what it is about.
    #[cold]
    fn plan(&mut self, series: SeriesId, store: &Store, now: Timestamp) -> Option<Route> {
        let view = store.view(series);
        let Some((at, field)) = input_of(view) else { return Some(Route::Ignore) };
        let uuid = view.label("gpu_uuid");
        let position = match self.by_uuid.get(uuid) {
            Some(&position) => position,
            None if !store.has_room() => return None,
            None => {
                self.serials = self.serials.wrapping_add(1);
                let position = self.cards.insert(Card::new(self.serials, now));
                *self.by_uuid.entry(uuid.into()).or_insert(position)
            }
        };
        let (card, settings) = (&mut self.cards[position], &self.settings);
        card.series.get_or_insert(series);
        card.describe(view, field == Field::Allocation, settings);
        let device = card.place(view, field)?;
        let input = if field == Field::Allocation {
            let labels = Labels::from_pairs(view.labels().map(|label| (label.key, label.value)));
            let known = card.holders.iter().position(|holder| holder.labels == labels);
            if known.is_none() {
                (card.holders.len() < MAX_HOLDERS && store.has_room()).then_some(())?;
                card.holders.push(card.holder(labels, device, settings));
            }
            let holder = known.unwrap_or(card.holders.len() - 1);
            card.holders[holder].series = Some(series);
            Input::Share(holder as u16)
        } else {
            Input::Figure(device as u16, at as u8)
        };
        Some(Route::Card { position: position as u32, serial: card.serial, field, input })
    }
}
