//! Spawns and stops a component's task, and detects a task that ends too early.

use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use super::graph::Signature;
use crate::component::{Stop, Task};

/// The handle of a component's spawned task.
pub(super) struct Running {
    pub name: String,
    signature: Option<Signature>,
    stop: Stop,
    task: JoinHandle<()>,
}

/// Signals an engine failure if a task ends or panics before being told to stop.
struct FailureGuard {
    stop: Stop,
    failed: Stop,
}

impl Drop for FailureGuard {
    fn drop(&mut self) {
        if !self.stop.is_cancelled() {
            self.failed.cancel();
        }
    }
}

impl Running {
    pub(super) fn spawn(
        name: String,
        signature: Option<Signature>,
        stop: Stop,
        task: Task,
        failed: Stop,
    ) -> Self {
        let guard = FailureGuard { stop: stop.clone(), failed };
        let task = tokio::spawn(async move {
            let _guard = guard;
            task.await;
        });
        Self { name, signature, stop, task }
    }

    /// Whether the component was built from a config with this signature. `None` never matches.
    pub(super) fn has_signature(&self, signature: Option<Signature>) -> bool {
        signature.is_some() && self.signature == signature
    }

    /// Tells the tasks to stop, and aborts any task that has not ended by `deadline`.
    pub(super) async fn stop_all(all: Vec<Self>, deadline: Instant) {
        for running in &all {
            running.stop.cancel();
        }
        for Self { mut task, .. } in all {
            if timeout_at(deadline, &mut task).await.is_err() {
                task.abort();
                task.await.ok();
            }
        }
    }
}
