//! One card's history. Samples wait in a buffer, and are then taken in the order of their times.
//!
//! A reading or an allocation keeps its value until its next sample or its stale marker. Time that
//! ends more than `max_gap` after the sample is counted as if there had been no value.

use std::time::Duration;

use gpupipe_gpu::activity::State;
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Labels, Timestamp};
use smallvec::{SmallVec, smallvec};

use super::accounts::{AccountLabels, Accounts, Usage};
use super::device::{Device, ENERGY, Reading, Span};
use super::energy::{CounterValue, Energy};
use super::load::CardLoad;
use super::settings::Settings;

/// The tolerance when shares are added up. Shares that were printed with six decimals need it.
const ROUNDING: f64 = 1e-4;

/// A pod or job that holds a share of a card.
pub(super) struct Holder {
    /// The labels of the holder's allocation series.
    pub labels: Labels,
    /// The position of the held device among the card's devices.
    pub device: usize,
    /// True for an allocation that names no pod or job, and only says that the device's holder is
    /// not known.
    pub is_unknown: bool,
    pub share: Reading,
    pub account: AccountLabels,
    pub series: Option<SeriesId>,
}

/// Which part of a card's state a sample updates.
#[derive(Clone, Copy)]
pub(super) enum Input {
    /// A device's reading: the device's position, and the field's position in
    /// [`FIELDS`](super::device::FIELDS).
    Reading(u16, u8),
    /// The share of the holder at this position.
    Share(u16),
    /// A reading of the card's energy counter. The number is a hash of the labels of the series
    /// that gave the reading.
    Energy(u32),
}

/// A sample that waits in its card's buffer.
#[derive(Clone, Copy)]
pub(super) struct Event {
    pub input: Input,
    pub reading: Reading,
}

/// How many of the samples that a card took from its buffer had a fault.
#[derive(Default)]
pub(super) struct FaultySamples {
    /// Samples that came after their time had already been counted.
    pub late: u64,
    /// Readings of the energy counter that were implausible.
    pub invalid: u64,
}

/// A current holder's share of a card.
#[derive(Clone, Copy)]
struct Share {
    /// The holder's position among the card's holders.
    holder: usize,
    ratio: f64,
}

/// How much of a card or a device has been given to holders so far.
#[derive(Clone, Copy, Default)]
struct Occupancy {
    used: f64,
    /// The time of the newest allocation among those that have been added up so far.
    newest: Timestamp,
}

impl Occupancy {
    /// Whether a holder's share, reported at `time`, no longer fits in a card or device of this
    /// `size` because newer allocations have filled it.
    fn displaces(self, ratio: f64, time: Timestamp, size: f64) -> bool {
        time < self.newest && self.used + ratio > size + ROUNDING
    }

    fn add(&mut self, ratio: f64, time: Timestamp) {
        self.used += ratio;
        self.newest = self.newest.max(time);
    }
}

/// What accounting knows about one physical card.
pub(super) struct Card {
    /// The account for the card's time and energy that belong to no tenant.
    pub account: AccountLabels,
    /// The whole card first, and then its partitions.
    pub devices: Vec<Device>,
    pub holders: Vec<Holder>,
    pub energy: Energy,
    /// The time up to which the card has been counted.
    pub cursor: Option<Timestamp>,
    /// The samples that have not been counted yet.
    pub events: Vec<Event>,
    /// The time of the newest sample that the card had when usage was last added up.
    pub horizon: Timestamp,
    /// When the card last had a sample, by the clock.
    pub updated: Timestamp,
    /// One of the card's series, which is kept in the store so that the store's limit also bounds
    /// the number of cards.
    pub series: Option<SeriesId>,
    /// Some waiting samples may belong to this card or to another with the same UUID. The card's
    /// time is not counted until that is known.
    pub is_on_hold: bool,
}

