//! The state behind the engine's lock, and the path of a batch through the pipelines.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::state::BatchReader;
use gpupipe_model::store::{Pressure, Store, Sweep};
use gpupipe_model::{Batch, Timestamp};
use slab::Slab;

use super::chain::Chain;
use super::destination::{Destination, Outlet};
use super::environment::Environment;
use super::pipeline::Pipeline;
use super::receiver_states::ReceiverStates;
use super::recorder::Recorder;
use super::recovery::event::{Event, Step};
use super::recovery::journal::Journal;
use super::snapshot::Snapshot;
use super::staleness::StalenessTracker;
use crate::component::{Deferred, Exporter, Receipt};
use crate::metrics::Counter;

/// How long a receiver that a reload has restarted has to send the old receiver's series again.
/// After this time, the missing series get stale markers.
const RESTART_GRACE: Duration = Duration::from_secs(15);

/// The longest that requests refused for lack of memory pause the pipelines. Paused processors forget
/// nothing, and forgetting may be what frees the memory.
const MAX_MEMORY_PAUSE: Duration = Duration::from_secs(600);

/// One source that a receiver polls, such as a scrape target.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct SourceId {
    pub receiver: usize,
    /// The number that the receiver has given to the source.
    pub source: usize,
}

/// A partition's private copy of one pipeline's processors.
pub(super) struct PartitionChain {
    pub pipeline: String,
    pub chain: Chain,
    /// The time of the chain's last tick, by the partition's clock.
    pub time: Timestamp,
}

impl PartitionChain {
    pub(super) fn new(pipeline: String, chain: Chain) -> Self {
        Self { pipeline, chain, time: Timestamp(0) }
    }
}

/// Everything that the engine's lock protects.
pub(super) struct Core {
    pub environment: Environment,
    /// The input log. `None` while there is no `state_dir`.
    pub recorder: Option<Recorder>,
    pub receiver_states: ReceiverStates,
    pub store: Store,
    pub destinations: Vec<Destination>,
    /// The last reading of each polled source.
    pub snapshots: HashMap<SourceId, Snapshot>,
    /// By receiver id: the series that the receiver generates outside any snapshot.
    pub generated: HashMap<usize, StalenessTracker>,
    /// By receiver id: when a reload stopped the receiver. The entry is removed once the stopped
    /// receiver's series have been ended.
    pub stopped: HashMap<usize, Timestamp>,
    /// By receiver id: the counter of points received.
    pub received: HashMap<usize, Counter>,
    /// The running pipelines. Their receivers are ids, and their exporters are positions in
    /// `destinations`.
    pub pipelines: Vec<Pipeline>,
    /// By partition id: a copy of the processors of each pipeline that the partition feeds.
    pub partitions: Slab<Vec<PartitionChain>>,
    /// Since when requests have been refused for lack of memory.
    out_of_memory_since: Option<Timestamp>,
    is_last_step_logged: bool,
    /// Whether a shutdown has begun, so that any further input would be lost.
    closed: bool,
    /// A reusable batch. It holds the output of a tick, or the copy of a batch that goes to more
    /// than one pipeline.
    pub scratch: Batch,
    evicted: Counter,
}

/// Runs the work that was put off until the engine's lock was released.
pub(super) fn run_deferred(deferred: Vec<Deferred>) {
    for work in deferred {
        work();
    }
}

fn exporters_have_room(pipeline: &Pipeline, destinations: &[Destination]) -> bool {
    pipeline.exporters.iter().all(|&index| destinations[index].exporter.has_room())
}

/// Writes a processed batch to each exporter of `pipeline`, which is at `position`, and returns their
/// deferred work.
pub(super) fn export(
    batch: &Batch,
    (position, pipeline): (usize, &Pipeline),
    outlet: Outlet,
    destinations: &mut [Destination],
    store: &mut Store,
    now: Timestamp,
) -> Vec<Deferred> {
    let mut deferred = Vec::new();
    if batch.is_empty() {
        return deferred;
    }
    store.note_exported(batch);
    for &index in &pipeline.exporters {
        let destination = &mut destinations[index];
        let _span = destination.meter.span().clone().entered();
        tracing::debug!(pipeline = pipeline.name, points = batch.len(), "took a batch");
        deferred.extend(destination.write(batch, position, outlet, store, now));
    }
    deferred
}

