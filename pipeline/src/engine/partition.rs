//! A part of a receiver's input, such as a Kafka partition, with its own processors and clock.
//!
//! A partition can move to another process, which rebuilds the processors' state by reading the
//! same data. The receiver supplies the time, and says which output has been delivered before.

use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};

use super::appender::Appender;
use super::chain::Chain;
use super::core::{Core, PartitionChain, export, run_deferred};
use super::destination::Outlet;
use crate::component::StartError;
use crate::metrics::Counter;

/// What happens to the points that leave a partition's processors.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    /// The points go to the exporters.
    Exported,
    /// The points are dropped, because an earlier reader has delivered them or a later reader will.
    Discarded,
}

/// The processors for one part of a receiver's input. Dropping a partition discards the processors'
/// state, and emits no stale markers.
pub struct Partition {
    appender: Appender,
    id: usize,
    delay: Duration,
    discarded: Counter,
}

impl Appender {
    /// Creates the partition `name`, with a new copy of the processors of the receiver's pipelines.
    pub fn partition(&self, name: &str) -> Result<Partition, StartError> {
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
            copies.push(PartitionChain { pipeline, chain });
        }
        let delay = copies.iter().map(|copy| copy.chain.delay()).max().unwrap_or_default();
        let id = self.core.lock().partitions.insert(copies);
        Ok(Partition {
            appender: self.clone(),
            id,
            delay,
            discarded: self.meter().dropped("replayed"),
        })
    }
}

impl Partition {
    /// The longest time that a sample can wait in the partition's processors.
    pub fn delay(&self) -> Duration {
        self.delay
    }

    /// Suspends or resumes the counters that the partition's processors make. See
    /// [`Processor::withhold_totals`](crate::component::Processor::withhold_totals).
    pub fn withhold_totals(&self, is_on: bool) {
        let mut core = self.appender.core.lock();
        for copy in &mut core.partitions[self.id] {
            for link in &mut copy.chain.links {
                link.processor.withhold_totals(is_on);
            }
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
        let result = self.run(&mut batch, output, prepare, |chain, batch, store| {
            chain.process(batch, store, now);
        });
        self.appender.recycle(batch);
        result
    }

    /// Emits the results of the partition's processors that have become due.
    pub fn tick(&self, now: Timestamp, output: Output) {
        self.run(
            &mut Batch::default(),
            output,
            |_, _| (),
            |chain, out, store| {
                chain.tick(out, store, now);
            },
        );
    }

    /// Under the engine's lock, calls `prepare` once, then runs `step` on the partition's copy of
    /// each pipeline, and exports or discards the output.
    fn run<R>(
        &self,
        input: &mut Batch,
        output: Output,
        prepare: impl FnOnce(&mut Core, &mut Batch) -> R,
        step: impl Fn(&mut Chain, &mut Batch, &mut Store),
    ) -> R {
        let mut core = self.appender.core.lock();
        let mut deferred = Vec::new();
        let now = core.environment.now();
        let result = prepare(&mut core, input);
        let Core { store, destinations, pipelines, partitions, scratch, .. } = &mut *core;
        let mut copies = partitions[self.id].iter_mut().peekable();
        while let Some(PartitionChain { pipeline: name, chain }) = copies.next() {
            let batch = if copies.peek().is_some() { scratch.copy_of(input) } else { &mut *input };
            step(chain, batch, store);
            match pipelines.iter().enumerate().find(|(_, pipeline)| pipeline.name == *name) {
                Some(pipeline) if output == Output::Exported => {
                    deferred.extend(export(
                        batch,
                        pipeline,
                        Outlet::Direct,
                        destinations,
                        store,
                        now,
                    ));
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
        // The flush makes the processors release the memory that they have reserved in the store.
        self.run(
            &mut Batch::default(),
            Output::Discarded,
            |_, _| (),
            |chain, out, store| {
                chain.flush(out, store, Timestamp(0));
            },
        );
        let _copies = self.appender.core.lock().partitions.remove(self.id);
    }
}
