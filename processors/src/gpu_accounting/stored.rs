//! The checkpoint, as protobuf. Fields may be added, and never changed or renumbered.

use std::sync::Arc;

use gpupipe_gpu::cards::CardTable;
use gpupipe_model::{Labels, Timestamp};
use prost::Message;

use super::accounts::{self, AccountLabels, Accounts};
use super::card::{self, Event, Input};
use super::device::{self, ENERGY};
use super::energy::{self, CounterValue};
use super::settings::Settings;
use crate::series_text::{flatten, unflatten};

#[derive(Message)]
pub(super) struct State {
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

fn name(flat: &[String]) -> AccountLabels {
    Arc::new(unflatten(flat))
}

impl Entry {
    fn of(position: usize, device::Reading { time, value }: device::Reading) -> Self {
        Self { position: position as u32, time: time.0, value }
    }

    fn reading(&self) -> device::Reading {
        device::Reading { time: Timestamp(self.time), value: self.value }
    }
}

impl Card {
    fn of(id: &str, has_uuid: bool, card: &card::Card) -> Self {
        let device = |device: &device::Device| {
            let readings = device
                .readings
                .iter()
                .enumerate()
                .filter(|(_, reading)| reading.time > Timestamp(0));
            let readings = readings.map(|(at, &reading)| Entry::of(at, reading)).collect();
            Device {
                instance: device.instance.clone(),
                size: device.size,
                is_mig: device.is_mig,
                readings,
            }
        };
        let holder = |holder: &card::Holder| Holder {
            labels: flatten(&holder.labels),
            share: Entry::of(holder.device, holder.share),
        };
        let weight = |weight: &energy::Weight| Weight {
            account: flatten(&weight.account),
            seconds: weight.seconds,
            metered_seconds: weight.metered_seconds,
            metered_joules: weight.metered_joules,
        };
        let (mut waiting_shares, mut waiting_readings) = (Vec::new(), Vec::new());
        for &Event { input, reading } in &card.events {
            match input {
                Input::Share(holder) => waiting_shares.push(Entry::of(holder.into(), reading)),
                Input::Energy(_) => waiting_readings.push(Entry::of(ENERGY, reading)),
                Input::Reading(device, at) => waiting_readings
                    .push(Entry::of(usize::from(device) << 8 | usize::from(at), reading)),
            }
        }
        Self {
            waiting_shares,
            waiting_readings,
            id: id.into(),
            has_no_uuid: !has_uuid,
            account: flatten(&card.account),
            cursor: card.cursor.map(|cursor| cursor.0),
            devices: card.devices.iter().map(device).collect(),
            holders: card.holders.iter().map(holder).collect(),
            joules: card.energy.last.map(|last| last.joules),
            joules_time: card.energy.last.unwrap_or_default().time.0,
            joules_before_jump: card.energy.before_jump.map(|before| before.joules),
            jump_time: card.energy.before_jump.unwrap_or_default().time.0,
            weights: card.energy.weights.iter().map(weight).collect(),
            weights_are_spent: card.energy.is_spent,
        }
    }

