//! Takes one partition over, and decides what its commits promise and what may be processed.

use std::thread::JoinHandle;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::time::MILLISECOND;
use rdkafka::Message;
use rdkafka::message::OwnedMessage;

use super::backlog::{Backlog, Waiting};
use super::clock::MAX_LAG;
use super::context::Context;
use super::driver::Driver;
use super::progress::{MAX_NOTES, Note, Position, Progress, Senders, Stored};
use super::silence::Silence;
use super::snapshot::{self, Found};
use super::snapshot_writer::SnapshotWriter;

/// The wait before a snapshot is read again, after Kafka did not answer.
const LOAD_RETRY: Duration = Duration::from_secs(1);

/// How far a reader has come in taking its partition over.
enum Phase {
    /// No commit of gpupipe's applies, and the first message will tell where reading begins.
    Starting,
    /// A thread is reading the snapshot that the previous owner's commit names.
    Loading(JoinHandle<Result<Found, String>>),
    /// The reader repeats what the previous owner promised, under that owner's config.
    Replaying,
    /// The state is lost, so what the previous owner promised is forwarded and not counted.
    Forwarding,
    /// No earlier snapshot leads to the present state, so nothing is promised until the next is done.
    Saving,
    Live,
}

/// One partition that this member reads.
pub(super) struct Reader {
    partition: i32,
    pub driver: Driver,
    pub backlog: Backlog,
    phase: Phase,
    /// The progress to commit next.
    progress: Progress,
    /// The last commit, which bounds what may be processed.
    committed: Progress,
    snapshots: SnapshotWriter,
    silence: Silence,
}

/// Returns the offset from which the owner after `commit` reads.
pub(super) fn start_offset(commit: &Progress) -> i64 {
    match &commit.stored {
        Stored::Snapshot(location) => location.offset,
        Stored::Nothing | Stored::Lost => commit.delivered.offset,
    }
}

/// Starts to read the snapshot that `commit` names, after `delay`.
fn load(
    partition: i32,
    commit: &Progress,
    context: &Context,
    delay: Duration,
) -> Result<Phase, String> {
    let (settings, commit) = (context.settings.clone(), commit.clone());
    let max_bytes = context.max_snapshot_bytes();
    let thread = std::thread::Builder::new().spawn(move || {
        std::thread::sleep(delay);
        snapshot::read(&settings, partition, &commit, max_bytes)
    });
    thread.map(Phase::Loading).map_err(|error| format!("cannot start a thread: {error}"))
}

impl Reader {
    /// Creates a reader. `commit` is the partition's last commit, if gpupipe made that commit.
    pub(super) fn new(
        partition: i32,
        commit: Option<Progress>,
        context: &Context,
    ) -> Result<Self, String> {
        let name = format!("{}-{partition}", context.settings.topic);
        let processors = context.appender.partition(&name).map_err(|error| error.0)?;
        let phase = match &commit {
            Some(commit) => load(partition, commit, context, Duration::ZERO)?,
            None => Phase::Starting,
        };
        let committed = commit.unwrap_or_default();
        Ok(Self {
            partition,
            driver: Driver::new(processors, context.settings.sender_timeout),
            backlog: Backlog::default(),
            phase,
            progress: committed.clone(),
            committed,
            snapshots: SnapshotWriter::new(partition),
            silence: Silence::new(context.settings.sender_timeout),
        })
    }

