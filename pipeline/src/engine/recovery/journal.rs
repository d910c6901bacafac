//! Appends events to the input log, and releases their output once they are durable.
//!
//! Events are encoded into memory under the engine's lock. A *commit*, outside that lock, writes and
//! syncs all that have gathered, so that one sync serves many requests.
//!
//! If a write fails, the events and their output wait and input is refused, until a retry succeeds.
//! If the files are deleted, output goes on, and nothing is acknowledged until a new snapshot is
//! stored. Pipelines whose exporters would rather drop data than wait treat a failed write in that
//! way too: the files are removed, so that their receivers go on polling.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use gpupipe_model::state::{StateError, write_plain};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::event::Event;
use super::files::Files;
use super::segment;
use super::snapshot_file::{SnapshotFile, Turn};
use crate::component::{Deferred, Receipt};
use crate::disk::{Disk, Folder};
use crate::metrics::{Counter, Gauge, Registry};
use crate::throttle::Throttle;

/// The most bytes of events that wait for a commit before input is refused.
const MAX_PENDING_BYTES: usize = 16 << 20;
/// The size of the log at which input is refused. Only failing snapshots let it grow so far.
const MAX_LOG_BYTES: u64 = 1 << 30;
/// The largest buffer that is kept for the next events.
const MAX_SPARE_BYTES: usize = 1 << 20;

/// Events of one segment that wait for a commit.
#[derive(Default)]
struct Group {
    /// The number of the segment's first event.
    segment: u64,
    records: Vec<u8>,
    /// The exporters' work on the events' output.
    output: Vec<Deferred>,
}

struct Pending {
    /// The groups of earlier segments, and those whose commit has failed, oldest first.
    earlier: VecDeque<Group>,
    current: Group,
    /// The number of the next event.
    next: u64,
    spare: Vec<u8>,
}

/// The journal's own metrics.
pub(in crate::engine) struct Metrics {
    pub errors: Counter,
    pub snapshot_errors: Counter,
    log_bytes: Gauge,
    snapshot_bytes: Gauge,
}

impl Metrics {
    pub(in crate::engine) fn new(registry: &Registry) -> Self {
        let counter = |name, help| registry.counter((name, Vec::new()), help);
        let gauge = |name, help| registry.gauge((name, Vec::new()), help);
        Self {
            errors: counter(
                "gpupipe_state_errors_total",
                "Times that the input log could not be written, or was found deleted.",
            ),
            snapshot_errors: counter(
                "gpupipe_checkpoint_errors_total",
                "Snapshots that could not be written, and starts at which state could not be recovered.",
            ),
            log_bytes: gauge(
                "gpupipe_state_log_bytes",
                "Size of the input log that a start would replay.",
            ),
            snapshot_bytes: gauge("gpupipe_state_snapshot_bytes", "Size of the last snapshot."),
        }
    }
}

pub(in crate::engine) struct Journal {
    /// The log's random id.
    pub id: u64,
    pub metrics: Metrics,
    disk: Arc<dyn Disk>,
    folder: Arc<dyn Folder>,
    path: PathBuf,
    pending: Mutex<Pending>,
    /// Held for the whole of a commit. It is never taken under the engine's lock.
    files: Mutex<Files>,
    snapshot_turn: Turn,
    /// The last event that a commit has dealt with.
    committed: AtomicU64,
    /// The last event that a later process would recover.
    durable: watch::Sender<u64>,
    has_snapshot: AtomicBool,
    is_stuck: AtomicBool,
    is_commit_scheduled: AtomicBool,
    syncs: AtomicBool,
    /// Whether a failed write must hold the output back, because an exporter may lose nothing.
    blocks: AtomicBool,
    error_log: Throttle,
}

impl Journal {
    /// Continues the log `id` in `files`, with a new segment that begins at the event `next`.
    pub(super) fn new(
        files: Files,
        id: u64,
        next: u64,
        disk: Arc<dyn Disk>,
        metrics: Metrics,
    ) -> Self {
        let current = Group { segment: next, ..Group::default() };
        Self {
            id,
            metrics,
            disk,
            folder: files.folder.clone(),
            path: files.folder.path(),
            pending: Mutex::new(Pending {
                earlier: VecDeque::new(),
                current,
                next,
                spare: Vec::new(),
            }),
            committed: AtomicU64::new(next - 1),
            durable: watch::Sender::new(next - 1),
            has_snapshot: AtomicBool::new(files.has_snapshot()),
            files: Mutex::new(files),
            snapshot_turn: Turn::default(),
            is_stuck: AtomicBool::new(false),
            is_commit_scheduled: AtomicBool::new(false),
            syncs: AtomicBool::new(true),
            blocks: AtomicBool::new(true),
            error_log: Throttle::default(),
        }
    }

