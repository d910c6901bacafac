//! Joins receivers, pipelines and exporters, and runs them.
//!
//! All shared state is behind one lock, which a batch takes once. A request is decompressed and
//! walked before the lock is taken. Output is compressed after the lock is released, unless the
//! encoder has already done so. All of this runs on the thread of the request.

mod appender;
mod chain;
mod checkpoint;
mod clock;
mod core;
mod graph;
mod link;
mod location;
mod partition;
mod pipeline;
mod reload;
mod running;
mod snapshot;
mod staleness;
mod swap;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use appender::{Appender, QueueFull};
pub use chain::Chain;
use gpupipe_model::Timestamp;
use gpupipe_model::store::{Store, Sweep};
use gpupipe_model::time::SWEEP_INTERVAL;
pub use graph::{Graph, Signature};
pub use location::StateDir;
use parking_lot::Mutex;
pub use partition::{Output, Partition};
pub use pipeline::{ChainFactory, Pipeline};
pub use snapshot::Snapshot;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, timeout_at};

use self::core::{Core, run_deferred};
use self::graph::CoupledReceiver;
use self::running::Running;
use crate::component::{Deferred, ExporterContext, StartError, Stop};
use crate::memory::Memory;
use crate::metrics::{Registry, Role};
pub use crate::shared::Shared;
use crate::{state_dir, ticker};

/// How often processors are ticked.
const TICK: Duration = Duration::from_millis(250);
/// How often the engine wakes when it has no processor to tick and memory to spare.
const IDLE_TICK: Duration = Duration::from_secs(1);

/// Runs a [`Graph`], and replaces it with another on a reload.
pub struct Engine {
    context: ExporterContext,
    registry: Registry,
    core: Arc<Mutex<Core>>,
    /// How long a shutdown may take, and how long an exporter that a reload has removed may go on
    /// delivering.
    shutdown_timeout: Duration,
    signatures: HashMap<(Role, String), Signature>,
    coupled_receivers: Vec<CoupledReceiver>,
    /// The id of each receiver, by name. A name keeps its id across reloads, so that a request that
    /// outlasts a reload still finds its pipelines.
    receiver_ids: HashMap<String, usize>,
    receivers: Vec<Running>,
    exporters: Vec<Running>,
    /// The tasks that drain and close the exporters that a reload has removed.
    draining_exporters: JoinSet<()>,
    tick_task: Running,
    failed: Stop,
    _state_dir_lock: Option<std::fs::File>,
}

impl Engine {
    /// Starts every component of `graph`. A later shutdown may take up to `shutdown_timeout`.
    pub async fn start(
        graph: Graph,
        registry: &Registry,
        memory: Memory,
        state_dir: StateDir,
        shutdown_timeout: Duration,
    ) -> Result<Self, StartError> {
        let state_dir = match state_dir {
            StateDir::Off => None,
            StateDir::Chosen(folder) => Some(folder),
            StateDir::Default(folder) => folder.ok(),
        };
        let mut lock = None;
        if let Some(folder) = &state_dir {
            lock = Some(state_dir::lock(folder)?);
            state_dir::report_orphans(folder, graph.exporters.iter().map(|(name, _)| &**name));
        }
        let core = Arc::new(Mutex::new(Core::new(memory.clone(), registry, state_dir.clone())));
        register_gauges(&core, &memory, registry);
        let stop = Stop::new();
        let failed = Stop::new();
        let ticks = Box::pin(tick_until_stopped(core.clone(), stop.clone()));
        let mut engine = Self {
            context: ExporterContext {
                state_dir,
                disk: Arc::new(crate::disk::LocalDisk),
                shared: Shared::default(),
                memory,
                predecessor: None,
            },
            registry: registry.clone(),
            core,
            shutdown_timeout,
            signatures: HashMap::new(),
            coupled_receivers: Vec::new(),
            receiver_ids: HashMap::new(),
            receivers: Vec::new(),
            exporters: Vec::new(),
            draining_exporters: JoinSet::new(),
            tick_task: Running::spawn(String::new(), None, stop, ticks, failed.clone()),
            failed,
            _state_dir_lock: lock,
        };
        engine.apply(graph).await?;
        Ok(engine)
    }

