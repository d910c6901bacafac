//! What a reload changes under the engine's lock.

use std::collections::HashSet;
use std::time::Duration;

use super::chain::Edit;
use super::core::{Core, Destination, export};
use super::link::Link;
use super::{Chain, Pipeline};
use crate::component::{Deferred, Exporter};
use crate::model::{Batch, Timestamp};

impl Core {
    /// Whether `pipeline` has a processor whose state `new` can go on from.
    pub(super) fn has_link(&self, pipeline: &str, new: &Link) -> bool {
        let mut links = self
            .pipelines
            .iter()
            .filter(|own| own.name == pipeline)
            .flat_map(|own| &own.chain.links);
        links.any(|own| {
            own.meter.name() == new.meter.name()
                && own.processor.lineage() == new.processor.lineage()
        })
    }

    /// Notes that these receivers have stopped. Returns their last checkpoints.
    pub(super) fn let_go(&mut self, receivers: &HashSet<usize>, now: Timestamp) -> Vec<Deferred> {
        self.stopped.extend(receivers.iter().map(|&receiver| (receiver, now)));
        self.orphaned.extend(receivers);
        let leaving = self.kept.extract_if(.., |(receiver, ..)| receivers.contains(receiver));
        leaving.filter_map(|(_, state, file)| file.next(&mut *state.lock())).collect()
    }

    /// Routes the markers that `fill` gives for series of `receiver`.
    fn end(
        &mut self,
        receiver: usize,
        now: Timestamp,
        fill: impl FnOnce(&mut Self, &mut Batch),
    ) -> Vec<Deferred> {
        let mut batch = Batch::default();
        fill(self, &mut batch);
        self.received.get(&receiver).inspect(|count| count.add(batch.len() as u64));
        self.route(receiver, &mut batch, now)
    }

    /// Ends what a stopped receiver made, and its successor has not made since.
    pub(super) fn end_made(&mut self, receiver: usize, now: Timestamp) -> Vec<Deferred> {
        self.end(receiver, now, |core, out| {
            if let Some((stopped, made)) =
                core.stopped.remove(&receiver).zip(core.made.get_mut(&receiver))
            {
                made.end(stopped + Duration::from_millis(1), out, &core.store, now);
            }
        })
    }

    /// Changes the graph. An exporter that is `None` is the present one of that name. Returns the
    /// work for what the old components had left to say, their last checkpoints, and the exporters
    /// that are no longer used.
    pub(super) fn swap(
        &mut self,
        mut pipelines: Vec<Pipeline>,
        exporters: Vec<(String, Option<Box<dyn Exporter>>)>,
        edit: impl Fn(&str) -> Edit,
        now: Timestamp,
    ) -> (Vec<Deferred>, Vec<Deferred>, Vec<Destination>) {
        let (mut work, mut writes, is_reload) =
            (Vec::new(), Vec::new(), !self.pipelines.is_empty());
        for receiver in std::mem::take(&mut self.orphaned) {
            work.extend(self.end(receiver, now, |core, out| {
                for (_, mut snapshot) in core.snapshots.extract_if(|&(own, _), _| own == receiver) {
                    snapshot.end(out, now);
                }
            }));
            if pipelines.iter().all(|own| !own.receivers.contains(&receiver)) {
                work.extend(self.end_made(receiver, now));
            }
        }
        let Self { store, destinations, spare, .. } = self;
        let mut clocks = vec![None; pipelines.len()];
        for (mut old, clock) in self.pipelines.drain(..).zip(self.clocks.drain(..)) {
            let (at, mut none) =
                (pipelines.iter().position(|own| own.name == old.name), Chain::default());
            let chain = at.map_or(&mut none, |at| &mut pipelines[at].chain);
            spare.clear();
            writes.extend(chain.succeed(
                std::mem::take(&mut old.chain),
                &edit,
                (spare, store, now),
            ));
            export(spare, &old, destinations, store, now, &mut work);
            at.inspect(|&at| clocks[at] = Some(clock));
        }
        for (new, _) in
            pipelines.iter_mut().zip(&clocks).filter(|(_, clock)| is_reload && clock.is_none())
        {
            new.chain.links.iter_mut().for_each(|link| link.processor.join_late());
        }
        let mut old = std::mem::take(destinations);
        for (name, exporter) in exporters {
            match exporter {
                Some(mut exporter) => {
                    exporter.commit();
                    destinations.push(Destination { name, exporter });
                }
                None => destinations.extend(old.extract_if(.., |own| own.name == name)),
            }
        }
        self.pipelines = pipelines;
        self.clocks = clocks.into_iter().map(Option::unwrap_or_default).collect();
        (work, writes, old)
    }
}