impl Core {
    pub(super) fn new(environment: Environment) -> Self {
        let evicted = environment.registry.counter(
            ("gpupipe_store_evictions_total", Vec::new()),
            "Series forgotten early because the store was full. This costs CPU, not data.",
        );
        Self {
            store: Store::new(environment.memory.store_bytes()),
            environment,
            recorder: None,
            receiver_states: ReceiverStates::default(),
            destinations: Vec::new(),
            snapshots: HashMap::new(),
            generated: HashMap::new(),
            stopped: HashMap::new(),
            received: HashMap::new(),
            pipelines: Vec::new(),
            partitions: Slab::new(),
            out_of_memory_since: None,
            is_last_step_logged: false,
            closed: false,
            scratch: Batch::default(),
            evicted,
        }
    }

    pub(super) fn journal(&self) -> Option<Arc<Journal>> {
        self.recorder.as_ref().map(|recorder| recorder.journal.clone())
    }

    pub(super) fn is_snapshot_due(&self) -> bool {
        let Environment { snapshot_interval, .. } = self.environment;
        let is_due = |recorder: &Recorder| {
            recorder.is_snapshot_due(self.environment.now(), snapshot_interval)
        };
        self.recorder.as_ref().is_some_and(is_due)
    }

    /// Whether an exporter of `pipeline` may be adding up delta series.
    fn may_keep_totals(&self, pipeline: &Pipeline) -> bool {
        self.store.has_seen_deltas()
            && pipeline
                .exporters
                .iter()
                .any(|&index| self.destinations[index].exporter.keeps_totals())
    }

    /// The journal, if `receiver`'s input may be logged.
    fn journal_of(&self, receiver: usize) -> Option<&Journal> {
        let journal = &self.recorder.as_ref()?.journal;
        let is_logged =
            |pipeline: &Pipeline| pipeline.chain.has_state() || self.may_keep_totals(pipeline);
        self.fed_by(receiver).any(is_logged).then_some(journal)
    }

    pub(super) fn fed_by(&self, receiver: usize) -> impl Iterator<Item = &Pipeline> {
        self.pipelines.iter().filter(move |pipeline| pipeline.receivers.contains(&receiver))
    }

    fn exporters_of(&self, receiver: usize) -> impl Iterator<Item = &dyn Exporter> {
        let positions = self.fed_by(receiver).flat_map(|pipeline| &pipeline.exporters);
        positions.map(|&index| &*self.destinations[index].exporter)
    }

    /// Whether `receiver` feeds a pipeline, and the log and every exporter that it reaches can take a
    /// batch.
    pub(super) fn has_room(&self, receiver: usize) -> bool {
        !self.closed
            && self.fed_by(receiver).next().is_some()
            && self.exporters_of(receiver).all(|exporter| exporter.has_room())
            && self.journal_of(receiver).is_none_or(Journal::has_room)
    }

    /// Whether a batch that `receiver` took now could be acknowledged to its sender.
    pub(super) fn can_acknowledge(&self, receiver: usize) -> bool {
        self.journal_of(receiver).is_none_or(Journal::has_snapshot)
    }

    /// Records that a sender has been refused, so that the time does not count against it.
    pub(super) fn note_refusal(&mut self, receiver: usize) {
        for pipeline in &mut self.pipelines {
            pipeline.activity.has_refused |= pipeline.receivers.contains(&receiver);
        }
    }

    /// Returns the futures that the acknowledgement of `receiver`'s last batch must wait for.
    pub(super) fn receipts(&self, receiver: usize) -> Vec<Receipt> {
        let journal = self.journal_of(receiver).filter(|_| self.is_last_step_logged);
        let mut receipts = Vec::from_iter(journal.map(Journal::receipt));
        receipts.extend(self.exporters_of(receiver).filter_map(|exporter| exporter.receipt()));
        receipts
    }

    /// Returns futures that complete once the queues durably have the output of every logged event.
    pub(super) fn all_receipts(&self) -> Vec<Receipt> {
        let destinations =
            self.destinations.iter().filter(|destination| destination.has_logged_output);
        destinations.filter_map(|destination| destination.exporter.receipt()).collect()
    }

