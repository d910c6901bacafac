//! The trait of components that take points out of gpupipe.

use std::path::PathBuf;
use std::sync::Arc;

use gpupipe_model::state::StateError;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Timestamp};

use super::task::{Deferred, Receipt, StartError, Stop, Task};
use crate::disk::Disk;
use crate::memory::Memory;
use crate::shared::Shared;
use crate::state_dir;

/// What an exporter is given when it is opened.
#[derive(Clone)]
pub struct ExporterContext {
    /// The folder for queues and other state that outlasts the process.
    pub state_dir: Option<PathBuf>,
    /// The file system that holds `state_dir`.
    pub disk: Arc<dyn Disk>,
    /// State that components share, and that outlasts a reload.
    pub shared: Shared,
    /// The process's memory limit and usage.
    pub memory: Memory,
    /// The name of an exporter that the current reload has removed from the same pipelines. The
    /// new exporter may take over the removed exporter's queue.
    pub predecessor: Option<String>,
}

impl ExporterContext {
    /// The folder for an exporter's queue, if there is a `state_dir`.
    pub fn queue_dir(&self, exporter: &str) -> Option<PathBuf> {
        self.state_dir.as_deref().map(|folder| state_dir::queue_dir(folder, exporter))
    }

    /// The name of an exporter's queue for one shard.
    pub fn shard_queue(exporter: &str, shard: u64) -> String {
        state_dir::shard_queue(exporter, shard)
    }

    /// The shards for which an exporter has a queue on the disk.
    pub fn stored_shards(&self, exporter: &str) -> Vec<u64> {
        match &self.state_dir {
            Some(folder) => state_dir::stored_shards(folder, exporter),
            None => Vec::new(),
        }
    }
}

/// Counts of the points that an exporter had not delivered when it was closed.
#[derive(Default)]
pub struct Undelivered {
    /// All undelivered points.
    pub points: u64,
    /// The undelivered points that are not on the disk either.
    pub lost: u64,
}

/// Names the event of the input log that an exporter's next batch results from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    /// The log's random id.
    pub log: u64,
    /// A number that rises with each batch that the log's events give an exporter. A replay gives the
    /// same batch the same number.
    pub sequence: u64,
}

/// A destination of points.
///
/// Every point that an exporter is given must end up counted as
/// [sent](crate::metrics::Meter::sent) or [dropped](crate::metrics::Meter::dropped).
pub trait Exporter: Send {
    /// Opens the exporter's queue. Called before [`start`](Self::start).
    fn open(&mut self, _context: &ExporterContext) -> Result<(), StartError> {
        Ok(())
    }

    /// Opens the exporter's ports or files, and returns its task. Once `stop` is cancelled, the
    /// task delivers the remaining points and ends.
    fn start(&mut self, stop: Stop) -> Result<Task, StartError>;

    /// Tells the exporter that every component has started, so that it may take over from the
    /// exporter that it replaces.
    fn commit(&mut self) {}

    /// Whether the exporter has a queue. A reload stops an exporter that has no queue before
    /// starting its replacement, since such an exporter may hold a port.
    fn has_queue(&self) -> bool {
        false
    }

    /// Whether the exporter can take another batch. False applies backpressure to the receivers.
    fn has_room(&self) -> bool {
        true
    }

    /// Whether the exporter pushes back when it is full, in place of dropping points.
    fn blocks(&self) -> bool {
        false
    }

    /// Whether the exporter's queue is synced before an acknowledgement. `None` if it has no queue.
    fn syncs(&self) -> Option<bool> {
        None
    }

    /// Takes a batch that results from a logged event, unless an earlier process has queued all of
    /// that batch: it is then only [absorbed](Self::absorb). Nothing of the batch may reach the
    /// queue's files or the backend until the returned work runs, which is once the log is durable.
    fn write_logged(
        &mut self,
        batch: &Batch,
        store: &Store,
        now: Timestamp,
        _stamp: Stamp,
    ) -> Option<Deferred> {
        self.write(batch, store, now)
    }

    /// The stamp of the last batch that an earlier process has queued whole.
    fn last_stamp(&self) -> Option<Stamp> {
        None
    }

    /// Discards the running totals, which a failed recovery may have left out of date.
    fn forget_totals(&mut self) {}

    /// Whether the exporter keeps running totals of delta series, which are state to be recovered.
    fn keeps_totals(&self) -> bool {
        false
    }

    /// Adds a replayed batch, which an earlier process has queued, to the running totals. Sends
    /// nothing.
    fn absorb(&mut self, _batch: &Batch, _store: &Store, _now: Timestamp) {}

    /// Returns the running totals as stored state, or no bytes if there are none.
    fn save_totals(&mut self, _store: &Store) -> Result<Vec<u8>, StateError> {
        Ok(Vec::new())
    }

    /// Reads what an exporter of the same name, and perhaps of another type, has saved.
    fn load_totals(&mut self, _saved: &[u8], _store: &mut Store) -> Result<(), StateError> {
        Ok(())
    }

    /// Takes a batch of points. The sender is acknowledged only after the returned work has run.
    fn write(&mut self, batch: &Batch, store: &Store, now: Timestamp) -> Option<Deferred>;

    /// Returns a future that the acknowledgement of the last write must wait for, after that
    /// write's deferred work has run.
    fn receipt(&self) -> Option<Receipt> {
        None
    }

    /// Returns a future that completes once every point written so far is delivered, or is dropped
    /// and counted.
    fn delivery(&self) -> Option<Receipt> {
        None
    }

    /// Closes the exporter and reports the undelivered points. Called once its task has ended.
    fn close(&mut self) -> Undelivered {
        Undelivered::default()
    }

    /// Frees the cached data that has not been used lately. Called before each sweep of the store.
    fn sweep(&mut self, _now: Timestamp) {}

    /// Calls `keep` with each series whose id the exporter depends on, so that no sweep of the
    /// store removes the series.
    fn holds(&self, _keep: &mut dyn FnMut(SeriesId)) {}
}