impl Card {
    pub(super) fn new(now: Timestamp) -> Self {
        Self {
            account: AccountLabels::default(),
            devices: vec![Device { size: 1.0, ..Device::default() }],
            holders: Vec::new(),
            energy: Energy::default(),
            cursor: None,
            events: Vec::new(),
            horizon: Timestamp(0),
            updated: now,
            series: None,
            is_on_hold: false,
        }
    }

    /// Takes the buffered samples up to the time `limit`, in order, and charges the time between
    /// them to the accounts.
    pub(super) fn advance(
        &mut self,
        limit: Timestamp,
        settings: &Settings,
        accounts: &mut Accounts,
    ) -> FaultySamples {
        let mut events = std::mem::take(&mut self.events);
        events.sort_by_key(|event| event.reading.time);
        let due = events.partition_point(|event| event.reading.time <= limit);
        let mut faulty = FaultySamples::default();
        for Event { input, reading } in events.drain(..due) {
            let cursor = *self.cursor.get_or_insert(reading.time);
            if reading.time > cursor {
                self.count(cursor, Span { end: reading.time, settings }, accounts);
                self.cursor = Some(reading.time);
            }
            let slot = match input {
                Input::Reading(device, at) => {
                    &mut self.devices[usize::from(device)].readings[usize::from(at)]
                }
                Input::Share(holder) => &mut self.holders[usize::from(holder)].share,
                Input::Energy(_) => &mut self.devices[0].readings[ENERGY],
            };
            // Two sources of the energy counter may report at the same moment, and both are read.
            let is_simultaneous = matches!(input, Input::Energy(_)) && reading.time == slot.time;
            if !slot.update(reading) && !is_simultaneous {
                continue;
            }
            if reading.time < cursor {
                faulty.late += 1;
            }
            if let Input::Energy(source) = input
                && let Some(joules) = reading.value
                && !self.energy.read(source, CounterValue { joules, time: reading.time }, accounts)
            {
                faulty.invalid += 1;
            }
        }
        // Free the large buffer that a backlog leaves behind.
        events.shrink_to(2 * (events.len() + due).min(64));
        self.events = events;
        faulty
    }

