//! Joins receivers, pipelines and exporters, and runs them.
//!
//! All shared state is behind one lock, which a batch takes once. Decompressing and walking the
//! wire happen before it, and compressing after it, on the thread of the request.

mod chain;
mod checkpoint;
mod clock;
mod core;
mod inlet;
mod shared;
mod snapshot;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use chain::Chain;
pub use inlet::{Inlet, QueueFull};
use parking_lot::Mutex;
pub use shared::Shared;
pub use snapshot::Snapshot;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, timeout_at};

use self::core::{Core, Destination};
use crate::component::{Exporter, Receiver, StartError, Stop};
use crate::ledger::{Ledger, Role};
use crate::model::Timestamp;
use crate::store::{Store, Sweep};

const TICK: Duration = Duration::from_millis(250);
const SWEEP: Duration = Duration::from_secs(60);

/// A chain of processors, and the positions in [`Graph`] of what feeds it and what it feeds.
#[allow(missing_docs)]
pub struct Pipeline {
    pub name: String,
    pub receivers: Vec<usize>,
    pub chain: Chain,
    pub exporters: Vec<usize>,
}

/// Built components, with their names, that have not been started.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Graph {
    pub receivers: Vec<(String, Box<dyn Receiver>)>,
    pub pipelines: Vec<Pipeline>,
    pub exporters: Vec<(String, Box<dyn Exporter>)>,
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
    shared: Shared,
    core: Arc<Mutex<Core>>,
    /// The receivers, and the clock.
    inputs: Stage,
    outputs: Stage,
}

#[derive(Default)]
struct Stage {
    stop: Stop,
    tasks: JoinSet<()>,
}

impl Stage {
    async fn finish(&mut self, deadline: Instant) {
        self.stop.cancel();
        while let Ok(Some(_)) = timeout_at(deadline, self.tasks.join_next()).await {}
        self.tasks.shutdown().await;
    }
}

fn blame(role: Role, name: &str) -> impl FnOnce(StartError) -> StartError {
    move |error| StartError(format!("{} `{name}`: {error}", role.word()))
}

impl Engine {
    /// Starts every component. Series may use about `store_bytes`. Needs a Tokio runtime.
    pub fn start(
        mut graph: Graph,
        ledger: &Ledger,
        store_bytes: usize,
        state_dir: Option<&Path>,
    ) -> Result<Self, StartError> {
        if let Some(state_dir) = state_dir {
            graph
                .pipelines
                .iter_mut()
                .try_for_each(|own| own.chain.restore(state_dir, &own.name))?;
        }
        let (mut inputs, mut outputs) = (Stage::default(), Stage::default());
        let fed: Vec<_> = (0..graph.receivers.len()).map(|index| graph.fed_by(index)).collect();
        let (shared, mut tasks) = (Shared::default(), Vec::new());
        let mut destinations = Vec::new();
        for (name, mut exporter) in graph.exporters {
            let task =
                exporter.start(outputs.stop.clone()).map_err(blame(Role::Exporter, &name))?;
            outputs.tasks.spawn(task);
            destinations.push(Destination { name, exporter });
        }
        let core = Core::new(
            Store::new(store_bytes),
            graph.pipelines,
            destinations,
            ledger,
            state_dir.map(Path::to_owned),
        );
        let core = Arc::new(Mutex::new(core));
        for (index, ((name, receiver), fed)) in graph.receivers.into_iter().zip(fed).enumerate() {
            let meter = ledger.meter(Role::Receiver, &name);
            let inlet = Inlet::new(core.clone(), index, fed, shared.clone(), meter);
            let task = receiver.start(inlet, inputs.stop.clone());
            tasks.push(task.map_err(blame(Role::Receiver, &name))?);
        }
        // Only now, so that nothing is acknowledged by a process that then fails to start.
        for task in tasks {
            inputs.tasks.spawn(task);
        }
        inputs.tasks.spawn(keep_time(core.clone(), inputs.stop.clone()));
        watch_store(&core, ledger);
        Ok(Self { shared, core, inputs, outputs })
    }

    /// What its receivers have in common.
    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    /// Completes if a component's task ends by itself, which only a fault can cause.
    pub async fn failed(&mut self) {
        tokio::select! {
            Some(_) = self.inputs.tasks.join_next() => {}
            Some(_) = self.outputs.tasks.join_next() => {}
        }
    }

    /// Stops the receivers, flushes the processors, and lets the exporters deliver what they have
    /// until `patience` runs out. Returns how many points that left undelivered.
    pub async fn shut_down(mut self, patience: Duration) -> u64 {
        let start = Instant::now();
        self.inputs.finish(start + patience / 4).await;
        let deferred = self.core.lock().flush(Timestamp::now());
        let writes = self.core.lock().checkpoints();
        for write in writes.into_iter().map(spawn_blocking).collect::<Vec<_>>() {
            timeout_at(start + patience / 2, write).await.ok();
        }
        deferred.into_iter().for_each(|work| work());
        self.outputs.finish(start + patience).await;
        let report = |Destination { name, exporter }: &Destination| {
            let lost = exporter.backlog();
            if lost > 0 {
                tracing::error!("exporter `{name}`: stopping with {lost} points undelivered");
            }
            lost
        };
        self.core.lock().destinations.iter().map(report).sum()
    }
}

async fn keep_time(core: Arc<Mutex<Core>>, stop: Stop) {
    let (mut next_sweep, mut writing) = (Instant::now() + SWEEP, JoinSet::new());
    while stop.run_until_cancelled(tokio::time::sleep(TICK)).await.is_some() {
        let (deferred, writes) = {
            let mut core = core.lock();
            (core.tick(Timestamp::now()), core.checkpoints())
        };
        deferred.into_iter().for_each(|work| work());
        writes.into_iter().for_each(|write| drop(writing.spawn_blocking(write)));
        while writing.try_join_next().is_some() {}
        if Instant::now() >= next_sweep {
            next_sweep = Instant::now() + SWEEP;
            core.lock().sweep(Sweep::Periodic, Timestamp::now());
        }
    }
    // A component whose state has not changed since will not ask for it to be written again.
    while writing.join_next().await.is_some() {}
}

fn watch_store(core: &Arc<Mutex<Core>>, ledger: &Ledger) {
    let watch = |name, help, read: fn(&Store) -> usize| {
        let core = Arc::downgrade(core);
        let probe = move || core.upgrade().map_or(0, |core| read(&core.lock().store)) as f64;
        ledger.probe((name, Vec::new()), help, Arc::new(probe));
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
