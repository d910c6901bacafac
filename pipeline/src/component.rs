//! What a receiver, a processor and an exporter are.
//!
//! A component's config type builds it. Building touches neither the network nor a GPU, so
//! `gpupipe check` is just a build; `start` does the rest.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::time::Duration;

use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::{Batch, Timestamp};
use serde::de::DeserializeOwned;
pub use tokio_util::sync::CancellationToken as Stop;

use crate::config::{ConfigError, FileCache};
use crate::engine::{Appender, Shared, state_dir};
use crate::memory::Memory;
use crate::metrics::Meter;
use crate::shard::Shard;

/// A component's background work. It must end soon after its [`Stop`] is cancelled.
pub type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Work that needs no shared state. It runs outside the engine's lock, before the acknowledgement.
pub type Deferred = Box<dyn FnOnce() + Send>;

/// Gives true once some points have come as far as was asked.
pub type Receipt = Pin<Box<dyn Future<Output = bool> + Send>>;

/// Why a component cannot start, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(pub String);

/// What a component is given when it is built.
pub struct Context<'a> {
    /// Its metrics, and its name.
    pub meter: Meter,
    /// The folder of the config file.
    pub directory: &'a Path,
    /// Reads the files that [`Config::files`] names.
    pub files: FileCache,
    /// The part of its pipeline's input that a processor sees.
    pub shard: Shard,
}

impl<'a> Context<'a> {
    /// One that has read no file yet.
    pub fn new(meter: Meter, directory: &'a Path) -> Self {
        Self { meter, directory, files: FileCache::default(), shard: Shard::default() }
    }

    /// A path from the config. A relative one starts at the config file.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.directory.join(path)
    }

    /// As [`resolve`](Self::resolve), for a key that `${VAR:-}` may leave empty.
    pub fn resolve_unless_empty(&self, path: &Path) -> Option<PathBuf> {
        (!path.as_os_str().is_empty()).then(|| self.resolve(path))
    }
}

/// Where an exporter runs.
#[derive(Clone)]
pub struct ExporterContext {
    /// The folder for what outlasts the process.
    pub state_dir: Option<PathBuf>,
    /// What outlasts a reload.
    pub shared: Shared,
    /// The process's memory.
    pub memory: Memory,
    /// The exporter that the same reload has removed from the same pipelines.
    pub predecessor: Option<String>,
}

impl ExporterContext {
    /// The folder for an exporter's queue.
    pub fn queue_dir(&self, exporter: &str) -> Option<PathBuf> {
        self.state_dir.as_deref().map(|folder| state_dir::queue_dir(folder, exporter))
    }

    /// The name of an exporter's queue for one shard.
    pub fn shard_queue(exporter: &str, shard: u64) -> String {
        state_dir::shard_queue(exporter, shard)
    }

    /// The shards for which an exporter has a queue on the disk.
    pub fn stored_shards(&self, exporter: &str) -> Vec<u64> {
        self.state_dir.iter().flat_map(|folder| state_dir::shards(folder, exporter)).collect()
    }
}

/// What an exporter had not delivered when it was closed.
#[derive(Default)]
pub struct Leftovers {
    /// All such points.
    pub points: u64,
    /// Those that are not on the disk.
    pub lost: u64,
}

/// A component's table in the config. `C` is `dyn Receiver`, `dyn Processor` or `dyn Exporter`.
pub trait Config<C: ?Sized>: DeserializeOwned {
    /// Keys under which `${…}` is not an environment variable.
    const LITERAL_KEYS: &'static [&'static str] = &[];

    /// The files that building reads. A change in one is a change of the config.
    fn files(&self) -> Vec<&Path> {
        Vec::new()
    }

    /// Validates the config and makes the component.
    fn build(self, context: &Context<'_>) -> Result<Box<C>, ConfigError>;
}

/// A source of points.
pub trait Receiver: Send {
    /// Opens what it needs, and returns the task that feeds `inlet`.
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError>;

    /// What it reads, if other receivers can read that too. Those that name the same thing merge
    /// their points, and so must share all of their pipelines or none.
    fn reads(&self) -> Option<&'static str> {
        None
    }

    /// Whether it submits through [`Appender::partition`]. It then restarts when its pipelines change.
    fn is_partitioned(&self) -> bool {
        false
    }
}

