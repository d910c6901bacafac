//! The life of the process: start, wait for a signal, drain.

use std::num::NonZero;

use gpupipe_pipeline::component::Stop;
use gpupipe_pipeline::engine::Engine;
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::Failure;
use crate::admin::Admin;
use crate::config::Plan;

/// Requests take turns at the engine's lock, so more threads than this would mostly wait.
const MAX_THREADS: usize = 4;

fn failed(error: std::io::Error) -> Failure {
    Failure::Runtime(format!("error: cannot start: {error}"))
}

/// Runs `work` on a runtime of its own.
pub(crate) fn block_on(work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let mut builder = match std::thread::available_parallelism().map_or(1, NonZero::get) {
        1 => Builder::new_current_thread(),
        cores => {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(cores.min(MAX_THREADS));
            builder
        }
    };
    let runtime = builder.enable_all().build().map_err(failed)?;
    let outcome = runtime.block_on(work);
    // A write to a stuck pipe or disk must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    async fn stop_requested(&mut self) {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => return,
                _ = self.interrupt.recv() => return,
                // Unhandled, it would kill the process and its queues.
                _ = self.hangup.recv() => {
                    tracing::warn!("SIGHUP is ignored; restart gpupipe to apply a new config");
                }
            }
        }
    }
}

pub(crate) async fn run(Plan { service, graph, ledger }: Plan) -> Result<(), Failure> {
    let mut signals = Signals::new().map_err(failed)?;
    if service.state_dir.is_some() {
        tracing::info!(
            "`state_dir` holds only checkpoints: queues are in memory, and a crash loses them"
        );
    }
    let server = service.admin.open()?;
    // The rest is for encoders' caches, queues and requests.
    let mut engine =
        Engine::start(graph, &ledger, service.memory_limit / 2, service.state_dir.as_deref())?;
    let draining = Stop::new();
    tracing::info!("ready; admin server on {}", server.url());
    if let Some(telemetry) = service.telemetry {
        tokio::spawn(telemetry.start(draining.clone())?);
    }
    let admin = Admin { ledger, control: engine.shared().get(), draining: draining.clone() };
    tokio::spawn(admin.serve(server));

    let outcome = tokio::select! {
        () = signals.stop_requested() => Ok(()),
        () = engine.failed() => Err(Failure::Runtime("error: a component stopped by itself".into())),
    };
    tracing::info!("shutting down");
    draining.cancel();
    tokio::select! {
        lost = engine.shut_down(service.shutdown_timeout) => match lost {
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