    /// Returns futures that complete once `receiver`'s exporters have delivered all that they hold.
    pub(super) fn deliveries(&self, receiver: usize) -> Vec<Receipt> {
        if self.closed {
            // During a shutdown, return a future that never completes. A closed exporter discards
            // points and reports none as pending, so asking it would wrongly confirm their
            // delivery.
            return vec![Box::pin(std::future::pending())];
        }
        self.exporters_of(receiver).filter_map(|exporter| exporter.delivery()).collect()
    }

    /// Runs a batch through each pipeline that `receiver` feeds, and on to the exporters.
    pub(super) fn route(
        &mut self,
        receiver: usize,
        batch: &mut Batch,
        now: Timestamp,
    ) -> Vec<Deferred> {
        let is_fed = |&position: &usize| self.pipelines[position].receivers.contains(&receiver);
        let fed = (0..self.pipelines.len()).filter(is_fed).collect();
        let deferred = self.step(Step::Input, fed, batch, now);
        self.sweep_if_full(now);
        deferred
    }

    /// Makes the pipelines at `positions` take a step, after logging it for those that have state.
    fn step(
        &mut self,
        step: Step,
        positions: Vec<usize>,
        batch: &mut Batch,
        now: Timestamp,
    ) -> Vec<Deferred> {
        let has_deltas =
            || batch.series().iter().any(|&series| self.store.view(series).metric.kind.is_delta());
        let mut logged = positions.clone();
        logged.retain(|&position| {
            let pipeline = &self.pipelines[position];
            pipeline.chain.has_state() || self.may_keep_totals(pipeline) && has_deltas()
        });
        for &position in &logged {
            self.resume(position, now);
        }
        let mut outlet = Outlet::Direct;
        if let Some(recorder) = &mut self.recorder
            && !logged.is_empty()
        {
            outlet = recorder.log_step(step, logged.clone(), batch, &self.store, now);
        }
        let outlet_of = |position| if logged.contains(&position) { outlet } else { Outlet::Direct };
        let targets = positions.into_iter().map(|position| (position, outlet_of(position)));
        let mut output = Vec::new();
        self.run_step(step, targets, batch, now, &mut output);

        self.is_last_step_logged = outlet != Outlet::Direct;
        let has_logged_receiver = self.receiver_states.save_changes(self.recorder.as_mut());
        let Some(recorder) = &mut self.recorder else { return output };
        if self.is_last_step_logged && (step == Step::Input || !output.is_empty()) {
            return recorder.release(output);
        }
        if has_logged_receiver {
            // A receiver's state is committed at once, and a failed log holds up no output for it.
            output.splice(..0, recorder.release(Vec::new()));
        }
        output
    }

    /// Tells the processors of a pipeline that is about to take a step of any time that it was paused.
    pub(super) fn resume(&mut self, position: usize, now: Timestamp) {
        let pipeline = &mut self.pipelines[position];
        let Some(duration) = pipeline.activity.resume(now) else { return };
        if let Some(recorder) = &mut self.recorder {
            recorder.log(&Event::Pause { pipeline: position, duration, now }, &[]);
        }
        pipeline.chain.pause(duration);
        pipeline.activity.active_at = now;
    }

    /// Makes each of `targets`, a pipeline's position and the way out for its output, take a step. The
    /// exporters' work is added to `output`.
    pub(super) fn run_step(
        &mut self,
        step: Step,
        targets: impl Iterator<Item = (usize, Outlet)>,
        input: &mut Batch,
        now: Timestamp,
        output: &mut Vec<Deferred>,
    ) {
        let Self { store, destinations, pipelines, scratch, .. } = self;
        let points_in = input.len();
        let mut targets = targets.peekable();
        while let Some((position, outlet)) = targets.next() {
            // Processors change a batch in place, so only the last pipeline gets the original input.
            let is_last = step == Step::Input && targets.peek().is_none();
            let batch = if is_last { &mut *input } else { scratch.copy_of(input) };
            let pipeline = &mut pipelines[position];
            pipeline.activity.active_at = now;
            match step {
                Step::Input => {
                    pipeline.chain.process(batch, store, now);
                    let points_out = batch.len();
                    tracing::debug!(
                        pipeline = pipeline.name,
                        points_in,
                        points_out,
                        "a batch passed through a pipeline"
                    );
                }
                Step::Tick => pipeline.chain.tick(batch, store, now),
                Step::Suspend => pipeline.chain.suspend(batch, store, now),
                Step::Flush => pipeline.chain.flush(batch, store, now),
            }
            output.extend(export(batch, (position, pipeline), outlet, destinations, store, now));
        }
    }

