//! The task that asks one source for the owners at every interval, and submits the allocations.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::{Stop, Task};
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::Gauge;
use parking_lot::Mutex;
use tracing::Span;

use super::source::{Answer, Settings, Source};
use super::table::{AllocationTable, Update};
use crate::devices::{Hardware, Output, SharedState};
use crate::schedule::Schedule;

/// One allocation table for each set of pipelines that sources of owners feed.
#[derive(Default)]
struct AllocationTables(Mutex<BTreeMap<Vec<usize>, Arc<Mutex<AllocationTable>>>>);

/// Returns the task that polls `source` until `stop` is cancelled.
pub(crate) fn start(
    source: impl Source,
    settings: Settings,
    appender: Appender,
    stop: Stop,
) -> Task {
    let (task, state) = start_with_state(source, settings, appender.clone(), stop);
    if let Some(state) = state {
        appender.keep(state);
    }
    task
}

/// Like [`start`], for a receiver that has more state of its own. Also returns the allocation
/// table, if this source is the one that must store it.
pub(crate) fn start_with_state(
    source: impl Source,
    settings: Settings,
    appender: Appender,
    stop: Stop,
) -> (Task, Option<SharedState>) {
    let hardware = appender.shared().get::<Hardware>();
    let tables = appender.shared().get::<AllocationTables>();
    let table = tables.0.lock().entry(appender.pipelines().to_vec()).or_default().clone();
    let number = table.lock().join(appender.meter(), &settings);
    // Several sources can share one allocation table. Only the first source to join makes the table
    // update when the cards change, and stores the table.
    let mut state: Option<SharedState> = None;
    if number == 0 {
        let listening = table.clone();
        hardware.listen(
            &appender,
            Arc::new(move |hardware, out| listening.lock().emit(None, hardware, out)),
        );
        state = Some(table.clone());
    }
    let up = appender.meter().gauge(
        "gpupipe_owners_up",
        "1 if the kubelet answers, or the job files can be read.",
        &[],
    );
    let mut poller = Poller { settings, appender, hardware, table, number, up, is_failing: false };
    let task = Box::pin(async move {
        stop.run_until_cancelled(poller.run(source, stop.clone())).await;
        if poller.settings.ends_at_exit {
            poller.submit(Update::Replace(Vec::new().into())).await;
        }
    });
    (task, state)
}

/// The task of a receiver that its config turns off.
pub(crate) fn disabled(stop: Stop) -> Task {
    Box::pin(stop.cancelled_owned())
}

struct Poller {
    settings: Settings,
    appender: Appender,
    hardware: Arc<Hardware>,
    table: Arc<Mutex<AllocationTable>>,
    /// The source's number in the table.
    number: usize,
    up: Gauge,
    /// Whether a look-up has failed and none has succeeded since.
    is_failing: bool,
}

impl Poller {
    fn span(&self) -> &Span {
        self.appender.meter().span()
    }

    async fn run(&mut self, mut source: impl Source, stop: Stop) {
        let mut schedule = Schedule::new(self.settings.interval, Duration::ZERO, stop);
        let mut last_answered: Option<Instant> = None;
        while schedule.next().await.is_some() {
            let started = Instant::now();
            let answer = source.ask(&self.hardware).await;
            self.log_look_up(&answer, started.elapsed());
            let update = match answer {
                Answer::Known(statement) => {
                    self.set_failure(None);
                    last_answered = Some(Instant::now());
                    Update::Replace(statement)
                }
                Answer::Unsure if self.is_failing => self.keep_or_forget(last_answered),
                Answer::Unsure if last_answered.is_none() => continue,
                Answer::Unsure => Update::Keep,
                Answer::Failed(cause) => {
                    self.set_failure(Some(&cause));
                    self.keep_or_forget(last_answered)
                }
            };
            self.submit(update).await;
        }
    }

    /// Keeps a failing source's last owners until the `hold` time has passed.
    fn keep_or_forget(&self, last_answered: Option<Instant>) -> Update {
        if last_answered.is_some_and(|then| then.elapsed() < self.settings.hold) {
            Update::Keep
        } else {
            Update::Forget
        }
    }

    fn log_look_up(&self, answer: &Answer, duration: Duration) {
        match answer {
            Answer::Known(statement) => tracing::debug!(
                parent: self.span(),
                claims = statement.claims.len(),
                usages = statement.usages.len(),
                ?duration,
                "looked up the owners"
            ),
            Answer::Unsure => {
                tracing::debug!(parent: self.span(), ?duration, "the owners are not certain yet");
            }
            Answer::Failed(cause) => {
                tracing::debug!(parent: self.span(), %cause, ?duration, "could not look up owners");
            }
        }
    }

    async fn submit(&self, update: Update) {
        let mut points = 0;
        let fill = |batch: &mut _, store: &mut _| {
            let mut table = self.table.lock();
            table.update_source(self.number, update, !self.is_failing);
            let out = &mut Output { batch, store, time: Timestamp::now() };
            table.emit(Some(self.number), &self.hardware, out);
            points = out.batch.len();
        };
        self.appender.submit_generated(fill).await;
        tracing::debug!(parent: self.span(), points, "submitted the allocations");
    }

    /// Records whether the last look-up failed, and logs when failures begin or end.
    fn set_failure(&mut self, failure: Option<&str>) {
        match failure {
            Some(cause) if !self.is_failing => {
                tracing::warn!(parent: self.span(), "{cause}. It will keep trying");
            }
            None if self.is_failing => {
                tracing::info!(parent: self.span(), "owners are known again")
            }
            _ => {}
        }
        self.is_failing = failure.is_some();
        self.up.set(failure.is_none().into());
    }
}
