//! A part of a receiver's input, such as a Kafka partition, with its own processors and clock.
//!
//! The partition is its own input log. It can move to another process, which loads a snapshot of the
//! processors and repeats the calls since then. So the receiver supplies all that the processors may
//! depend on: the time, and whether the store has room.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use gpupipe_model::state::{StateError, StateReader, StateWriter, read_plain, write_plain};
use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use serde::{Deserialize, Serialize};

use super::appender::Appender;
use super::chain::Chain;
use super::core::{Core, PartitionChain, export, run_deferred};
use super::destination::Outlet;
use super::recipe::LinkRecipe;
use crate::component::StartError;
use crate::metrics::Counter;

/// What happens to the points that leave a partition's processors.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    /// The points go to the exporters.
    Exported,
    /// The points that are later than this time go to the exporters, and the rest are dropped.
    ExportedAfter(Timestamp),
    /// The points are dropped, because an earlier reader has delivered them or a later reader will.
    Discarded,
}

/// What a partition's processors are told of the store, in place of its actual state.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct Limits {
    has_room: bool,
    max_bytes: usize,
}

impl Limits {
    fn of(store: &Store) -> Self {
        Self { has_room: true, max_bytes: store.max_bytes() }
    }
}

/// The start of a partition's snapshot. Each pipeline's chain follows, as stored state.
#[derive(Deserialize, Serialize)]
struct Header {
    limits: Limits,
    /// The name and the processors of each pipeline.
    pipelines: Vec<(String, Vec<LinkRecipe>)>,
}

fn describe(copies: &[PartitionChain]) -> Vec<(String, Vec<LinkRecipe>)> {
    copies.iter().map(|copy| (copy.pipeline.clone(), copy.chain.describe())).collect()
}

/// The processors for one part of a receiver's input. Dropping a partition discards the processors'
/// state, and emits no stale markers.
pub struct Partition {
    appender: Appender,
    name: String,
    id: usize,
    limits: Limits,
    /// The bytes that the processors have reserved in the store.
    reserved: Cell<usize>,
    discarded: Counter,
}

impl Appender {
    /// Creates the partition `name`, with a new copy of the processors of the receiver's pipelines.
    pub fn partition(&self, name: &str) -> Result<Partition, StartError> {
        let copies = self.build_chains(name)?;
        let mut core = self.core.lock();
        Ok(Partition {
            appender: self.clone(),
            name: name.to_owned(),
            id: core.partitions.insert(copies),
            limits: Limits::of(&core.store),
            reserved: Cell::new(0),
            discarded: self.meter().dropped("replayed"),
        })
    }

    /// Builds the processors of the partition `name`, under the present config.
    fn build_chains(&self, name: &str) -> Result<Vec<PartitionChain>, StartError> {
        let chain_factories: Vec<_> = {
            let core = self.core.lock();
            core.fed_by(self.receiver)
                .map(|pipeline| (pipeline.name.clone(), pipeline.chain_factory.clone()))
                .collect()
        };
        let mut copies = Vec::new();
        for (pipeline, chain_factory) in chain_factories {
            let chain = match chain_factory {
                Some(build) => build(name).map_err(StartError)?,
                None => Chain::default(),
            };
            copies.push(PartitionChain::new(pipeline, chain));
        }
        Ok(copies)
    }
}

impl Partition {
    /// The longest time that a sample can wait in the partition's processors.
    pub fn delay(&self) -> Duration {
        let core = self.appender.core.lock();
        core.partitions[self.id].iter().map(|copy| copy.chain.delay()).max().unwrap_or_default()
    }

    /// Whether the results of any processor depend on earlier input.
    pub fn has_state(&self) -> bool {
        self.appender.core.lock().partitions[self.id].iter().any(|copy| copy.chain.has_state())
    }

    /// Whether the store has room now. The processors learn of it only by [`set_room`](Self::set_room).
    pub fn store_has_room(&self) -> bool {
        self.appender.core.lock().store.has_room()
    }

    /// Whether the processors are being told that the store has room.
    pub fn has_room(&self) -> bool {
        self.limits.has_room
    }

