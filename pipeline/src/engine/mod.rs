//! Joins receivers, pipelines and exporters, and runs them.
//!
//! All shared state is behind one lock, which a batch takes once. A request is decompressed and
//! walked before the lock is taken. Output is compressed after the lock is released, unless the
//! encoder has already done so. All of this runs on the thread of the request.

mod activity;
mod appender;
mod chain;
mod core;
mod destination;
mod environment;
mod graph;
mod link;
mod location;
mod maintenance;
mod partition;
mod pipeline;
mod receiver_states;
mod recipe;
mod recorder;
mod recovery;
mod reload;
mod running;
mod snapshot;
mod staleness;
mod startup;
mod swap;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use appender::{Appender, QueueFull};
pub use chain::Chain;
pub use environment::{Clock, Environment};
use gpupipe_model::store::Store;
pub use graph::{Graph, Signature};
pub use location::StateDir;
use parking_lot::Mutex;
pub use partition::{Output, Partition};
pub use pipeline::{ChainFactory, Pipeline};
pub use recipe::{ProcessorFactory, Recipe};
pub use snapshot::Snapshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use self::core::{Core, run_deferred};
use self::graph::CoupledReceiver;
use self::recovery::event::Step;
use self::running::Running;
use crate::component::{ExporterContext, StartError, Stop};
use crate::memory::Memory;
use crate::metrics::{Registry, Role};
pub use crate::shared::Shared;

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
    /// The periodic work. `None` until the first graph has been applied.
    tick_task: Option<Running>,
    failed: Stop,
    state_dir: StateDir,
}

impl Engine {
    /// Starts every component of `graph`. A later shutdown may take up to `shutdown_timeout`.
    pub async fn start(
        graph: Graph,
        environment: Environment,
        state_dir: StateDir,
        shutdown_timeout: Duration,
    ) -> Result<Self, StartError> {
        let Environment { disk, memory, registry, .. } = environment.clone();
        let core = Arc::new(Mutex::new(Core::new(environment)));
        register_gauges(&core, &memory, &registry);
        let mut engine = Self {
            context: ExporterContext {
                state_dir: None,
                disk,
                shared: Shared::default(),
                memory,
                predecessor: None,
            },
            registry,
            core,
            shutdown_timeout,
            signatures: HashMap::new(),
            coupled_receivers: Vec::new(),
            receiver_ids: HashMap::new(),
            receivers: Vec::new(),
            exporters: Vec::new(),
            draining_exporters: JoinSet::new(),
            tick_task: None,
            failed: Stop::new(),
            state_dir,
        };
        engine.apply(graph).await?;
        let stop = Stop::new();
        let work = Box::pin(maintenance::run(engine.core.clone(), stop.clone()));
        engine.tick_task =
            Some(Running::spawn(String::new(), None, stop, work, engine.failed.clone()));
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

    /// Stops the receivers, saves or flushes the processors, and lets the exporters deliver their queues
    /// until the shutdown timeout. Returns how many points are neither delivered nor on the disk.
    pub async fn shut_down(mut self) -> u64 {
        let start = Instant::now();
        let timeout = self.shutdown_timeout;
        self.receivers.extend(self.tick_task);
        Running::stop_all(self.receivers, start + timeout / 4).await;
        close_pipelines(&self.core, start + timeout * 3 / 4).await;
        Running::stop_all(self.exporters, start + timeout).await;
        while self.draining_exporters.join_next().await.is_some() {}
        let mut core = self.core.lock();
        core.destinations.iter_mut().map(|destination| destination.exporter.close().lost).sum()
    }
}

/// Takes the last snapshot, and waits for a slow disk only until `deadline`. If the next process will
/// find no state, flushes the processors instead.
async fn close_pipelines(core: &Mutex<Core>, deadline: Instant) {
    let journal = core.lock().journal();
    if let Some(journal) = &journal {
        let deferred = core.lock().close(Step::Suspend);
        run_deferred(deferred);
        // Without this snapshot, the next process replays the log to the same state.
        timeout_at(deadline, maintenance::take_snapshot(core, true)).await.ok();
        if journal.has_snapshot() || Instant::now() >= deadline {
            return;
        }
    }
    let deferred = core.lock().close(Step::Flush);
    run_deferred(deferred);
    if let Some(journal) = journal {
        let disk = core.lock().environment.disk.clone();
        timeout_at(deadline, crate::disk::run(&*disk, move || journal.commit())).await.ok();
    }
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
