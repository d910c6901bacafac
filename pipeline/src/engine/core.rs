//! The state behind the engine's lock, and the path of a batch through the pipelines.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::store::{Pressure, Store, Sweep};
use gpupipe_model::{Batch, Timestamp};
use parking_lot::Mutex;
use slab::Slab;

use super::chain::Chain;
use super::checkpoint::Checkpoint;
use super::clock::Clock;
use super::pipeline::Pipeline;
use super::snapshot::Snapshot;
use super::staleness::StalenessTracker;
use crate::component::{Deferred, Exporter, Receipt, Stateful};
use crate::memory::Memory;
use crate::metrics::{Counter, Meter, Registry};

/// How long a receiver that a reload has restarted has to send the old receiver's series again.
/// After this time, the missing series get stale markers.
const RESTART_GRACE: Duration = Duration::from_secs(15);

/// A running exporter.
pub(super) struct Destination {
    pub meter: Meter,
    pub exporter: Box<dyn Exporter>,
}

impl Destination {
    pub(super) fn name(&self) -> &str {
        self.meter.name()
    }
}

/// A receiver's state, and the checkpoint file in which the state is stored.
pub(super) struct ReceiverState {
    pub receiver: usize,
    pub state: Arc<Mutex<dyn Stateful>>,
    pub file: Arc<Checkpoint>,
}

impl ReceiverState {
    /// Returns the blocking write of the receiver's state, if a checkpoint is due.
    pub(super) fn due_checkpoint(&self) -> Option<Deferred> {
        self.file.due_write(&mut *self.state.lock())
    }
}

/// One source that a receiver polls, such as a scrape target.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct SourceId {
    pub receiver: usize,
    /// The number that the receiver has given to the source.
    pub source: usize,
}

/// A partition's private copy of one pipeline's processors.
pub(super) struct PartitionChain {
    pub pipeline: String,
    pub chain: Chain,
}

/// Everything that the engine's lock protects.
pub(super) struct Core {
    pub state_dir: Option<PathBuf>,
    pub receiver_states: Vec<ReceiverState>,
    pub store: Store,
    pub destinations: Vec<Destination>,
    /// The last reading of each polled source.
    pub snapshots: HashMap<SourceId, Snapshot>,
    /// By receiver id: the series that the receiver generates outside any snapshot.
    pub generated: HashMap<usize, StalenessTracker>,
    /// By receiver id: when a reload stopped the receiver. The entry is removed once the stopped
    /// receiver's series have been ended.
    pub stopped: HashMap<usize, Timestamp>,
    /// By receiver id: the counter of points received.
    pub received: HashMap<usize, Counter>,
    /// The running pipelines. Their receivers are ids, and their exporters are positions in
    /// `destinations`.
    pub pipelines: Vec<Pipeline>,
    /// By partition id: a copy of the processors of each pipeline that the partition feeds.
    pub partitions: Slab<Vec<PartitionChain>>,
    memory: Memory,
    /// The clock of each pipeline, in the order of `pipelines`.
    pub clocks: Vec<Clock>,
    /// Whether a shutdown has flushed the processors, so that any further input would be lost.
    closed: bool,
    /// A reusable batch. It holds the output of a tick, or the copy of a batch that goes to more
    /// than one pipeline.
    pub scratch: Batch,
    evicted: Counter,
}

/// Runs the work that was put off until the engine's lock was released.
pub(super) fn run_deferred(deferred: Vec<Deferred>) {
    for work in deferred {
        work();
    }
}

fn exporters_have_room(pipeline: &Pipeline, destinations: &[Destination]) -> bool {
    pipeline.exporters.iter().all(|&index| destinations[index].exporter.has_room())
}

