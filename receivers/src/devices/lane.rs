//! A dedicated thread for driver calls, which may never return.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use tokio::sync::oneshot;
use tracing::Span;

type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

/// A thread, and a state `S` that only the thread touches. Once the lane is dropped and the current
/// call has returned, the thread drops the state and ends.
pub(crate) struct Lane<S> {
    jobs: Sender<Job<S>>,
    busy: Arc<AtomicBool>,
}

impl<S: Send + 'static> Lane<S> {
    /// Starts the thread. Whatever the thread logs is logged inside `span`.
    pub(crate) fn spawn(name: String, span: Span, mut state: S) -> Result<Self, String> {
        let (jobs, queue) = mpsc::channel::<Job<S>>();
        let work = move || {
            let _entered = span.enter();
            for job in queue {
                job(&mut state);
            }
        };
        let spawned = std::thread::Builder::new().name(name).spawn(work);
        spawned.map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(Self { jobs, busy: Arc::default() })
    }

    /// Runs `job` on the thread. Returns `None` after `timeout`, or at once if an earlier job is
    /// still running. A late result is thrown away.
    pub(crate) async fn call<R: Send + 'static>(
        &mut self,
        timeout: Duration,
        job: impl FnOnce(&mut S) -> R + Send + 'static,
    ) -> Option<R> {
        if self.busy.swap(true, Ordering::AcqRel) {
            return None;
        }
        let busy = self.busy.clone();
        let (outbox, result) = oneshot::channel();
        let job = move |state: &mut S| {
            let result = job(state);
            busy.store(false, Ordering::Release);
            outbox.send(result).ok();
        };
        self.jobs.send(Box::new(job)).ok()?;
        tokio::time::timeout(timeout, result).await.ok()?.ok()
    }
}
