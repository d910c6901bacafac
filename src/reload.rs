//! Reloads the config, on SIGHUP or when the config or a file that it names has changed.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpupipe_pipeline::engine::Engine;
use gpupipe_pipeline::metrics::{Counter, Gauge};
use gpupipe_pipeline::ticker;

use crate::config::{self, Plan, ProcessState, Source, signature};

/// How often the config's files are read to look for a change. Comparing contents also notices a
/// Kubernetes ConfigMap's swap of symbolic links.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Why a new config was refused.
enum ReloadError {
    /// The new config cannot be read or built. No running component was touched.
    Invalid(String),
    /// A new component could not start, after components of the old config had been stopped.
    StartFailed(String),
}

/// Watches the config's files, and applies a changed config to the engine.
pub(crate) struct Reloader {
    /// The config that is running.
    source: Source,
    process_state: ProcessState,
    service_keys: u64,
    is_watching: bool,
    /// The config, and the files that it named when it was last read.
    files: Vec<PathBuf>,
    /// The hash of the contents of `files` at the last attempt to load them.
    last_tried: u64,
    /// Whether a failed reload has stopped components that could not be started again.
    pub is_degraded: Arc<AtomicBool>,
    applied: Counter,
    refused: Counter,
    is_current: Gauge,
}

fn files_of(source: &Source) -> Vec<PathBuf> {
    [vec![source.path.clone()], source.files.paths()].concat()
}

impl Reloader {
    pub(crate) fn new(source: Source, plan: &Plan) -> Self {
        let registry = &plan.process_state.registry;
        let [applied, refused] = ["applied", "refused"].map(|result| {
            let key = ("gpupipe_config_reloads_total", vec![("result", result.into())]);
            registry.counter(key, "Reloads of the config, by their result.")
        });
        let help = "0 if the last reload was refused, so that an older config runs.";
        let is_current = registry.gauge(("gpupipe_config_current", Vec::new()), help);
        is_current.set(1);
        let files = files_of(&source);
        Self {
            source,
            process_state: plan.process_state.clone(),
            service_keys: plan.service_keys,
            is_watching: plan.service.reload_on_change,
            last_tried: signature::of_files(&files),
            files,
            is_degraded: Arc::default(),
            applied,
            refused,
            is_current,
        }
    }

    /// Completes when a reload is due: once the files have changed and then stayed the same for one
    /// poll, so that none is half written, or every ten seconds while a component is down.
    pub(crate) async fn changed(&self) {
        let mut previous = self.last_tried;
        loop {
            ticker::next_aligned(POLL_INTERVAL).await;
            if self.is_degraded.load(Relaxed) {
                return tokio::time::sleep(10 * POLL_INTERVAL).await;
            }
            if self.is_watching {
                let current = signature::of_files(&self.files);
                if current == previous && current != self.last_tried {
                    return;
                }
                previous = current;
            }
        }
    }

    /// Reads and applies the config. If the new config is refused, restarts any components of the
    /// old config that were stopped.
    pub(crate) async fn reload(&mut self, engine: &mut Engine) {
        tracing::debug!(files = self.files.len(), "reading the config again");
        self.last_tried = signature::of_files(&self.files);
        let outcome = self.apply(engine).await;
        self.is_current.set(outcome.is_ok().into());
        let Err(error) = outcome else {
            self.is_degraded.store(false, Relaxed);
            self.applied.add(1);
            return tracing::info!("reloaded {}", self.source.path.display());
        };
        self.refused.add(1);
        let (ReloadError::Invalid(cause) | ReloadError::StartFailed(cause)) = &error;
        tracing::error!("the new config is refused, and the old one goes on:\n{cause}");
        if matches!(error, ReloadError::StartFailed(_)) || self.is_degraded.load(Relaxed) {
            let restored = match config::plan_with(&self.source, self.process_state.clone()) {
                Ok(plan) => engine.apply(plan.graph).await.map_err(|error| error.0),
                Err(cause) => Err(cause),
            };
            self.is_degraded.store(restored.is_err(), Relaxed);
            if let Err(cause) = restored {
                tracing::error!("a part of the old one cannot start again: {cause}");
            }
        }
    }

    async fn apply(&mut self, engine: &mut Engine) -> Result<(), ReloadError> {
        let path = &self.source.path;
        if path.exists() && !path.is_file() {
            let cause = format!("{} is not a file, so it cannot be read again", path.display());
            return Err(ReloadError::Invalid(cause));
        }
        let source = Source::read(path).map_err(ReloadError::Invalid)?;
        let plan = config::plan_with(&source, self.process_state.clone());
        // The files that an invalid config names are watched too, since the fault may be in them.
        let files = files_of(&source);
        if self.files != files {
            self.last_tried = signature::of_files(&files);
            self.files = files;
        }
        let Plan { graph, config_outline, service_keys, .. } =
            plan.map_err(ReloadError::Invalid)?;
        engine.apply(graph).await.map_err(|error| ReloadError::StartFailed(error.0))?;
        self.process_state.fleet_state.set_layout(config_outline);
        if service_keys != self.service_keys {
            tracing::warn!("[service] has changed, which takes effect only at a restart");
        }
        self.source = source;
        Ok(())
    }
}
