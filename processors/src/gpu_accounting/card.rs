//! One card's history. Samples wait in a buffer, and are then taken in the order of their times.
//!
//! A reading or an allocation keeps its value until its next sample or its stale marker. Time that
//! ends more than `max_gap` after the sample is counted as if there had been no value.

use std::time::Duration;

use gpupipe_gpu::activity::State;
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::accounts::Accounts;
use super::device::{Device, ENERGY, Reading, Span};
use super::energy::{CounterValue, Energy};
use super::feed::{Event, Feed, Input};
use super::load::CardLoad;
use super::progress::AccountId;
use super::settings::Settings;
use super::shares::{ROUNDING, current_shares};
use super::usage::Usage;

/// How many of the samples that cards took from their buffers had a fault.
#[derive(Default)]
pub(super) struct FaultySamples {
    /// Samples that came after their time had already been counted.
    pub late: u64,
    /// Readings of the energy counter that were implausible.
    pub invalid: u64,
}

/// What accounting knows about one physical card.
#[derive(Deserialize, Serialize)]
pub(super) struct Card {
    /// The account for the card's time and energy that belong to no tenant.
    pub account: AccountId,
    /// The whole card first, and then its partitions.
    pub devices: Vec<Device>,
    pub feeds: Vec<Feed>,
    pub energy: Energy,
    /// The number that was last given to a series of the card's energy counter.
    pub last_energy_id: u32,
    /// The time up to which the card has been counted.
    pub cursor: Option<Timestamp>,
    /// The samples that have not been counted yet.
    pub events: Vec<Event>,
    /// Since when the card has been known, by gpupipe's clock.
    pub known_since: Timestamp,
    /// The service time of the card's last sample.
    pub updated: Timestamp,
    /// The service time of the card's first sample, while the card waits because that sample was
    /// part of a backlog.
    pub first_backlog_at: Option<Timestamp>,
    /// Some waiting samples may belong to this card or to another with the same UUID. The card's
    /// time is not counted until that is known.
    pub is_on_hold: bool,
}

impl Card {
    /// Creates a card with no samples, at the clock's time `now` and the service time `served`.
    pub(super) fn new(account: AccountId, now: Timestamp, served: Timestamp) -> Self {
        Self {
            account,
            devices: vec![Device { size: 1.0, ..Device::default() }],
            feeds: Vec::new(),
            energy: Energy::default(),
            last_energy_id: 0,
            cursor: None,
            events: Vec::new(),
            known_since: now,
            updated: served,
            first_backlog_at: None,
            is_on_hold: false,
        }
    }

    /// Puts the buffered samples in the order of their times, and removes the repeated ones.
    pub(super) fn sort_events(&mut self) {
        let key = |event: &Event| (event.time, event.feed, event.value.is_some());
        if !self.events.is_sorted_by_key(key) {
            self.events.sort_by_key(key);
        }
        self.events.dedup_by_key(|event| key(event));
    }

    /// Takes the first `count` of the [sorted](Self::sort_events) samples, and charges the time
    /// between them to the accounts.
    pub(super) fn advance(
        &mut self,
        count: usize,
        settings: &Settings,
        accounts: &mut Accounts,
        faulty: &mut FaultySamples,
    ) {
        if count == 0 {
            return;
        }
        self.first_backlog_at = None;
        let mut events = std::mem::take(&mut self.events);
        for (position, event) in events[..count].iter().enumerate() {
            let cursor = *self.cursor.get_or_insert(event.time);
            if event.time > cursor {
                let span = Span { start: cursor, end: event.time, settings };
                self.count(span, &events[position..], accounts);
                self.cursor = Some(event.time);
            }
            if self.take(event, accounts, faulty) && event.time < cursor {
                faulty.late += 1;
            }
        }
        events.drain(..count);
        // Free the large buffer that a backlog leaves behind.
        events.shrink_to(2 * (events.len() + count.min(64)));
        self.events = events;
    }

    /// Updates the card's readings and allocations with a sample. Returns false if the card has a
    /// newer one.
    fn take(&mut self, event: &Event, accounts: &mut Accounts, faulty: &mut FaultySamples) -> bool {
        let (position, reading) = (usize::from(event.feed), event.reading());
        if !self.feeds[position].update(reading) {
            return false;
        }
        let feed = &self.feeds[position];
        let field = match feed.input {
            Input::Share(_) => return true,
            Input::Reading(field) => usize::from(field),
            Input::Energy(_) => ENERGY,
        };
        let slot = &mut self.devices[usize::from(feed.device)].readings[field];
        // Two sources of the energy counter may report at the same moment, and both are read.
        let is_simultaneous = field == ENERGY && reading.time == slot.time;
        if reading.is_newer_than(*slot) {
            *slot = match reading.value {
                Some(_) => reading,
                None => reading_of_other_sender(&self.feeds, feed).unwrap_or(reading),
            };
        } else if !is_simultaneous {
            return false;
        }
        if let Input::Energy(source) = feed.input
            && let Some(joules) = reading.value
            && !self.energy.read(source, CounterValue { joules, time: reading.time }, accounts)
        {
            faulty.invalid += 1;
        }
        true
    }

    /// Whether the energy counter has been missing or stuck for too long at the time `start`. With
    /// no power reading to fall back on, the counter is waited for much longer.
    fn is_energy_counter_lost(
        &self,
        start: Timestamp,
        has_power: bool,
        settings: &Settings,
    ) -> bool {
        if has_power {
            let unread = start.since(self.devices[0].reading(Field::Energy).time);
            return unread > settings.max_gap || self.energy.is_stuck();
        }
        let unmoved = self.energy.last.map_or(Duration::ZERO, |last| start.since(last.time));
        unmoved > settings.expire_after
    }

