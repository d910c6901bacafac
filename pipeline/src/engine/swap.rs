//! The part of a reload that runs under the engine's lock: ending the series of stopped receivers,
//! and swapping in the new pipelines and exporters.

use std::collections::HashSet;
use std::time::Duration;

use gpupipe_model::{Batch, Timestamp};

use super::chain::{Chain, ConfigChange};
use super::core::{Core, Destination, export};
use super::link::Link;
use super::pipeline::{Pipeline, names_fed_by};
use crate::component::Deferred;

/// An exporter of the graph that a reload is applying.
pub(super) enum NextExporter {
    /// The running exporter with this name is unchanged, and goes on running.
    Unchanged(String),
    /// The exporter is new or changed, and has just been started.
    Started(Destination),
}

/// The work that remains after a swap, to be done once the engine's lock is released.
pub(super) struct AfterSwap {
    /// The exporters' work on the last output of the old components.
    pub deferred: Vec<Deferred>,
    /// The blocking writes of the checkpoints that are due, including those of removed processors.
    pub checkpoint_writes: Vec<Deferred>,
    /// The exporters that the new graph does not use.
    pub removed_exporters: Vec<Destination>,
}

impl Core {
    /// Whether the running `pipeline` has a processor whose state the processor `new` can inherit.
    pub(super) fn has_state_for(&self, pipeline: &str, new: &Link) -> bool {
        let Some(running) = self.pipelines.iter().find(|running| running.name == pipeline) else {
            return false;
        };
        running.chain.links.iter().any(|old| {
            !old.is_internal
                && old.meter.name() == new.meter.name()
                && old.processor.state_compatibility() == new.processor.state_compatibility()
        })
    }

    /// Records that a reload has stopped `receivers`. Returns the writes of their last checkpoints.
    pub(super) fn mark_stopped(
        &mut self,
        receivers: &HashSet<usize>,
        now: Timestamp,
    ) -> Vec<Deferred> {
        self.stopped.extend(receivers.iter().map(|&receiver| (receiver, now)));
        for (source, snapshot) in &mut self.snapshots {
            if receivers.contains(&source.receiver) {
                snapshot.stopped_at.get_or_insert(now);
            }
        }
        self.receiver_states
            .extract_if(.., |state| receivers.contains(&state.receiver))
            .filter_map(|state| state.due_checkpoint())
            .collect()
    }

    /// Counts and routes stale markers as if `receiver` had submitted them.
    fn route_markers(
        &mut self,
        receiver: usize,
        mut markers: Batch,
        now: Timestamp,
    ) -> Vec<Deferred> {
        if let Some(received) = self.received.get(&receiver) {
            received.add(markers.len() as u64);
        }
        self.route(receiver, &mut markers, now)
    }

    /// Ends the series that a stopped receiver read from each source for which `is_gone` is true.
    /// The stale markers have the time of the stop, so no reading of the new receiver is older.
    pub(super) fn end_sources(
        &mut self,
        receiver: usize,
        is_gone: impl Fn(usize) -> bool,
        now: Timestamp,
    ) -> Vec<Deferred> {
        let ended = self.snapshots.extract_if(|id, snapshot| {
            id.receiver == receiver && snapshot.stopped_at.is_some() && is_gone(id.source)
        });
        let ended: Vec<_> = ended.map(|(_, snapshot)| snapshot).collect();
        if ended.is_empty() {
            return Vec::new();
        }
        let mut live = ahash::HashSet::default();
        for snapshot in self.snapshots.values().filter(|snapshot| snapshot.stopped_at.is_none()) {
            snapshot.holds(&mut |series| {
                live.insert(series);
            });
        }
        let mut markers = Batch::default();
        for snapshot in ended {
            let time = snapshot.stopped_at.unwrap_or(now);
            snapshot.end(&live, &mut markers, time);
        }
        self.route_markers(receiver, markers, now)
    }

    /// Ends every series of a stopped receiver that the new receiver has not sent again.
    pub(super) fn end_stopped_receiver(
        &mut self,
        receiver: usize,
        now: Timestamp,
    ) -> Vec<Deferred> {
        let mut deferred = self.end_sources(receiver, |_| true, now);
        let mut markers = Batch::default();
        if let Some(stopped_at) = self.stopped.remove(&receiver)
            && let Some(generated) = self.generated.get_mut(&receiver)
        {
            let silent_since = stopped_at + Duration::from_millis(1);
            generated.emit_stale_markers(silent_since, &mut markers, &self.store, now);
        }
        deferred.extend(self.route_markers(receiver, markers, now));
        deferred
    }

    /// Ends the series of each stopped receiver that will no longer feed one of its pipelines. After
    /// the swap, the stale markers would not reach every pipeline that has the series.
    fn end_disconnected(&mut self, new_pipelines: &[Pipeline], now: Timestamp) -> Vec<Deferred> {
        let mut deferred = Vec::new();
        let stopped: Vec<_> = self.stopped.keys().copied().collect();
        for receiver in stopped {
            let before = names_fed_by(&self.pipelines, receiver);
            let after = names_fed_by(new_pipelines, receiver);
            if after.is_empty() {
                deferred.extend(self.end_stopped_receiver(receiver, now));
            } else if before.iter().any(|pipeline| !after.contains(pipeline)) {
                deferred.extend(self.end_sources(receiver, |_| true, now));
            }
        }
        deferred
    }

    /// Replaces the running pipelines and exporters. A new pipeline takes over the clock and the
    /// processors' state of the old pipeline with the same name.
    pub(super) fn swap(
        &mut self,
        mut pipelines: Vec<Pipeline>,
        exporters: Vec<NextExporter>,
        change_of: impl Fn(&str) -> ConfigChange,
        now: Timestamp,
    ) -> AfterSwap {
        let is_reload = !self.pipelines.is_empty();
        let mut deferred = self.end_disconnected(&pipelines, now);
        let mut checkpoint_writes = Vec::new();

        let Self { store, destinations, scratch, .. } = self;
        let mut clocks = vec![None; pipelines.len()];
        for (mut old, clock) in self.pipelines.drain(..).zip(self.clocks.drain(..)) {
            let mut empty_chain = Chain::default();
            let new_chain = match pipelines.iter().position(|new| new.name == old.name) {
                Some(index) => {
                    clocks[index] = Some(clock);
                    &mut pipelines[index].chain
                }
                None => &mut empty_chain,
            };
            let old_chain = std::mem::take(&mut old.chain);
            scratch.clear();
            checkpoint_writes
                .extend(new_chain.take_over(old_chain, &change_of, scratch, store, now));
            export(scratch, &old, destinations, store, now, &mut deferred);
        }
        for (pipeline, old_clock) in pipelines.iter_mut().zip(&clocks) {
            if is_reload && old_clock.is_none() {
                for link in &mut pipeline.chain.links {
                    link.processor.added_by_reload();
                }
            }
        }

        let mut old_exporters = std::mem::take(destinations);
        for exporter in exporters {
            match exporter {
                NextExporter::Started(mut destination) => {
                    destination.exporter.commit();
                    destinations.push(destination);
                }
                NextExporter::Unchanged(name) => {
                    destinations.extend(old_exporters.extract_if(.., |old| old.name() == name));
                }
            }
        }
        self.pipelines = pipelines;
        self.clocks = clocks.into_iter().map(Option::unwrap_or_default).collect();
        checkpoint_writes.extend(self.due_checkpoints());
        AfterSwap { deferred, checkpoint_writes, removed_exporters: old_exporters }
    }
}