    pub(super) fn sweep_if_full(&mut self, now: Timestamp) {
        if self.store.is_full() {
            self.sweep(Sweep::Full, now);
        }
    }

    /// Whether the engine has no processor to tick, and memory to spare.
    pub(super) fn is_idle(&self) -> bool {
        self.pipelines.iter().all(|pipeline| pipeline.chain.is_empty())
            && self.environment.memory.pressure() == Pressure::None
    }

    /// Exports the processors' due results, and ends the series of a receiver that a reload stopped
    /// a while ago. A pipeline with a full queue keeps its results until there is room.
    pub(super) fn tick(&mut self, now: Timestamp) -> Vec<Deferred> {
        let pressure = self.environment.memory.pressure_without_requests();
        self.store.set_pressure(pressure);
        self.sweep_if_full(now);
        self.out_of_memory_since =
            (pressure == Pressure::Full).then(|| self.out_of_memory_since.unwrap_or(now));
        let is_refusing =
            self.out_of_memory_since.is_some_and(|since| now.since(since) < MAX_MEMORY_PAUSE);
        let log_has_room =
            self.recorder.as_ref().is_none_or(|recorder| recorder.journal.has_room());
        let mut ticked = Vec::new();
        for (position, pipeline) in self.pipelines.iter_mut().enumerate() {
            let has_room = exporters_have_room(pipeline, &self.destinations)
                && (log_has_room || !pipeline.chain.has_state());
            pipeline.activity.has_refused |= is_refusing || !has_room;
            if has_room {
                ticked.push(position);
            }
        }
        let mut deferred = self.step(Step::Tick, ticked, &mut Batch::default(), now);
        let overdue = self.stopped.iter().find(|&(&receiver, &stopped_at)| {
            now.since(stopped_at) > RESTART_GRACE && self.has_room(receiver)
        });
        if let Some((&receiver, _)) = overdue {
            deferred.extend(self.end_stopped_receiver(receiver, now));
        }
        deferred
    }

    /// Refuses all further input, and makes every pipeline take the last `step` of a shutdown.
    pub(super) fn close(&mut self, step: Step) -> Vec<Deferred> {
        self.closed = true;
        let all = (0..self.pipelines.len()).collect();
        self.step(step, all, &mut Batch::default(), self.environment.now())
    }

    /// Removes from the store the series that are out of use and that no component holds.
    pub(super) fn sweep(&mut self, reason: Sweep, now: Timestamp) {
        let removed = self.sweep_holding(reason, now, None);
        if reason == Sweep::Full {
            self.evicted.add(removed as u64);
        }
        if let Some(recorder) = &mut self.recorder {
            recorder.log_sweep(reason, &self.store, now);
        }
    }

    /// Sweeps the store, and keeps the series of a log that is being replayed too. Returns the number
    /// of series removed.
    pub(super) fn sweep_holding(
        &mut self,
        reason: Sweep,
        now: Timestamp,
        log: Option<&BatchReader>,
    ) -> usize {
        let mut chains: Vec<_> =
            self.pipelines.iter_mut().map(|pipeline| (&mut pipeline.chain, now)).collect();
        for (_, partition) in &mut self.partitions {
            chains.extend(partition.iter_mut().map(|copy| (&mut copy.chain, copy.time)));
        }
        for destination in &mut self.destinations {
            destination.exporter.sweep(now);
        }
        let removed = self.store.sweep(reason, |keep| {
            if let Some(log) = log {
                log.holds(keep);
            }
            for snapshot in self.snapshots.values() {
                snapshot.holds(keep);
            }
            for (chain, _) in &chains {
                chain.holds(keep);
            }
            for destination in &self.destinations {
                destination.exporter.holds(keep);
            }
        });
        for (chain, time) in chains {
            chain.sweep(&self.store, time);
        }
        for tracker in self.generated.values_mut() {
            tracker.sweep(&self.store, now);
        }
        if self.scratch.is_oversized() {
            self.scratch = Batch::default();
        }
        removed
    }
}
