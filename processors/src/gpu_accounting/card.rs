//! One card's history. Samples wait in a buffer, and are then taken in the order of their times.
//!
//! Between two samples nothing changes: a reading or an allocation stands until its next sample or
//! its marker. If that is over `max_gap` away, it does not stand at all.

use gpupipe_gpu::catalogue::Field;
use std::time::Duration;

use gpupipe_gpu::activity::{Activity, State, is_silent};
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Labels, Timestamp};
use smallvec::SmallVec;

use super::accounts::{Accounts, Item, Name};
use super::energy::{CounterValue, Energy};
use super::settings::Settings;

/// What is read of a device. Checkpoints have them by their positions here.
pub(super) const FIELDS: [Field; 8] = [
    Field::KernelActive,
    Field::EngineActive,
    Field::SmActive,
    Field::TensorActive,
    Field::Power,
    Field::Energy,
    Field::Up,
    Field::Info,
];

/// The position of the energy counter in [`FIELDS`].
pub(super) const ENERGY: usize = 5;

/// Shares that were printed with six decimals need this much.
const ROUNDING: f64 = 1e-4;

/// The last sample of a series.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    pub time: Timestamp,
    /// `None` once it has ended.
    pub value: Option<f64>,
}

impl Reading {
    /// The time of the sample, or 0 if it has no value.
    pub(super) fn time_of_value(self) -> Timestamp {
        if self.value.is_some() { self.time } else { Timestamp(0) }
    }

    /// False if it is no news. At one time, a value counts over another series' marker.
    fn update(&mut self, new: Self) -> bool {
        let is_news = (new.time, new.value.is_some()) > (self.time, self.value.is_some());
        if is_news {
            *self = new;
        }
        is_news
    }
}

/// The card itself, which comes first, or one of its instances.
#[derive(Default)]
pub(super) struct Device {
    pub instance: String,
    /// Its share of the card.
    pub size: f64,
    /// The card's own activity says nothing about it.
    pub is_mig: bool,
    pub readings: [Reading; FIELDS.len()],
}

impl Device {
    fn reading(&self, field: Field) -> Reading {
        FIELDS
            .iter()
            .position(|&known| known == field)
            .map(|at| self.readings[at])
            .unwrap_or_default()
    }
}

pub(super) struct Holder {
    /// Of its allocation.
    pub labels: Labels,
    pub device: usize,
    pub is_unknown: bool,
    pub share: Reading,
    pub account: Name,
    pub series: Option<SeriesId>,
}

#[derive(Clone, Copy)]
pub(super) enum Input {
    /// Positions of the device, and in [`FIELDS`].
    Figure(u16, u8),
    Share(u16),
    /// The energy counter, from the series whose labels have this hash.
    Energy(u32),
}

#[derive(Clone, Copy)]
pub(super) struct Event {
    pub input: Input,
    pub reading: Reading,
}

/// A device's activity ratios in one span of time, and what they make of it.
#[derive(Clone, Copy, Default)]
struct Load {
    kernel: Option<f64>,
    sm: Option<f64>,
    tensor: Option<f64>,
    activity: Activity,
}

impl Load {
    /// The load of a whole card, from each of its instances' load and share of the card.
    fn of_instances(instances: impl Iterator<Item = (Self, f64)> + Clone) -> Self {
        let sum = |ratio: fn(Self) -> Option<f64>| {
            let weighted = instances.clone().filter_map(|(load, size)| Some(ratio(load)? * size));
            weighted.reduce(|sum, ratio| sum + ratio)
        };
        let kernel = sum(|load| load.kernel);
        let sm = sum(|load| load.sm);
        let best = sum(|load| load.activity.best().map(|(ratio, _)| ratio));
        let activity = Activity::new(kernel, best, sm.and(best), false);
        Self { kernel, sm, tensor: sum(|load| load.tensor), activity }
    }

    fn book(self, name: &Name, seconds: f64, accounts: &mut Accounts) {
        for (item, ratio) in
            [(Item::Kernel, self.kernel), (Item::Sm, self.sm), (Item::Tensor, self.tensor)]
        {
            ratio.into_iter().for_each(|ratio| accounts.add(name, item, ratio * seconds));
        }
    }
}

/// The stretch of time that ends at `end`.
#[derive(Clone, Copy)]
struct Span<'a> {
    end: Timestamp,
    settings: &'a Settings,
}

impl Span<'_> {
    fn value(self, reading: Reading) -> Option<f64> {
        reading.value.filter(|_| self.end.since(reading.time) <= self.settings.max_gap)
    }

    fn figure(self, device: &Device, field: Field) -> Option<f64> {
        self.value(device.reading(field))
    }

    fn load(self, device: &Device) -> Load {
        let [kernel, engine, sm, tensor] = [0, 1, 2, 3].map(|at| self.value(device.readings[at]));
        let activity = Activity::new(kernel, engine, sm, device.is_mig);
        let is_profiling_silent = !device.is_mig && is_silent(kernel, engine, sm);
        let tensor = if is_profiling_silent { None } else { tensor };
        Load { kernel: activity.kernel(), sm: activity.sm(), tensor, activity }
    }
}

