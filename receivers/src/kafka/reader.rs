//! One partition's way through its processors.
//!
//! After a takeover it first replays what has been delivered, and discards the output. Between there
//! and its predecessor's promise it sends results again, which have the same values; but no totals,
//! which would not. Those begin from 0 after the promise.

use std::time::{Duration, Instant};

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::engine::{Output, Partition};

use super::clock::{Clock, MAX_LAG, Stamp};
use super::progress::{Index, Place, Progress};

/// Ticks fall on whole seconds of the data's time, so a replay makes the same ones.
const TICK: Duration = Duration::from_secs(1);
/// Other senders' first messages may be this much older than the first that is read.
const SLACK: Duration = Duration::from_secs(60);
/// Reading waits for the windows when it is this far ahead of them, which bounds the open ones.
const MAX_UNTICKED: Duration = Duration::from_secs(60);

fn floor(time: Timestamp) -> Timestamp {
    Timestamp(time.0 - time.0 % TICK.as_nanos() as u64)
}

/// A run of look-ups that have all found the partition read to its end.
struct Silence {
    since: Instant,
    end: i64,
}

pub(super) struct Reader {
    processors: Partition,
    sender_timeout: Duration,
    index: Index,
    /// From the first message on.
    clock: Option<Clock>,
    place: Place,
    delivered: Place,
    promised: Timestamp,
    committed: Option<Progress>,
    /// The predecessor's, until all that it delivered has been replayed.
    inherited: Option<Progress>,
    /// Totals are withheld up to this tick.
    doubt: Option<Timestamp>,
    /// When there was last a message or a look-up.
    heard: Instant,
    silence: Option<Silence>,
}

impl Reader {
    pub(super) fn new(
        processors: Partition,
        inherited: Option<Progress>,
        sender_timeout: Duration,
    ) -> Self {
        processors.withhold_totals(inherited.is_some());
        let place = Place { offset: 0, time: Timestamp(0) };
        Self {
            index: Index::new(processors.delay()),
            processors,
            sender_timeout,
            clock: None,
            place,
            delivered: place,
            promised: Timestamp(0),
            committed: inherited,
            inherited,
            doubt: inherited.map(|own| own.promised),
            heard: Instant::now(),
            silence: None,
        }
    }

    pub(super) fn place(&self) -> Place {
        self.place
    }

    pub(super) fn senders(&self) -> usize {
        self.clock.as_ref().map_or(0, Clock::senders)
    }

    /// Whether it should be given no message until it has ticked.
    pub(super) fn is_ahead(&self) -> bool {
        let unticked = |clock: &Clock| clock.time().since(self.place.time);
        self.inherited.is_none()
            && self.clock.as_ref().is_some_and(|own| unticked(own) > MAX_UNTICKED)
    }

    /// Takes the message at `offset`. `intern` names the series of its `batch`.
    pub(super) fn take<R>(
        &mut self,
        (offset, stamp): (i64, Stamp),
        batch: Batch,
        intern: impl FnOnce(&mut Batch, &mut Store) -> R,
    ) -> R {
        if self.clock.is_none() {
            let oldest = batch.iter().map(|point| point.time).min().unwrap_or(stamp.newest);
            self.begin(offset, oldest.clamp(stamp.newest - MAX_LAG, stamp.newest));
        }
        self.reach(offset);
        let output = if self.inherited.is_some() { Output::Discarded } else { Output::Exported };
        let result =
            self.processors.submit(batch, (stamp.newest.max(self.place.time), output), intern);
        if let Some(clock) = &mut self.clock {
            clock.note(stamp);
            self.index.note(offset, clock.newest());
            let time = floor(clock.time());
            if let Some(inherited) = self.inherited {
                self.tick(time.min(inherited.delivered.time), Output::Discarded);
            }
        }
        self.skip(offset);
        result
    }

    /// Goes past the message at `offset`.
    pub(super) fn skip(&mut self, offset: i64) {
        if self.clock.is_some() {
            self.reach(offset.saturating_add(1));
        }
        (self.place.offset, self.heard, self.silence) =
            (offset.saturating_add(1), Instant::now(), None);
    }

