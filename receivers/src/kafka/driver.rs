//! Turns one partition's messages and notes into calls of its processors, and saves the result.
//!
//! Nothing here reads a clock or asks a broker. So the same messages and notes give the same calls in
//! every process.
//!
//! A snapshot is the byte [`VERSION`], the [`State`], and then the processors' own snapshot.

use std::time::Duration;

use gpupipe_model::state::{StateError, read_plain, write_plain};
use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::StartError;
use gpupipe_pipeline::engine::{Output, Partition};
use serde::{Deserialize, Serialize};

use super::clock::{Clock, MAX_LAG};
use super::index::OffsetIndex;
use super::metadata::Envelope;
use super::progress::{Note, Position, Progress, Senders};

const VERSION: u8 = 1;
/// The time between two ticks of the processors. Ticks fall on whole seconds of the data's time.
const TICK: Duration = Duration::from_secs(1);
/// How far before the first message's samples a partition's clock starts, since other senders'
/// first messages may have older samples.
const START_MARGIN: Duration = Duration::from_secs(60);

/// Rounds a time down to a whole [`TICK`].
fn floor(time: Timestamp) -> Timestamp {
    Timestamp(time.0 - time.0 % TICK.as_nanos() as u64)
}

/// What a snapshot holds beside the processors.
#[derive(Deserialize, Serialize)]
struct State {
    position: Position,
    sender_timeout: Duration,
    /// The partition's time. `None` until the first message with points.
    clock: Option<Clock>,
    /// The time of the last note.
    noted_at: Timestamp,
    index: OffsetIndex,
    /// The time up to which an owner whose state was lost may have sent results.
    lost_through: Timestamp,
}

/// The processors of one partition, and how far they have come.
pub(super) struct Driver {
    processors: Partition,
    state: State,
    /// The position up to which an earlier owner has delivered the output, which is now discarded.
    replay_until: Position,
    /// Whether messages are only forwarded, because an earlier owner may have counted them.
    is_forwarding: bool,
}

impl Driver {
    pub(super) fn new(processors: Partition, sender_timeout: Duration) -> Self {
        let state = State {
            position: Position::default(),
            sender_timeout,
            clock: None,
            noted_at: Timestamp(0),
            index: OffsetIndex::new(processors.delay()),
            lost_through: Timestamp(0),
        };
        Self { processors, state, replay_until: Position::default(), is_forwarding: false }
    }

    pub(super) fn processors(&self) -> &Partition {
        &self.processors
    }

    pub(super) fn position(&self) -> Position {
        self.state.position
    }

    pub(super) fn clock(&self) -> Option<&Clock> {
        self.state.clock.as_ref()
    }

    pub(super) fn noted_at(&self) -> Timestamp {
        self.state.noted_at
    }

    /// Returns the latest time that a message may bear after a note of `noted_at`. A later one comes
    /// from a wrong clock, and is lowered to this.
    pub(super) fn latest_after(&self, noted_at: Timestamp) -> Timestamp {
        noted_at + self.state.sender_timeout / 4
    }

    /// Sets the offsets of `progress` that follow from its delivered position.
    pub(super) fn locate(&mut self, progress: &mut Progress) {
        self.state.index.locate(progress);
    }

    /// Encodes a snapshot.
    pub(super) fn save(&self) -> Result<Vec<u8>, StateError> {
        let mut snapshot = vec![VERSION];
        write_plain(&self.state, &mut snapshot)?;
        self.processors.save(&mut snapshot)?;
        Ok(snapshot)
    }

    /// Goes on from `snapshot`, and discards the output up to `delivered`. After an error, call
    /// [`forward_from`](Self::forward_from).
    pub(super) fn load(&mut self, snapshot: &[u8], delivered: Position) -> Result<(), StateError> {
        let (&version, mut rest) = snapshot.split_first().ok_or(StateError::Damaged)?;
        if version != VERSION {
            return Err(StateError::Version(version));
        }
        let state = read_plain(&mut rest)?;
        self.processors.load(rest)?;
        self.state = state;
        self.replay_until = delivered;
        Ok(())
    }

    /// Moves loaded processors to the present config. Returns whether anything has changed.
    pub(super) fn reconfigure(&mut self, sender_timeout: Duration) -> Result<bool, StartError> {
        let state = &mut self.state;
        let has_changed = self.processors.reconfigure(state.position.time)?;
        state.index.delay = self.processors.delay();
        if let Some(clock) = &mut state.clock {
            clock.timeout = sender_timeout;
        }
        let old_timeout = std::mem::replace(&mut state.sender_timeout, sender_timeout);
        Ok(has_changed || old_timeout != sender_timeout)
    }