    /// The shares of the card's current holders, which add up to at most 1. An agent that was down
    /// when a device changed hands sends no stale marker, so a holder also ends when a newer holder
    /// has taken its place.
    fn shares(&mut self, span: Span<'_>) -> SmallVec<[Share; 8]> {
        let mut shares = SmallVec::<[Share; 8]>::new();
        for (position, holder) in self.holders.iter().enumerate() {
            if let Some(ratio) = span.value(holder.share)
                && ratio > 0.0
            {
                shares.push(Share { holder: position, ratio });
            }
        }
        shares.sort_by_key(|share| std::cmp::Reverse(self.holders[share.holder].share.time));

        let mut card = Occupancy::default();
        let mut devices: SmallVec<[_; 8]> = smallvec![Occupancy::default(); self.devices.len()];
        shares.retain(|share| {
            let holder = &mut self.holders[share.holder];
            let time = holder.share.time;
            let device = &mut devices[holder.device];
            let size = self.devices[holder.device].size;
            let size = if size > 0.0 { size } else { 1.0 };
            if device.displaces(share.ratio, time, size) || card.displaces(share.ratio, time, 1.0) {
                holder.share.value = None;
                return false;
            }
            device.add(share.ratio, time);
            card.add(share.ratio, time);
            true
        });
        for share in &mut shares {
            share.ratio /= card.used.max(1.0);
        }
        shares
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

    /// Charges the card's time from `start` to the end of `span` to the accounts.
    fn count(&mut self, start: Timestamp, span: Span<'_>, accounts: &mut Accounts) {
        let settings = span.settings;
        let elapsed = span.end.since(start);
        let seconds = elapsed.as_secs_f64();
        if elapsed > settings.expire_after {
            // The card was silent for so long that it had left the fleet, as a rented node may. The
            // gap is therefore not counted as card time.
            self.energy.add_time(&self.account, seconds, None, accounts);
            return;
        }
        let shares = self.shares(span);
        let load = CardLoad::of(&self.devices, span);
        let watts = span.field(&self.devices[0], Field::Power);
        if self.is_energy_counter_lost(start, watts.is_some(), settings) {
            self.energy.fall_back_to_power(watts, accounts);
        }
        for share in &shares {
            let Holder { account, device, is_unknown, .. } = &self.holders[share.holder];
            let device_load = load.devices[*device];
            let usage = match device_load.activity.classify(&settings.thresholds) {
                _ if *is_unknown => Usage::Unknown,
                None => Usage::Unknown,
                Some(State::Idle | State::LooksBusy) => Usage::Idle,
                Some(State::Working) => Usage::Busy,
            };
            let held_seconds = share.ratio * seconds;
            accounts.add(account, usage, held_seconds);
            self.energy.add_time(account, held_seconds, watts, accounts);
            device_load.charge(account, held_seconds, accounts);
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
        accounts.add(&self.account, usage, free * seconds);
        self.energy.add_time(&self.account, free * seconds, watts, accounts);

        // Activity on a device that nobody holds goes to the account with no tenant.
        let measured = if load.is_per_partition { 1..self.devices.len() } else { 0..1 };
        for device in measured {
            let held = shares.iter().filter(|share| self.holders[share.holder].device == device);
            let held: f64 = held.map(|share| share.ratio).sum();
            let unheld = (self.devices[device].size - held).min(free);
            if unheld > ROUNDING {
                load.devices[device].charge(&self.account, unheld * seconds, accounts);
            }
        }
    }

    /// Forgets the holders and partitions that have ended. Returns whether there were any, in which
    /// case the positions of the others have changed.
    pub(super) fn prune(&mut self, settings: &Settings) -> bool {
        let Some(cursor) = self.cursor else { return false };
        // An ended holder or partition is kept for `max_gap`, to recognise samples that are resent.
        let is_recent = |reading: &Reading| {
            reading.time > Timestamp(0) && cursor.since(reading.time) <= settings.max_gap
        };
        let mut keep_holders: SmallVec<[bool; 16]> =
            self.holders.iter().map(|holder| is_recent(&holder.share)).collect();
        let mut keep_devices: SmallVec<[bool; 16]> =
            self.devices.iter().map(|device| device.readings.iter().any(is_recent)).collect();
        keep_devices[0] = true;
        for event in &self.events {
            match event.input {
                Input::Reading(device, _) => keep_devices[usize::from(device)] = true,
                Input::Share(holder) => keep_holders[usize::from(holder)] = true,
                Input::Energy(_) => {}
            }
        }
        for (holder, &is_kept) in self.holders.iter().zip(&keep_holders) {
            keep_devices[holder.device] |= is_kept;
        }
        if !keep_holders.contains(&false) && !keep_devices.contains(&false) {
            return false;
        }

        for event in &mut self.events {
            match &mut event.input {
                Input::Reading(device, _) => {
                    *device = position_after_removal(&keep_devices, usize::from(*device)) as u16;
                }
                Input::Share(holder) => {
                    *holder = position_after_removal(&keep_holders, usize::from(*holder)) as u16;
                }
                Input::Energy(_) => {}
            }
        }
        retain_marked(&mut self.holders, &keep_holders);
        retain_marked(&mut self.devices, &keep_devices);
        for holder in &mut self.holders {
            holder.device = position_after_removal(&keep_devices, holder.device);
        }
        true
    }
}

/// Removes the items whose flag in `keep` is false.
fn retain_marked<T>(items: &mut Vec<T>, keep: &[bool]) {
    let mut keep = keep.iter();
    items.retain(|_| keep.next() == Some(&true));
}

/// The new position of the item at `position`, once the items not marked in `keep` are removed.
fn position_after_removal(keep: &[bool], position: usize) -> usize {
    keep[..position].iter().filter(|&&is_kept| is_kept).count()
}
