//! Makes a graph the one that runs, keeping whatever it has in common with the last.
//!
//! Components that hold a port or a driver are stopped before their successors start, and starting
//! is all that can fail. Only then does the graph change, under the lock, between two batches.

use std::collections::HashSet;

use gpupipe_model::Timestamp;
use tokio::time::Instant;

use super::chain::Edit;
use super::core::Destination;
use super::running::Running;
use super::{Appender, Engine, Graph, Pipeline, Shared, Signature, blame, persist};
use crate::component::{ExporterContext, StartError, Stop};
use crate::metrics::Role;

/// The names of the pipelines for which `lists` is true.
fn pipelines_of(pipelines: &[Pipeline], lists: impl Fn(&Pipeline) -> bool) -> Vec<String> {
    pipelines.iter().filter(|own| lists(own)).map(|own| own.name.clone()).collect()
}

impl Graph {
    fn signature(&self, role: Role, name: &str) -> Option<Signature> {
        self.signatures.get(&(role, name.to_owned())).copied()
    }

    /// The receivers that work together through [`Appender::shared`], and so only restart together.
    fn team(&self) -> Vec<(String, Option<Signature>, Vec<String>)> {
        let members =
            self.receivers.iter().enumerate().filter(|(_, (_, own))| own.reads().is_some());
        let mut team: Vec<_> = members
            .map(|(at, (name, _))| {
                let fed = pipelines_of(&self.pipelines, |own| own.receivers.contains(&at));
                (name.clone(), self.signature(Role::Receiver, name), fed)
            })
            .collect();
        team.sort();
        team
    }
}

impl Engine {
    /// Runs `graph` from now on. After an error the old pipelines go on, but components that were
    /// to be replaced may have stopped: applying the old graph again brings them back.
    pub async fn apply(&mut self, mut graph: Graph) -> Result<(), StartError> {
        self.make_way(&graph).await;
        let (mut tasks, mut destinations) = (Vec::new(), Vec::new());
        let mut predecessors = self.removed_queues(&graph);
        for (at, (name, mut exporter)) in
            std::mem::take(&mut graph.exporters).into_iter().enumerate()
        {
            let signature = graph.signature(Role::Exporter, &name);
            let known = self.exporters.iter().find(|own| own.name == name);
            if known.is_some_and(|own| own.is(signature)) {
                destinations.push((name, None));
                continue;
            }
            let fed = pipelines_of(&graph.pipelines, |own| own.exporters.contains(&at));
            let is_heir = known.is_none() && exporter.has_queue();
            let predecessor = predecessors.iter().position(|(_, own)| is_heir && *own == fed);
            let predecessor = predecessor.map(|at| predecessors.remove(at).0);
            let (context, stop) =
                (ExporterContext { predecessor, ..self.context.clone() }, Stop::new());
            let started = exporter.open(&context).and_then(|()| exporter.start(stop.clone()));
            let task = started.map_err(blame(Role::Exporter, &name))?;
            tasks.push((Role::Exporter, name.clone(), signature, stop, task));
            destinations.push((name, Some(exporter)));
        }
        let edit = |engine: &Self, name: &str| {
            let before = engine.signatures.get(&(Role::Processor, name.to_owned()));
            match before.zip(graph.signatures.get(&(Role::Processor, name.to_owned()))) {
                Some((before, now)) if before == now => Edit::None,
                Some((before, now)) if before.kind == now.kind => Edit::Keys,
                _ => Edit::Type,
            }
        };
        for Pipeline { name: pipeline, chain, .. } in &mut graph.pipelines {
            for link in &mut chain.links {
                let goes_on = edit(self, link.meter.name()) != Edit::Type
                    && self.core.lock().has_link(pipeline, link);
                if let Some(state_dir) = self.context.state_dir.as_ref().filter(|_| !goes_on) {
                    link.restore(state_dir)?;
                }
            }
        }
        let (team, shared, mut ids) = (graph.team(), Shared::default(), Vec::new());
        let fed: Vec<_> = (0..graph.receivers.len()).map(|at| graph.fed_by(at)).collect();
        let kept = self.core.lock().kept.len();
        for ((name, receiver), fed) in std::mem::take(&mut graph.receivers).into_iter().zip(fed) {
            let next = self.receiver_ids.len();
            let id = *self.receiver_ids.entry(name.clone()).or_insert(next);
            ids.push(id);
            if self.receivers.iter().any(|own| own.name == name) {
                continue;
            }
            let (meter, stop) = (self.registry.meter(Role::Receiver, &name), Stop::new());
            let appender =
                Appender::new(self.core.clone(), id, fed, shared.clone(), &self.context, meter);
            let started =
                receiver.start(appender, stop.clone()).map_err(blame(Role::Receiver, &name));
            let task = started.inspect_err(|_| self.core.lock().kept.truncate(kept))?;
            let signature = graph.signature(Role::Receiver, &name);
            tasks.push((Role::Receiver, name, signature, stop, task));
        }

        graph.pipelines.iter_mut().flat_map(|own| &mut own.receivers).for_each(|at| *at = ids[*at]);
        let (work, writes, replaced) = {
            let mut core = self.core.lock();
            let pipelines = std::mem::take(&mut graph.pipelines);
            let (work, mut writes, replaced) =
                core.swap(pipelines, destinations, |name| edit(self, name), Timestamp::now());
            writes.extend(core.checkpoints());
            (work, writes, replaced)
        };
        persist(writes, Instant::now() + self.patience / 4).await;
        work.into_iter().for_each(|work| work());
        replaced.into_iter().for_each(|destination| self.retire(destination));
        for (role, name) in self.signatures.keys().filter(|key| !graph.signatures.contains_key(key))
        {
            self.registry.forget_gauges(*role, name);
        }
        (self.signatures, self.team) = (graph.signatures, team);
        // Only now, so that nothing is acknowledged under a graph that then fails to start.
        for (role, name, signature, stop, task) in tasks {
            let running = Running::spawn(name, signature, stop, task, self.failed.clone());
            if role == Role::Receiver { &mut self.receivers } else { &mut self.exporters }
                .push(running);
        }
        Ok(())
    }