    /// Rebuilds the card. Its holders' accounts follow the current config.
    fn restore(&self, settings: &Settings, now: Timestamp) -> Option<card::Card> {
        let mut card = card::Card::new(now);
        let kept = unflatten(&self.account);
        let kept = settings.by.iter().filter_map(|key| Some((&**key, kept.get(key)?)));
        (card.account, card.cursor) =
            (Arc::new(Labels::from_pairs(kept)), self.cursor.map(Timestamp));
        card.devices.clear();
        for Device { instance, size, is_mig, readings } in &self.devices {
            let mut device = device::Device {
                instance: instance.clone(),
                size: *size,
                is_mig: *is_mig,
                ..Default::default()
            };
            for entry in readings {
                *device.readings.get_mut(entry.position as usize)? = entry.reading();
            }
            card.devices.push(device);
        }
        card.devices.first()?;
        for Holder { labels: flat, share } in &self.holders {
            let device = Some(share.position as usize).filter(|&at| at < card.devices.len())?;
            let holder = card.holder(unflatten(flat), device, settings);
            card.holders.push(card::Holder { share: share.reading(), ..holder });
        }
        for entry in &self.waiting_shares {
            let holder = u16::try_from(entry.position)
                .ok()
                .filter(|&at| usize::from(at) < card.holders.len())?;
            card.events.push(Event { input: Input::Share(holder), reading: entry.reading() });
        }
        for entry in &self.waiting_readings {
            let (device, at) = (u16::try_from(entry.position >> 8).ok()?, entry.position as u8);
            card.devices.get(usize::from(device))?.readings.get(usize::from(at))?;
            let is_energy = entry.position as usize == ENERGY;
            let input = if is_energy {
                Input::Energy(energy::UNKNOWN_SOURCE)
            } else {
                Input::Reading(device, at)
            };
            card.events.push(Event { input, reading: entry.reading() });
        }
        let value = |joules, time| CounterValue { joules, time: Timestamp(time) };
        let weight = |weight: &Weight| energy::Weight {
            account: name(&weight.account),
            seconds: weight.seconds,
            metered_seconds: weight.metered_seconds,
            metered_joules: weight.metered_joules,
        };
        card.energy.last = self.joules.map(|joules| value(joules, self.joules_time));
        card.energy.before_jump =
            self.joules_before_jump.map(|joules| value(joules, self.jump_time));
        card.energy.weights = self.weights.iter().map(weight).collect();
        card.energy.is_spent = self.weights_are_spent;
        Some(card)
    }
}

impl Account {
    fn of((name, account): (&AccountLabels, &accounts::Account)) -> Self {
        let entry = |(position, counter): (usize, &Option<accounts::Total>)| {
            let accounts::Total { value, start, .. } = (*counter)?;
            Some(Entry { position: position as u32, time: start.0, value: Some(value) })
        };
        Self {
            labels: flatten(name),
            counters: account.counters.iter().enumerate().filter_map(entry).collect(),
        }
    }

    fn restore(&self, now: Timestamp) -> Option<(AccountLabels, accounts::Account)> {
        let mut account = accounts::Account { updated: now, ..Default::default() };
        for Entry { position, time, value } in &self.counters {
            let (value, start) = ((*value)?, Timestamp(*time));
            let counter = accounts::Total { value, start, is_restored: true, ..Default::default() };
            *account.counters.get_mut(*position as usize)? = Some(counter);
        }
        Some((name(&self.labels), account))
    }
}

pub(super) fn encode(accounts: &Accounts, cards: &CardTable<card::Card>) -> Vec<u8> {
    // Each account and card is encoded separately, so that the whole state is never copied in
    // memory. Protobuf reads messages that follow one another as one merged message.
    let mut bytes = Vec::new();
    for account in accounts.all.iter().map(Account::of) {
        bytes.extend(State { accounts: vec![account], cards: Vec::new() }.encode_to_vec());
    }
    for card in cards.iter().map(|(id, has_uuid, card)| Card::of(id, has_uuid, card)) {
        bytes.extend(State { accounts: Vec::new(), cards: vec![card] }.encode_to_vec());
    }
    bytes
}

/// Decodes the accounts and the cards. `None` if the bytes are not an accounting checkpoint.
pub(super) fn decode(
    bytes: &[u8],
    settings: &Settings,
    now: Timestamp,
) -> Option<(Accounts, CardTable<card::Card>)> {
    let State { accounts, cards } = State::decode(bytes).ok()?;
    let all = accounts.iter().map(|account| account.restore(now)).collect::<Option<_>>()?;
    let restored = Accounts { all, now, published: now, is_withholding: false };
    let mut table = CardTable::default();
    for card in cards {
        table.restore(&card.id, !card.has_no_uuid, card.restore(settings, now)?);
    }
    Some((restored, table))
}
