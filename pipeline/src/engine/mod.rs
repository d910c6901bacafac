//! Joins receivers, pipelines and exporters, and runs them.
//!
//! All shared state is behind one lock, which a batch takes once. Decompressing and walking the
//! wire happen before it, and compressing after it unless the encoder has done that, all on
//! the thread of the request.

mod appender;
mod chain;
mod checkpoint;
mod clock;
mod core;
mod link;
mod made;
mod partition;
mod reload;
mod running;
mod shared;
mod snapshot;
pub(crate) mod state_dir;
mod swap;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use appender::{Appender, QueueFull};
pub use chain::Chain;
use gpupipe_model::Timestamp;
use gpupipe_model::store::{Store, Sweep};
use gpupipe_model::time::SWEEP_INTERVAL;
use parking_lot::Mutex;
pub use partition::{Output, Partition};
use running::Running;
pub use shared::Shared;
pub use snapshot::Snapshot;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, timeout_at};

use self::core::Core;
use crate::component::{Deferred, Exporter, ExporterContext, Receiver, StartError, Stop};
use crate::memory::Memory;
use crate::metrics::{Registry, Role};
use crate::ticker;

const TICK: Duration = Duration::from_millis(250);
const QUIET_TICK: Duration = Duration::from_secs(1);

/// Tells whether a component's config has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signature {
    /// Its type.
    pub kind: &'static str,
    /// A hash of its keys, and of the files that they name.
    pub keys: u64,
}

/// Builds a pipeline's processors again, for the [`Partition`] of this name.
pub type Blueprint = Arc<dyn Fn(&str) -> Result<Chain, String> + Send + Sync>;

/// A chain of processors, and the positions in [`Graph`] of what feeds it and what it feeds.
#[allow(missing_docs)]
pub struct Pipeline {
    pub name: String,
    pub receivers: Vec<usize>,
    pub chain: Chain,
    pub blueprint: Option<Blueprint>,
    pub exporters: Vec<usize>,
}

/// Built components, with their names, that have not been started.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Graph {
    pub receivers: Vec<(String, Box<dyn Receiver>)>,
    pub pipelines: Vec<Pipeline>,
    pub exporters: Vec<(String, Box<dyn Exporter>)>,
    /// A component that has none counts as changed at every reload.
    pub signatures: HashMap<(Role, String), Signature>,
}

impl Graph {
    /// The positions of the pipelines that list this receiver.
    pub fn fed_by(&self, receiver: usize) -> Vec<usize> {
        let feeds = |&index: &usize| self.pipelines[index].receivers.contains(&receiver);
        (0..self.pipelines.len()).filter(feeds).collect()
    }
}

/// A running graph.
pub struct Engine {
    context: ExporterContext,
    registry: Registry,
    core: Arc<Mutex<Core>>,
    /// How long exporters may go on delivering once they are stopped.
    patience: Duration,
    signatures: HashMap<(Role, String), Signature>,
    /// The receivers that restart together, with their pipelines.
    team: Vec<(String, Option<Signature>, Vec<String>)>,
    /// A name keeps its id, so that a request that outlasts a reload still finds its pipelines.
    receiver_ids: HashMap<String, usize>,
    receivers: Vec<Running>,
    exporters: Vec<Running>,
    /// Exporters that a reload has taken out.
    retiring: JoinSet<()>,
    timekeeper: Running,
    failed: Stop,
    _lock: Option<std::fs::File>,
}

fn blame(role: Role, name: &str) -> impl FnOnce(StartError) -> StartError {
    move |error| StartError(format!("{} `{name}`: {error}", role.word()))
}

/// Writes checkpoints, but waits for a slow disk only until `deadline`.
async fn persist(writes: Vec<Deferred>, deadline: Instant) {
    for write in writes.into_iter().map(spawn_blocking).collect::<Vec<_>>() {
        timeout_at(deadline, write).await.ok();
    }
}