    /// Sets whether commits are synced, and whether a failed write holds the output back.
    pub(in crate::engine) fn set_policy(&self, syncs: bool, blocks: bool) {
        self.syncs.store(syncs, SeqCst);
        self.blocks.store(blocks, SeqCst);
    }

    pub(in crate::engine) fn syncs(&self) -> bool {
        self.syncs.load(SeqCst)
    }

    /// Whether a snapshot is stored, so that logged events would be recovered.
    pub(in crate::engine) fn has_snapshot(&self) -> bool {
        self.has_snapshot.load(SeqCst)
    }

    /// Whether more events may be logged.
    pub(in crate::engine) fn has_room(&self) -> bool {
        !self.is_stuck.load(SeqCst)
            && (self.metrics.log_bytes.get() < MAX_LOG_BYTES || !self.has_snapshot())
            && self.pending.lock().current.records.len() < MAX_PENDING_BYTES
    }

    /// The number of the last event.
    pub(in crate::engine) fn last(&self) -> u64 {
        self.pending.lock().next - 1
    }

    pub(in crate::engine) fn log_bytes(&self) -> u64 {
        self.metrics.log_bytes.get()
    }

    /// Appends an event, with whatever `more` adds after it, and returns the event's number.
    pub(in crate::engine) fn append(
        &self,
        event: &Event,
        more: impl FnOnce(&mut Vec<u8>) -> Result<(), StateError>,
    ) -> u64 {
        let mut pending = self.pending.lock();
        let sequence = pending.next;
        pending.next += 1;
        let records = &mut pending.current.records;
        let before = records.len();
        let write = |out: &mut Vec<u8>| write_plain(event, out).and_then(|()| more(out));
        if let Err(error) = segment::append_record(self.id, sequence, records, write) {
            // A replay fails at this record, and so begins afresh.
            self.report(&format_args!("cannot encode an event: {error}"));
        }
        self.metrics.log_bytes.add((records.len() - before) as u64);
        sequence
    }

    /// Holds `output` back until the events so far are durable. The returned work starts the commit.
    pub(in crate::engine) fn hold(self: &Arc<Self>, output: Vec<Deferred>) -> Deferred {
        self.pending.lock().current.output.extend(output);
        let journal = self.clone();
        Box::new(move || {
            // A write with no sync takes less time than waking another thread would.
            if journal.syncs() { journal.schedule_commit() } else { journal.commit() }
        })
    }

    /// Starts a commit on another thread, unless one is already waiting to begin.
    pub(in crate::engine) fn schedule_commit(self: &Arc<Self>) {
        if !self.is_commit_scheduled.swap(true, SeqCst) {
            let journal = self.clone();
            self.disk.spawn(Box::new(move || journal.commit()));
        }
    }

    /// Returns a future that completes once a later process would recover the events so far.
    pub(in crate::engine) fn receipt(&self) -> Receipt {
        let last = self.last();
        let mut durable = self.durable.subscribe();
        Box::pin(async move { durable.wait_for(|&durable| durable >= last).await.is_ok() })
    }

    /// Writes the events that have gathered, and runs the exporters' work on their output.
    pub(in crate::engine) fn commit(&self) {
        let mut files = self.files.lock();
        self.is_commit_scheduled.store(false, SeqCst);
        let (mut groups, last) = {
            let Pending { earlier, current, next, spare } = &mut *self.pending.lock();
            let empty = Group {
                segment: current.segment,
                records: std::mem::take(spare),
                output: Vec::new(),
            };
            let mut groups = std::mem::take(earlier);
            groups.push_back(std::mem::replace(current, empty));
            (groups, *next - 1)
        };
        let mut output = Vec::new();
        while let Some(group) = groups.front_mut() {
            if !self.write(&mut files, group) {
                break;
            }
            output.append(&mut group.output);
            if let Some(Group { mut records, .. }) = groups.pop_front()
                && records.capacity() <= MAX_SPARE_BYTES
            {
                records.clear();
                self.pending.lock().spare = records;
            }
        }
        let is_stuck = !groups.is_empty();
        if is_stuck {
            groups.retain(|group| !group.records.is_empty() || !group.output.is_empty());
            let earlier = &mut self.pending.lock().earlier;
            groups.append(earlier);
            *earlier = groups;
        } else {
            self.committed.store(last, SeqCst);
        }
        if self.is_stuck.swap(is_stuck, SeqCst) && !is_stuck {
            tracing::info!("{} can be written again", self.path.display());
        }
        self.publish(&files);
        drop(files);
        for work in output {
            work();
        }
    }

