//! What a reload changes under the engine's lock.

use std::collections::HashSet;
use std::time::Duration;

use gpupipe_model::{Batch, Timestamp};

use super::chain::Edit;
use super::core::{Core, Destination, export};
use super::link::Link;
use super::{Chain, Pipeline, Snapshot};
use crate::component::{Deferred, Exporter};

/// The names of the pipelines that list `receiver`.
fn feeds(pipelines: &[Pipeline], receiver: usize) -> HashSet<String> {
    let fed = pipelines.iter().filter(|own| own.receivers.contains(&receiver));
    fed.map(|own| own.name.clone()).collect()
}

impl Core {
    /// Whether `pipeline` has a processor whose state `new` can go on from.
    pub(super) fn has_link(&self, pipeline: &str, new: &Link) -> bool {
        let mut links = self
            .pipelines
            .iter()
            .filter(|own| own.name == pipeline)
            .flat_map(|own| &own.chain.links);
        links.any(|own| {
            !own.is_aside
                && own.meter.name() == new.meter.name()
                && own.processor.lineage() == new.processor.lineage()
        })
    }

    /// Notes that these receivers have stopped. Returns their last checkpoints.
    pub(super) fn let_go(&mut self, receivers: &HashSet<usize>, now: Timestamp) -> Vec<Deferred> {
        self.stopped.extend(receivers.iter().map(|&receiver| (receiver, now)));
        for (_, snapshot) in self.snapshots.iter_mut().filter(|(key, _)| receivers.contains(&key.0))
        {
            snapshot.left.get_or_insert(now);
        }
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

    /// Ends what a stopped receiver read from the sources that are `gone`. The markers bear the
    /// time of the stop, so no reading of its successor can be older.
    pub(super) fn end_sources(
        &mut self,
        receiver: usize,
        gone: impl Fn(usize) -> bool,
        now: Timestamp,
    ) -> Vec<Deferred> {
        let is_over = |&(own, source): &_, snapshot: &mut Snapshot| {
            own == receiver && snapshot.left.is_some() && gone(source)
        };
        let over: Vec<_> = self.snapshots.extract_if(is_over).map(|(_, own)| own).collect();
        if over.is_empty() {
            return Vec::new();
        }
        self.end(receiver, now, |core, out| {
            let mut live = ahash::HashSet::default();
            for snapshot in core.snapshots.values().filter(|own| own.left.is_none()) {
                snapshot.holds(&mut |series| live.extend([series]));
            }
            for snapshot in over {
                let time = snapshot.left.unwrap_or(now);
                snapshot.end(&live, out, time);
            }
        })
    }

    /// Ends all that a stopped receiver had, and its successor has not renewed.
    pub(super) fn end_stopped(&mut self, receiver: usize, now: Timestamp) -> Vec<Deferred> {
        let mut work = self.end_sources(receiver, |_| true, now);
        work.extend(self.end_made(receiver, now));
        work
    }

    fn end_made(&mut self, receiver: usize, now: Timestamp) -> Vec<Deferred> {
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
        for receiver in self.stopped.keys().copied().collect::<Vec<_>>() {
            let (before, after) = (feeds(&self.pipelines, receiver), feeds(&pipelines, receiver));
            if after.is_empty() {
                work.extend(self.end_stopped(receiver, now));
            } else if !before.is_subset(&after) {
                // Later, the markers would no longer reach every pipeline that has the series.
                work.extend(self.end_sources(receiver, |_| true, now));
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
