//! All that accounting remembers, and how a sample finds its place in it.

use std::time::Duration;

use gpupipe_gpu::cards::{CardKey, CardTable, Match};
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, SeriesMap, Store};
use gpupipe_model::{Batch, Labels, Timestamp};
use serde::{Deserialize, Serialize};

use super::accounts::Accounts;
use super::card::Card;
use super::device::Reading;
use super::feed::{Event, Feed, Input, gaps_of};
use super::labels::kept_labels;
use super::route::{Destination, NoRoute, Route, input_of};
use super::settings::Settings;
use crate::sources::Sources;

/// The most feeds of one card, counting those that ended in the last `max_gap`.
const MAX_FEEDS: usize = 2048;
/// The number of feeds up to which a card takes new readings even when the store is full.
const RESERVED_FEEDS: usize = 32;

/// A sample that waits until its card is known.
#[derive(Deserialize, Serialize)]
pub(super) struct Deferred {
    pub series: SeriesId,
    pub reading: Reading,
    /// The service time at which the sample arrived.
    pub arrived: Timestamp,
}

/// The state of one accounting processor.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct State {
    pub cards: CardTable<Card>,
    pub accounts: Accounts,
    pub sources: Sources,
    pub deferred: Vec<Deferred>,
    /// The number of samples in all cards' buffers.
    pub waiting: usize,
    /// The service times of the last round of counting, and of the last search for what has ended.
    pub counted_at: Timestamp,
    pub swept_at: Timestamp,
    /// Each series' route. Those that lead to a card are saved in its feeds, because a look-up in
    /// the table of cards changes the table.
    #[serde(skip)]
    routes: SeriesMap<Route>,
}

impl State {
    /// The memory of the samples that wait.
    pub(super) fn waiting_bytes(&self) -> usize {
        self.waiting * size_of::<Event>() + self.deferred.len() * size_of::<Deferred>()
    }

