//! One card on one page. Its lines of one time are a round, which a sender may split over requests.
//! What takes a whole round to tell goes out when the round closes.

use std::time::Duration;

use gpupipe_gpu::activity::is_silent;
use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Timestamp};

use super::derived::Derived;
use super::figure::{Fate, Figure, Offer, PARTS, is_per_process};
use super::line::Instance;
use super::owner::Owner;
use super::presence::Presence;
use super::vocabulary::Vendor;
use super::xids::Xids;

pub(super) struct Partition {
    pub instance: Instance,
    pub presence: Presence,
}

pub(super) struct Holder {
    pub owner: Owner,
    pub partition: Option<usize>,
    pub presence: Presence,
    /// Its lines' last values of [`PARTS`], each with the figure's position.
    pub parts: [Option<(usize, Timestamp, f64)>; 2],
    /// Of its allocation and its parts, with the `sharing` that they have.
    pub series: [Option<(&'static str, SeriesId)>; 3],
}

impl Holder {
    pub(super) fn new(owner: Owner, partition: Option<usize>) -> Self {
        let (presence, parts, series) = Default::default();
        Self { owner, partition, presence, parts, series }
    }
}

/// Positions in a card of what a line is about.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub figure: u16,
    pub partition: Option<u8>,
    pub holder: Option<u16>,
}

#[derive(Default)]
pub(super) struct Round {
    pub time: Timestamp,
    previous: Timestamp,
    /// Lines with a value, in this round and the last.
    lines: [u32; 2],
    /// It is the first, or has had a marker or a line that the last had not.
    has_changed: bool,
    /// It was closed for want of more lines.
    pub timed_out: bool,
}

pub(super) struct Card {
    /// Its `gpu_up`, whose labels all of its series start from.
    pub anchor: SeriesId,
    pub vendor: Vendor,
    pub family: u64,
    /// `None` while all of its lines are of metrics that the catalogue lacks. Those may have labels
    /// of their own, and so make many such cards.
    pub page: Option<u64>,
    pub figures: Vec<Figure>,
    pub partitions: Vec<Partition>,
    pub holders: Vec<Holder>,
    pub xids: Xids,
    pub derived: Derived,
    pub round: Round,
    /// How far behind the newest its lines have lately been.
    lag: Duration,
    pub silent_rounds: u32,
    /// Since when it has had lines that no closing has seen, by the clock.
    pub open_since: Option<Timestamp>,
    /// It has had a line in the batch at hand.
    pub is_touched: bool,
    /// When it last had a line, by the clock.
    pub updated: Timestamp,
    /// Changes when positions do, which outdates its routes.
    pub serial: u32,
}

impl Card {
    pub(super) fn new(
        anchor: SeriesId,
        vendor: Vendor,
        family: u64,
        serial: u32,
        now: Timestamp,
    ) -> Self {
        let (page, figures, partitions, holders, derived, round, silent_rounds, open_since) =
            Default::default();
        let xids =
            if vendor == Vendor::Nvidia { Xids::with_critical_codes() } else { Xids::default() };
        Self {
            anchor,
            vendor,
            family,
            page,
            figures,
            partitions,
            holders,
            xids,
            derived,
            round,
            lag: Duration::ZERO,
            silent_rounds,
            open_since,
            is_touched: false,
            updated: now,
            serial,
        }
    }

    /// Whether it has a holder, or will when its first round closes.
    pub(super) fn is_held(&self) -> bool {
        let is_new = |own: &Presence| own.seen == Timestamp(0);
        self.holders.iter().any(|own| is_new(&own.presence) || self.stands(&own.presence))
    }

    /// The last round must have been closed.
    pub(super) fn begin(&mut self, time: Timestamp) {
        let Round { time: previous, lines: [lines, _], .. } = self.round;
        self.round = Round { time, previous, lines: [0, lines], ..Round::default() };
    }

    /// Whether the round has had just the lines that the last one had.
    pub(super) fn is_complete(&self) -> bool {
        !self.round.has_changed && self.round.lines[0] >= self.round.lines[1]
    }