    pub(super) fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Live)
    }

    pub(super) fn is_writing_snapshot(&self) -> bool {
        self.snapshots.is_busy()
    }

    /// Whether the reader follows a commit's promise.
    fn is_reading(&self) -> bool {
        matches!(self.phase, Phase::Replaying | Phase::Forwarding | Phase::Live)
    }

    /// Whether all that has been promised is committed and done.
    fn has_kept_promise(&self) -> bool {
        self.driver.position().offset >= self.progress.promised.offset
            && self.progress.notes.last().is_none_or(|note| note.time <= self.driver.noted_at())
    }

    /// Adds a polled message to the backlog. An error means that the partition has been cut short.
    pub(super) fn enqueue(&mut self, message: OwnedMessage) -> Result<(), String> {
        if message.offset() < self.backlog.end() {
            return Err(format!("the offsets of partition {} have gone back", self.partition));
        }
        self.backlog.pass(message.offset());
        if !snapshot::is_chunk(&message) {
            self.silence.end();
            self.backlog.push(message);
        }
        Ok(())
    }

    /// Applies the notes that are due, and takes the next message if a commit has promised it. The
    /// caller must give that message to the [`driver`](Self::driver).
    pub(super) fn next_message(&mut self) -> Option<Waiting> {
        if !self.is_reading() || self.has_forwarded_enough() {
            return None;
        }
        while self.backlog.pop_before(self.driver.position().offset).is_some() {}
        let promised = self.committed.promised.offset;
        let next = self.backlog.first_offset().unwrap_or(self.backlog.end());
        self.driver.advance_to(next.min(promised));
        self.driver.apply_notes(&self.committed.notes);
        let waiting = self.backlog.pop_before(promised)?;
        self.snapshots.log_bytes += waiting.bytes;
        Some(waiting)
    }

    /// Whether the messages have passed the time that the previous owner promised, so that it cannot
    /// have counted later ones. This ends a promise that names no offset.
    fn has_forwarded_enough(&self) -> bool {
        let limit = self.committed.promised.time + Duration::from_secs(1);
        matches!(self.phase, Phase::Forwarding)
            && self.driver.clock().is_some_and(|clock| clock.time() > limit)
    }

    /// Goes on to the next phase if this one is over, and looks after the snapshots. A routine snapshot
    /// begins only with `may_save`. After an error the member must join its group again.
    pub(super) fn advance(&mut self, context: &mut Context, may_save: bool) -> Result<(), String> {
        match &self.phase {
            Phase::Starting => {
                if let Some(offset) = self.backlog.first_offset() {
                    self.driver.advance_to(offset);
                    self.save_first(context);
                }
            }
            Phase::Loading(thread) if thread.is_finished() => self.finish_loading(context)?,
            Phase::Replaying if self.has_kept_promise() => {
                let has_changed = self.driver.reconfigure(context.settings.sender_timeout);
                self.phase = Phase::Live;
                if has_changed.map_err(|error| error.0)? {
                    self.save_first(context);
                }
            }
            Phase::Forwarding if self.has_kept_promise() || self.has_forwarded_enough() => {
                self.driver.begin_counting(self.progress.promised.time).map_err(|error| error.0)?;
                self.save_first(context);
            }
            Phase::Live if may_save && self.snapshots.is_due(self.progress.notes.len()) => {
                self.snapshots.begin(&self.driver, context);
            }
            _ => {}
        }
        self.adopt_snapshot(context)
    }

    /// Begins the snapshot that must be done before anything more is promised.
    fn save_first(&mut self, context: &mut Context) {
        self.phase = Phase::Saving;
        self.progress.promised.offset = self.driver.position().offset;
        self.committed.promised.offset = self.driver.position().offset;
        self.snapshots.begin(&self.driver, context);
    }

    fn finish_loading(&mut self, context: &Context) -> Result<(), String> {
        let Phase::Loading(thread) = std::mem::replace(&mut self.phase, Phase::Starting) else {
            return Ok(());
        };
        let partition = self.partition;
        let Found { end, snapshot } = match thread
            .join()
            .map_err(|_| "a snapshot's reader failed")?
        {
            Ok(found) => found,
            Err(cause) => {
                context.errors.add(format_args!("cannot take partition {partition} over: {cause}"));
                self.phase = load(partition, &self.committed, context, LOAD_RETRY)?;
                return Ok(());
            }
        };
        let delivered = self.committed.delivered;
        let has_lost_state =
            self.driver.processors().has_state() && self.committed.stored != Stored::Nothing;
        let loaded = snapshot.and_then(|bytes| {
            let explain = |error| format!("its snapshot cannot be loaded, as {error}");
            self.driver.load(&bytes, delivered).map_err(explain)
        });
        let Err(cause) = loaded else {
            self.phase = Phase::Replaying;
            return Ok(());
        };
        if has_lost_state {
            context.lost_states.add(1);
            tracing::warn!(
                parent: context.appender.meter().span(),
                "the totals of partition {partition} begin from 0, and its open windows are short: \
                 {cause}"
            );
        }
        self.progress.notes.clear();
        if end < delivered.offset {
            // This is not the log that the previous owner read, so nothing in it has been counted.
            self.progress = Progress::default();
        } else {
            let promised = &mut self.progress.promised.offset;
            *promised = if has_lost_state { end.min(*promised) } else { delivered.offset };
            self.driver.forward_from(delivered, Timestamp::now()).map_err(|error| error.0)?;
            self.phase = Phase::Forwarding;
        }
        self.committed = self.progress.clone();
        Ok(())
    }

    /// Makes the next commit name a snapshot that is done.
    fn adopt_snapshot(&mut self, context: &Context) -> Result<(), String> {
        if let Some(finished) = self.snapshots.poll(context)? {
            self.mark_delivered(finished.position);
            // After a failed routine snapshot, the one before it still serves.
            if finished.stored != Stored::Lost || !self.is_live() {
                self.progress.stored = finished.stored;
                self.progress.notes.retain(|note| note.time > finished.noted_at);
            }
            self.phase = Phase::Live;
        }
        // Notes serve only a replay, which reading must not wait for while snapshots fail.
        if self.is_live() && self.progress.notes.len() >= MAX_NOTES && self.has_kept_promise() {
            let has_snapshot = matches!(self.progress.stored, Stored::Snapshot(_));
            if has_snapshot && self.snapshots.has_failed() && !self.snapshots.is_busy() {
                self.progress.stored = Stored::Lost;
                self.progress.notes.clear();
            }
        }
        Ok(())
    }

    /// Records that all output up to `position` has been delivered.
    pub(super) fn mark_delivered(&mut self, position: Position) {
        self.progress.delivered = self.progress.delivered.max(position);
    }

    /// Makes the next commit promise the waiting messages, or else the ticks of a silence.
    pub(super) fn promise(&mut self) {
        if !self.is_live() || !self.has_kept_promise() {
            return;
        }
        if !matches!(self.progress.stored, Stored::Snapshot(_)) && !self.snapshots.is_busy() {
            self.progress.notes.clear();
        }
        if self.progress.notes.len() >= MAX_NOTES {
            return;
        }
        let note = self.next_note();
        let latest =
            self.driver.latest_after(note.map_or(self.driver.noted_at(), |note| note.time));
        let bounds = self.backlog.envelopes().map(|envelope| envelope.time_bound(latest));
        let silent_at = note.filter(|note| note.senders != Senders::Writing).map(|note| note.time);
        let time = bounds.chain(silent_at).max().unwrap_or_default();
        let promised = Position { offset: self.backlog.end(), time };
        self.progress.promised = self.progress.promised.max(promised);
        if let Some(note) = note {
            self.progress.add_note(note, MAX_LAG / 2);
        }
    }

    /// Returns the note that must come before the waiting messages, if any must.
    fn next_note(&mut self) -> Option<Note> {
        let noted_at = self.driver.noted_at();
        let has_room = self.driver.processors().store_has_room();
        let (senders, time) = if self.backlog.is_empty() {
            self.silence.take().filter(|_| self.driver.clock().is_some())?
        } else {
            let now = Timestamp::now();
            let latest = self.driver.latest_after(noted_at);
            let is_outdated =
                now > latest && self.backlog.envelopes().any(|envelope| envelope.written > latest);
            if !is_outdated && has_room == self.driver.processors().has_room() {
                return None;
            }
            (Senders::Writing, now)
        };
        let time = time.max(noted_at + MILLISECOND);
        Some(Note { offset: self.driver.position().offset, time, senders, has_room })
    }

    /// Returns the progress to commit, unless it is committed already or the takeover is not over.
    pub(super) fn next_commit(&mut self) -> Option<&Progress> {
        if !self.is_live() {
            return None;
        }
        self.progress.promised = self.progress.promised.max(self.progress.delivered);
        self.driver.locate(&mut self.progress);
        (self.progress != self.committed).then_some(&self.progress)
    }

    /// Records that the broker has accepted the last result of [`next_commit`](Self::next_commit).
    pub(super) fn mark_committed(&mut self) {
        self.committed = self.progress.clone();
    }

    /// Whether it is time to ask the broker if the partition really has no messages.
    pub(super) fn is_quiet(&self) -> bool {
        self.is_reading() && self.backlog.is_empty() && self.silence.wants_look_up()
    }

    /// Takes the partition's end offset, which is `None` if the broker did not answer. `read` is the
    /// Kafka client's position, which unlike the backlog's also moves past transaction markers.
    pub(super) fn observe_end_offset(&mut self, end: Option<i64>, read: i64) {
        let read = read.max(self.backlog.end()).max(self.driver.position().offset);
        let is_read = end.map(|end| end <= read);
        if is_read == Some(true) {
            self.driver.advance_to(self.committed.promised.offset);
        }
        self.silence.observe(is_read);
    }
}