impl Engine {
    /// Starts every component. `patience` is the time that a shutdown may take.
    pub async fn start(
        graph: Graph,
        registry: &Registry,
        memory: Memory,
        state_dir: Option<PathBuf>,
        patience: Duration,
    ) -> Result<Self, StartError> {
        let lock = state_dir.as_deref().map(state_dir::lock).transpose()?;
        if let Some(folder) = &state_dir {
            state_dir::report_orphans(folder, graph.exporters.iter().map(|(name, _)| &**name));
        }
        let core = Arc::new(Mutex::new(Core::new(memory.clone(), registry, state_dir.clone())));
        watch(&core, &memory, registry);
        let (stop, failed) = (Stop::new(), Stop::new());
        let ticks = Box::pin(keep_time(core.clone(), stop.clone()));
        let mut engine = Self {
            context: ExporterContext {
                state_dir,
                shared: Shared::default(),
                memory,
                predecessor: None,
            },
            registry: registry.clone(),
            core,
            patience,
            signatures: HashMap::new(),
            team: Vec::new(),
            receiver_ids: HashMap::new(),
            receivers: Vec::new(),
            exporters: Vec::new(),
            retiring: JoinSet::new(),
            timekeeper: Running::spawn(String::new(), None, stop, ticks, failed.clone()),
            failed,
            _lock: lock,
        };
        engine.apply(graph).await.map(|()| engine)
    }

    /// What its components have in common, across reloads.
    pub fn shared(&self) -> &Shared {
        &self.context.shared
    }

    /// Completes if a component's task ends by itself, which only a fault can cause.
    pub async fn failed(&self) {
        self.failed.cancelled().await;
    }

    /// Stops the receivers, flushes the processors, and lets the exporters deliver what they have
    /// until its patience runs out. Returns how many points are neither delivered nor on the disk.
    pub async fn shut_down(mut self) -> u64 {
        let (start, patience) = (Instant::now(), self.patience);
        self.receivers.push(self.timekeeper);
        Running::finish(self.receivers, start + patience / 4).await;
        let deferred = self.core.lock().flush(Timestamp::now());
        let writes = self.core.lock().checkpoints();
        persist(writes, start + patience / 2).await;
        deferred.into_iter().for_each(|work| work());
        Running::finish(self.exporters, start + patience).await;
        while self.retiring.join_next().await.is_some() {}
        self.core.lock().destinations.iter_mut().map(|own| own.exporter.close().lost).sum()
    }
}

async fn keep_time(core: Arc<Mutex<Core>>, stop: Stop) {
    let (mut next_sweep, mut writing) = (Instant::now() + SWEEP_INTERVAL, JoinSet::new());
    let mut period = TICK;
    while stop.run_until_cancelled(ticker::next_aligned(period)).await.is_some() {
        let (deferred, writes) = {
            let mut core = core.lock();
            period = if core.is_quiet() { QUIET_TICK } else { TICK };
            (core.tick(Timestamp::now()), core.checkpoints())
        };
        deferred.into_iter().for_each(|work| work());
        writes.into_iter().for_each(|write| drop(writing.spawn_blocking(write)));
        while writing.try_join_next().is_some() {}
        if Instant::now() >= next_sweep {
            next_sweep = Instant::now() + SWEEP_INTERVAL;
            core.lock().sweep(Sweep::Periodic, Timestamp::now());
        }
    }
    // A component whose state has not changed since will not ask for it to be written again.
    while writing.join_next().await.is_some() {}
}

fn watch(core: &Arc<Mutex<Core>>, memory: &Memory, registry: &Registry) {
    let help = "What the process keeps to, by pushing back.";
    registry.gauge(("gpupipe_memory_limit_bytes", Vec::new()), help).set(memory.limit() as u64);
    let (memory, help) = (memory.clone(), "Memory that counts against the limit.");
    registry.probe(
        ("gpupipe_memory_used_bytes", Vec::new()),
        help,
        Arc::new(move || memory.used() as f64),
    );
    let watch = |name, help, read: fn(&Store) -> usize| {
        let core = Arc::downgrade(core);
        let probe = move || core.upgrade().map_or(0, |core| read(&core.lock().store)) as f64;
        registry.probe((name, Vec::new()), help, Arc::new(probe));
    };
    watch(
        "gpupipe_active_series",
        "Series that reached an exporter in the last five minutes and have not ended.",
        Store::active_series,
    );
    watch(
        "gpupipe_store_series",
        "Series in memory, before and after processing.",
        Store::interned_series,
    );
    watch("gpupipe_store_bytes", "Estimated memory of the series store.", Store::bytes);
}
