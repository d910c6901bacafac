//! Opens `state_dir` when the config first has something to keep there, and recovers what it holds.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use super::Engine;
use super::destination::Destination;
use super::graph::Graph;
use super::location::StateDir;
use super::maintenance::take_snapshot;
use super::recovery::checkpoint_v1::Checkpoints;
use super::recovery::journal::Metrics;
use super::recovery::replay::{Found, stored_pipelines};
use super::swap::{NextExporter, RemovedQueue};
use crate::component::StartError;
use crate::state_dir;

/// How long a start waits for its snapshot.
const FIRST_SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(30);

const ADVICE: &str = "Set `state_dir` under [service] to a folder that gpupipe may write to, or set \
                      `state_dir = false` to keep everything in memory, where a restart loses it";

fn unusable(folder: &Path, error: io::Error) -> StartError {
    StartError(format!("cannot use {} ({error}). {ADVICE}", folder.display()))
}

impl Engine {
    /// Locks `state_dir` if it is not in use yet. The default folder is used only once `graph` has
    /// something to keep.
    pub(super) fn lock_state_dir(&mut self, graph: &Graph) -> Result<Option<File>, StartError> {
        if self.core.lock().recorder.is_some() {
            return Ok(None);
        }
        self.context.state_dir = None;
        let folder = match &self.state_dir {
            StateDir::Chosen(folder) => folder,
            StateDir::Default(Ok(folder)) if graph.has_state() => folder,
            StateDir::Default(Err(cause)) if graph.has_state() => {
                return Err(StartError(format!(
                    "there is no default `state_dir`: {cause}. {ADVICE}"
                )));
            }
            StateDir::Default(_) | StateDir::Off => return Ok(None),
        };
        let lock = state_dir::lock(folder).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => StartError(error.to_string()),
            _ => unusable(folder, error),
        })?;
        tracing::info!("keeping state in {}", folder.display());
        self.context.state_dir = Some(folder.clone());
        Ok(Some(lock))
    }

    /// Lists the queues that the last process left and that have no exporter in `graph`, so that a
    /// renamed exporter can take its queue over as it would in a reload.
    pub(super) fn stored_removed_queues(&self, graph: &Graph, lock: &File) -> Vec<RemovedQueue> {
        let Some(folder) = &self.context.state_dir else { return Vec::new() };
        let orphans = state_dir::orphans(folder, graph.exporters.iter().map(|(name, _)| &**name));
        if orphans.is_empty() {
            return Vec::new();
        }
        let mut removed = BTreeMap::<_, Vec<_>>::new();
        for pipeline in stored_pipelines(folder, &*self.context.disk, lock).unwrap_or_default() {
            for exporter in pipeline.exporters {
                if orphans.contains(&state_dir::queue_dir(folder, &exporter)) {
                    removed.entry(exporter).or_default().push(pipeline.name.clone());
                }
            }
        }
        removed
            .into_iter()
            .map(|(exporter, pipelines)| RemovedQueue { exporter, pipelines })
            .collect()
    }

    /// Opens the input log. At a start, this recovers the last process's pipelines, from which those
    /// of `graph` then take over as in any reload. Returns the checkpoints of an older release, if
    /// their state was taken instead.
    pub(super) fn open_state(
        &mut self,
        lock: File,
        graph: &mut Graph,
        exporters: &mut [NextExporter],
    ) -> Result<Option<Checkpoints>, StartError> {
        let folder = self.context.state_dir.clone().unwrap_or_default();
        let failed = |error| unusable(&folder, error);
        let core = &mut *self.core.lock();
        if self.tick_task.is_some() {
            core.open_log(&folder, lock, false).map_err(failed)?;
            return Ok(None);
        }
        // The replay needs the exporters, so they begin to run before the pipelines do.
        for next in exporters {
            let running = NextExporter::Unchanged(next.name().to_owned());
            if let NextExporter::Started(mut destination) = std::mem::replace(next, running) {
                destination.exporter.commit();
                core.destinations.push(destination);
            }
        }
        for path in state_dir::orphans(&folder, core.destinations.iter().map(Destination::name)) {
            tracing::warn!(
                "{} is the queue of no exporter. To deliver it, give an exporter that name, or stop \
                 gpupipe and rename the folder; otherwise remove it",
                path.display()
            );
        }
        // Checkpoints are newer than any snapshot, since a release with snapshots removes them.
        let checkpoints = Checkpoints::find(&folder);
        if core.open_log(&folder, lock, checkpoints.is_none()).map_err(failed)? == Found::Lost {
            for pipeline in &mut graph.pipelines {
                pipeline.chain.note_missed_input();
            }
        }
        let Some(checkpoints) = checkpoints else { return Ok(None) };
        let errors = Metrics::new(&self.registry).snapshot_errors;
        let now = core.environment.now();
        for pipeline in &mut graph.pipelines {
            for link in pipeline.chain.links.iter_mut().filter(|link| link.is_configured()) {
                let import = |payload: &[u8]| {
                    let imported = link.processor.import_checkpoint(payload, &mut core.store, now);
                    imported.map_err(|error| error.to_string())
                };
                checkpoints
                    .import(&[&pipeline.name, link.meter.name()], &errors, import)
                    .map_err(failed)?;
            }
        }
        for (name, _) in &graph.receivers {
            let import = |payload: &[u8]| {
                core.receiver_states.saved.insert(name.clone(), payload.to_vec());
                Ok(())
            };
            checkpoints.import(&[name], &errors, import).map_err(failed)?;
        }
        Ok(Some(checkpoints))
    }

    /// Stores a snapshot before any input is taken, unless the recovered one serves for now. Then
    /// removes the `checkpoints` that it replaces.
    pub(super) async fn store_first_snapshot(
        &self,
        checkpoints: Option<Checkpoints>,
    ) -> Result<(), StartError> {
        let Some(journal) = self.core.lock().journal() else { return Ok(()) };
        let failed =
            |error| unusable(self.context.state_dir.as_deref().unwrap_or(Path::new("")), error);
        // The stored snapshot says whether the log after it is synced, so an unsynced log needs a new
        // one. A full disk does not stop the start, since delivering the queues may free it.
        if !journal.has_snapshot() || !journal.syncs() {
            let stored =
                tokio::time::timeout(FIRST_SNAPSHOT_TIMEOUT, take_snapshot(&self.core, false));
            if let Err(error) = stored.await.unwrap_or_else(|timeout| Err(timeout.into())) {
                let is_unwritable = matches!(
                    error.kind(),
                    ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem
                );
                // Checkpoints must stay until a snapshot has their state, and go out of date with the
                // first result.
                if is_unwritable || checkpoints.is_some() {
                    return Err(failed(error));
                }
            }
        }
        checkpoints.map_or(Ok(()), Checkpoints::remove).map_err(failed)
    }
}
