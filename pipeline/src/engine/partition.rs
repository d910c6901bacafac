//! A part of a receiver's input that has processors and a clock of its own.
//!
//! Such a part can pass to another process, which builds its state again by reading the same data.
//! The receiver says what time it is, and what has been delivered before.

use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};

use super::core::{Core, export};
use super::{Appender, Chain};
use crate::component::StartError;
use crate::metrics::Counter;

/// A copy of each pipeline's processors, with the pipeline's name.
pub(super) type Copies = Vec<(String, Chain)>;

/// What becomes of the points that leave the processors.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    /// They go to the exporters.
    Exported,
    /// An earlier reader has delivered them, or a later one will.
    Discarded,
}

/// Its state goes with it, and ends no series.
pub struct Partition {
    appender: Appender,
    id: usize,
    delay: Duration,
    discarded: Counter,
}

impl Appender {
    /// Copies the processors of its pipelines, for the shard that is called `name`.
    pub fn partition(&self, name: &str) -> Result<Partition, StartError> {
        let blueprints: Vec<_> = {
            let core = self.core.lock();
            core.fed_by(self.receiver)
                .map(|own| (own.name.clone(), own.blueprint.clone()))
                .collect()
        };
        let mut copies = Copies::new();
        for (pipeline, blueprint) in blueprints {
            let chain = blueprint.map(|build| build(name)).transpose().map_err(StartError)?;
            copies.push((pipeline, chain.unwrap_or_default()));
        }
        let delay = copies.iter().map(|(_, chain)| chain.delay()).max().unwrap_or_default();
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
    /// The longest that a sample can wait in its processors.
    pub fn delay(&self) -> Duration {
        self.delay
    }

    /// See [`Processor::withhold_totals`](crate::component::Processor::withhold_totals).
    pub fn withhold_totals(&self, is_on: bool) {
        let mut core = self.appender.core.lock();
        let links = core.partitions[self.id].iter_mut().flat_map(|(_, chain)| &mut chain.links);
        links.for_each(|link| link.processor.withhold_totals(is_on));
    }

    /// As [`Appender::submit`], but the caller has made sure of [room](Appender::has_room).
    pub fn submit<R>(
        &self,
        mut batch: Batch,
        (now, output): (Timestamp, Output),
        fill: impl FnOnce(&mut Batch, &mut Store) -> R,
    ) -> R {
        let prepare = |core: &mut Core, batch: &mut Batch| {
            let result = fill(batch, &mut core.store);
            self.appender.received.add(batch.len() as u64);
            result
        };
        let result = self.run(&mut batch, output, prepare, |chain, batch, store| {
            chain.process(batch, store, now);
        });
        self.appender.recycle(batch);
        result
    }

    /// Lets out what has become due.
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

    fn run<R>(
        &self,
        input: &mut Batch,
        output: Output,
        prepare: impl FnOnce(&mut Core, &mut Batch) -> R,
        step: impl Fn(&mut Chain, &mut Batch, &mut Store),
    ) -> R {
        let (mut core, mut deferred, now) =
            (self.appender.core.lock(), Vec::new(), Timestamp::now());
        let result = prepare(&mut core, input);
        let Core { store, destinations, pipelines, partitions, spare, .. } = &mut *core;
        let mut copies = partitions[self.id].iter_mut().peekable();
        while let Some((name, chain)) = copies.next() {
            let own = if copies.peek().is_some() { spare.copy_of(input) } else { &mut *input };
            step(chain, own, store);
            match pipelines.iter().find(|pipeline| pipeline.name == *name) {
                Some(pipeline) if output == Output::Exported => {
                    export(own, pipeline, destinations, store, now, &mut deferred);
                }
                _ => self.discarded.add(own.len() as u64),
            }
        }
        core.sweep_if_full(now);
        drop(core);
        deferred.into_iter().for_each(|work| work());
        result
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        // Processors give back what they have borrowed from the store.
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
