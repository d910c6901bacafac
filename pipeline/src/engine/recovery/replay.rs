//! Opens `state_dir` at a start: loads the snapshot, and repeats the events of the log.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use gpupipe_model::Batch;
use gpupipe_model::state::{BatchReader, StateError, read_plain};

use super::event::{Event, Step};
use super::files::{Files, UNREAD_SNAPSHOT};
use super::journal::{Journal, Metrics};
use super::snapshot::Header;
use crate::component::Deferred;
use crate::disk::Disk;
use crate::engine::core::{Core, run_deferred};
use crate::engine::destination::Outlet;
use crate::engine::recipe::PipelineRecipe;
use crate::engine::recorder::Recorder;
use crate::metrics::Role;
use crate::state_dir::RECOVERY;

/// What a start has found of an earlier process's state.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::engine) enum Found {
    Nothing,
    Recovered,
    /// There was state, and it could not be recovered.
    Lost,
}

/// Where a log ends.
struct LogEnd {
    log: u64,
    /// The number after that of the last event.
    next: u64,
    /// The last event whose output the queues are known to have.
    queued_through: u64,
}

/// Calls `visit` with the number and the payload of each whole record from the event `start` on, and
/// whether the record is the first of its segment. Returns the number after the last.
fn read_log(
    files: &Files,
    log: u64,
    mut start: u64,
    mut visit: impl FnMut(u64, &[u8], bool) -> Result<(), StateError>,
) -> io::Result<u64> {
    while let Some(mut segment) = files.read_segment(log, start)? {
        while let Some(payload) = segment.next()? {
            let sequence = segment.sequence - 1;
            visit(sequence, &payload, sequence == start).map_err(io::Error::other)?;
        }
        if segment.sequence == start {
            break;
        }
        start = segment.sequence;
    }
    Ok(start)
}

/// Reads the pipelines that the stored snapshot describes. `lock` is that of `state_dir`.
pub(in crate::engine) fn stored_pipelines(
    state_dir: &Path,
    disk: &dyn Disk,
    lock: &std::fs::File,
) -> Option<Vec<PipelineRecipe>> {
    let folder = disk.folder(&state_dir.join(RECOVERY)).ok()?;
    let (bytes, offset) =
        Files::new(folder, state_dir.into(), lock.try_clone().ok()?).read_snapshot().ok()??;
    Some(read_plain::<Header>(&mut &bytes[offset..]).ok()?.pipelines)
}

/// Whether an error comes from the operating system or the disk, and so shows no damage to the state.
fn is_mendable(error: &io::Error) -> bool {
    error.kind() != io::ErrorKind::Other || error.raw_os_error().is_some()
}

impl Core {
    /// Starts to log to `state_dir`. With `recovers`, first recovers the pipelines of the process
    /// that last used it; the engine must then have its exporters, and no pipelines yet.
    pub(in crate::engine) fn open_log(
        &mut self,
        state_dir: &Path,
        lock: std::fs::File,
        recovers: bool,
    ) -> io::Result<Found> {
        let disk = self.environment.disk.clone();
        let mut files = Files::new(disk.folder(&state_dir.join(RECOVERY))?, state_dir.into(), lock);
        let metrics = Metrics::new(&self.environment.registry);
        let mut output = Vec::new();
        let mut recovered = Ok(None);
        if recovers {
            // State that makes a processor panic must not keep every later process from starting.
            recovered = catch_unwind(AssertUnwindSafe(|| self.recover(&mut files, &mut output)))
                .unwrap_or_else(|_| Err(io::Error::other("a processor failed on it")));
            self.store.replay_room(None);
            self.store.set_max_bytes(self.environment.memory.store_bytes());
            // The processors' counters are for this process's work, and not for its replay.
            self.environment.registry.reset_counters(Role::Processor);
        }
        let found = match &recovered {
            Ok(Some(_)) => Found::Recovered,
            Ok(None) => Found::Nothing,
            Err(error) if is_mendable(error) => {
                return Err(io::Error::new(error.kind(), error.to_string()));
            }
            Err(cause) => {
                metrics.snapshot_errors.add(1);
                let aside = files.folder.path().join(UNREAD_SNAPSHOT);
                tracing::error!(
                    "starting afresh, so totals begin from 0 and open windows are short. The snapshot \
                     is kept as {}: {cause}",
                    aside.display()
                );
                files.set_snapshot_aside()?;
                self.forget_state();
                Found::Lost
            }
        };
        let end = match recovered {
            Ok(Some(end)) => {
                files.remove_segments(|start| start >= end.next)?;
                files.folder.sync()?;
                end
            }
            _ => {
                files.give_up(1)?;
                LogEnd { log: (self.environment.new_log_id)(), next: 1, queued_through: 0 }
            }
        };
        run_deferred(output);
        let journal = Arc::new(Journal::new(files, end.log, end.next, disk, metrics));
        self.recorder = Some(Recorder::new(journal, end.queued_through));
        Ok(found)
    }

