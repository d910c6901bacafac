//! A receiver's way into the engine.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::checkpoint::Checkpoint;
use super::core::Core;
use super::{Shared, Snapshot};
use crate::component::{ExporterContext, Receipt, StartError, Stateful};
use crate::memory::Memory;
use crate::metrics::{Counter, Meter};

/// How often a receiver that is held back looks for room.
const POLL: Duration = Duration::from_millis(10);
/// How long a request waits for room before its sender is told to come back.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long it then waits for its points to reach the disk, or failing that the backend.
const DISK_PATIENCE: Duration = Duration::from_secs(5);
const POOLED_BATCHES: usize = 4;

/// The sender must try again. Either there was no room, and nothing was taken; or a queue could not
/// make the points safe in time, and they may be delivered twice.
#[derive(Debug, thiserror::Error)]
#[error("an exporter's queue or disk is full, or gpupipe is shutting down; try again later")]
pub struct QueueFull;

/// Takes one receiver's points to every pipeline that lists it.
#[derive(Clone)]
pub struct Appender {
    pub(super) core: Arc<Mutex<Core>>,
    pub(super) receiver: usize,
    pipelines: Arc<[usize]>,
    shared: Shared,
    process_state: Shared,
    memory: Memory,
    meter: Meter,
    pub(super) received: Counter,
    pool: Arc<Mutex<Vec<Batch>>>,
}

impl Appender {
    pub(super) fn new(
        core: Arc<Mutex<Core>>,
        receiver: usize,
        pipelines: Vec<usize>,
        shared: Shared,
        context: &ExporterContext,
        meter: Meter,
    ) -> Self {
        let help = "Points that a receiver took in, stale markers and rejected points included.";
        let received = meter.counter("gpupipe_points_received_total", help, &[]);
        let (pipelines, pool) = (pipelines.into(), Arc::default());
        core.lock().received.insert(receiver, received.clone());
        let (process_state, memory) = (context.shared.clone(), context.memory.clone());
        Self { core, receiver, pipelines, shared, process_state, memory, meter, received, pool }
    }

    /// The positions of the pipelines that it feeds.
    pub fn pipelines(&self) -> &[usize] {
        &self.pipelines
    }

    /// What it has in common with the receivers that started with it. Those that
    /// [read](crate::component::Receiver::reads) something always start together.
    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    /// What outlasts a reload.
    pub fn process_state(&self) -> &Shared {
        &self.process_state
    }

    /// The process's memory.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The receiver's metrics and name.
    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    /// Restores `state`, and stores it from now on, if there is a `state_dir`. It is locked under
    /// the engine's lock.
    pub fn keep(&self, state: Arc<Mutex<dyn Stateful>>) -> Result<(), StartError> {
        let mut core = self.core.lock();
        if let Some(state_dir) = &core.state_dir {
            let file = Checkpoint::open(state_dir, None, &self.meter, &mut *state.lock())?;
            core.kept.push((self.receiver, state, Arc::new(file)));
        }
        Ok(())
    }

    /// An empty batch from the pool, to which submitting returns it.
    pub fn batch(&self) -> Batch {
        // A processor may have swapped a pooled batch for one of its own.
        let mut batch = self.pool.lock().pop().unwrap_or_default();
        batch.set_memory_limit(self.memory.limit());
        batch
    }

    /// Accounts for points that arrived but never reached a batch.
    pub fn reject(&self, reason: &str, points: u64) {
        if points > 0 {
            self.received.add(points);
            self.meter.dropped(reason).add(points);
        }
    }

    /// Submits what a sender pushed. `fill` runs under the engine's lock, once there is room, and
    /// must leave only interned series in the batch. On `Ok`, every exporter has the points.
    pub async fn submit<R>(
        &self,
        batch: Batch,
        fill: impl FnOnce(&mut Batch, &mut Store) -> R,
    ) -> Result<R, QueueFull> {
        let deadline = Instant::now() + PATIENCE;
        self.enter(batch, Some(deadline), |batch, core| fill(batch, &mut core.store)).await
    }