    /// Passes each series that the state names to `keep`.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.accounts.holds(keep);
        let feeds = self.cards.values().flat_map(|card| &card.feeds);
        let deferred = self.deferred.iter().map(|sample| sample.series);
        feeds.filter_map(|feed| feed.series).chain(deferred).for_each(keep);
    }

    /// Rebuilds what is not saved.
    pub(super) fn rebuild_indexes(&mut self, store: &Store) {
        self.accounts.rebuild_index();
        for card in self.cards.values() {
            for (position, feed) in card.feeds.iter().enumerate() {
                if let Feed { series: Some(series), source: Some(source), card: Some(card), .. } =
                    *feed
                    && self.cards.is_current(card)
                    && store.contains(series)
                    && let Some((_, field)) = input_of(store.view(series))
                {
                    let destination = Destination { card, feed: position as u16, field, source };
                    self.routes.insert(series, Route::Card(destination));
                }
            }
        }
    }

    /// Gives every card and holder the account that follows from new settings.
    pub(super) fn reassign_accounts(&mut self, settings: &Settings, store: &Store) {
        for card in self.cards.values_mut() {
            let labels = kept_labels(self.accounts.labels(card.account), settings);
            card.set_labels(labels, settings, &mut self.accounts);
            for position in 0..card.feeds.len() {
                let feed = &card.feeds[position];
                let Some(series) = feed.series else { continue };
                let is_allocation = feed.holder().is_some();
                card.describe(store.view(series), is_allocation, settings, &mut self.accounts);
            }
        }
    }

    /// Adds a sample to its card's buffer, unless the card has already taken it or a later one.
    #[inline]
    pub(super) fn push(
        &mut self,
        to: Destination,
        reading: Reading,
        settings: &Settings,
        now: Timestamp,
    ) {
        self.sources.observe(to.source, reading.time, now);
        let Some(card) = self.cards.sampled(to.card, reading.time_of_value()) else { return };
        let served = self.sources.clock.at(now);
        card.updated = served;
        if Some(reading.time) <= card.cursor
            && !reading.is_newer_than(card.feeds[usize::from(to.feed)].last)
        {
            return;
        }
        let is_backlog = reading.time + settings.interval < now;
        if is_backlog && card.cursor.is_none() {
            card.first_backlog_at.get_or_insert(served);
        }
        card.events.push(Event::new(to.feed, reading, served, is_backlog));
        self.waiting += 1;
    }

    /// Gives the deferred samples to their cards, where those are known by now. A sample that has
    /// waited for `timeout` goes to the card that has its UUID. Returns how many found no room.
    pub(super) fn place_deferred(
        &mut self,
        timeout: Duration,
        settings: &Settings,
        store: &Store,
        now: Timestamp,
    ) -> u64 {
        if self.deferred.is_empty() {
            return 0;
        }
        for card in self.cards.values_mut() {
            card.is_on_hold = false;
        }
        let served = self.sources.clock.at(now);
        let mut refused = 0;
        for sample in std::mem::take(&mut self.deferred) {
            let is_overdue = served.since(sample.arrived) >= timeout;
            let seen = sample.reading.time_of_value();
            match self.route(sample.series, seen, is_overdue, settings, store, now) {
                Ok(Route::Card(to)) => self.push(to, sample.reading, settings, now),
                Ok(Route::Ignore | Route::Unplaced(_)) => {}
                Err(NoRoute::NoRoom) => refused += 1,
                Err(NoRoute::Undecided(_)) => self.deferred.push(sample),
            }
        }
        refused
    }

    /// Forgets the feeds, partitions, cards, accounts and sources that have ended. The stale markers
    /// of the counters go into `out`.
    pub(super) fn forget(&mut self, settings: &Settings, out: &mut Batch, now: Timestamp) {
        let served = self.sources.clock.at(now);
        self.cards.invalidate(|card| card.prune(settings));
        self.cards.retain(|card| {
            !card.events.is_empty() || served.since(card.updated) < settings.expire_after
        });
        self.accounts.end_counters(settings.expire_after, out, now, served);
        self.accounts.sweep(self.cards.values().flat_map(Card::accounts));
        let feeds = self.cards.values().flat_map(|card| &card.feeds);
        self.sources.sweep(|keep| feeds.filter_map(|feed| feed.source).for_each(keep));
    }

    /// Finds where a series' samples go. `seen` is the sample's time, or 0 if the sample has no
    /// usable value. With `accepts_provisional`, a card is chosen even if the series may belong to
    /// another card with the same UUID.
    #[inline]
    pub(super) fn route(
        &mut self,
        series: SeriesId,
        seen: Timestamp,
        accepts_provisional: bool,
        settings: &Settings,
        store: &Store,
        now: Timestamp,
    ) -> Result<Route, NoRoute> {
        match self.routes.get(series) {
            Some(Route::Card(to)) if !self.cards.is_current(to.card) => {}
            Some(route) => return Ok(route),
            None => {}
        }
        self.plan(series, seen, accepts_provisional, settings, store, now)
    }

    /// Works out where a series' samples go. The result is cached, unless it is still uncertain
    /// which card the series belongs to.
    #[cold]
    fn plan(
        &mut self,
        series: SeriesId,
        seen: Timestamp,
        accepts_provisional: bool,
        settings: &Settings,
        store: &Store,
        now: Timestamp,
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
        let (accounts, served) = (&mut self.accounts, self.sources.clock.at(now));
        let found = self.cards.find_or_insert(&key, seen, |_| {
            store.has_room().then(|| Card::new(accounts.of_card(Labels::default()), now, served))
        });
        let Match { card: handle, is_provisional } = found.ok_or(NoRoute::NoRoom)?;
        let card = self.cards.get_mut(handle).ok_or(NoRoute::NoRoom)?;
        if is_provisional && !accepts_provisional {
            card.is_on_hold = true;
            return Err(NoRoute::Undecided(field));
        }
        card.describe(view, field == Field::Allocation, settings, accounts);
        let index = match card.feeds.iter().position(|feed| feed.series == Some(series)) {
            Some(index) => index,
            None => add_feed(card, series, (position, field), settings, accounts, store)?,
        };
        let source = *card.feeds[index].source.get_or_insert_with(|| self.sources.of(&view));
        let gaps = gaps_of(&card.feeds, index);
        let feed = &mut card.feeds[index];
        feed.gaps = gaps;
        let route = Route::Card(Destination { card: handle, feed: index as u16, field, source });
        if !is_provisional {
            feed.card = Some(handle);
            self.routes.insert(series, route);
        }
        Ok(route)
    }
}

/// Makes a series one of a card's feeds, and returns the feed's position.
fn add_feed(
    card: &mut Card,
    series: SeriesId,
    (position, field): (usize, Field),
    settings: &Settings,
    accounts: &mut Accounts,
    store: &Store,
) -> Result<usize, NoRoute> {
    let view = store.view(series);
    let labels = (field == Field::Allocation)
        .then(|| Labels::from_pairs(view.labels().map(|label| (label.key, label.value))));
    let is_imported_holder = |feed: &Feed| {
        feed.series.is_none()
            && feed.holder().is_some_and(|own| Some(&own.labels) == labels.as_ref())
    };
    if let Some(index) = card.feeds.iter().position(is_imported_holder) {
        card.feeds[index].series = Some(series);
        return Ok(index);
    }
    let is_reserved = labels.is_none() && card.feeds.len() < RESERVED_FEEDS;
    if card.feeds.len() >= MAX_FEEDS || !is_reserved && !store.has_room() {
        return Err(NoRoute::NoRoom);
    }
    let device = card.place(view, field).ok_or(NoRoute::NoRoom)?;
    let input = match labels {
        Some(labels) => Input::Share(Box::new(card.holder(labels, settings, accounts))),
        None if field == Field::Energy => {
            card.last_energy_id = card.last_energy_id.wrapping_add(1);
            Input::Energy(card.last_energy_id)
        }
        None => Input::Reading(position as u8),
    };
    card.feeds.push(Feed { series: Some(series), ..Feed::new(device as u16, input) });
    Ok(card.feeds.len() - 1)
}