    /// Drops whatever a failed recovery has loaded.
    fn forget_state(&mut self) {
        self.pipelines.clear();
        self.store.reserve(self.store.reserved(), 0);
        self.receiver_states.saved.clear();
        for destination in &mut self.destinations {
            destination.exporter.forget_totals();
        }
    }

    fn recover(
        &mut self,
        files: &mut Files,
        output: &mut Vec<Deferred>,
    ) -> io::Result<Option<LogEnd>> {
        let began = Instant::now();
        let Some((bytes, offset)) = files.read_snapshot()? else { return Ok(None) };
        let mut content = &bytes[offset..];
        let header: Header = read_plain(&mut content).map_err(io::Error::other)?;
        if header.unsynced_boot.as_ref().is_some_and(|boot| *boot != self.environment.boot_id) {
            return Err(io::Error::other("the machine has restarted, and `fsync` was false"));
        }
        let Header { log, start, .. } = header;
        let mut queued_through = start - 1;
        let next = read_log(files, log, start, |_, mut payload, _| {
            if let Event::Queued { through } = read_plain(&mut payload)? {
                queued_through = queued_through.max(through);
            }
            Ok(())
        })?;
        if self.destinations.iter().any(|destination| destination.has_output_from(log, next)) {
            return Err(io::Error::other("its log is cut short or damaged"));
        }
        self.load_snapshot(header, content).map_err(io::Error::other)?;
        drop(bytes);
        let loaded = began.elapsed();

        let mut reader = BatchReader::default();
        let mut batch = Batch::default();
        read_log(files, log, start, |sequence, payload, begins_segment| {
            if begins_segment {
                reader = BatchReader::default();
            }
            let outlet = Outlet::Replayed { log, sequence, is_queued: sequence <= queued_through };
            self.replay(payload, outlet, &mut reader, &mut batch, output)
        })?;
        let events = next - start;
        if events > 0 {
            tracing::info!(
                "recovered from a crash in {:.1?}: {loaded:.1?} for the snapshot, then {events} events",
                began.elapsed()
            );
        }
        Ok(Some(LogEnd { log, next, queued_through }))
    }

    /// Repeats one event, and adds to `output` the exporters' work on any results that they lack.
    fn replay(
        &mut self,
        mut payload: &[u8],
        outlet: Outlet,
        reader: &mut BatchReader,
        batch: &mut Batch,
        output: &mut Vec<Deferred>,
    ) -> Result<(), StateError> {
        match read_plain(&mut payload)? {
            Event::Run { step, pipelines, now, store_has_room } => {
                if pipelines.iter().any(|&position| position >= self.pipelines.len()) {
                    return Err(StateError::Damaged);
                }
                batch.clear();
                if step == Step::Input {
                    reader.read(payload, batch, &mut self.store)?;
                }
                self.store.replay_room(Some(store_has_room));
                let targets = pipelines.into_iter().map(|position| (position, outlet));
                self.run_step(step, targets, batch, now, output);
            }
            Event::Pause { pipeline, duration, now } => {
                let pipeline = self.pipelines.get_mut(pipeline).ok_or(StateError::Damaged)?;
                pipeline.chain.pause(duration);
                pipeline.activity.active_at = now;
            }
            Event::Sweep { reason, now } => {
                reader.read_evictions(payload, &mut self.store)?;
                self.sweep_holding(reason, now, Some(reader));
            }
            Event::Reload { pipelines, now, store_has_room, max_store_bytes } => {
                self.store.replay_room(Some(store_has_room));
                self.store.set_max_bytes(max_store_bytes);
                let pipelines = self.build_pipelines(&pipelines)?;
                self.replace_pipelines(pipelines, outlet, now, output);
            }
            Event::Receiver { name } => {
                self.receiver_states.saved.insert(name, payload.to_vec());
            }
            Event::Queued { .. } => {}
        }
        Ok(())
    }
}