    /// Submits what the receiver made itself, waiting as long as it takes for room.
    pub async fn submit_own(&self, fill: impl FnOnce(&mut Batch, &mut Store)) {
        let fill = |batch: &mut Batch, core: &mut Core| {
            fill(batch, &mut core.store);
            core.made.entry(self.receiver).or_default().note(batch.iter());
        };
        self.enter(self.batch(), None, fill).await.ok();
    }

    /// Submits everything that one source has at `time`, waiting as long as it takes for room.
    ///
    /// A series of the source's last snapshot that is missing from this one gets a stale marker.
    /// Of a repeated series, the first point stays. `fill` is shown the last snapshot.
    pub async fn submit_snapshot(
        &self,
        source: usize,
        time: Timestamp,
        batch: Batch,
        fill: impl FnOnce(&mut Batch, &mut Store, &Snapshot),
    ) {
        let repeats = self.enter(batch, None, |batch, core| {
            let snapshot = core.snapshots.entry((self.receiver, source)).or_default();
            fill(batch, &mut core.store, snapshot);
            batch.set_whole(true);
            let repeats = snapshot.advance(batch, time);
            if snapshot.is_empty() {
                core.snapshots.remove(&(self.receiver, source));
            }
            repeats
        });
        self.reject("duplicate", repeats.await.unwrap_or_default());
    }

    /// Forgets a source's last snapshot and ends none of its series: another process goes on with them.
    pub fn abandon(&self, source: usize) {
        self.core.lock().snapshots.remove(&(self.receiver, source));
    }

    /// Takes up these sources from the receiver that a reload has stopped. If that `is_all`,
    /// the series of the others end at once, and otherwise in a few seconds.
    pub fn claim(&self, sources: &HashSet<usize>, is_all: bool) {
        let deferred = {
            let mut core = self.core.lock();
            let is_gone = |source| is_all && !sources.contains(&source);
            let deferred = core.end_sources(self.receiver, is_gone, Timestamp::now());
            for &source in sources {
                core.snapshots.entry((self.receiver, source)).and_modify(|own| own.left = None);
            }
            deferred
        };
        deferred.into_iter().for_each(|work| work());
    }

    /// Whether its exporters can take a batch.
    pub fn has_room(&self) -> bool {
        self.core.lock().has_room(self.receiver)
    }

    /// Completes once its exporters have delivered, or dropped and counted, all that they have now.
    pub fn delivery(&self) -> Receipt {
        let receipts = self.core.lock().deliveries(self.receiver);
        Box::pin(async move {
            for receipt in receipts {
                if !receipt.await {
                    return false;
                }
            }
            true
        })
    }

    /// Completes once its exporters can take a batch. Returns whether it had to wait.
    pub async fn room(&self) -> bool {
        let mut has_waited = false;
        while !self.has_room() {
            has_waited = true;
            tokio::time::sleep(POLL * 10).await;
        }
        has_waited
    }

    pub(super) fn recycle(&self, mut batch: Batch) {
        batch.clear();
        let mut pool = self.pool.lock();
        if pool.len() < POOLED_BATCHES && !batch.is_oversized() {
            pool.push(batch);
        }
    }

    async fn enter<R>(
        &self,
        mut batch: Batch,
        deadline: Option<Instant>,
        fill: impl FnOnce(&mut Batch, &mut Core) -> R,
    ) -> Result<R, QueueFull> {
        let (result, deferred, receipts) = loop {
            {
                // Room is checked under the same lock as the write, so that a refusal changes no
                // state and a queue overshoots by one batch at most.
                let mut core = self.core.lock();
                if core.has_room(self.receiver) {
                    let result = fill(&mut batch, &mut core);
                    self.received.add(batch.len() as u64);
                    let deferred = core.route(self.receiver, &mut batch, Timestamp::now());
                    // Only a sender waits for an acknowledgement.
                    break (result, deferred, deadline.map(|_| core.receipts(self.receiver)));
                }
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(QueueFull);
            }
            tokio::time::sleep(POLL).await;
        };
        deferred.into_iter().for_each(|work| work());

        self.recycle(batch);
        let deadline = Instant::now() + DISK_PATIENCE;
        for receipt in receipts.into_iter().flatten() {
            timeout_at(deadline, receipt)
                .await
                .unwrap_or_default()
                .then_some(())
                .ok_or(QueueFull)?;
        }
        Ok(result)
    }
}
