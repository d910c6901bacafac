//! Feeds one partition's messages to that partition's processors, and ticks the processors by the
//! data's time.
//!
//! A reader that takes a partition over from another member goes through three phases:
//! 1. It replays the messages whose output has been delivered, and discards the output.
//! 2. Up to the last tick that the previous owner promised, it sends results that may have been
//!    sent already. Gauges get the same values again. Running totals would not, so they are
//!    withheld.
//! 3. After that tick it sends everything, with totals that begin from 0.

use std::time::{Duration, Instant};

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::engine::{Output, Partition};

use super::clock::{Clock, MAX_LAG, MessageTimes};
use super::progress::{OffsetIndex, Position, Progress};

/// The time between two ticks of the processors. Ticks fall on whole seconds of the data's time, so
/// a replay makes the same ticks.
const TICK: Duration = Duration::from_secs(1);
/// How far before the first message's samples a partition's clock starts, since other senders'
/// first messages may have older samples.
const START_MARGIN: Duration = Duration::from_secs(60);
/// How far a partition's clock may get ahead of the last tick before reading waits. This bounds the
/// number of open windows.
const MAX_UNTICKED: Duration = Duration::from_secs(60);

/// Rounds a time down to a whole [`TICK`].
fn floor(time: Timestamp) -> Timestamp {
    Timestamp(time.0 - time.0 % TICK.as_nanos() as u64)
}

/// Which ticks a commit announces. A reader may make a tick only after a commit has announced it.
#[derive(Clone, Copy)]
pub(super) enum Promise {
    /// Every tick that is due, for a member that goes on reading.
    DueTicks,
    /// No further ticks, for the commit that is made when partitions are revoked.
    Unchanged,
}

/// A period in which the partition got no message: every look-up of its end offset gave the same
/// offset, and the partition had been read up to that offset.
struct Silence {
    since: Instant,
    end: i64,
}

/// The processors of one partition, and how far the processors have come.
pub(super) struct Reader {
    processors: Partition,
    sender_timeout: Duration,
    index: OffsetIndex,
    /// The partition's time. `None` until the first valid message.
    clock: Option<Clock>,
    position: Position,
    /// The position up to which all output has reached the backend.
    delivered: Position,
    /// The time of the latest tick that a commit has announced.
    promised: Timestamp,
    committed: Option<Progress>,
    /// The previous owner's last commit. Cleared once all that it delivered has been replayed.
    inherited: Option<Progress>,
    /// The tick up to which running totals are withheld, after a takeover.
    withhold_totals_until: Option<Timestamp>,
    /// When the partition last had a message, or a look-up of its end offset.
    last_contact: Instant,
    silence: Option<Silence>,
}

impl Reader {
    /// Creates a reader. `inherited` is the partition's last commit, if gpupipe made that commit.
    pub(super) fn new(
        processors: Partition,
        inherited: Option<Progress>,
        sender_timeout: Duration,
    ) -> Self {
        processors.withhold_totals(inherited.is_some());
        let position = Position { offset: 0, time: Timestamp(0) };
        Self {
            index: OffsetIndex::new(processors.delay()),
            processors,
            sender_timeout,
            clock: None,
            position,
            delivered: position,
            promised: Timestamp(0),
            committed: inherited,
            inherited,
            withhold_totals_until: inherited.map(|progress| progress.promised),
            last_contact: Instant::now(),
            silence: None,
        }
    }

    pub(super) fn position(&self) -> Position {
        self.position
    }

    /// Returns the number of senders that the partition's windows wait for.
    pub(super) fn senders(&self) -> usize {
        self.clock.as_ref().map_or(0, Clock::senders)
    }

    fn is_replaying(&self) -> bool {
        self.inherited.is_some()
    }

    /// Whether the reader has had its first message, and has finished any replay.
    pub(super) fn is_caught_up(&self) -> bool {
        self.clock.is_some() && !self.is_replaying()
    }

    /// Whether the reader must tick its processors before it is given another message.
    pub(super) fn is_ahead(&self) -> bool {
        let Some(clock) = &self.clock else { return false };
        !self.is_replaying() && clock.time().since(self.position.time) > MAX_UNTICKED
    }

    /// Passes the points of the message at `offset` to the processors. `intern` looks up or creates
    /// the series of the points in `batch`, and its result is returned.
    pub(super) fn submit<R>(
        &mut self,
        offset: i64,
        times: MessageTimes,
        batch: Batch,
        intern: impl FnOnce(&mut Batch, &mut Store) -> R,
    ) -> R {
        if self.clock.is_none() {
            let oldest = batch.iter().map(|point| point.time).min().unwrap_or(times.newest);
            self.start_clock(offset, oldest.clamp(times.newest - MAX_LAG, times.newest));
        }
        self.end_replay_if_reached(offset);
        let output = if self.is_replaying() { Output::Discarded } else { Output::Exported };
        let now = times.newest.max(self.position.time);
        let result = self.processors.submit(batch, now, output, intern);
        if let Some(clock) = &mut self.clock {
            clock.observe(times);
            self.index.record(offset, clock.newest());
            let due = floor(clock.time());
            if let Some(inherited) = self.inherited {
                self.tick_until(due.min(inherited.delivered.time), Output::Discarded);
            }
        }
        self.advance_past(offset);
        result
    }

    /// Moves the reader's position past the message at `offset`.
    pub(super) fn advance_past(&mut self, offset: i64) {
        let next = offset.saturating_add(1);
        if self.clock.is_some() {
            self.end_replay_if_reached(next);
        }
        self.position.offset = next;
        self.last_contact = Instant::now();
        self.silence = None;
    }

