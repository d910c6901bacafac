//! A component's task.

use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use super::Signature;
use crate::component::{Stop, Task};

pub(super) struct Running {
    pub name: String,
    signature: Option<Signature>,
    stop: Stop,
    task: JoinHandle<()>,
}

/// Raises the alarm if its task ends or panics before it was told to stop.
struct Guard {
    stop: Stop,
    failed: Stop,
}

impl Drop for Guard {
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
        let guard = Guard { stop: stop.clone(), failed };
        let task = tokio::spawn(async move {
            let _guard = guard;
            task.await;
        });
        Self { name, signature, stop, task }
    }

    /// Whether it was built from a table with this signature.
    pub(super) fn is(&self, signature: Option<Signature>) -> bool {
        signature.is_some() && self.signature == signature
    }

    /// Stops them all, and cuts short those that have not ended by `deadline`.
    pub(super) async fn finish(all: Vec<Self>, deadline: Instant) {
        all.iter().for_each(|own| own.stop.cancel());
        for Self { mut task, .. } in all {
            if timeout_at(deadline, &mut task).await.is_err() {
                task.abort();
                task.await.ok();
            }
        }
    }
}