    /// Sets what the processors are told from now on, when they ask whether the store has room.
    pub fn set_room(&mut self, has_room: bool) {
        self.limits.has_room = has_room;
    }

    /// Tells the processors that no sender could write for `duration`.
    pub fn pause(&self, duration: Duration) {
        for copy in &mut self.appender.core.lock().partitions[self.id] {
            copy.chain.pause(duration);
        }
    }

    /// Fills a batch under the engine's lock, and puts the batch through the partition's processors.
    /// The caller must first check that the exporters have [room](Appender::has_room).
    pub fn submit<R>(
        &self,
        mut batch: Batch,
        now: Timestamp,
        output: Output,
        fill: impl FnOnce(&mut Batch, &mut Store) -> R,
    ) -> R {
        let prepare = |core: &mut Core, batch: &mut Batch| {
            let result = fill(batch, &mut core.store);
            self.appender.received.add(batch.len() as u64);
            let points = batch.len();
            tracing::debug!(parent: self.appender.meter().span(), points, "a partition took a batch");
            result
        };
        let result = self.run(&mut batch, output, prepare, |copy, batch, store| {
            copy.chain.process(batch, store, now);
        });
        self.appender.recycle(batch);
        result
    }

    /// Removes the deltas from a batch that is being filled, because an earlier reader may have added
    /// them to its totals.
    pub fn drop_deltas(&self, batch: &mut Batch, store: &Store) {
        let dropped = batch.retain(|point| !store.view(point.series).metric.kind.is_delta());
        self.appender.received.add(dropped);
        self.discarded.add(dropped);
    }

    /// Emits the results of the partition's processors that have become due.
    pub fn tick(&self, now: Timestamp, output: Output) {
        self.collect(output, |copy, out, store| {
            copy.time = now;
            copy.chain.tick(out, store, now);
        });
    }

    /// Appends a snapshot of the processors' configs and state to `out`.
    pub fn save(&self, out: &mut Vec<u8>) -> Result<(), StateError> {
        let core = self.appender.core.lock();
        let copies = &core.partitions[self.id];
        write_plain(&Header { limits: self.limits, pipelines: describe(copies) }, out)?;
        let mut state = StateWriter::default();
        for copy in copies {
            copy.chain.save_links(&mut state)?;
        }
        out.extend(state.finish(&core.store)?);
        Ok(())
    }

    /// Replaces the processors by those of a snapshot, with the config that they had. After an error
    /// the partition must be [reset](Self::reset).
    pub fn load(&mut self, mut snapshot: &[u8]) -> Result<(), StateError> {
        let Header { limits, pipelines } = read_plain(&mut snapshot)?;
        self.discard_chains();
        self.limits = limits;
        let Core { store, partitions, environment, .. } = &mut *self.appender.core.lock();
        let copies = &mut partitions[self.id];
        let mut load = |store: &mut Store| {
            let mut state = StateReader::open(snapshot, store)?;
            for (name, links) in &pipelines {
                let chain = Chain::build(links, name, environment)?;
                copies.push(PartitionChain::new(name.clone(), chain));
            }
            copies.iter_mut().try_for_each(|copy| copy.chain.load_links(&mut state, store))
        };
        self.within_limits(store, |store| {
            // State that makes a processor panic must not stop every process that reads it.
            catch_unwind(AssertUnwindSafe(|| load(store)))
                .unwrap_or_else(|_| Err(StateError::invalid("a processor failed on it")))
        })
    }

