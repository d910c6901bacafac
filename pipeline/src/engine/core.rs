//! The state behind the engine's lock, and the way of a batch through it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::store::Pressure;
use gpupipe_model::store::{Store, Sweep};
use gpupipe_model::{Batch, Timestamp};
use parking_lot::Mutex;
use slab::Slab;

use super::checkpoint::Checkpoint;
use super::clock::Clock;
use super::made::Made;
use super::partition::Copies;
use super::{Chain, Pipeline, Snapshot};
use crate::component::{Deferred, Exporter, Receipt, Stateful};
use crate::memory::Memory;
use crate::metrics::{Counter, Registry};

/// How long a restarted receiver has to send its predecessor's series, before they are ended.
const RETURN: Duration = Duration::from_secs(15);

pub(super) struct Destination {
    pub name: String,
    pub exporter: Box<dyn Exporter>,
}

/// A receiver, its state, and its file.
type Kept = (usize, Arc<Mutex<dyn Stateful>>, Arc<Checkpoint>);

pub(super) struct Core {
    pub state_dir: Option<PathBuf>,
    pub kept: Vec<Kept>,
    pub store: Store,
    pub destinations: Vec<Destination>,
    /// By receiver, and by the receiver's own number for a source.
    pub snapshots: HashMap<(usize, usize), Snapshot>,
    /// By receiver: the series that it makes with no snapshot.
    pub made: HashMap<usize, Made>,
    /// The receivers that a reload has stopped, and when, while their series may be left unended.
    pub stopped: HashMap<usize, Timestamp>,
    /// By receiver, its count of points.
    pub received: HashMap<usize, Counter>,
    /// Their receivers are ids, and their exporters positions in `destinations`.
    pub pipelines: Vec<Pipeline>,
    pub partitions: Slab<Copies>,
    memory: Memory,
    /// By pipeline.
    pub clocks: Vec<Clock>,
    /// The processors have been flushed, so whatever came in now would be lost.
    closed: bool,
    /// For the copy that each pipeline but a receiver's last one gets, and for ticks.
    pub spare: Batch,
    evicted: Counter,
}

fn has_room(pipeline: &Pipeline, destinations: &[Destination]) -> bool {
    pipeline.exporters.iter().all(|&index| destinations[index].exporter.has_room())
}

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
        deferred.extend(destinations[index].exporter.write(batch, store, now));
    }
}

impl Core {
    pub(super) fn new(memory: Memory, registry: &Registry, state_dir: Option<PathBuf>) -> Self {
        let evicted = registry.counter(
            ("gpupipe_store_evictions_total", Vec::new()),
            "Series forgotten early because the store was full. This costs CPU, not data.",
        );
        let (snapshots, spare, kept, made, stopped, destinations, pipelines, clocks) =
            Default::default();
        Self {
            state_dir,
            kept,
            store: Store::new(memory.store_bytes()),
            destinations,
            snapshots,
            made,
            stopped,
            received: HashMap::new(),
            pipelines,
            partitions: Slab::new(),
            memory,
            clocks,
            closed: false,
            spare,
            evicted,
        }
    }

    pub(super) fn fed_by(&self, receiver: usize) -> impl Iterator<Item = &Pipeline> {
        self.pipelines.iter().filter(move |own| own.receivers.contains(&receiver))
    }

    /// Whether `receiver` reaches any exporter, and each can take a batch.
    pub(super) fn has_room(&self, receiver: usize) -> bool {
        let mut fed = self.fed_by(receiver).peekable();
        !self.closed && fed.peek().is_some() && fed.all(|own| has_room(own, &self.destinations))
    }

    /// What the acknowledgement of `receiver`'s last batch must wait for.
    pub(super) fn receipts(&self, receiver: usize) -> Vec<Receipt> {
        let exporters = self.fed_by(receiver).flat_map(|own| &own.exporters);
        exporters.filter_map(|&at| self.destinations[at].exporter.receipt()).collect()
    }

    /// What the delivery of all that `receiver`'s exporters have must wait for.
    pub(super) fn deliveries(&self, receiver: usize) -> Vec<Receipt> {
        if self.closed {
            // An exporter that has been closed takes points, and knows of none.
            return vec![Box::pin(std::future::pending())];
        }
        let exporters = self.fed_by(receiver).flat_map(|own| &own.exporters);
        exporters.filter_map(|&at| self.destinations[at].exporter.delivery()).collect()
    }

