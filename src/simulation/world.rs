//! Runs a gateway, process after process, through a schedule.
//!
//! Each process has a paused runtime of its own. A crash freezes the disk and the network, and then
//! drops that runtime.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use gpupipe_pipeline::component::Stop;
use gpupipe_pipeline::engine::{Engine, Environment};
use gpupipe_pipeline::memory::Memory;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::backend::Backend;
use super::clock::{Clock, Millis, SECOND};
use super::disk::{Condition, SimulatedDisk};
use super::fleet::Fleet;
use super::gateway::Network;
use super::results::Results;
use super::schedule::{Crash, Event, Schedule};
use super::senders::{self, Stream};
use crate::config::{Plan, ProcessState, build_from_recipe};

/// How long a supervisor waits before it starts a process again that has failed to start.
const RESTART_DELAY: Millis = 15 * SECOND;

/// What a run has given.
#[derive(PartialEq)]
pub(super) struct Outcome {
    pub results: Results,
    /// What was seen to be wrong during the run.
    pub faults: Vec<String>,
    /// When each process began and ended, and how.
    pub processes: Vec<String>,
    /// The number of disk operations before each event of the schedule.
    pub operations: Vec<u64>,
}

/// How a process has ended.
#[derive(Debug)]
enum Exit {
    Killed,
    Stopped { downtime: Millis },
    FailedToStart,
    EndOfRun,
}

/// Everything that outlasts a process, apart from the senders.
struct World {
    now: Millis,
    end: Millis,
    events: VecDeque<(Millis, Event)>,
    /// The crashes to come. The disk is counting towards the first.
    crashes: VecDeque<Crash>,
    edits: u16,
    snapshot_interval: Millis,
    boots: u32,
    /// The real folder that holds the lock file. All other files are on the simulated disk.
    state_dir: TempDir,
    disk: SimulatedDisk,
    condition: Condition,
    /// Whether the disk has failed during the present process.
    has_disk_failed: bool,
    backend: Arc<Mutex<Backend>>,
    operations: Vec<u64>,
}

/// Runs `fleet` through `schedule`. `seed` decides the delays, and what a power cut loses.
pub(super) fn run(fleet: &Fleet, schedule: &Schedule, seed: u64) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    // The product takes its log ids, salts and jitter from this thread's generator.
    fastrand::seed(rng.u64(..));
    let mut streams = Vec::new();
    for (target, route) in fleet.targets.iter().zip(&schedule.routes) {
        streams.extend(senders::streams(target, &target.pages(), route, &mut rng));
    }
    let mut world = World {
        now: 0,
        end: schedule.end,
        events: schedule.events.clone().into(),
        crashes: VecDeque::new(),
        edits: 0,
        snapshot_interval: schedule.snapshot_interval,
        boots: 0,
        state_dir: tempfile::tempdir().unwrap(),
        disk: SimulatedDisk::new(rng.fork()),
        condition: Condition::Healthy,
        has_disk_failed: false,
        backend: Arc::default(),
        operations: Vec::new(),
    };
    let mut processes = Vec::new();
    while world.now < world.end {
        let began = world.now;
        let exit = world.run_process(&mut streams);
        processes.push(format!("{began}..{}: {exit:?}", world.now));
        world.stay_down(exit);
    }
    let mut backend = world.backend.lock();
    let mut faults = std::mem::take(&mut backend.faults);
    if let Some(time) = streams.iter().filter_map(Stream::oldest_unsent).min() {
        faults.push(format!("the scrape at {time} was never acknowledged"));
    }
    Outcome { results: backend.results(), faults, processes, operations: world.operations }
}