    /// Starts the partition's clock at the first message, whose oldest sample is at `oldest`.
    fn start_clock(&mut self, offset: i64, oldest: Timestamp) {
        if self.inherited.is_some_and(|inherited| offset < inherited.replay) {
            self.cancel_replay();
        }
        let latest = self.inherited.map_or(oldest, |inherited| inherited.delivered.time);
        let time = floor(oldest - START_MARGIN).min(latest);
        self.processors.tick(time, Output::Discarded);
        self.clock = Some(Clock::new(time, self.sender_timeout));
        self.position = Position { offset, time };
        self.delivered = self.position;
        self.promised = time;
    }

    /// Forgets the previous owner's commit, so that nothing is treated as a replay. It is called
    /// when the partition's offsets show that this is not the log which that owner read, in which
    /// case none of its messages has been delivered.
    fn cancel_replay(&mut self) {
        self.inherited = None;
        self.withhold_totals_until = None;
        self.processors.withhold_totals(false);
    }

    /// Ends the replay if every message that the previous owner delivered lies before `offset`.
    fn end_replay_if_reached(&mut self, offset: i64) {
        let Some(inherited) = self.inherited else { return };
        if offset < inherited.delivered.offset {
            return;
        }
        self.inherited = None;
        self.tick_until(inherited.delivered.time, Output::Discarded);
        self.position.offset = offset;
        self.delivered = inherited.delivered;
        self.promised = inherited.promised;
        self.release_totals_if_due();
    }

    /// Stops withholding running totals after a partition is taken over. That happens once the
    /// replay has ended, and the processors have reached the last tick that the previous owner may
    /// have made.
    fn release_totals_if_due(&mut self) {
        let Some(until) = self.withhold_totals_until else { return };
        if !self.is_replaying() && self.position.time >= until {
            self.withhold_totals_until = None;
            self.processors.withhold_totals(false);
        }
    }

    /// Ticks the processors at each [`TICK`] up to the time `until`.
    fn tick_until(&mut self, until: Timestamp, output: Output) {
        // After `MAX_LAG` every window has closed and every series has expired, so the rest of a
        // gap is crossed in one tick, even if the gap is years long.
        let last_step = self.position.time + MAX_LAG;
        while self.position.time < until {
            let time = self.position.time;
            self.position.time = if time < last_step { until.min(time + TICK) } else { until };
            self.processors.tick(self.position.time, output);
            if output == Output::Exported {
                self.release_totals_if_due();
            }
        }
    }

    /// Records that all output up to `position` has been delivered.
    pub(super) fn mark_delivered(&mut self, position: Position) {
        self.delivered = position;
    }

    /// Returns the progress to commit. Returns `None` if the same progress is committed already, or
    /// if the reader has not [caught up](Self::is_caught_up).
    pub(super) fn next_commit(&mut self, promise: Promise) -> Option<Progress> {
        if self.is_replaying() {
            return None;
        }
        let clock = self.clock.as_mut()?;
        clock.advance();
        let promised = match promise {
            Promise::DueTicks => self.promised.max(floor(clock.time())),
            Promise::Unchanged => self.promised,
        };
        let progress = self.index.progress(self.delivered, promised);
        if self.committed == Some(progress) { None } else { Some(progress) }
    }

    /// Records that the broker has accepted the commit of `progress`.
    pub(super) fn mark_committed(&mut self, progress: Progress) {
        self.committed = Some(progress);
        self.promised = progress.promised;
    }

    /// Makes the ticks that are due and that a commit has announced, which closes their windows.
    pub(super) fn run_promised_ticks(&mut self) {
        if !self.is_replaying()
            && let Some(clock) = &self.clock
        {
            self.tick_until(self.promised.min(floor(clock.time())), Output::Exported);
        }
    }

    /// Whether the partition has been without messages for long enough to ask the broker if there
    /// really are none.
    pub(super) fn is_quiet(&self) -> bool {
        (self.clock.is_some() || self.is_replaying())
            && self.last_contact.elapsed() >= self.sender_timeout / 4
    }

    /// Takes the result of looking up the partition's end offset. A partition that stays read to
    /// its end for a whole `sender_timeout` has no active senders, and its clock then follows the
    /// present.
    ///
    /// `end` is `None` if the broker did not answer. `read` is the Kafka client's position, which
    /// unlike the reader's also moves past transaction markers.
    pub(super) fn observe_end_offset(&mut self, end: Option<i64>, read: i64) {
        // Two look-ups of the end offset show that senders were silent only if they are close
        // together. In a longer gap, Kafka might have been down.
        let is_continuous = self.last_contact.elapsed() < self.sender_timeout * 3 / 4;
        self.last_contact = Instant::now();
        let previous = self.silence.take();
        let Some(end) = end else { return };
        if self.inherited.is_some_and(|inherited| end < inherited.delivered.offset) {
            self.cancel_replay();
        }
        let has_unread_messages = end > read.max(self.position.offset);
        if has_unread_messages {
            return;
        }
        let since = match previous {
            Some(silence) if is_continuous && silence.end == end => silence.since,
            _ => self.last_contact,
        };
        self.silence = Some(Silence { since, end });
        let is_silent = since.elapsed() >= self.sender_timeout;
        if self.clock.is_some() {
            self.end_replay_if_reached(end);
        }
        if is_silent && let Some(clock) = &mut self.clock {
            clock.observe_silence(Timestamp::now());
        }
    }
}