    /// Stops the receivers that `graph` does not have as they are, and such exporters if they listen.
    async fn make_way(&mut self, graph: &Graph) {
        let old_team =
            if self.team == graph.team() { Vec::new() } else { std::mem::take(&mut self.team) };
        let goes = |own: &mut Running| {
            !own.is(graph.signature(Role::Receiver, &own.name))
                || old_team.iter().any(|(name, ..)| *name == own.name)
        };
        let mut leaving: Vec<_> = self.receivers.extract_if(.., goes).collect();
        let ids: HashSet<_> =
            leaving.iter().filter_map(|own| self.receiver_ids.get(&own.name)).copied().collect();
        let core = self.core.clone();
        leaving.extend(self.exporters.extract_if(.., |own| {
            let is_it = |other: &&Destination| other.name == own.name;
            !own.is(graph.signature(Role::Exporter, &own.name))
                && core
                    .lock()
                    .destinations
                    .iter()
                    .find(is_it)
                    .is_some_and(|it| !it.exporter.has_queue())
        }));
        let deadline = Instant::now() + self.patience / 4;
        Running::finish(leaving, deadline).await;
        let writes = self.core.lock().let_go(&ids, Timestamp::now());
        persist(writes, deadline + self.patience / 4).await;
    }

    /// The exporters with a queue that `graph` does not have, and their pipelines.
    fn removed_queues(&self, graph: &Graph) -> Vec<(String, Vec<String>)> {
        let core = self.core.lock();
        let is_removed = |(_, own): &(usize, &Destination)| {
            own.exporter.has_queue() && graph.exporters.iter().all(|(name, _)| *name != own.name)
        };
        let removed = core.destinations.iter().enumerate().filter(is_removed);
        let fed = |at| pipelines_of(&core.pipelines, |own| own.exporters.contains(&at));
        removed.map(|(at, own)| (own.name.clone(), fed(at))).collect()
    }

    /// Unless a successor has its queue, it goes on delivering for as long as at a shutdown.
    fn retire(&mut self, Destination { name, mut exporter }: Destination) {
        let running: Vec<_> = self.exporters.extract_if(.., |own| own.name == name).collect();
        let (meter, deadline) =
            (self.registry.meter(Role::Exporter, &name), Instant::now() + self.patience);
        while self.retiring.try_join_next().is_some() {}
        self.retiring.spawn(async move {
            Running::finish(running, deadline).await;
            let points = exporter.close().points;
            if points > 0 {
                meter.dropped("exporter_removed").add(points);
            }
        });
    }
}
