//! Applies a new graph to the engine, keeping the components that have not changed.
//!
//! Components that hold a port or a driver are stopped before their replacements start, and
//! starting is the only step that can fail. Only after that does the graph change, under the
//! engine's lock, between two batches.

use std::collections::HashSet;

use tokio::time::Instant;
use tracing::Instrument;

use super::Engine;
use super::appender::Appender;
use super::core::run_deferred;
use super::destination::Destination;
use super::graph::Graph;
use super::pipeline::names_feeding;
use super::running::Running;
use super::swap::{NextExporter, RemovedQueue};
use crate::component::{ExporterContext, StartError, Stop, Task};
use crate::metrics::{Meter, Role};
use crate::shared::Shared;

/// The task of a component that has started, waiting to be spawned.
struct PendingTask {
    meter: Meter,
    stop: Stop,
    task: Task,
}

impl Engine {
    /// Runs `graph` from now on. After an error the old pipelines go on, but components that were
    /// to be replaced may have stopped: applying the old graph again brings them back.
    pub async fn apply(&mut self, mut graph: Graph) -> Result<(), StartError> {
        let start = Instant::now();
        self.stop_changed_components(&graph).await;

        let coupled_receivers = graph.coupled_receivers();
        let mut tasks = Vec::new();
        let lock = self.lock_state_dir(&graph)?;
        let removed_queues = match &lock {
            Some(lock) => self.stored_removed_queues(&graph, lock),
            None => self.removed_queues(&graph),
        };
        let mut exporters = self.start_exporters(&mut graph, removed_queues, &mut tasks)?;
        let mut checkpoints = None;
        if let Some(lock) = lock {
            checkpoints = self.open_state(lock, &mut graph, &mut exporters)?;
        }
        self.start_receivers(&mut graph, &mut tasks)?;

        let pipelines = std::mem::take(&mut graph.pipelines);
        let pipeline_count = pipelines.len();
        let after = {
            let mut core = self.core.lock();
            let now = core.environment.now();
            core.receiver_states.saved.retain(|name, _| self.receiver_ids.contains_key(name));
            core.swap(pipelines, exporters, now)
        };
        run_deferred(after.deferred);
        for destination in after.removed_exporters {
            self.drain_exporter(destination);
        }
        for key @ (role, name) in self.signatures.keys() {
            if !graph.signatures.contains_key(key) {
                self.registry.forget_gauges(*role, name);
            }
        }

        if self.tick_task.is_none() {
            self.store_first_snapshot(checkpoints).await?;
        }

        // Tasks are spawned last, so that no request is acknowledged under a graph that then fails
        // to start.
        let started = tasks.len();
        for task in tasks {
            self.spawn(task, &graph);
        }
        self.signatures = graph.signatures;
        self.coupled_receivers = coupled_receivers;
        tracing::debug!(
            pipelines = pipeline_count,
            started,
            duration = ?start.elapsed(),
            "applied the config"
        );
        Ok(())
    }

    /// Stops the receivers that `graph` changes or removes. Also stops the changed or removed
    /// exporters that have no queue, since those may hold a port.
    async fn stop_changed_components(&mut self, graph: &Graph) {
        let mut restarting_together = Vec::new();
        if self.coupled_receivers != graph.coupled_receivers() {
            restarting_together = std::mem::take(&mut self.coupled_receivers);
        }
        let receivers = self.receivers.extract_if(.., |receiver| {
            !receiver.has_signature(graph.signature(Role::Receiver, &receiver.name))
                || restarting_together.iter().any(|coupled| coupled.name == receiver.name)
        });
        let mut stopping: Vec<_> = receivers.collect();
        let receiver_ids: HashSet<_> = stopping
            .iter()
            .filter_map(|receiver| self.receiver_ids.get(&receiver.name).copied())
            .collect();

        stopping.extend(self.exporters.extract_if(.., |exporter| {
            if exporter.has_signature(graph.signature(Role::Exporter, &exporter.name)) {
                return false;
            }
            let core = self.core.lock();
            let destination = core.destinations.iter().find(|other| other.name() == exporter.name);
            destination.is_some_and(|destination| !destination.exporter.has_queue())
        }));
        for running in &stopping {
            tracing::debug!(name = running.name, "stopping a changed or removed component");
        }

        let deadline = Instant::now() + self.shutdown_timeout / 4;
        Running::stop_all(stopping, deadline).await;
        let mut core = self.core.lock();
        let now = core.environment.now();
        core.mark_stopped(&receiver_ids, now);
    }

