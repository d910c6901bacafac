//! Applies the config anew, on SIGHUP or when one of its files has changed.

use std::path::PathBuf;
use std::time::Duration;

use gpupipe_pipeline::engine::Engine;
use gpupipe_pipeline::ledger::{Count, Ledger};

use crate::config::{self, Plan, Source, signature};

/// Contents are compared, which also sees a ConfigMap's swap of symbolic links.
const POLL: Duration = Duration::from_secs(1);

pub(crate) struct Reloader {
    /// The config that runs.
    source: Source,
    ledger: Ledger,
    service_keys: u64,
    is_watching: bool,
    /// The config, and the files that it names.
    files: Vec<PathBuf>,
    /// Their contents when they were last tried.
    tried: u64,
    /// A failed reload has stopped components that could not be started again.
    is_short: bool,
    applied: Count,
    refused: Count,
    is_current: Count,
}

impl Reloader {
    pub(crate) fn new(source: Source, plan: &Plan) -> Self {
        let ledger = plan.ledger.clone();
        let [applied, refused] = ["applied", "refused"].map(|result| {
            let key = ("gpupipe_config_reloads_total", vec![("result", result.into())]);
            ledger.count(key, "Reloads of the config, by their result.")
        });
        let help = "0 if the last reload was refused, so that an older config runs.";
        let is_current = ledger.count(("gpupipe_config_current", Vec::new()), help);
        is_current.set(1);
        let files = [std::slice::from_ref(&source.path), &plan.files].concat();
        Self {
            source,
            ledger,
            service_keys: plan.service_keys,
            is_watching: plan.service.reload_on_change,
            tried: signature::contents(&files),
            files,
            is_short: false,
            applied,
            refused,
            is_current,
        }
    }

    /// Completes once the files have changed and then stood still, so that none is half written.
    pub(crate) async fn changed(&self) {
        let mut last = self.tried;
        loop {
            tokio::time::sleep(POLL).await;
            if self.is_short {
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
        let Err(cause) = outcome else {
            self.applied.add(1);
            return tracing::info!("reloaded {}", self.source.path.display());
        };
        self.refused.add(1);
        tracing::error!("the new config is refused, and the old one goes on:\n{cause}");
        if self.is_short {
            let restored = match config::plan_with(&self.source, self.ledger.clone()) {
                Ok(plan) => engine.apply(plan.graph).await.map_err(|error| error.0),
                Err(cause) => Err(cause),
            };
            self.is_short = restored
                .inspect_err(|cause| {
                    tracing::error!("a part of the old one cannot start again: {cause}")
                })
                .is_err();
        }
    }

    async fn apply(&mut self, engine: &mut Engine) -> Result<(), String> {
        let path = &self.source.path;
        if path.exists() && !path.is_file() {
            return Err(format!("{} is not a file, so it cannot be read again", path.display()));
        }
        let source = Source::read(path)?;
        let Plan { graph, service_keys, files, .. } =
            config::plan_with(&source, self.ledger.clone())?;
        if self.files[1..] != files {
            self.files.splice(1.., files);
            self.tried = signature::contents(&self.files);
        }
        let applied = engine.apply(graph).await;
        self.is_short = applied.is_err();
        applied.map_err(|error| error.0)?;
        if service_keys != self.service_keys {
            tracing::warn!("[service] has changed, which takes effect only at a restart");
        }
        self.source = source;
        Ok(())
    }
}
