//! A thread for calls that may never return.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use tokio::sync::oneshot;

type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

/// A thread, and the state `S` that only it touches. The thread drops the state and ends when this
/// is dropped and its call has returned.
pub(crate) struct Lane<S> {
    jobs: Sender<Job<S>>,
    busy: Arc<AtomicBool>,
}

impl<S: Send + 'static> Lane<S> {
    pub(crate) fn spawn(name: String, mut state: S) -> Result<Self, String> {
        let (jobs, inbox) = mpsc::channel::<Job<S>>();
        let work = move || inbox.into_iter().for_each(|job| job(&mut state));
        let spawned = std::thread::Builder::new().name(name).spawn(work);
        spawned.map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(Self { jobs, busy: Arc::default() })
    }

    /// `None` if `job` takes longer than `timeout`, and at once if an earlier one is still running.
    /// A late result is thrown away.
    pub(crate) async fn call<R: Send + 'static>(
        &mut self,
        timeout: Duration,
        job: impl FnOnce(&mut S) -> R + Send + 'static,
    ) -> Option<R> {
        if self.busy.swap(true, Ordering::AcqRel) {
            return None;
        }
        let (busy, (outbox, result)) = (self.busy.clone(), oneshot::channel());
        let job = move |state: &mut S| {
            let result = job(state);
            busy.store(false, Ordering::Release);
            outbox.send(result).ok();
        };
        self.jobs.send(Box::new(job)).ok()?;
        tokio::time::timeout(timeout, result).await.ok()?.ok()
    }
}