    /// Takes the exporters out of `graph`, and starts those that are new or changed.
    fn start_exporters(
        &self,
        graph: &mut Graph,
        mut removed_queues: Vec<RemovedQueue>,
        tasks: &mut Vec<PendingTask>,
    ) -> Result<Vec<NextExporter>, StartError> {
        let mut next = Vec::new();
        let exporters = std::mem::take(&mut graph.exporters);
        for (index, (name, mut exporter)) in exporters.into_iter().enumerate() {
            let signature = graph.signature(Role::Exporter, &name);
            let running = self.exporters.iter().find(|running| running.name == name);
            if running.is_some_and(|running| running.has_signature(signature)) {
                next.push(NextExporter::Unchanged(name));
                continue;
            }
            let mut predecessor = None;
            if running.is_none() && exporter.has_queue() {
                let pipelines = names_feeding(&graph.pipelines, index);
                let queue = removed_queues.iter().position(|queue| queue.pipelines == pipelines);
                predecessor = queue.map(|position| removed_queues.remove(position).exporter);
            }
            let context =
                ExporterContext { predecessor: predecessor.clone(), ..self.context.clone() };
            let meter = self.registry.meter(Role::Exporter, &name);
            let stop = Stop::new();
            let started = meter.span().in_scope(|| {
                exporter.open(&context)?;
                exporter.start(stop.clone())
            });
            let task = started.map_err(|error| error.in_component(&meter))?;
            tasks.push(PendingTask { meter: meter.clone(), stop, task });
            // A queue that is taken over in a reload may hold logged output.
            let has_logged_output = self.core.lock().destinations.iter().any(|old| {
                old.has_logged_output
                    && (old.name() == name || predecessor.as_deref() == Some(old.name()))
            });
            next.push(NextExporter::Started(Destination {
                meter,
                exporter,
                predecessor,
                has_logged_output,
            }));
        }
        Ok(next)
    }

    /// Lists the running exporters that have a queue and are not in `graph`.
    fn removed_queues(&self, graph: &Graph) -> Vec<RemovedQueue> {
        let core = self.core.lock();
        let mut removed = Vec::new();
        for (index, destination) in core.destinations.iter().enumerate() {
            let is_kept = graph.exporters.iter().any(|(name, _)| name == destination.name());
            if destination.exporter.has_queue() && !is_kept {
                removed.push(RemovedQueue {
                    exporter: destination.name().to_owned(),
                    pipelines: names_feeding(&core.pipelines, index),
                });
            }
        }
        removed
    }

    /// Takes the receivers out of `graph`, and starts those that are not running. The pipelines of
    /// `graph` then refer to receivers by id, in place of by position.
    fn start_receivers(
        &mut self,
        graph: &mut Graph,
        tasks: &mut Vec<PendingTask>,
    ) -> Result<(), StartError> {
        let shared = Shared::default();
        let states_before = self.core.lock().receiver_states.running.len();
        let mut ids = Vec::new();
        let receivers = std::mem::take(&mut graph.receivers);
        for (index, (name, receiver)) in receivers.into_iter().enumerate() {
            let next_id = self.receiver_ids.len();
            let id = *self.receiver_ids.entry(name.clone()).or_insert(next_id);
            ids.push(id);
            if self.receivers.iter().any(|running| running.name == name) {
                continue;
            }
            let meter = self.registry.meter(Role::Receiver, &name);
            let appender = Appender::new(
                self.core.clone(),
                id,
                graph.fed_by(index),
                shared.clone(),
                &self.context,
                meter.clone(),
            );
            let stop = Stop::new();
            match meter.span().in_scope(|| receiver.start(appender, stop.clone())) {
                Ok(task) => tasks.push(PendingTask { meter, stop, task }),
                Err(error) => {
                    self.core.lock().receiver_states.running.truncate(states_before);
                    return Err(error.in_component(&meter));
                }
            }
        }
        for pipeline in &mut graph.pipelines {
            for receiver in &mut pipeline.receivers {
                *receiver = ids[*receiver];
            }
        }
        Ok(())
    }

    /// Spawns the task of a receiver or an exporter, inside the component's log span.
    fn spawn(&mut self, pending: PendingTask, graph: &Graph) {
        let PendingTask { meter, stop, task } = pending;
        tracing::debug!(parent: meter.span(), "started");
        let signature = graph.signature(meter.role(), meter.name());
        let task = Box::pin(task.instrument(meter.span().clone()));
        let running =
            Running::spawn(meter.name().into(), signature, stop, task, self.failed.clone());
        if meter.role() == Role::Receiver {
            self.receivers.push(running);
        } else {
            self.exporters.push(running);
        }
    }

    /// Stops and closes a removed exporter in the background. Unless a new exporter has taken over
    /// the queue, the removed exporter goes on delivering until the shutdown timeout.
    fn drain_exporter(&mut self, destination: Destination) {
        let Destination { meter, mut exporter, .. } = destination;
        let running: Vec<_> =
            self.exporters.extract_if(.., |running| running.name == meter.name()).collect();
        let deadline = Instant::now() + self.shutdown_timeout;
        while self.draining_exporters.try_join_next().is_some() {}
        self.draining_exporters.spawn(async move {
            Running::stop_all(running, deadline).await;
            let undelivered = exporter.close().points;
            tracing::debug!(parent: meter.span(), undelivered, "closed after a reload");
            if undelivered > 0 {
                meter.dropped("exporter_removed").add(undelivered);
            }
        });
    }
}