    fn begin(&mut self, offset: i64, oldest: Timestamp) {
        if self.inherited.is_some_and(|own| offset < own.replay) {
            self.disinherit();
        }
        let latest = self.inherited.map_or(oldest, |own| own.delivered.time);
        let time = floor(oldest - SLACK).min(latest);
        self.processors.tick(time, Output::Discarded);
        self.clock = Some(Clock::new(time, self.sender_timeout));
        self.place = Place { offset, time };
        (self.delivered, self.promised) = (self.place, time);
    }

    /// The log is not the one that the predecessor read, so nothing in it has been delivered.
    fn disinherit(&mut self) {
        (self.inherited, self.doubt) = (None, None);
        self.processors.withhold_totals(false);
    }

    /// Ends the replay, if `offset` is past it.
    fn reach(&mut self, offset: i64) {
        if let Some(inherited) = self.inherited.take_if(|own| offset >= own.delivered.offset) {
            self.tick(inherited.delivered.time, Output::Discarded);
            self.place.offset = offset;
            (self.delivered, self.promised) = (inherited.delivered, inherited.promised);
            self.end_doubt();
        }
    }

    fn end_doubt(&mut self) {
        if self
            .doubt
            .take_if(|until| self.inherited.is_none() && self.place.time >= *until)
            .is_some()
        {
            self.processors.withhold_totals(false);
        }
    }

    fn tick(&mut self, until: Timestamp, output: Output) {
        // By then everything has closed and expired, so a gap of years takes no longer.
        let last_step = self.place.time + MAX_LAG;
        while self.place.time < until {
            self.place.time =
                if self.place.time < last_step { until.min(self.place.time + TICK) } else { until };
            self.processors.tick(self.place.time, output);
            if output == Output::Exported {
                self.end_doubt();
            }
        }
    }

    /// Notes that all output up to `place` has been delivered.
    pub(super) fn deliver(&mut self, place: Place) {
        self.delivered = place;
    }

    /// Whether it has begun, and is past its replay.
    pub(super) fn is_current(&self) -> bool {
        self.clock.is_some() && self.inherited.is_none()
    }

    /// What to commit, unless that stands already. If it `goes_on`, it promises the ticks that are due.
    pub(super) fn progress(&mut self, goes_on: bool) -> Option<Progress> {
        let clock = self.clock.as_mut().filter(|_| self.inherited.is_none())?;
        clock.advance();
        let promised = if goes_on { self.promised.max(floor(clock.time())) } else { self.promised };
        Some(self.index.progress(self.delivered, promised))
            .filter(|&own| Some(own) != self.committed)
    }

    pub(super) fn note_commit(&mut self, progress: Progress) {
        (self.committed, self.promised) = (Some(progress), progress.promised);
    }

    /// Makes the ticks that are both due and promised.
    pub(super) fn keep_promise(&mut self) {
        if let Some(clock) = self.clock.as_ref().filter(|_| self.inherited.is_none()) {
            self.tick(self.promised.min(floor(clock.time())), Output::Exported);
        }
    }

    /// Whether to ask the broker if there really is nothing new.
    pub(super) fn is_quiet(&self) -> bool {
        (self.clock.is_some() || self.inherited.is_some())
            && self.heard.elapsed() >= self.sender_timeout / 4
    }

    /// Takes the partition's `end`, or `None` if the broker did not say. `read` is how far the
    /// client has come, which counts transactions' markers too.
    pub(super) fn note_end(&mut self, end: Option<i64>, read: i64) {
        // An outage between two look-ups must not pass for silence.
        let is_watched = self.heard.elapsed() < self.sender_timeout * 3 / 4;
        self.heard = Instant::now();
        if end.zip(self.inherited).is_some_and(|(end, own)| end < own.delivered.offset) {
            self.disinherit();
        }
        let end = end.filter(|&end| end <= read.max(self.place.offset));
        let since = self
            .silence
            .take()
            .filter(|own| is_watched && Some(own.end) == end)
            .map(|own| own.since);
        self.silence = end.map(|end| Silence { since: since.unwrap_or(self.heard), end });
        if let Some(end) = end.filter(|_| self.clock.is_some()) {
            self.reach(end);
        }
        if let Some(clock) = &mut self.clock
            && since.is_some_and(|since| since.elapsed() >= self.sender_timeout)
        {
            clock.note_silence(Timestamp::now());
        }
    }
}
