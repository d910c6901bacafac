//! Reads a checkpoint of version 1, which is protobuf.

use gpupipe_model::Timestamp;
use prost::Message;

use super::accounts::Accounts;
use super::card;
use super::device::{self, ENERGY, FIELDS};
use super::energy::{self, CounterValue, UNKNOWN_SOURCE};
use super::feed::{Event, Feed, Input};
use super::labels::kept_labels;
use super::progress::AccountId;
use super::settings::Settings;
use super::state::State;
use super::total::{TimeRange, Total};
use crate::series_text::unflatten;

#[derive(Message)]
struct Checkpoint {
    #[prost(message, repeated, tag = 1)]
    accounts: Vec<Account>,
    #[prost(message, repeated, tag = 2)]
    cards: Vec<Card>,
}

#[derive(Message)]
struct Account {
    /// The account's labels. Like all labels in the checkpoint, they are stored as a flat list in
    /// which keys and values alternate.
    #[prost(string, repeated, tag = 1)]
    labels: Vec<String>,
    /// The account's counters. Each entry's time is the counter's start time.
    #[prost(message, repeated, tag = 2)]
    counters: Vec<Entry>,
}

/// One element of a fixed-size array: its position, a time and a value.
#[derive(Message)]
struct Entry {
    #[prost(uint32, tag = 1)]
    position: u32,
    #[prost(fixed64, tag = 2)]
    time: u64,
    #[prost(double, optional, tag = 3)]
    value: Option<f64>,
}

#[derive(Message)]
struct Card {
    /// The card's id in the table of cards.
    #[prost(string, tag = 1)]
    id: String,
    /// The card has no UUID, so its id is made from its location.
    #[prost(bool, tag = 14)]
    has_no_uuid: bool,
    #[prost(string, repeated, tag = 2)]
    account: Vec<String>,
    #[prost(fixed64, optional, tag = 3)]
    cursor: Option<u64>,
    #[prost(message, repeated, tag = 4)]
    devices: Vec<Device>,
    #[prost(message, repeated, tag = 5)]
    holders: Vec<Holder>,
    #[prost(double, optional, tag = 6)]
    joules: Option<f64>,
    #[prost(fixed64, tag = 7)]
    joules_time: u64,
    #[prost(double, optional, tag = 8)]
    joules_before_jump: Option<f64>,
    #[prost(fixed64, tag = 13)]
    jump_time: u64,
    #[prost(message, repeated, tag = 9)]
    weights: Vec<Weight>,
    #[prost(bool, tag = 10)]
    weights_are_spent: bool,
    /// The samples that the card has not counted yet, in two lists. For a holder's share, the
    /// entry's position is the holder's index. For a reading, it is the device's index × 256 + the
    /// field's index.
    #[prost(message, repeated, tag = 11)]
    waiting_shares: Vec<Entry>,
    #[prost(message, repeated, tag = 12)]
    waiting_readings: Vec<Entry>,
}

#[derive(Message)]
struct Device {
    #[prost(string, tag = 1)]
    instance: String,
    #[prost(double, tag = 2)]
    size: f64,
    #[prost(bool, tag = 3)]
    is_mig: bool,
    #[prost(message, repeated, tag = 4)]
    readings: Vec<Entry>,
}

#[derive(Message)]
struct Holder {
    #[prost(string, repeated, tag = 1)]
    labels: Vec<String>,
    /// The holder's last share. The entry's position is that of the held device.
    #[prost(message, required, tag = 2)]
    share: Entry,
}

#[derive(Message)]
struct Weight {
    #[prost(string, repeated, tag = 1)]
    account: Vec<String>,
    #[prost(double, tag = 2)]
    seconds: f64,
    #[prost(double, tag = 3)]
    metered_seconds: f64,
    #[prost(double, tag = 4)]
    metered_joules: f64,
}

impl Entry {
    fn reading(&self) -> device::Reading {
        device::Reading { time: Timestamp(self.time), value: self.value }
    }
}

impl Device {
    fn import(&self) -> Option<device::Device> {
        let Self { instance, size, is_mig, .. } = self;
        let mut readings = [device::Reading::default(); FIELDS.len()];
        for entry in &self.readings {
            *readings.get_mut(entry.position as usize)? = entry.reading();
        }
        Some(device::Device { instance: instance.clone(), size: *size, is_mig: *is_mig, readings })
    }
}