/// Writes a processed batch to each exporter of `pipeline`, and collects their `deferred` work.
pub(super) fn export(
    batch: &Batch,
    pipeline: &Pipeline,
    destinations: &mut [Destination],
    store: &mut Store,
    now: Timestamp,
    deferred: &mut Vec<Deferred>,
) {
    if batch.is_empty() {
        return;
    }
    store.note_exported(batch);
    for &index in &pipeline.exporters {
        let Destination { meter, exporter } = &mut destinations[index];
        let _span = meter.span().enter();
        tracing::debug!(pipeline = pipeline.name, points = batch.len(), "took a batch");
        if let Some(work) = exporter.write(batch, store, now) {
            deferred.push(work);
        }
    }
}

impl Core {
    pub(super) fn new(memory: Memory, registry: &Registry, state_dir: Option<PathBuf>) -> Self {
        let evicted = registry.counter(
            ("gpupipe_store_evictions_total", Vec::new()),
            "Series forgotten early because the store was full. This costs CPU, not data.",
        );
        Self {
            state_dir,
            receiver_states: Vec::new(),
            store: Store::new(memory.store_bytes()),
            destinations: Vec::new(),
            snapshots: HashMap::new(),
            generated: HashMap::new(),
            stopped: HashMap::new(),
            received: HashMap::new(),
            pipelines: Vec::new(),
            partitions: Slab::new(),
            memory,
            clocks: Vec::new(),
            closed: false,
            scratch: Batch::default(),
            evicted,
        }
    }

    pub(super) fn fed_by(&self, receiver: usize) -> impl Iterator<Item = &Pipeline> {
        self.pipelines.iter().filter(move |pipeline| pipeline.receivers.contains(&receiver))
    }

    fn exporters_of(&self, receiver: usize) -> impl Iterator<Item = &dyn Exporter> {
        let positions = self.fed_by(receiver).flat_map(|pipeline| &pipeline.exporters);
        positions.map(|&index| &*self.destinations[index].exporter)
    }

    /// Whether `receiver` feeds a pipeline, and every exporter that it reaches can take a batch.
    pub(super) fn has_room(&self, receiver: usize) -> bool {
        !self.closed
            && self.fed_by(receiver).next().is_some()
            && self.exporters_of(receiver).all(|exporter| exporter.has_room())
    }

    /// Returns the futures that the acknowledgement of `receiver`'s last batch must wait for.
    pub(super) fn receipts(&self, receiver: usize) -> Vec<Receipt> {
        self.exporters_of(receiver).filter_map(|exporter| exporter.receipt()).collect()
    }

    /// Returns futures that complete once `receiver`'s exporters have delivered all that they hold.
    pub(super) fn deliveries(&self, receiver: usize) -> Vec<Receipt> {
        if self.closed {
            // During a shutdown, return a future that never completes. A closed exporter discards
            // points and reports none as pending, so asking it would wrongly confirm their
            // delivery.
            return vec![Box::pin(std::future::pending())];
        }
        self.exporters_of(receiver).filter_map(|exporter| exporter.delivery()).collect()
    }

    /// Runs a batch through each pipeline that `receiver` feeds, and on to the exporters.
    pub(super) fn route(
        &mut self,
        receiver: usize,
        batch: &mut Batch,
        now: Timestamp,
    ) -> Vec<Deferred> {
        let Self { store, destinations, pipelines, scratch, .. } = self;
        let mut deferred = Vec::new();
        let points_in = batch.len();
        let fed = pipelines.iter_mut().filter(|pipeline| pipeline.receivers.contains(&receiver));
        let mut fed = fed.peekable();
        while let Some(pipeline) = fed.next() {
            // Processors change a batch in place, so only the last pipeline gets the original.
            let input = if fed.peek().is_some() { scratch.copy_of(batch) } else { &mut *batch };
            pipeline.chain.process(input, store, now);
            tracing::debug!(
                pipeline = pipeline.name,
                points_in,
                points_out = input.len(),
                "a batch passed through a pipeline"
            );
            export(input, pipeline, destinations, store, now, &mut deferred);
        }
        self.sweep_if_full(now);
        deferred
    }

    pub(super) fn sweep_if_full(&mut self, now: Timestamp) {
        if self.store.is_full() {
            self.sweep(Sweep::Full, now);
        }
    }

