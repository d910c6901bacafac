//! The part of the input log that lives under the engine's lock: it encodes batches, and says when a
//! snapshot is due.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::state::BatchWriter;
use gpupipe_model::store::{Store, Sweep};
use gpupipe_model::{Batch, Timestamp};

use super::destination::Outlet;
use super::recovery::event::{Event, Step};
use super::recovery::journal::Journal;
use crate::component::Deferred;

/// The number of logged points after which a snapshot is due, which bounds the time of a replay.
const SNAPSHOT_POINTS: usize = 8_000_000;
/// A snapshot of very large state waits for one point for this many of its bytes, which bounds the
/// share of the CPU that snapshots take.
const SNAPSHOT_BYTES_PER_POINT: usize = 128;
/// The size of the log at which a snapshot is due, however few points it has.
const SNAPSHOT_LOG_BYTES: u64 = 256 << 20;
/// How long after a failed snapshot the next is tried.
const SNAPSHOT_RETRY: Duration = Duration::from_secs(5);

pub(super) struct Recorder {
    pub journal: Arc<Journal>,
    batches: BatchWriter,
    /// The points in the current segment.
    points: usize,
    /// Whether the current segment has an event that changes state.
    has_changes: bool,
    began_at: Timestamp,
    /// Whether the next snapshot is due at once.
    pub wants_snapshot: bool,
    /// Whether the last snapshot could not be stored.
    pub has_failed: bool,
    /// The last event that had output.
    pub last_output: u64,
    /// The last event whose output the queues are known to have.
    pub queued_through: u64,
}

impl Recorder {
    pub(super) fn new(journal: Arc<Journal>, queued_through: u64) -> Self {
        Self {
            last_output: journal.last(),
            journal,
            batches: BatchWriter::default(),
            points: 0,
            has_changes: false,
            began_at: Timestamp(0),
            wants_snapshot: true,
            has_failed: false,
            queued_through,
        }
    }

    /// Logs an event that `more` bytes follow. Returns the way out for the event's output.
    pub(super) fn log(&mut self, event: &Event, more: &[u8]) -> Outlet {
        self.has_changes = true;
        let sequence = self.journal.append(event, |out| {
            out.extend_from_slice(more);
            Ok(())
        });
        Outlet::Logged { log: self.journal.id, sequence }
    }

    /// Logs a step that `pipelines` are about to take. `batch` is the input of [`Step::Input`].
    pub(super) fn log_step(
        &mut self,
        step: Step,
        pipelines: Vec<usize>,
        batch: &Batch,
        store: &Store,
        now: Timestamp,
    ) -> Outlet {
        let event = Event::Run { step, pipelines, now, store_has_room: store.has_room() };
        if step != Step::Input {
            return self.log(&event, &[]);
        }
        self.has_changes = true;
        self.points += batch.len();
        let sequence = self.journal.append(&event, |out| self.batches.write(batch, store, out));
        Outlet::Logged { log: self.journal.id, sequence }
    }

    /// Holds `output` back until the events so far are durable. Returns the work that commits them.
    pub(super) fn release(&mut self, output: Vec<Deferred>) -> Vec<Deferred> {
        self.last_output = self.journal.last();
        vec![self.journal.hold(output)]
    }

    /// Logs the sweep that `store` has just had, unless nothing has been logged since the snapshot.
    pub(super) fn log_sweep(&mut self, reason: Sweep, store: &Store, now: Timestamp) {
        if self.has_changes {
            self.journal.append(&Event::Sweep { reason, now }, |out| {
                self.batches.write_evictions(store, out);
                Ok(())
            });
        }
    }

    pub(super) fn is_snapshot_due(&self, now: Timestamp, interval: Duration) -> bool {
        let age = now.since(self.began_at).max(self.began_at.since(now));
        if self.has_failed {
            return age >= SNAPSHOT_RETRY;
        }
        self.wants_snapshot
            || !self.journal.has_snapshot()
            || self.has_changes && age >= interval
            || self.points
                >= SNAPSHOT_POINTS
                    .max(self.journal.snapshot_bytes() as usize / SNAPSHOT_BYTES_PER_POINT)
            || self.journal.log_bytes() >= SNAPSHOT_LOG_BYTES
    }

    /// Forgets what the last segment has defined.
    pub(super) fn begin_segment(&mut self, now: Timestamp) {
        self.batches = BatchWriter::default();
        self.points = 0;
        self.has_changes = false;
        self.wants_snapshot = false;
        self.began_at = now;
    }
}
