//! Applies the config anew, on SIGHUP or when one of its files has changed.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpupipe_pipeline::engine::Engine;
use gpupipe_pipeline::metrics::Counter;
use gpupipe_pipeline::metrics::Gauge;
use gpupipe_pipeline::ticker;

use crate::config::{self, Plan, ProcessState, Source, signature};

/// Contents are compared, which also sees a ConfigMap's swap of symbolic links.
const POLL: Duration = Duration::from_secs(1);

/// Why a new config does not run.
enum Refusal {
    Invalid(String),
    /// Components of the old one have been stopped to make way for it.
    Unstarted(String),
}

pub(crate) struct Reloader {
    /// The config that runs.
    source: Source,
    process_state: ProcessState,
    service_keys: u64,
    is_watching: bool,
    /// The config, and the files that it named when it was last read.
    files: Vec<PathBuf>,
    /// Their contents when they were last tried.
    tried: u64,
    /// A failed reload has stopped components that could not be started again.
    pub is_short: Arc<AtomicBool>,
    applied: Counter,
    refused: Counter,
    is_current: Gauge,
}

fn files_of(source: &Source) -> Vec<PathBuf> {
    [vec![source.path.clone()], source.named.paths()].concat()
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
            tried: signature::contents(&files),
            files,
            is_short: Arc::default(),
            applied,
            refused,
            is_current,
        }
    }

    /// Completes once the files have changed and then stood still, so that none is half written.
    pub(crate) async fn changed(&self) {
        let mut last = self.tried;
        loop {
            ticker::next_aligned(POLL).await;
            if self.is_short.load(Relaxed) {
                return tokio::time::sleep(10 * POLL).await;
            } else if self.is_watching {
                let now = signature::contents(&self.files);
                if std::mem::replace(&mut last, now) == now && now != self.tried {
                    return;
                }
            }
        }
    }

    pub(crate) async fn reload(&mut self, engine: &mut Engine) {
        self.tried = signature::contents(&self.files);
        let outcome = self.apply(engine).await;
        self.is_current.set(outcome.is_ok().into());
        let Err(refusal) = outcome else {
            self.is_short.store(false, Relaxed);
            self.applied.add(1);
            return tracing::info!("reloaded {}", self.source.path.display());
        };
        self.refused.add(1);
        let (Refusal::Invalid(cause) | Refusal::Unstarted(cause)) = &refusal;
        tracing::error!("the new config is refused, and the old one goes on:\n{cause}");
        if matches!(refusal, Refusal::Unstarted(_)) || self.is_short.load(Relaxed) {
            let restored = match config::plan_with(&self.source, self.process_state.clone()) {
                Ok(plan) => engine.apply(plan.graph).await.map_err(|error| error.0),
                Err(cause) => Err(cause),
            };
            self.is_short.store(restored.is_err(), Relaxed);
            if let Err(cause) = restored {
                tracing::error!("a part of the old one cannot start again: {cause}");
            }
        }
    }

    async fn apply(&mut self, engine: &mut Engine) -> Result<(), Refusal> {
        let path = &self.source.path;
        if path.exists() && !path.is_file() {
            let cause = format!("{} is not a file, so it cannot be read again", path.display());
            return Err(Refusal::Invalid(cause));
        }
        let source = Source::read(path).map_err(Refusal::Invalid)?;
        let plan = config::plan_with(&source, self.process_state.clone());
        // Even if it is invalid, since the fault may be in one of them.
        let files = files_of(&source);
        if self.files != files {
            (self.tried, self.files) = (signature::contents(&files), files);
        }
        let Plan { graph, layout, service_keys, .. } = plan.map_err(Refusal::Invalid)?;
        engine.apply(graph).await.map_err(|error| Refusal::Unstarted(error.0))?;
        self.process_state.board.set_layout(layout);
        if service_keys != self.service_keys {
            tracing::warn!("[service] has changed, which takes effect only at a restart");
        }
        self.source = source;
        Ok(())
    }
}
