//! The handle through which a receiver submits points to the engine.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::core::{Core, SourceId, run_deferred};
use super::snapshot::Snapshot;
use crate::component::{ExporterContext, Receipt, Stateful};
use crate::memory::Memory;
use crate::metrics::{Counter, Meter};
use crate::shared::Shared;

/// How often a receiver under backpressure checks whether the exporters have room.
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long a request waits for room in the exporters before its sender is told to retry.
const ROOM_TIMEOUT: Duration = Duration::from_secs(1);
/// How long an accepted request waits for its points to reach the disk or, failing that, the backend.
const DISK_TIMEOUT: Duration = Duration::from_secs(5);
const POOLED_BATCHES: usize = 4;

/// The error that tells a sender to try again. Either there was no room, and no point was taken; or
/// a queue could not make the points durable in time, and they may be delivered twice.
#[derive(Debug, thiserror::Error)]
#[error(
    "an exporter's queue or disk is full, `state_dir` cannot be written, or gpupipe is shutting down; try again later"
)]
pub struct QueueFull;

/// Takes one receiver's points to every pipeline that lists the receiver.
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
        core.lock().received.insert(receiver, received.clone());
        Self {
            core,
            receiver,
            pipelines: pipelines.into(),
            shared,
            process_state: context.shared.clone(),
            memory: context.memory.clone(),
            meter,
            received,
            pool: Arc::default(),
        }
    }

    /// The positions of the pipelines that the receiver feeds.
    pub fn pipelines(&self) -> &[usize] {
        &self.pipelines
    }

    /// The state that is shared by the receivers that started together. Receivers that
    /// [read](crate::component::Receiver::reads) a common thing always start together.
    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    /// The state that all components share, and that outlasts a reload.
    pub fn process_state(&self) -> &Shared {
        &self.process_state
    }

    /// The process's memory limit and usage.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The receiver's name, metrics and log span.
    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    /// Restores the receiver's `state`, and keeps it across reloads and restarts from now on. The
    /// engine locks `state` while holding its own lock.
    pub fn keep(&self, state: Arc<Mutex<dyn Stateful>>) {
        let mut core = self.core.lock();
        let now = core.environment.now();
        core.receiver_states.keep(self.receiver, &self.meter, state, now);
    }

    /// Takes an empty batch from the receiver's pool. Submitting the batch returns it to the pool.
    pub fn batch(&self) -> Batch {
        // The memory limit is set each time, since a processor may have replaced a pooled batch.
        let mut batch = self.pool.lock().pop().unwrap_or_default();
        batch.set_memory_limit(self.memory.limit());
        batch
    }

    /// Counts points that arrived but never reached a batch, as received and as dropped for `reason`.
    pub fn reject(&self, reason: &str, points: u64) {
        if points > 0 {
            self.received.add(points);
            self.meter.dropped(reason).add(points);
        }
    }

    /// Submits a sender's points. `fill` runs under the engine's lock, once there is room, and
    /// must leave only interned series in the batch. On `Ok`, every exporter has the points.
    pub async fn submit<R>(
        &self,
        batch: Batch,
        fill: impl FnOnce(&mut Batch, &mut Store) -> R,
    ) -> Result<R, QueueFull> {
        let deadline = Instant::now() + ROOM_TIMEOUT;
        self.submit_when_room(batch, Some(deadline), |batch, core| fill(batch, &mut core.store))
            .await
    }

    /// Submits points that the receiver generated, waiting as long as it takes for room.
    pub async fn submit_generated(&self, fill: impl FnOnce(&mut Batch, &mut Store)) {
        let fill = |batch: &mut Batch, core: &mut Core| {
            fill(batch, &mut core.store);
            core.generated.entry(self.receiver).or_default().record(batch.iter());
        };
        self.submit_when_room(self.batch(), None, fill).await.ok();
    }

    /// Submits everything that one source has at `time`, waiting as long as it takes for room.
    ///
    /// A series of the source's last snapshot that is missing from this one gets a stale marker.
    /// If a series is repeated, its first point is kept. `fill` is given the last snapshot.
    pub async fn submit_snapshot(
        &self,
        source: usize,
        time: Timestamp,
        batch: Batch,
        fill: impl FnOnce(&mut Batch, &mut Store, &Snapshot),
    ) {
        let source = self.source_id(source);
        let repeats = self.submit_when_room(batch, None, |batch, core| {
            let snapshot = core.snapshots.entry(source).or_default();
            fill(batch, &mut core.store, snapshot);
            batch.set_whole(true);
            let repeats = snapshot.advance(batch, time);
            if snapshot.is_empty() {
                core.snapshots.remove(&source);
            }
            repeats
        });
        self.reject("duplicate", repeats.await.unwrap_or_default());
    }

    /// Forgets a source's last snapshot without ending its series, because another process has
    /// taken over the source.
    pub fn abandon(&self, source: usize) {
        self.core.lock().snapshots.remove(&self.source_id(source));
    }

    /// Takes over `sources` from the receiver that a reload has stopped, so that their series go on.
    ///
    /// The series of the old receiver's other sources get stale markers: at once if `is_complete`
    /// says that no more sources will be claimed, and otherwise in a few seconds.
    pub fn claim(&self, sources: &HashSet<usize>, is_complete: bool) {
        let mut core = self.core.lock();
        let is_gone = |source| is_complete && !sources.contains(&source);
        let now = core.environment.now();
        let deferred = core.end_sources(self.receiver, is_gone, now);
        for &source in sources {
            if let Some(snapshot) = core.snapshots.get_mut(&self.source_id(source)) {
                snapshot.stopped_at = None;
            }
        }
        drop(core);
        run_deferred(deferred);
    }

    fn source_id(&self, source: usize) -> SourceId {
        SourceId { receiver: self.receiver, source }
    }

    /// Whether all of the receiver's exporters can take a batch.
    pub fn has_room(&self) -> bool {
        self.core.lock().has_room(self.receiver)
    }

    /// Completes once the receiver's exporters have delivered, or dropped and counted, all of the
    /// points that they hold now.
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

    /// Waits until the receiver's exporters can take a batch. Returns whether there was any wait.
    pub async fn room(&self) -> bool {
        let mut has_waited = false;
        while !self.has_room() {
            has_waited = true;
            tokio::time::sleep(ROOM_POLL_INTERVAL * 10).await;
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

    /// Waits for room, then fills the batch and routes it. With a `deadline` the caller is a sender
    /// that wants an acknowledgement, so this also waits until the points are durable.
    async fn submit_when_room<R>(
        &self,
        mut batch: Batch,
        deadline: Option<Instant>,
        fill: impl FnOnce(&mut Batch, &mut Core) -> R,
    ) -> Result<R, QueueFull> {
        let (result, deferred, receipts) = loop {
            {
                // The receiver's log span is entered here, because the receiver may submit from a
                // task that it has spawned outside that span.
                let _span = self.meter.span().enter();
                // Room is checked under the same lock as the write, so that a refusal changes no
                // state and a queue overshoots by one batch at most.
                let mut core = self.core.lock();
                let wants_acknowledgement = deadline.is_some();
                if core.has_room(self.receiver)
                    && (!wants_acknowledgement || core.can_acknowledge(self.receiver))
                {
                    let result = fill(&mut batch, &mut core);
                    self.received.add(batch.len() as u64);
                    let now = core.environment.now();
                    let deferred = core.route(self.receiver, &mut batch, now);
                    let receipts = if wants_acknowledgement {
                        core.receipts(self.receiver)
                    } else {
                        Vec::new()
                    };
                    break (result, deferred, receipts);
                }
                core.note_refusal(self.receiver);
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                tracing::debug!(parent: self.meter.span(), "refused a batch: a queue or the log has no room");
                return Err(QueueFull);
            }
            tokio::time::sleep(ROOM_POLL_INTERVAL).await;
        };
        run_deferred(deferred);

        self.recycle(batch);
        let deadline = Instant::now() + DISK_TIMEOUT;
        for receipt in receipts {
            if timeout_at(deadline, receipt).await != Ok(true) {
                tracing::debug!(parent: self.meter.span(), "refused a batch: it is not durable yet");
                return Err(QueueFull);
            }
        }
        Ok(result)
    }
}