    /// Writes one group, and returns whether its output may leave.
    fn write(&self, files: &mut Files, group: &Group) -> bool {
        let path = self.path.display();
        let written = files.append(group.segment, &group.records, self.syncs());
        let error = match files.is_deleted() {
            Ok(true) => {
                self.report(&format_args!("files in {path} were deleted. Writing the state again"));
                match self.give_up(files) {
                    Ok(()) => return true,
                    Err(error) => error,
                }
            }
            checked => match written.and(checked) {
                Ok(_) => return true,
                Err(error) => error,
            },
        };
        self.report(&format_args!(
            "cannot write the input log in {path} ({error}), so senders are refused until it can be. \
             Make room in `state_dir`, or make it writable"
        ));
        let may_give_up = !self.blocks.load(SeqCst) || !files.has_snapshot();
        may_give_up && self.give_up(files).is_ok()
    }

    fn give_up(&self, files: &mut Files) -> io::Result<()> {
        let current = self.pending.lock().current.segment;
        files.give_up(current)
    }

    fn report(&self, message: &dyn std::fmt::Display) {
        self.metrics.errors.add(1);
        if self.error_log.allows() {
            tracing::error!("{message}");
        }
    }

    /// Tells the waiting requests how far the log would be recovered.
    fn publish(&self, files: &Files) {
        self.has_snapshot.store(files.has_snapshot(), SeqCst);
        if files.has_snapshot() {
            let committed = self.committed.load(SeqCst);
            self.durable
                .send_if_modified(|durable| std::mem::replace(durable, committed) != committed);
        }
    }

    /// Begins a new segment, for a snapshot of the state as it is now. Returns the number of the
    /// segment's first event. At least one event must have been appended to the last segment.
    pub(super) fn begin_segment(&self) -> u64 {
        let mut pending = self.pending.lock();
        let next = Group { segment: pending.next, ..Group::default() };
        let ended = std::mem::replace(&mut pending.current, next);
        pending.earlier.push_back(ended);
        pending.next
    }

    /// Creates the file for the snapshot of the state before the event `start`.
    pub(super) fn snapshot_file(&self, start: u64) -> Arc<SnapshotFile> {
        SnapshotFile::new(self.disk.clone(), self.folder.clone(), self.snapshot_turn.clone(), start)
    }

    /// Stores the snapshot of the state before the event `start`, which covers `covered_bytes` of the
    /// log.
    pub(super) fn store_snapshot(
        &self,
        start: u64,
        file: &SnapshotFile,
        covered_bytes: u64,
    ) -> io::Result<()> {
        let bytes = file.finish(|file| {
            let mut files = self.files.lock();
            let adopted = files.adopt_snapshot(file, start);
            self.publish(&files);
            adopted
        })?;
        self.metrics.log_bytes.subtract(covered_bytes.min(self.log_bytes()));
        self.metrics.snapshot_bytes.set(bytes);
        Ok(())
    }

    /// The size of the last snapshot that this process has stored.
    pub(in crate::engine) fn snapshot_bytes(&self) -> u64 {
        self.metrics.snapshot_bytes.get()
    }

    /// Counts and logs a snapshot that could not be stored.
    pub(super) fn report_snapshot(&self, error: &dyn std::fmt::Display) {
        self.metrics.snapshot_errors.add(1);
        let consequence = if self.has_snapshot() && self.log_bytes() < MAX_LOG_BYTES {
            "the input log goes on growing"
        } else {
            "senders are refused until it can be"
        };
        tracing::error!(
            "cannot write a snapshot in {} ({error}), so {consequence}. Make room in `state_dir`, or \
             make it writable",
            self.path.display()
        );
    }
}