    /// Notes that a line has come, whose point before was at `last`. `has_value` is false for a
    /// marker.
    pub(super) fn attend(
        &mut self,
        target: Target,
        time: Timestamp,
        last: Timestamp,
        has_value: bool,
    ) {
        let round = &mut self.round;
        if time == round.time && time > last {
            round.lines[0] += u32::from(has_value);
            round.has_changed |= !has_value || round.lines[1] == 0 || last != round.previous;
        }
        self.lag = self.lag.max(self.round.time.since(time));
        // The others come and go by themselves, as an XID's does with its code.
        let field = self.figures[usize::from(target.figure)].field;
        let is_steady = field.is_some_and(|field| !field.row().health);
        let place = target.partition.map(usize::from);
        if let Some(presence) = place.map(|at| &mut self.partitions[at].presence) {
            match has_value {
                true => presence.see(time),
                // It may be only the last holder's marker.
                false if is_steady => presence.presume_gone(time),
                false => {}
            }
        }
        match target.holder {
            Some(at) if has_value => self.holders[usize::from(at)].presence.see(time),
            Some(at) if is_steady => self.holders[usize::from(at)].presence.end(time),
            // Only a free device has such a line.
            None if has_value && is_steady && !is_per_process(field) => {
                let holders = self.holders.iter_mut().filter(|holder| holder.partition == place);
                holders.for_each(|holder| holder.presence.end(time));
            }
            _ => {}
        }
    }

    pub(super) fn offer(&mut self, target: Target, offer: Offer, out: &mut Batch) -> Fate {
        let at = usize::from(target.figure);
        if self.figures[at].pending.is_some_and(|pending| pending.time < offer.time) {
            self.release(at, self.is_silent(), out);
        }
        if let Some((holder, value)) = target.holder.zip(offer.value)
            && let Some(part) =
                PARTS.iter().position(|&(own, _)| Some(own) == self.figures[at].field)
        {
            self.holders[usize::from(holder)].parts[part] = Some((at, offer.time, value));
        }
        self.figures[at].offer(offer, out)
    }

    /// Gives the figure at this position one of the values whose mean it is.
    pub(super) fn offer_to_mean(&mut self, figure: u16, offer: Offer, out: &mut Batch) {
        let at = usize::from(figure);
        if self.figures[at].pending.is_some_and(|pending| pending.time < offer.time) {
            self.release(at, self.is_silent(), out);
        }
        self.figures[at].offer_to_mean(offer);
    }

    pub(super) fn stands(&self, presence: &Presence) -> bool {
        presence.stands(self.round.time, LOOKBACK + self.lag)
    }

    /// Whether so many of its figures have come that what has not is gone, and not just late.
    fn is_full(&self) -> bool {
        let time = self.round.time;
        let known =
            self.figures.iter().filter(|own| own.offered == time || own.value(time).is_some());
        let (came, all) = known
            .fold((0, 0), |(came, all), own| (came + usize::from(own.offered >= time), all + 1));
        4 * came >= 3 * all
    }

    fn is_silent(&self) -> bool {
        let value = |field| {
            let own =
                self.figures.iter().find(|own| own.field == Some(field) && !own.is_of_instance);
            own?.value(self.round.time)
        };
        // A line that lags is judged as its round was.
        let [engine, sm] = [Field::EngineActive, Field::SmActive].map(value);
        let has_no_news = engine.or(sm).is_none() && self.silent_rounds > 0;
        has_no_news || is_silent(value(Field::KernelActive).filter(|_| !self.has_mig()), engine, sm)
    }

    fn has_mig(&self) -> bool {
        self.vendor == Vendor::Nvidia
            && self.partitions.iter().any(|own| self.stands(&own.presence))
    }

    fn release(&mut self, at: usize, is_silent: bool, out: &mut Batch) {
        let (Figure { field, is_of_instance, .. }, time) = (&self.figures[at], self.round.time);
        let is_void = field.is_some_and(|field| match field.row() {
            row if row.is_profiling() && is_silent => true,
            // Under MIG it is 0 or missing, whatever runs.
            _ if field == Field::KernelActive => self.has_mig(),
            // The instances' own add up to it.
            row if row.scope == Scope::Device && !is_of_instance && !self.partitions.is_empty() => {
                let mut others = self.figures.iter().filter(|other| other.is_of_instance);
                others.any(|other| other.field == Some(field) && other.value(time).is_some())
            }
            _ => false,
        });
        self.figures[at].release(is_void, out);
    }