    /// Goes on from `delivered` without the earlier owner's state, at the wall-clock time `now`. Until
    /// [`begin_counting`](Self::begin_counting), the processors get no ticks and no deltas.
    pub(super) fn forward_from(
        &mut self,
        delivered: Position,
        now: Timestamp,
    ) -> Result<(), StartError> {
        self.processors.reset()?;
        self.is_forwarding = true;
        let state = &mut self.state;
        state.position = delivered;
        state.noted_at = now;
        if delivered.time.0 > 0 {
            state.clock = Some(Clock::new(delivered.time, state.sender_timeout));
        }
        Ok(())
    }

    /// Forgets what has been forwarded, and counts from here. The earlier owner may have sent results
    /// up to the time `lost_through`.
    pub(super) fn begin_counting(&mut self, lost_through: Timestamp) -> Result<(), StartError> {
        self.processors.reset()?;
        self.is_forwarding = false;
        self.state.lost_through = lost_through;
        if let Some(clock) = &self.state.clock {
            // The first call tells the processors since when they have seen every sample.
            let since = lost_through.max(clock.newest());
            self.processors.submit(Batch::default(), since, Output::Discarded, |_, _| ());
        }
        Ok(())
    }

    /// Moves on to `offset`, past messages that have no points.
    pub(super) fn advance_to(&mut self, offset: i64) {
        self.state.position.offset = self.state.position.offset.max(offset);
    }

    /// Passes the points of the message at `offset` to the processors, and makes the ticks that are
    /// then due. `intern` looks up or creates the series of the points in `batch`.
    pub(super) fn submit<R>(
        &mut self,
        offset: i64,
        envelope: Envelope,
        batch: Batch,
        intern: impl FnOnce(&mut Batch, &mut Store) -> R,
    ) -> R {
        let times = envelope.times(&batch, self.latest_after(self.state.noted_at));
        if self.state.clock.is_none()
            && let Some(oldest) = batch.iter().map(|point| point.time).min()
        {
            self.start_clock(oldest.clamp(times.newest - MAX_LAG, times.newest));
        }
        if let Some(clock) = &mut self.state.clock {
            let outage = clock.observe(times);
            self.state.index.record(offset, clock.newest());
            self.pause(outage);
        }
        let is_replayed = offset < self.replay_until.offset;
        let output = if is_replayed { Output::Discarded } else { Output::Exported };
        let now = times.newest.max(self.state.position.time);
        let result = self.processors.submit(batch, now, output, |batch, store| {
            let result = intern(batch, store);
            if self.is_forwarding {
                self.processors.drop_deltas(batch, store);
            }
            result
        });
        self.advance_to(offset.saturating_add(1));
        self.make_due_ticks();
        result
    }

    /// Applies those of `notes` that belong at or before the present offset, and are new.
    pub(super) fn apply_notes(&mut self, notes: &[Note]) {
        for note in &notes[notes.partition_point(|note| note.time <= self.state.noted_at)..] {
            if note.offset > self.state.position.offset {
                return;
            }
            self.state.noted_at = note.time;
            self.processors.set_room(note.has_room);
            if note.senders != Senders::Writing
                && let Some(clock) = &mut self.state.clock
            {
                let outage = clock.outage_before_silence(note.time);
                clock.observe_silence(note.time);
                if note.senders == Senders::Silent {
                    self.pause(outage);
                }
                self.make_due_ticks();
            }
        }
    }

    fn pause(&self, outage: Duration) {
        if !outage.is_zero() {
            self.processors.pause(outage);
        }
    }

    /// Starts the partition's clock at the first message, whose oldest sample is at `oldest`.
    fn start_clock(&mut self, oldest: Timestamp) {
        let time = floor(oldest - START_MARGIN);
        self.processors.tick(time, Output::Discarded);
        self.state.clock = Some(Clock::new(time, self.state.sender_timeout));
        self.state.position.time = time;
    }

    /// Ticks the processors at each [`TICK`] up to the partition's time.
    fn make_due_ticks(&mut self) {
        let State { clock: Some(clock), position, lost_through, .. } = &mut self.state else {
            return;
        };
        let until = floor(clock.time());
        // The rest of a gap that is longer than `MAX_LAG` is crossed in one tick, even if the gap is
        // years long.
        let last_step = position.time + MAX_LAG;
        while position.time < until && !self.is_forwarding {
            position.time = if position.time < last_step { position.time + TICK } else { until };
            let output = if position.time <= self.replay_until.time {
                Output::Discarded
            } else if position.time < *lost_through + MAX_LAG {
                // A total that begins from 0 must not be mixed into the earlier owner's samples.
                Output::ExportedAfter(*lost_through)
            } else {
                Output::Exported
            };
            self.processors.tick(position.time, output);
        }
    }
}