    /// The state that the engine's components share, and that outlasts a reload.
    pub fn shared(&self) -> &Shared {
        &self.context.shared
    }

    /// Completes if a component's task ends without being stopped, which only a fault can cause.
    pub async fn failed(&self) {
        self.failed.cancelled().await;
    }

    /// Stops the receivers, flushes the processors, and lets the exporters deliver their queues
    /// until the shutdown timeout. Returns how many points are neither delivered nor on the disk.
    pub async fn shut_down(mut self) -> u64 {
        let start = Instant::now();
        let timeout = self.shutdown_timeout;
        self.receivers.push(self.tick_task);
        Running::stop_all(self.receivers, start + timeout / 4).await;
        let deferred = self.core.lock().flush(Timestamp::now());
        let writes = self.core.lock().due_checkpoints();
        write_checkpoints(writes, start + timeout / 2).await;
        run_deferred(deferred);
        Running::stop_all(self.exporters, start + timeout).await;
        while self.draining_exporters.join_next().await.is_some() {}
        let mut core = self.core.lock();
        core.destinations.iter_mut().map(|destination| destination.exporter.close().lost).sum()
    }
}

/// Runs checkpoint writes in parallel, and waits for a slow disk only until `deadline`.
async fn write_checkpoints(writes: Vec<Deferred>, deadline: Instant) {
    let tasks: Vec<_> = writes.into_iter().map(spawn_blocking).collect();
    for task in tasks {
        timeout_at(deadline, task).await.ok();
    }
}

/// Does the engine's periodic work: ticks the processors, writes checkpoints and sweeps the store.
async fn tick_until_stopped(core: Arc<Mutex<Core>>, stop: Stop) {
    let mut next_sweep = Instant::now() + SWEEP_INTERVAL;
    let mut writing = JoinSet::new();
    let mut period = TICK;
    while stop.run_until_cancelled(ticker::next_aligned(period)).await.is_some() {
        let (deferred, writes) = {
            let mut core = core.lock();
            period = if core.is_idle() { IDLE_TICK } else { TICK };
            (core.tick(Timestamp::now()), core.due_checkpoints())
        };
        run_deferred(deferred);
        for write in writes {
            writing.spawn_blocking(write);
        }
        while writing.try_join_next().is_some() {}
        if Instant::now() >= next_sweep {
            next_sweep = Instant::now() + SWEEP_INTERVAL;
            core.lock().sweep(Sweep::Periodic, Timestamp::now());
        }
    }
    // Checkpoint writes in progress must finish before the shutdown goes on: a component whose
    // state has not changed since its last checkpoint will not ask for another.
    while writing.join_next().await.is_some() {}
}

/// Registers the gauges of the process's memory and of the series store.
fn register_gauges(core: &Arc<Mutex<Core>>, memory: &Memory, registry: &Registry) {
    let help = "What the process keeps to, by pushing back.";
    registry.gauge(("gpupipe_memory_limit_bytes", Vec::new()), help).set(memory.limit() as u64);
    let memory = memory.clone();
    registry.probe(
        ("gpupipe_memory_used_bytes", Vec::new()),
        "Memory that counts against the limit.",
        Arc::new(move || memory.used() as f64),
    );
    let store_gauge = |name, help, read: fn(&Store) -> usize| {
        let core = Arc::downgrade(core);
        let probe = move || core.upgrade().map_or(0, |core| read(&core.lock().store)) as f64;
        registry.probe((name, Vec::new()), help, Arc::new(probe));
    };
    store_gauge(
        "gpupipe_active_series",
        "Series that reached an exporter in the last five minutes and have not ended.",
        Store::active_series,
    );
    store_gauge(
        "gpupipe_store_series",
        "Series in memory, before and after processing.",
        Store::interned_series,
    );
    store_gauge("gpupipe_store_bytes", "Estimated memory of the series store.", Store::bytes);
}