/// A step of a pipeline. It does no I/O and reads no clock.
///
/// Every point that it removes must be counted with [`Meter::dropped`].
pub trait Processor: Send {
    /// Changes, removes or adds points. Those that it adds must be counted with
    /// [`Meter::produced`].
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp);

    /// Adds to `out` whatever has become due. Called several times a second.
    fn tick(&mut self, _out: &mut Batch, _store: &mut Store, _now: Timestamp) {}

    /// Adds to `out` whatever would be lost by stopping.
    fn flush(&mut self, _out: &mut Batch, _store: &mut Store, _now: Timestamp) {}

    /// Names the series whose ids it depends on, so that no sweep removes them.
    fn holds(&self, _keep: &mut dyn FnMut(SeriesId)) {}

    /// What its rules would do to a new series, a sentence for each step, for `gpupipe explain`.
    fn explain(&self, _series: SeriesView<'_>) -> Vec<String> {
        Vec::new()
    }

    /// The longest that a sample can wait in it before all results of that are out.
    fn delay(&self) -> Duration {
        Duration::ZERO
    }

    /// While this is on, the counters that it makes neither go out nor keep what they gain: an
    /// earlier process may have counted the same input.
    fn withhold_totals(&mut self, _is_on: bool) {}

    /// Says that a reload has added it, so that samples have gone by unseen.
    fn join_late(&mut self) {}

    /// A reload gives a changed processor its predecessor's state only if this is the same.
    fn lineage(&self) -> u64 {
        0
    }

    /// A time at which every series that it still makes has a point. After a reload, its
    /// predecessor's other series are ended by this.
    fn complete_at(&self) -> Option<Timestamp> {
        None
    }

    /// Whether it turns each series into one other at most, and tells which in
    /// [`renamed`](Self::renamed). A reload then ends the series that it no longer gives.
    fn renames(&self) -> bool {
        false
    }

    /// What it last made of `series`.
    fn renamed(&self, _series: SeriesId) -> Option<SeriesId> {
        None
    }

    /// Itself, if it has state to keep across a restart.
    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        None
    }
}

/// A component whose state the engine keeps under `state_dir`, if there is one.
pub trait Stateful: Send {
    /// Says, before anything else, that its state will be kept.
    fn attach(&mut self) {}

    /// Says, before the flush, that nothing will take up its state after all.
    fn detach(&mut self) {}

    /// Takes up what an earlier process stored. On an error it must have changed nothing.
    fn restore(&mut self, state: &[u8], now: Timestamp) -> Result<(), String>;

    /// Its state, if that should be stored now. Asked after each tick and after the flush. It is on
    /// the disk before the next tick, so what waits until then is never ahead of it.
    fn checkpoint(&mut self) -> Option<Vec<u8>>;
}

/// A destination of points.
///
/// Every point that it is given must end up counted as [sent](Meter::sent) or
/// [dropped](Meter::dropped).
pub trait Exporter: Send {
    /// Finds its queue. Called before [`start`](Self::start).
    fn open(&mut self, _site: &ExporterContext) -> Result<(), StartError> {
        Ok(())
    }

    /// Opens what it needs, and returns its task. After `stop` the task delivers what is left.
    fn start(&mut self, stop: Stop) -> Result<Task, StartError>;

    /// Says that every component has started, so that it may take over from its predecessor.
    fn commit(&mut self) {}

    /// One with none is stopped before its successor starts, since it may hold a port.
    fn has_queue(&self) -> bool {
        false
    }

    /// False pushes back on the receivers.
    fn has_room(&self) -> bool {
        true
    }

    /// Takes the points. Once the returned work has run, they are acknowledged to their sender.
    fn write(&mut self, batch: &Batch, store: &Store, now: Timestamp) -> Option<Deferred>;

    /// What the acknowledgement of the last write must wait for, once that work has run.
    fn receipt(&self) -> Option<Receipt> {
        None
    }

    /// Completes once all that it has been given is delivered, or dropped and counted.
    fn delivery(&self) -> Option<Receipt> {
        None
    }

    /// Called once its task has ended.
    fn close(&mut self) -> Leftovers {
        Leftovers::default()
    }

    /// Forgets what it has not needed lately. Called before each sweep of the store.
    fn sweep(&mut self, _now: Timestamp) {}

    /// Names the series whose ids it depends on, so that no sweep removes them.
    fn holds(&self, _keep: &mut dyn FnMut(SeriesId)) {}
}