impl World {
    fn run_process(&mut self, streams: &mut [Stream]) -> Exit {
        // A child of another test may still have the last process's lock file open.
        std::fs::remove_file(self.state_dir.path().join("lock")).ok();
        self.has_disk_failed = self.condition != Condition::Healthy;
        let killed = self.disk.attach();
        let network = Network::new(self.backend.clone(), killed.clone());
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let clock = Clock::starting_at(self.now);
            let post = async |request: &[u8]| network.post(request).await;
            let send = async {
                join_all(streams.iter_mut().map(|stream| stream.run(clock, &post))).await;
                std::future::pending().await
            };
            let exit = tokio::select! {
                biased;
                () = killed.cancelled() => Exit::Killed,
                exit = self.serve(clock, &network, &killed) => exit,
                exit = send => exit,
            };
            self.now = clock.now();
            let exit = if killed.is_cancelled() { Exit::Killed } else { exit };
            killed.cancel();
            exit
        })
    }

    /// Starts the engine, and applies the schedule's events until the process ends.
    async fn serve(&mut self, clock: Clock, network: &Network, killed: &Stop) -> Exit {
        let Plan { service, graph, process_state, .. } =
            network.plan(self.state_dir.path(), self.edits, ProcessState::default());
        let environment = Environment {
            clock: Arc::new(move || clock.timestamp()),
            timer_epoch: clock.began,
            disk: Arc::new(self.disk.clone()),
            new_log_id: Arc::new(|| fastrand::u64(..)),
            boot_id: self.boots.to_string(),
            snapshot_interval: Duration::from_millis(self.snapshot_interval as u64),
            processor_factory: build_from_recipe,
            memory: Memory::new(service.memory_limit, || 0),
            registry: process_state.registry.clone(),
        };
        let started =
            Engine::start(graph, environment, service.state_dir, service.shutdown_timeout);
        let mut engine = match started.await {
            Ok(engine) => engine,
            Err(_) if self.has_disk_failed || killed.is_cancelled() => return Exit::FailedToStart,
            Err(error) => panic!("{error}"),
        };
        loop {
            let next = self.events.front().map_or(self.end, |event| event.0);
            tokio::select! {
                biased;
                () = engine.failed() => panic!("a component stopped by itself"),
                () = clock.sleep_until(next) => {}
            }
            if killed.is_cancelled() {
                return Exit::Killed;
            }
            let Some((_, event)) = self.events.pop_front() else { return Exit::EndOfRun };
            self.apply(&event);
            match event {
                Event::Restart { downtime } => {
                    engine.shut_down().await;
                    return Exit::Stopped { downtime };
                }
                Event::Reload { .. } => {
                    let plan =
                        network.plan(self.state_dir.path(), self.edits, process_state.clone());
                    engine.apply(plan.graph).await.unwrap();
                }
                Event::DeleteState => self.disk.delete_all(),
                _ => {}
            }
        }
    }

    /// Applies the part of an event that needs no running process.
    fn apply(&mut self, event: &Event) {
        self.operations.push(self.disk.operations());
        match *event {
            Event::Crashes(ref crashes) => {
                self.crashes = crashes.clone().into();
                self.disk.kill_after(crashes[0].after);
            }
            Event::Reload { edits } => self.edits = edits,
            Event::Disk(condition) => {
                self.condition = condition;
                self.has_disk_failed |= condition != Condition::Healthy;
                self.disk.set_condition(condition);
            }
            Event::Backend { is_down } => self.backend.lock().is_down = is_down,
            Event::Restart { .. } | Event::DeleteState => {}
        }
    }

    /// Passes the time from a process's exit until the next process starts.
    fn stay_down(&mut self, exit: Exit) {
        let mut backend = self.backend.lock();
        if self.has_disk_failed {
            backend.allow_repeat_of_all();
        }
        self.now += match exit {
            Exit::Killed => {
                let Crash { cuts_power, downtime, .. } = self.crashes.pop_front().unwrap();
                if let Some(next) = self.crashes.front() {
                    self.disk.kill_after(next.after);
                }
                backend.allow_repeat_of_last();
                if cuts_power {
                    self.boots += 1;
                    self.disk.cut_power();
                    backend.allow_repeat_of_all();
                }
                downtime
            }
            Exit::Stopped { downtime } => downtime,
            Exit::FailedToStart => RESTART_DELAY,
            Exit::EndOfRun => 0,
        };
        drop(backend);
        while let Some((_, event)) = self.events.pop_front_if(|event| event.0 <= self.now) {
            self.apply(&event);
        }
    }
}
