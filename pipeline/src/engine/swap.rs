//! The part of a reload that runs under the engine's lock: ending the series of stopped receivers,
//! and swapping in the new pipelines and exporters.

use std::collections::HashSet;
use std::time::Duration;

use gpupipe_model::state::StateError;
use gpupipe_model::{Batch, Timestamp};

use super::chain::Chain;
use super::core::{Core, export};
use super::destination::{Destination, Outlet};
use super::pipeline::{Pipeline, names_fed_by};
use super::recipe::PipelineRecipe;
use super::recovery::event::Event;
use crate::component::Deferred;

/// An exporter of the graph that a reload is applying.
pub(super) enum NextExporter {
    /// The running exporter with this name is unchanged, and goes on running.
    Unchanged(String),
    /// The exporter is new or changed, and has just been started.
    Started(Destination),
}

impl NextExporter {
    pub(super) fn name(&self) -> &str {
        match self {
            Self::Unchanged(name) => name,
            Self::Started(destination) => destination.name(),
        }
    }
}

/// An exporter that has a queue and that a reload removes. A new exporter in the same pipelines may
/// take over the queue.
pub(super) struct RemovedQueue {
    pub exporter: String,
    pub pipelines: Vec<String>,
}

/// The work that remains after a swap, to be done once the engine's lock is released.
pub(super) struct AfterSwap {
    /// The exporters' work on the last output of the old components.
    pub deferred: Vec<Deferred>,
    /// The exporters that the new graph does not use.
    pub removed_exporters: Vec<Destination>,
}

impl Core {
    /// Records that a reload has stopped `receivers`, and saves their last state.
    pub(super) fn mark_stopped(&mut self, receivers: &HashSet<usize>, now: Timestamp) {
        self.stopped.extend(receivers.iter().map(|&receiver| (receiver, now)));
        for (source, snapshot) in &mut self.snapshots {
            if receivers.contains(&source.receiver) {
                snapshot.stopped_at.get_or_insert(now);
            }
        }
        self.receiver_states.save_changes(self.recorder.as_mut());
        self.receiver_states.running.retain(|kept| !receivers.contains(&kept.receiver));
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

    /// Replaces the running pipelines and exporters.
    pub(super) fn swap(
        &mut self,
        pipelines: Vec<Pipeline>,
        exporters: Vec<NextExporter>,
        now: Timestamp,
    ) -> AfterSwap {
        let mut deferred = self.end_disconnected(&pipelines, now);
        for position in 0..self.pipelines.len() {
            if self.pipelines[position].chain.has_state() {
                self.resume(position, now);
            }
        }
        let mut outlet = Outlet::Direct;
        if let Some(recorder) = &mut self.recorder {
            let event = Event::Reload {
                pipelines: describe(&pipelines, |index| exporters[index].name()),
                now,
                store_has_room: self.store.has_room(),
                max_store_bytes: self.store.max_bytes(),
            };
            outlet = recorder.log(&event, &[]);
            // A reload reads caches that a snapshot leaves out, so its replay should be rare.
            recorder.wants_snapshot = true;
        }
        let mut output = Vec::new();
        self.replace_pipelines(pipelines, outlet, now, &mut output);

        let mut old_exporters = std::mem::take(&mut self.destinations);
        for exporter in exporters {
            match exporter {
                NextExporter::Started(mut destination) => {
                    destination.exporter.commit();
                    self.destinations.push(destination);
                }
                NextExporter::Unchanged(name) => {
                    self.destinations
                        .extend(old_exporters.extract_if(.., |old| old.name() == name));
                }
            }
        }
        self.set_log_policy();
        match &mut self.recorder {
            Some(recorder) => deferred.extend(recorder.release(output)),
            None => deferred.extend(output),
        }
        AfterSwap { deferred, removed_exporters: old_exporters }
    }

    /// Makes the log as durable as the queues that it feeds: it is synced unless they all have
    /// `fsync = false`, and its failure holds up the output if any of them blocks.
    fn set_log_policy(&self) {
        let Some(recorder) = &self.recorder else { return };
        let has_stateful_chain = self.pipelines.iter().any(|pipeline| pipeline.chain.has_state());
        let logged = self
            .pipelines
            .iter()
            .filter(|pipeline| pipeline.chain.has_state() || !has_stateful_chain);
        let positions = logged.flat_map(|pipeline| &pipeline.exporters);
        let exporters: Vec<_> =
            positions.map(|&index| &self.destinations[index].exporter).collect();
        let queues_sync = exporters.iter().filter_map(|exporter| exporter.syncs()).max();
        let blocks = exporters.iter().any(|exporter| exporter.blocks());
        recorder.journal.set_policy(queues_sync.unwrap_or(true), blocks);
    }

    /// Replaces the running pipelines. A new pipeline takes over the processors' state of the old one
    /// with the same name. The old processors' last output goes to the old pipelines' exporters.
    pub(super) fn replace_pipelines(
        &mut self,
        mut pipelines: Vec<Pipeline>,
        outlet: Outlet,
        now: Timestamp,
        output: &mut Vec<Deferred>,
    ) {
        let Self { store, destinations, scratch, .. } = self;
        for pipeline in &mut pipelines {
            let is_added = self.pipelines.iter().all(|old| old.name != pipeline.name);
            if is_added && !self.pipelines.is_empty() {
                pipeline.chain.note_missed_input();
            }
            pipeline.activity.active_at = now;
        }
        for (position, mut old) in self.pipelines.drain(..).enumerate() {
            let mut empty_chain = Chain::default();
            let new = pipelines.iter_mut().find(|new| new.name == old.name);
            let new_chain = new.map_or(&mut empty_chain, |new| &mut new.chain);
            scratch.clear();
            new_chain.take_over(std::mem::take(&mut old.chain), scratch, store, now);
            output.extend(export(scratch, (position, &old), outlet, destinations, store, now));
        }
        self.pipelines = pipelines;
    }

    /// Describes the running pipelines, for a snapshot.
    pub(super) fn recipes(&self) -> Vec<PipelineRecipe> {
        describe(&self.pipelines, |index| self.destinations[index].name())
    }

    /// Builds the pipelines of a snapshot or of a logged reload, with no receivers. Each feeds those of
    /// its exporters that are still in the config.
    pub(super) fn build_pipelines(
        &self,
        recipes: &[PipelineRecipe],
    ) -> Result<Vec<Pipeline>, StateError> {
        let mut pipelines = Vec::new();
        for PipelineRecipe { name, links, exporters } in recipes {
            let chain = Chain::build(links, name, &self.environment)?;
            let is_fed = |&index: &usize| {
                exporters.iter().any(|name| self.destinations[index].answers_to(name))
            };
            let exporters = (0..self.destinations.len()).filter(is_fed).collect();
            let mut pipeline = Pipeline::new(name.clone(), Vec::new(), chain, exporters);
            // The time until the start's own reload is a pause, however short.
            pipeline.activity.has_refused = true;
            pipelines.push(pipeline);
        }
        Ok(pipelines)
    }
}

/// Describes `pipelines`. `exporter_name` gives the name of the exporter at a position.
fn describe<'a>(
    pipelines: &[Pipeline],
    exporter_name: impl Fn(usize) -> &'a str,
) -> Vec<PipelineRecipe> {
    let recipe = |pipeline: &Pipeline| PipelineRecipe {
        name: pipeline.name.clone(),
        links: pipeline.chain.describe(),
        exporters: pipeline.exporters.iter().map(|&index| exporter_name(index).into()).collect(),
    };
    pipelines.iter().map(recipe).collect()
}
