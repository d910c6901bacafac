//! One card's history. Samples wait in a buffer, and are then taken in the order of their times.
//!
//! Between two samples nothing changes: a reading or an allocation stands until its next sample or
//! its marker. If that is over `max_gap` away, it does not stand at all.

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::signals::is_silent;
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Labels, Timestamp};
use smallvec::SmallVec;

use super::accounts::{Accounts, Item, Name};
use super::config::Settings;
use super::energy::Energy;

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
}

#[derive(Clone, Copy)]
pub(super) struct Event {
    pub input: Input,
    pub reading: Reading,
}

#[derive(Clone, Copy, Default)]
struct Activity {
    kernel: Option<f64>,
    sm: Option<f64>,
    tensor: Option<f64>,
    best: Option<f64>,
}

impl Activity {
    fn add(self, other: Self, weight: f64) -> Self {
        let sum = |own: Option<f64>, other: Option<f64>| {
            other.map(|other| own.unwrap_or_default() + other * weight).or(own)
        };
        Self {
            kernel: sum(self.kernel, other.kernel),
            sm: sum(self.sm, other.sm),
            tensor: sum(self.tensor, other.tensor),
            best: sum(self.best, other.best),
        }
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

    fn activity(self, device: &Device) -> Activity {
        let [kernel, engine, sm, tensor] = [0, 1, 2, 3].map(|at| self.value(device.readings[at]));
        let kernel = kernel.filter(|_| !device.is_mig);
        if is_silent(kernel, engine, sm) {
            return Activity { kernel, best: kernel, ..Activity::default() };
        }
        Activity { kernel: kernel.or(engine), sm, tensor, best: sm.or(engine).or(kernel) }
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
    /// Changes when positions do, which outdates its routes.
    pub serial: u32,
}

impl Card {
    pub(super) fn new(serial: u32, now: Timestamp) -> Self {
        let (account, holders, energy, cursor, events, horizon, series) = Default::default();
        let devices = vec![Device { size: 1.0, ..Device::default() }];
        Self {
            account,
            devices,
            holders,
            energy,
            cursor,
            events,
            horizon,
            updated: now,
            series,
            serial,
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
            };
            if slot.update(reading) {
                late += u64::from(reading.time < cursor);
                if let (Input::Figure(0, at), Some(joules)) = (input, reading.value)
                    && FIELDS[usize::from(at)] == Field::Energy
                {
                    invalid += u64::from(!self.energy.read(joules, reading.time, accounts));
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
    fn activities(&self, span: Span<'_>) -> (SmallVec<[Activity; 8]>, bool) {
        let mut all: SmallVec<[_; 8]> =
            self.devices.iter().map(|device| span.activity(device)).collect();
        let is_split = all[1..].iter().any(|activity| activity.best.is_some());
        if is_split {
            let instances = all.iter().zip(&self.devices).skip(1);
            all[0] = instances
                .fold(Activity::default(), |sum, (&own, device)| sum.add(own, device.size));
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
            return self.energy.weigh(&self.account, seconds);
        }
        let shares = self.shares(span);
        let (activities, is_split) = self.activities(span);
        let card = &self.devices[0];
        let watts = span.figure(card, Field::Power);
        let unread = start.since(card.reading(Field::Energy).time);
        if unread > if watts.is_some() { settings.max_gap } else { settings.expire_after } {
            self.energy.abandon(watts, accounts);
        }
        let watts = watts.filter(|_| self.energy.last.is_none());
        let mut book = |name: &Name, item, share: f64, accounts: &mut Accounts| {
            accounts.add(name, item, share * seconds);
            self.energy.weigh(name, share * seconds);
            // A card with no energy counter has only its power to go by.
            watts
                .into_iter()
                .for_each(|watts| accounts.add(name, Item::Energy, watts * share * seconds));
        };
        for &(at, share) in &shares {
            let Holder { account, device, is_unknown, .. } = &self.holders[at];
            let item = match activities[*device].best.filter(|_| !is_unknown) {
                None => Item::Unknown,
                Some(best) if best < settings.idle_below => Item::Idle,
                Some(_) => Item::Busy,
            };
            book(account, item, share, accounts);
            activities[*device].book(account, share * seconds, accounts);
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
                activities[at].book(&self.account, unheld * seconds, accounts);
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
            }
        }
        let mut stays = holders.iter().chain(&devices);
        self.holders.retain(|_| stays.next() == Some(&true));
        self.devices.retain(|_| stays.next() == Some(&true));
        self.holders.iter_mut().for_each(|holder| holder.device = moved(&devices, holder.device));
        true
    }
}