pub(super) struct Card {
    /// The account of whatever has no tenant.
    pub account: Name,
    pub devices: Vec<Device>,
    pub holders: Vec<Holder>,
    pub energy: Energy,
    /// All time up to this has been counted.
    pub cursor: Option<Timestamp>,
    pub events: Vec<Event>,
    /// The time of its newest sample at the last settlement.
    pub horizon: Timestamp,
    /// When it last had a sample, by the clock.
    pub updated: Timestamp,
    /// Held, so that the store's limit bounds the cards too.
    pub series: Option<SeriesId>,
    /// Some samples may or may not be this card's, so its time is not counted until that is known.
    pub is_on_hold: bool,
}

impl Card {
    pub(super) fn new(now: Timestamp) -> Self {
        Self {
            account: Name::default(),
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

    /// Takes the samples up to `limit`. Returns how many were too late for their time, and how
    /// many were not believed.
    pub(super) fn advance(
        &mut self,
        limit: Timestamp,
        settings: &Settings,
        accounts: &mut Accounts,
    ) -> (u64, u64) {
        let mut events = std::mem::take(&mut self.events);
        events.sort_by_key(|event| event.reading.time);
        let due = events.partition_point(|event| event.reading.time <= limit);
        let (mut late, mut invalid) = (0, 0);
        for Event { input, reading } in events.drain(..due) {
            let cursor = *self.cursor.get_or_insert(reading.time);
            if reading.time > cursor {
                self.count(cursor, Span { end: reading.time, settings }, accounts);
                self.cursor = Some(reading.time);
            }
            let slot = match input {
                Input::Figure(device, at) => {
                    &mut self.devices[usize::from(device)].readings[usize::from(at)]
                }
                Input::Share(holder) => &mut self.holders[usize::from(holder)].share,
                Input::Energy(_) => &mut self.devices[0].readings[ENERGY],
            };
            if slot.update(reading) {
                late += u64::from(reading.time < cursor);
                if let (Input::Energy(source), Some(joules)) = (input, reading.value) {
                    let value = CounterValue { joules, time: reading.time };
                    invalid += u64::from(!self.energy.read(source, value, accounts));
                }
            }
        }
        // A backlog's buffer is not kept.
        events.shrink_to(2 * (events.len() + due).min(64));
        self.events = events;
        (late, invalid)
    }

    /// The holders that stand, with their shares. An agent that was down during a handover sends no
    /// marker, so a holder whose place a newer one has taken has ended.
    fn shares(&mut self, span: Span<'_>) -> SmallVec<[(usize, f64); 8]> {
        let live = self.holders.iter().enumerate();
        let live = live.filter_map(|(at, holder)| Some((at, span.value(holder.share)?)));
        let mut shares: SmallVec<[_; 8]> = live.filter(|&(_, share)| share > 0.0).collect();
        shares.sort_by_key(|&(at, _)| std::cmp::Reverse(self.holders[at].share.time));
        let mut taken: SmallVec<[(f64, Timestamp); 8]> =
            self.devices.iter().map(|_| Default::default()).collect();
        let (mut total, mut newest) = (0.0, Timestamp(0));
        shares.retain(|&mut (at, share)| {
            let Holder { device, share: Reading { time, value }, .. } = &mut self.holders[at];
            let (used, device_newest) = &mut taken[*device];
            let size = Some(self.devices[*device].size).filter(|&size| size > 0.0).unwrap_or(1.0);
            if *time < *device_newest && *used + share > size + ROUNDING
                || *time < newest && total + share > 1.0 + ROUNDING
            {
                *value = None;
                return false;
            }
            (*used, *device_newest) = (*used + share, (*time).max(*device_newest));
            (total, newest) = (total + share, newest.max(*time));
            true
        });
        shares.iter_mut().for_each(|(_, share)| *share /= f64::max(total, 1.0));
        shares
    }

    /// Each device's activity, and whether the instances' own make up the card's.
    fn loads(&self, span: Span<'_>) -> (SmallVec<[Load; 8]>, bool) {
        let mut all: SmallVec<[_; 8]> =
            self.devices.iter().map(|device| span.load(device)).collect();
        let is_split = all[1..].iter().any(|load| load.activity.best().is_some());
        if is_split {
            let instances = all.iter().zip(&self.devices).skip(1);
            all[0] = Load::of_instances(instances.map(|(&load, device)| (load, device.size)));
        }
        for at in (1..all.len()).filter(|&at| !is_split && !self.devices[at].is_mig) {
            all[at] = all[0];
        }
        (all, is_split)
    }

    /// Counts the time from `start` to the end of `span`.
    fn count(&mut self, start: Timestamp, span: Span<'_>, accounts: &mut Accounts) {
        let (elapsed, settings) = (span.end.since(start), span.settings);
        let seconds = elapsed.as_secs_f64();
        if elapsed > settings.expire_after {
            // It had left the fleet, as a rented node does.
            return self.energy.add_time(&self.account, seconds, None, accounts);
        }
        let shares = self.shares(span);
        let (loads, is_split) = self.loads(span);
        let card = &self.devices[0];
        let watts = span.figure(card, Field::Power);
        // Without power to go by, the counter is waited for much longer.
        let unread = start.since(card.reading(Field::Energy).time);
        let unmoved = self.energy.last.map_or(Duration::ZERO, |last| start.since(last.time));
        let is_counter_lost = match watts {
            Some(_) => unread > settings.max_gap || self.energy.is_stuck(),
            None => unmoved > settings.expire_after,
        };
        if is_counter_lost {
            self.energy.fall_back_to_power(watts, accounts);
        }
        let mut book = |name: &Name, item, share: f64, accounts: &mut Accounts| {
            accounts.add(name, item, share * seconds);
            self.energy.add_time(name, share * seconds, watts, accounts);
        };
        for &(at, share) in &shares {
            let Holder { account, device, is_unknown, .. } = &self.holders[at];
            let item = match loads[*device].activity.classify(&settings.thresholds) {
                _ if *is_unknown => Item::Unknown,
                None => Item::Unknown,
                Some(State::Idle | State::LooksBusy) => Item::Idle,
                Some(State::Working) => Item::Busy,
            };
            book(account, item, share, accounts);
            loads[*device].book(account, share * seconds, accounts);
        }

        let free = 1.0 - shares.iter().map(|(_, share)| share).sum::<f64>();
        if free < 1e-12 {
            return;
        }
        let mut readings = self.devices.iter().flat_map(|device| device.readings);
        let is_heard = !shares.is_empty() || readings.any(|reading| span.value(reading).is_some());
        let is_there = is_heard && span.figure(card, Field::Up) != Some(0.0);
        book(
            &self.account,
            if is_there { Item::Unallocated } else { Item::Unknown },
            free,
            accounts,
        );
        let held = |device| -> f64 {
            shares
                .iter()
                .filter(|&&(at, _)| self.holders[at].device == device)
                .map(|own| own.1)
                .sum()
        };
        for (at, device) in self.devices.iter().enumerate().filter(|&(at, _)| (at > 0) == is_split)
        {
            let unheld = (device.size - held(at)).min(free);
            if unheld > ROUNDING {
                loads[at].book(&self.account, unheld * seconds, accounts);
            }
        }
    }

    /// Forgets the holders and instances that have ended. False if there were none.
    pub(super) fn prune(&mut self, settings: &Settings) -> bool {
        let Some(cursor) = self.cursor else { return false };
        // An ended one stays a while, so that its samples are known if they are sent again.
        let is_recent = |reading: &Reading| {
            reading.time > Timestamp(0) && cursor.since(reading.time) <= settings.max_gap
        };
        let mut holders: SmallVec<[bool; 16]> =
            self.holders.iter().map(|holder| is_recent(&holder.share)).collect();
        let mut devices: SmallVec<[bool; 16]> =
            self.devices.iter().map(|device| device.readings.iter().any(is_recent)).collect();
        devices[0] = true;
        for event in &self.events {
            match event.input {
                Input::Figure(device, _) => devices[usize::from(device)] = true,
                Input::Share(holder) => holders[usize::from(holder)] = true,
                Input::Energy(_) => {}
            }
        }
        self.holders
            .iter()
            .zip(&holders)
            .for_each(|(holder, &stays)| devices[holder.device] |= stays);
        if holders.iter().chain(&devices).all(|&stays| stays) {
            return false;
        }
        let moved = |stays: &[bool], at: usize| stays[..at].iter().filter(|&&stays| stays).count();
        for event in &mut self.events {
            match &mut event.input {
                Input::Figure(device, _) => *device = moved(&devices, usize::from(*device)) as u16,
                Input::Share(holder) => *holder = moved(&holders, usize::from(*holder)) as u16,
                Input::Energy(_) => {}
            }
        }
        let mut stays = holders.iter().chain(&devices);
        self.holders.retain(|_| stays.next() == Some(&true));
        self.devices.retain(|_| stays.next() == Some(&true));
        self.holders.iter_mut().for_each(|holder| holder.device = moved(&devices, holder.device));
        true
    }
}
