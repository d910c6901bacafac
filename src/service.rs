//! Runs gpupipe as a service: starts the engine, reloads the config, and drains on shutdown.

use std::num::NonZero;
use std::time::Duration;

use futures_util::future::OptionFuture;
use gpupipe_pipeline::component::{StartError, Stop};
use gpupipe_pipeline::engine::{Engine, Environment};
use gpupipe_pipeline::memory::Memory;
use gpupipe_status::Status;
use gpupipe_terminal::Failure;
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::admin::Admin;
use crate::config::{self, Plan, ProcessState, Source};
use crate::heap;
use crate::reload::Reloader;

/// The most worker threads. Requests take turns at the engine's lock, so more would mostly wait.
const MAX_THREADS: usize = 4;
/// How long the last push of gpupipe's own metrics may delay a shutdown.
const LAST_PUSH_TIMEOUT: Duration = Duration::from_secs(1);

fn runtime_failed(error: std::io::Error) -> Failure {
    Failure::Runtime(format!("error: cannot start: {error}"))
}

fn start_failed(error: StartError) -> Failure {
    Failure::Runtime(format!("error: {error}"))
}

/// Creates the async runtime, and runs `work` on it to the end.
pub(crate) fn block_on(work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let mut builder = match std::thread::available_parallelism().map_or(1, NonZero::get) {
        1 => Builder::new_current_thread(),
        cores => {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(cores.min(MAX_THREADS));
            builder
        }
    };
    let runtime = builder.enable_all().build().map_err(runtime_failed)?;
    let outcome = runtime.block_on(work);
    // Do not wait for the runtime's blocking tasks, or a write to a stuck pipe or disk would keep
    // the process alive.
    runtime.shutdown_background();
    outcome
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    fn new() -> std::io::Result<Self> {
        // Handling SIGXFSZ makes a write beyond the file size limit fail, in place of killing gpupipe.
        drop(signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn stop_requested(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

/// Runs `plan` until a signal or a failed component stops the process. With no `source`, the config
/// is built in and cannot be reloaded.
pub(crate) async fn run(plan: Plan, source: Option<Source>) -> Result<(), Failure> {
    let mut signals = Signals::new().map_err(runtime_failed)?;
    let mut hangup = signal(SignalKind::hangup()).map_err(runtime_failed)?;
    let mut reloader = source.map(|source| Reloader::new(source, &plan));
    let Plan {
        service,
        graph,
        process_state: ProcessState { registry, fleet_state },
        config_outline,
        ..
    } = plan;
    fleet_state.set_layout(config_outline);
    let server = service.admin.open().map_err(start_failed)?;
    let stop_telemetry = Stop::new();
    let telemetry = match service.telemetry {
        Some(telemetry) => Some(telemetry.start(stop_telemetry.clone()).map_err(start_failed)?),
        None => None,
    };
    let memory = Memory::new(service.memory_limit, heap::used);
    tokio::spawn(heap::watch(memory.limit()));
    let environment = Environment::real(config::build_from_recipe, memory, registry.clone());
    let mut engine = Engine::start(graph, environment, service.state_dir, service.shutdown_timeout)
        .await
        .map_err(start_failed)?;
    let telemetry = telemetry.map(tokio::spawn);
    let draining = Stop::new();
    tracing::info!("ready; admin server on {}", server.url());
    let is_degraded =
        reloader.as_ref().map(|reloader| reloader.is_degraded.clone()).unwrap_or_default();
    let status = Status::new(fleet_state, registry.clone());
    let control = engine.shared().get();
    let admin = Admin { registry, status, control, draining: draining.clone(), is_degraded };
    tokio::spawn(admin.serve(server));

    let outcome = loop {
        tokio::select! {
            () = signals.stop_requested() => break Ok(()),
            () = engine.failed() => break Err(Failure::Runtime("error: a component stopped by itself".into())),
            _ = hangup.recv() => {}
            Some(()) = OptionFuture::from(reloader.as_ref().map(Reloader::changed)) => {}
        }
        match &mut reloader {
            Some(reloader) => reloader.reload(&mut engine).await,
            None => tracing::warn!("SIGHUP is ignored, since there is no config file"),
        }
    };
    tracing::info!("shutting down");
    draining.cancel();
    let drain = async {
        let lost = engine.shut_down().await;
        stop_telemetry.cancel();
        if let Some(task) = telemetry {
            tokio::time::timeout(LAST_PUSH_TIMEOUT, task).await.ok();
        }
        lost
    };
    tokio::select! {
        lost = drain => match lost {
            0 => outcome,
            _ => Err(Failure::Runtime(
                "error: the queues were not empty when `shutdown_timeout` ran out".into(),
            )),
        },
        () = signals.stop_requested() => {
            Err(Failure::Runtime("error: stopped again before the queues were empty".into()))
        }
    }
}