    /// Charges the card's time during `span` to the accounts. `upcoming` are the samples from the
    /// end of the span on.
    fn count(&mut self, span: Span<'_>, upcoming: &[Event], accounts: &mut Accounts) {
        let (settings, range) = (span.settings, span.range());
        let elapsed = span.end.since(span.start);
        let seconds = elapsed.as_secs_f64();
        if elapsed > settings.expire_after && span.start < self.known_since - settings.expire_after
        {
            // The gap is in a backlog from before the card was known, and so long that the card had
            // left the fleet. A later gap this long is an outage, or the card would have expired.
            self.energy.add_time(self.account, seconds, range, None, accounts);
            return;
        }
        let shares = current_shares(&mut self.feeds, &self.devices, span, upcoming);
        let load = CardLoad::of(&self.devices, span);
        let watts = span.field(&self.devices[0], Field::Power);
        if self.is_energy_counter_lost(span.start, watts.is_some(), settings) {
            self.energy.fall_back_to_power(watts, accounts);
        }
        for share in &shares {
            let device_load = load.devices[share.device];
            let usage = match device_load.activity.classify(&settings.thresholds) {
                _ if share.is_unknown => Usage::Unknown,
                None => Usage::Unknown,
                Some(State::Idle | State::LooksBusy) => Usage::Idle,
                Some(State::Working) => Usage::Busy,
            };
            let held_seconds = share.ratio * seconds;
            accounts.add(share.account, usage, held_seconds, range);
            self.energy.add_time(share.account, held_seconds, range, watts, accounts);
            device_load.charge(share.account, held_seconds, span, accounts);
        }

        let free = 1.0 - shares.iter().map(|share| share.ratio).sum::<f64>();
        if free < 1e-12 {
            return;
        }
        let mut readings = self.devices.iter().flat_map(|device| device.readings);
        let is_reported =
            !shares.is_empty() || readings.any(|reading| span.value(reading).is_some());
        let is_up = is_reported && span.field(&self.devices[0], Field::Up) != Some(0.0);
        let usage = if is_up { Usage::Unallocated } else { Usage::Unknown };
        accounts.add(self.account, usage, free * seconds, range);
        self.energy.add_time(self.account, free * seconds, range, watts, accounts);

        // Activity on a device that nobody holds goes to the account with no tenant.
        let measured = if load.is_per_partition { 1..self.devices.len() } else { 0..1 };
        for device in measured {
            let held = shares.iter().filter(|share| share.device == device);
            let held: f64 = held.map(|share| share.ratio).sum();
            let unheld = (self.devices[device].size - held).min(free);
            if unheld > ROUNDING {
                load.devices[device].charge(self.account, unheld * seconds, span, accounts);
            }
        }
    }

    /// The accounts to which the card may charge usage.
    pub(super) fn accounts(&self) -> impl Iterator<Item = AccountId> {
        let holders = self.feeds.iter().filter_map(Feed::holder).map(|holder| holder.account);
        let weights = self.energy.weights.iter().map(|weight| weight.account);
        holders.chain(weights).chain([self.account])
    }

    /// Forgets the feeds and partitions that have ended. Returns whether there were any, in which
    /// case the positions of the others have changed.
    pub(super) fn prune(&mut self, settings: &Settings) -> bool {
        let Some(cursor) = self.cursor else { return false };
        // An ended feed or partition is kept for `max_gap`, to recognise samples that are resent.
        let is_recent = |reading: &Reading| {
            reading.time > Timestamp(0) && cursor.since(reading.time) <= settings.max_gap
        };
        let mut keep_feeds: SmallVec<[bool; 32]> =
            self.feeds.iter().map(|feed| is_recent(&feed.last)).collect();
        let mut keep_devices: SmallVec<[bool; 16]> =
            self.devices.iter().map(|device| device.readings.iter().any(is_recent)).collect();
        keep_devices[0] = true;
        for event in &self.events {
            keep_feeds[usize::from(event.feed)] = true;
        }
        for (feed, &is_kept) in self.feeds.iter().zip(&keep_feeds) {
            keep_devices[usize::from(feed.device)] |= is_kept;
        }
        if !keep_feeds.contains(&false) && !keep_devices.contains(&false) {
            return false;
        }

        for event in &mut self.events {
            event.feed = position_after_removal(&keep_feeds, event.feed);
        }
        retain_marked(&mut self.feeds, &keep_feeds);
        retain_marked(&mut self.devices, &keep_devices);
        for feed in &mut self.feeds {
            feed.device = position_after_removal(&keep_devices, feed.device);
        }
        true
    }
}

/// The newest value from another sender of the same reading as `ended`, if one is still reporting.
fn reading_of_other_sender(feeds: &[Feed], ended: &Feed) -> Option<Reading> {
    let others = feeds.iter().filter(|other| {
        other.duplicates(ended)
            && other.last.value.is_some()
            && !other.gaps.is_too_long(ended.last.time.since(other.last.time))
    });
    others.map(|other| other.last).max_by_key(|reading| reading.time)
}

/// Removes the items whose flag in `keep` is false.
fn retain_marked<T>(items: &mut Vec<T>, keep: &[bool]) {
    let mut keep = keep.iter();
    items.retain(|_| keep.next() == Some(&true));
}

/// The new position of the item at `position`, once the items not marked in `keep` are removed.
fn position_after_removal(keep: &[bool], position: u16) -> u16 {
    keep[..usize::from(position)].iter().filter(|&&is_kept| is_kept).count() as u16
}