    /// Whether the engine has no processor to tick, and memory to spare.
    pub(super) fn is_idle(&self) -> bool {
        self.pipelines.iter().all(|pipeline| pipeline.chain.is_empty())
            && self.memory.pressure() == Pressure::None
    }

    /// Exports the processors' due results, and ends the series of a receiver that a reload stopped
    /// a while ago. A pipeline with a full queue keeps its results until there is room.
    pub(super) fn tick(&mut self, now: Timestamp) -> Vec<Deferred> {
        self.store.set_pressure(self.memory.pressure_without_requests());
        self.sweep_if_full(now);
        let mut deferred =
            self.export_results(now, |clock, has_room| clock.read(now, has_room), Chain::tick);
        let overdue = self.stopped.iter().find(|&(&receiver, &stopped_at)| {
            now.since(stopped_at) > RESTART_GRACE && self.has_room(receiver)
        });
        if let Some((&receiver, _)) = overdue {
            deferred.extend(self.end_stopped_receiver(receiver, now));
        }
        deferred
    }

    /// Refuses all further input, and exports the results that the processors still hold.
    pub(super) fn flush(&mut self, now: Timestamp) -> Vec<Deferred> {
        self.closed = true;
        self.export_results(now, |_, _| Some(now), Chain::flush)
    }

    /// Returns the blocking writes of the checkpoints that are due. A receiver whose last checkpoint
    /// is still being written is skipped, except at shutdown.
    pub(super) fn due_checkpoints(&mut self) -> Vec<Deferred> {
        let mut writes = Vec::new();
        for pipeline in &mut self.pipelines {
            writes.extend(pipeline.chain.due_checkpoints());
        }
        for receiver in &self.receiver_states {
            if self.closed || !receiver.file.is_writing() {
                writes.extend(receiver.due_checkpoint());
            }
        }
        writes
    }

    /// Calls `produce` on each pipeline's processors, and exports the output. `pipeline_time` is
    /// given the pipeline's clock and whether its exporters have room, and returns the time to tell
    /// the processors, or `None` to skip the pipeline.
    fn export_results(
        &mut self,
        now: Timestamp,
        pipeline_time: impl Fn(&mut Clock, bool) -> Option<Timestamp>,
        produce: fn(&mut Chain, &mut Batch, &mut Store, Timestamp),
    ) -> Vec<Deferred> {
        let Self { store, destinations, pipelines, clocks, scratch, .. } = self;
        let mut deferred = Vec::new();
        for (pipeline, clock) in pipelines.iter_mut().zip(clocks) {
            if let Some(time) = pipeline_time(clock, exporters_have_room(pipeline, destinations)) {
                scratch.clear();
                produce(&mut pipeline.chain, scratch, store, time);
                export(scratch, pipeline, destinations, store, now, &mut deferred);
            }
        }
        deferred
    }

    /// Removes from the store the series that are out of use and that no component holds.
    pub(super) fn sweep(&mut self, reason: Sweep, now: Timestamp) {
        let mut chains: Vec<_> =
            self.pipelines.iter_mut().map(|pipeline| &mut pipeline.chain).collect();
        for (_, partition) in &mut self.partitions {
            chains.extend(partition.iter_mut().map(|copy| &mut copy.chain));
        }
        for destination in &mut self.destinations {
            destination.exporter.sweep(now);
        }
        let removed = self.store.sweep(reason, |keep| {
            for snapshot in self.snapshots.values() {
                snapshot.holds(keep);
            }
            for chain in &chains {
                chain.holds(keep);
            }
            for destination in &self.destinations {
                destination.exporter.holds(keep);
            }
        });
        for chain in chains {
            chain.sweep(&self.store, now);
        }
        for tracker in self.generated.values_mut() {
            tracker.sweep(&self.store, now);
        }
        if reason == Sweep::Full {
            self.evicted.add(removed as u64);
        }
        if self.scratch.is_oversized() {
            self.scratch = Batch::default();
        }
    }
}