impl Card {
    /// Rebuilds the card. Its accounts follow the current config.
    fn import(
        &self,
        settings: &Settings,
        accounts: &mut Accounts,
        now: Timestamp,
    ) -> Option<card::Card> {
        let account = accounts.of_card(kept_labels(&unflatten(&self.account), settings));
        let cursor = self.cursor.map(Timestamp);
        let mut card = card::Card::new(account, cursor.unwrap_or(now), now);
        card.cursor = cursor;
        card.devices = self.devices.iter().map(Device::import).collect::<Option<_>>()?;
        card.devices.first()?;
        for Holder { labels, share } in &self.holders {
            let holder = card.holder(unflatten(labels), settings, accounts);
            let feed = add_feed(&mut card, share.position, Input::Share(Box::new(holder)))?;
            card.feeds[usize::from(feed)].last = share.reading();
        }
        for entry in &self.waiting_shares {
            self.holders.get(entry.position as usize)?;
            card.events.push(Event::new(entry.position as u16, entry.reading(), now, false));
        }
        let mut readings: Vec<_> = self.waiting_readings.iter().collect();
        readings.sort_by_key(|entry| entry.position);
        for entries in readings.chunk_by(|a, b| a.position == b.position) {
            let (device, field) = (entries[0].position >> 8, entries[0].position as u8);
            FIELDS.get(usize::from(field))?;
            let is_energy = usize::from(field) == ENERGY;
            let input =
                if is_energy { Input::Energy(UNKNOWN_SOURCE) } else { Input::Reading(field) };
            let feed = add_feed(&mut card, device, input)?;
            for entry in entries {
                card.events.push(Event::new(feed, entry.reading(), now, false));
            }
        }
        self.import_energy(&mut card.energy, account, accounts);
        Some(card)
    }

    fn import_energy(&self, energy: &mut energy::Energy, card: AccountId, accounts: &mut Accounts) {
        let value = |joules, time| CounterValue { joules, time: Timestamp(time) };
        energy.last = self.joules.map(|joules| value(joules, self.joules_time));
        energy.before_jump = self.joules_before_jump.map(|joules| value(joules, self.jump_time));
        energy.is_spent = self.weights_are_spent;
        let end = Timestamp(self.cursor.unwrap_or_default());
        for weight in &self.weights {
            energy.weights.push(energy::Weight {
                account: accounts.of_holder(unflatten(&weight.account), card),
                range: TimeRange { start: Timestamp(self.joules_time).min(end), end },
                seconds: weight.seconds,
                metered_seconds: weight.metered_seconds,
                metered_joules: weight.metered_joules,
            });
        }
    }
}

/// Adds a feed with no series, and returns its position. `None` if the card has no such device.
fn add_feed(card: &mut card::Card, device: u32, input: Input) -> Option<u16> {
    card.devices.get(device as usize)?;
    let position = u16::try_from(card.feeds.len()).ok()?;
    card.feeds.push(Feed::new(u16::try_from(device).ok()?, input));
    Some(position)
}

/// Reads the accounts and the cards. `None` if the bytes are not an accounting checkpoint.
pub(super) fn import(bytes: &[u8], settings: &Settings, now: Timestamp) -> Option<State> {
    let Checkpoint { accounts, cards } = Checkpoint::decode(bytes).ok()?;
    let mut state = State::default();
    for Account { labels, counters } in accounts {
        let labels = unflatten(&labels);
        let card_labels = kept_labels(&labels, settings);
        let card = state.accounts.of_card(card_labels);
        let account = state.accounts.of_holder(labels, card);
        for Entry { position, time, value } in counters {
            // The checkpoint's writer dated its points by its clock, so none of them is after `now`.
            let total = Total::resume(value?, Timestamp(time), now);
            state.accounts.import(account, position as usize, total, now)?;
        }
    }
    for stored in cards {
        let card = stored.import(settings, &mut state.accounts, now)?;
        state.waiting += card.events.len();
        state.cards.restore(&stored.id, !stored.has_no_uuid, card);
    }
    Some(state)
}