    /// For senders with no markers. `is_prompt` if no line has ever come late.
    fn review_presences(&mut self, is_prompt: bool) {
        let (time, patience) = (self.round.time, LOOKBACK + self.lag);
        let presences = self.holders.iter().map(|own| &own.presence);
        let mut presences = presences.chain(self.partitions.iter().map(|own| &own.presence));
        if is_prompt && presences.any(|own| own.is_live && own.seen < time) && self.is_full() {
            self.holders.iter_mut().for_each(|own| own.presence.presume_gone(time));
            self.partitions.iter_mut().for_each(|own| own.presence.presume_gone(time));
        }
        for at in 0..self.holders.len() {
            let Holder { owner, partition, presence, .. } = &self.holders[at];
            // A device that is not shared has passed to a new holder.
            if !owner.is_shared && !presence.is_live && self.stands(presence) {
                let (place, since) = (*partition, presence.seen);
                let rivals = self
                    .holders
                    .iter_mut()
                    .filter(|own| own.partition == place && own.presence.is_live);
                rivals.for_each(|own| own.presence.presume_gone(since));
            }
        }
        self.holders.iter_mut().for_each(|own| own.presence.review(time, patience));
        self.partitions.iter_mut().for_each(|own| own.presence.review(time, patience));
    }

    /// Puts out what has waited. It may be called again if more lines come.
    pub(super) fn close(
        &mut self,
        is_native: bool,
        is_prompt: bool,
        out: &mut Batch,
        store: &mut Store,
    ) {
        self.review_presences(is_prompt);
        let (time, is_silent) = (self.round.time, self.is_silent());
        let is_profiled = |own: &Figure| {
            own.offered == time && own.field.is_some_and(|field| field.row().is_profiling())
        };
        let has_profiling = self.figures.iter().any(is_profiled);
        if time > self.derived.time {
            self.silent_rounds =
                if is_silent && has_profiling { self.silent_rounds.saturating_add(1) } else { 0 };
        }
        for at in 0..self.figures.len() {
            if self.figures[at].pending.is_some() {
                self.release(at, is_silent, out);
            }
        }
        if self.round.lines[0] > 0 {
            self.xids.confirm_absences();
        }
        self.open_since = None;
        if self.page.is_some() {
            self.derive(is_native, out, store);
        }
    }

    /// Forgets what has not been on the page for a while. False if there was nothing.
    pub(super) fn prune(&mut self) -> bool {
        let (time, before) =
            (self.round.time, self.figures.len() + self.holders.len() + self.partitions.len());
        let patience = LOOKBACK + self.lag;
        self.lag /= 2;
        let is_recent = |seen: Timestamp| time.since(seen) <= patience;
        self.figures.retain(|own| own.pending.is_some() || is_recent(own.listed));
        self.holders.retain(|holder| holder.presence.is_live);
        let stays = |at: usize| is_recent(self.partitions[at].presence.seen);
        if self.holders.iter().all(|holder| holder.partition.is_none_or(stays)) {
            let moved = |at: usize| (0..at).filter(|&at| stays(at)).count();
            self.holders
                .iter_mut()
                .for_each(|holder| holder.partition = holder.partition.map(moved));
            self.partitions.retain(|own| is_recent(own.presence.seen));
        }
        let is_pruned = self.figures.len() + self.holders.len() + self.partitions.len() < before;
        if is_pruned {
            self.holders.iter_mut().for_each(|holder| holder.parts = Default::default());
        }
        is_pruned
    }

    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        let holders = self
            .holders
            .iter()
            .flat_map(|holder| holder.series)
            .flatten()
            .map(|(_, series)| series);
        let xids = self.xids.tallies.values().filter_map(|tally| tally.series);
        let own = self.figures.iter().map(|figure| figure.series).chain([self.anchor]);
        own.chain(holders).chain(xids).chain(self.derived.series()).for_each(keep);
    }
}

impl Round {
    pub(super) fn has_lines(&self) -> bool {
        self.lines[0] > 0
    }

    /// Whether the card has had one before it.
    pub(super) fn is_later(&self) -> bool {
        self.previous > Timestamp(0)
    }
}