    pub(super) fn route(
        &mut self,
        receiver: usize,
        batch: &mut Batch,
        now: Timestamp,
    ) -> Vec<Deferred> {
        let Self { store, destinations, pipelines, spare, .. } = self;
        let mut deferred = Vec::new();
        let mut fed = pipelines.iter_mut().filter(|p| p.receivers.contains(&receiver)).peekable();
        while let Some(pipeline) = fed.next() {
            let own = if fed.peek().is_some() { spare.copy_of(batch) } else { &mut *batch };
            pipeline.chain.process(own, store, now);
            export(own, pipeline, destinations, store, now, &mut deferred);
        }
        self.sweep_if_full(now);
        deferred
    }

    pub(super) fn sweep_if_full(&mut self, now: Timestamp) {
        if self.store.is_full() {
            self.sweep(Sweep::Full, now);
        }
    }

    /// Whether there is no processor to tick, and memory to spare.
    pub(super) fn is_quiet(&self) -> bool {
        self.pipelines.iter().all(|own| own.chain.is_empty())
            && self.memory.pressure() == Pressure::None
    }

    /// A pipeline whose queue is full keeps its results until there is room.
    pub(super) fn tick(&mut self, now: Timestamp) -> Vec<Deferred> {
        self.store.set_pressure(self.memory.lasting_pressure());
        self.sweep_if_full(now);
        let mut work = self.collect(now, |clock, room| clock.read(now, room), Chain::tick);
        let is_due = |&(&receiver, &stopped): &(&usize, &Timestamp)| {
            now.since(stopped) > RETURN && self.has_room(receiver)
        };
        if let Some((&receiver, _)) = self.stopped.iter().find(is_due) {
            work.extend(self.end_stopped(receiver, now));
        }
        work
    }

    pub(super) fn flush(&mut self, now: Timestamp) -> Vec<Deferred> {
        self.closed = true;
        self.collect(now, |_, _| Some(now), Chain::flush)
    }

    /// After the flush, a write does not wait for the one before.
    pub(super) fn checkpoints(&mut self) -> Vec<Deferred> {
        let processors =
            self.pipelines.iter_mut().flat_map(|pipeline| pipeline.chain.checkpoints());
        let idle = self.kept.iter().filter(|(.., file)| self.closed || !file.is_writing());
        processors
            .chain(idle.filter_map(|(_, state, file)| file.next(&mut *state.lock())))
            .collect()
    }

    fn collect(
        &mut self,
        now: Timestamp,
        due: impl Fn(&mut Clock, bool) -> Option<Timestamp>,
        produce: fn(&mut Chain, &mut Batch, &mut Store, Timestamp),
    ) -> Vec<Deferred> {
        let Self { store, destinations, pipelines, clocks, spare, .. } = self;
        let mut deferred = Vec::new();
        for (pipeline, clock) in pipelines.iter_mut().zip(clocks) {
            if let Some(time) = due(clock, has_room(pipeline, destinations)) {
                spare.clear();
                produce(&mut pipeline.chain, spare, store, time);
                export(spare, pipeline, destinations, store, now, &mut deferred);
            }
        }
        deferred
    }

    pub(super) fn sweep(&mut self, why: Sweep, now: Timestamp) {
        let Self {
            store,
            destinations,
            snapshots,
            pipelines,
            partitions,
            made,
            spare,
            evicted,
            ..
        } = self;
        let copies = partitions.iter_mut().flat_map(|(_, copies)| copies).map(|(_, chain)| chain);
        let chains: Vec<_> = pipelines.iter_mut().map(|own| &mut own.chain).chain(copies).collect();
        destinations.iter_mut().for_each(|destination| destination.exporter.sweep(now));
        let removed = store.sweep(why, |keep| {
            snapshots.values().for_each(|snapshot| snapshot.holds(keep));
            chains.iter().for_each(|chain| chain.holds(keep));
            destinations.iter().for_each(|destination| destination.exporter.holds(keep));
        });
        chains.into_iter().for_each(|chain| chain.sweep(store, now));
        made.values_mut().for_each(|made| made.sweep(store, now));
        if why == Sweep::Full {
            evicted.add(removed as u64);
        }
        if spare.is_oversized() {
            *spare = Batch::default();
        }
    }
}