    /// Passes the processors' state to new ones of the present config, as a reload does. Returns
    /// whether anything that they depend on has changed, so that older snapshots no longer serve.
    pub fn reconfigure(&mut self, now: Timestamp) -> Result<bool, StartError> {
        let mut new_copies = self.appender.build_chains(&self.name)?;
        let core = self.appender.core.lock();
        let old_pipelines = describe(&core.partitions[self.id]);
        let max_bytes = core.store.max_bytes();
        drop(core);
        let has_changed =
            old_pipelines != describe(&new_copies) || max_bytes != self.limits.max_bytes;
        self.limits.max_bytes = max_bytes;
        for new in &mut new_copies {
            if old_pipelines.iter().all(|(name, _)| *name != new.pipeline) {
                new.chain.note_missed_input();
            }
        }
        self.collect(Output::Exported, |copy, out, store| {
            let position = new_copies.iter().position(|new| new.pipeline == copy.pipeline);
            let new_chain = position.map(|position| new_copies.remove(position).chain);
            let old_chain = std::mem::replace(&mut copy.chain, new_chain.unwrap_or_default());
            copy.chain.take_over(old_chain, out, store, now);
        });
        let mut core = self.appender.core.lock();
        let fed: Vec<_> =
            core.fed_by(self.appender.receiver).map(|pipeline| pipeline.name.clone()).collect();
        let copies = &mut core.partitions[self.id];
        copies.retain(|copy| fed.contains(&copy.pipeline));
        copies.extend(new_copies);
        copies.sort_by_key(|copy| fed.iter().position(|name| *name == copy.pipeline));
        Ok(has_changed)
    }

    /// Replaces the processors by new ones of the present config, which know that they have missed
    /// earlier samples.
    pub fn reset(&mut self) -> Result<(), StartError> {
        self.discard_chains();
        let mut copies = self.appender.build_chains(&self.name)?;
        for copy in &mut copies {
            copy.chain.note_missed_input();
        }
        let mut core = self.appender.core.lock();
        self.limits = Limits::of(&core.store);
        core.partitions[self.id] = copies;
        Ok(())
    }

    fn discard_chains(&self) {
        let mut core = self.appender.core.lock();
        core.store.reserve(self.reserved.take(), 0);
        let _copies = std::mem::take(&mut core.partitions[self.id]);
        drop(core);
    }

    /// Calls `work` with a store that reports the partition's limits, and records what it reserves.
    fn within_limits<R>(&self, store: &mut Store, work: impl FnOnce(&mut Store) -> R) -> R {
        let (max_bytes, reserved) = (store.max_bytes(), store.reserved());
        store.replay_room(Some(self.limits.has_room));
        store.set_max_bytes(self.limits.max_bytes);
        let result = work(store);
        store.replay_room(None);
        store.set_max_bytes(max_bytes);
        self.reserved.set((self.reserved.get() + store.reserved()).saturating_sub(reserved));
        result
    }

    /// Like [`run`](Self::run), for a `step` that has no input.
    fn collect(
        &self,
        output: Output,
        step: impl FnMut(&mut PartitionChain, &mut Batch, &mut Store),
    ) {
        self.run(&mut Batch::default(), output, |_, _| (), step);
    }

    /// Under the engine's lock, calls `prepare` once, then runs `step` on the partition's copy of
    /// each pipeline, and exports or discards the output.
    fn run<R>(
        &self,
        input: &mut Batch,
        output: Output,
        prepare: impl FnOnce(&mut Core, &mut Batch) -> R,
        mut step: impl FnMut(&mut PartitionChain, &mut Batch, &mut Store),
    ) -> R {
        let mut core = self.appender.core.lock();
        let mut deferred = Vec::new();
        let now = core.environment.now();
        let result = prepare(&mut core, input);
        let Core { store, destinations, pipelines, partitions, scratch, .. } = &mut *core;
        let mut copies = partitions[self.id].iter_mut().peekable();
        while let Some(copy) = copies.next() {
            let batch = if copies.peek().is_some() { scratch.copy_of(input) } else { &mut *input };
            self.within_limits(store, |store| step(copy, batch, store));
            if let Output::ExportedAfter(time) = output {
                self.discarded.add(batch.retain(|point| point.time > time));
            }
            match pipelines.iter().enumerate().find(|(_, pipeline)| pipeline.name == copy.pipeline)
            {
                Some(pipeline) if output != Output::Discarded => {
                    let outlet = Outlet::Direct;
                    deferred.extend(export(batch, pipeline, outlet, destinations, store, now));
                }
                _ => self.discarded.add(batch.len() as u64),
            }
        }
        core.sweep_if_full(now);
        drop(core);
        run_deferred(deferred);
        result
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        self.discard_chains();
        self.appender.core.lock().partitions.remove(self.id);
    }
}
