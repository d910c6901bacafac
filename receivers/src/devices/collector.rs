//! A GPU receiver's tasks: one checks the driver, one reads each GPU, and one reads the kernel log.
//! Each task has a separate schedule, so no task waits for another.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::{StartError, Stop, Task};
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::{Counter, Gauge};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tracing::Span;

use super::card::ProbeId;
use super::checkpoint::{Checkpoint, SharedState};
use super::driver::{Driver, Kind};
use super::hardware::Hardware;
use super::kernel_log::KernelLog;
use super::lane::Lane;
use super::node::{DriverState, Node};
use super::report::{Missing, Report, State};
use super::series::Output;
use super::status_log::{DriverLog, GpuLog};
use super::supervisor::{DriverStatus, Probes, STUCK, Supervisor};
use super::xids::XidInbox;
use crate::control::{Control, ControlHandle, Reply};
use crate::schedule::Schedule;

/// Opening a driver, and a GPU's first reading, may take this many times the configured timeout.
const FIRST_CALL_TIMEOUTS: u32 = 4;
/// The longest time between two polls of the kernel log, however long the receiver's interval.
const LOG_INTERVAL: Duration = Duration::from_secs(1);
/// How often a resumed kernel log checks whether the cards have been identified.
const CARDS_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long shutdown waits for the driver to close, and then for the last points to be accepted.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// The settings that all GPU receivers have in common.
pub(crate) struct Settings {
    pub kind: Kind,
    pub interval: Duration,
    /// How long a GPU may take to answer.
    pub timeout: Duration,
    /// The `node` label. By default `$NODE_NAME`, or else the host name.
    pub node: Option<String>,
    pub kernel_log: Option<PathBuf>,
    /// The allocations of the receiver's own `owner`, which are stored with its XID counts.
    pub allocations: Option<SharedState>,
}

/// The `node` label: the configured name, or else `$NODE_NAME`, or else the host name.
pub(crate) fn node_name(given: Option<String>) -> String {
    let mut names = given.into_iter().chain(std::env::var("NODE_NAME"));
    let named = names.find(|name| !name.is_empty());
    let host = || std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    named.unwrap_or_else(host).trim().to_owned()
}

/// Returns the task that reads the GPUs of `driver` until `stop` is cancelled.
pub(crate) fn start(
    driver: impl Driver,
    settings: Settings,
    appender: Appender,
    stop: Stop,
) -> Result<Task, StartError> {
    let Settings { kind, interval, timeout, node, kernel_log, allocations } = settings;
    let meter = appender.meter();
    let span = meter.span().clone();
    let inbox = XidInbox::default();
    let supervisor = Supervisor::new(Box::new(driver), timeout, inbox.clone());
    let mut lane =
        Lane::spawn("gpu-driver".into(), span.clone(), supervisor).map_err(StartError)?;
    let control = appender.process_state().get::<Control>().join(meter.name());
    let hardware = appender.shared().get::<Hardware>();
    let node_label = node_name(node);
    let node = hardware.node(&appender, kind);
    let source = node.lock().join(meter.name().into(), span.clone(), kind, node_label);
    // AMD's cards have no XIDs, and their driver keeps their counters.
    if kind != Kind::Amd {
        appender.keep(Arc::new(Mutex::new(Checkpoint::new(node.clone(), allocations))));
    }
    let help = "GPU readings that gave no point.";
    let missing = Missing::ALL.map(|why| {
        meter.counter("gpupipe_readings_missing_total", help, &[("reason", why.reason())])
    });
    let driver_up = meter.gauge("gpupipe_driver_up", "1 if the GPU driver answers.", &[]);
    let collector = Arc::new(Collector {
        span,
        interval,
        timeout,
        appender,
        hardware,
        node,
        source,
        inbox,
        check_now: Notify::new(),
        missing,
        driver_up,
    });
    // The kernel log is opened before any GPU is read, so that a card's first points already
    // include its XID counters.
    let mut log = None;
    if let Some(path) = &kernel_log {
        match collector.open_log(path) {
            Ok(opened) => log = Some(opened),
            Err(cause) => tracing::warn!(parent: &collector.span, "{cause}"),
        }
    }
    Ok(Box::pin(async move {
        let work = async {
            tokio::select! {
                () = collector.supervise(&mut lane, control) => {}
                () = collector.poll_log(kernel_log, log) => {}
            }
        };
        stop.run_until_cancelled(work).await;
        lane.call(SHUTDOWN_TIMEOUT, Supervisor::finish).await;
        // Submit once more, to send the XIDs that the probes found since their last readings.
        let last_xids = collector.submit(Timestamp::now(), |_, _| {});
        tokio::time::timeout(SHUTDOWN_TIMEOUT, last_xids).await.ok();
    }))
}

/// The state that the tasks of one GPU receiver share.
struct Collector {
    span: Span,
    interval: Duration,
    timeout: Duration,
    appender: Appender,
    hardware: Arc<Hardware>,
    node: Arc<Mutex<Node>>,
    /// The receiver's number among the node's sources.
    source: usize,
    inbox: XidInbox,
    /// Asks for an immediate check of the driver, when a probe has lost its connection.
    check_now: Notify,
    /// The counters of missing readings, indexed by [`Missing`].
    missing: [Counter; Missing::ALL.len()],
    driver_up: Gauge,
}

/// A schedule that never stops, for tasks that end by being dropped.
fn endless_schedule(interval: Duration) -> Schedule {
    Schedule::new(interval, Duration::ZERO, Stop::new())
}

impl Collector {
    /// Lets `update` change the table of cards that this receiver reports to, and submits the
    /// points that result, together with any XIDs that the probes have queued.
    async fn submit(&self, time: Timestamp, update: impl FnOnce(&mut Node, &mut Output<'_>)) {
        let mut points = 0;
        let fill = |batch: &mut _, store: &mut _| {
            let out = &mut Output { batch, store, time };
            let mut node = self.node.lock();
            update(&mut node, out);
            let dropped = node.add_driver_xids(self.source, &self.inbox, out);
            self.missing[Missing::OverLimit as usize].add(dropped);
            if std::mem::take(&mut node.has_changed) {
                drop(node);
                self.hardware.notify_listeners(&self.appender, out);
            }
            points = out.batch.len();
        };
        self.appender.submit_generated(fill).await;
        tracing::debug!(parent: &self.span, points, "submitted points");
    }

    /// Checks the driver at every interval, and starts a task for each GPU that is found. Returns
    /// only if a GPU's task has failed.
    async fn supervise(self: &Arc<Self>, lane: &mut Lane<Supervisor>, mut control: ControlHandle) {
        let probes = watch::Sender::new(Probes::default());
        let mut gpu_tasks = JoinSet::new();
        let mut schedule = endless_schedule(self.interval);
        let mut log = DriverLog::default();
        let mut was_paused = false;
        schedule.next().await;
        loop {
            let leases = control.leases();
            let check = move |supervisor: &mut Supervisor| supervisor.check(leases);
            let status = lane.call(FIRST_CALL_TIMEOUTS * self.timeout, check).await;
            // If the check of the driver hangs, the existing probes go on reading.
            let status = status.unwrap_or_else(|| DriverStatus {
                probes: probes.borrow().clone(),
                problem: Some(STUCK.into()),
                reply: Reply { profiling: Err(STUCK.into()), driver: Err(STUCK.into()) },
            });
            control.reply(leases, status.reply);
            let gpus = status.probes.list.len();
            probes.send_if_modified(|known| {
                let is_new_session = known.session != status.probes.session;
                *known = status.probes;
                // Wake the GPUs' tasks for a new session, and also when profiling is paused or
                // resumed. Every GPU is then read at once, so even a short pause shows in the
                // metrics.
                is_new_session || leases.paused != was_paused
            });
            was_paused = leases.paused;
            for slot in gpu_tasks.len()..gpus {
                let lane = match Lane::spawn(format!("gpu-{slot}"), self.span.clone(), ()) {
                    Ok(lane) => lane,
                    Err(cause) => return tracing::error!(parent: &self.span, "{cause}"),
                };
                gpu_tasks.spawn(self.clone().poll_gpu(slot, lane, probes.subscribe()));
            }
            let state = if leases.released {
                DriverState::Released
            } else if status.problem.is_some() {
                DriverState::Down
            } else {
                DriverState::Up
            };
            log.update(&self.span, state, status.problem.as_deref(), gpus);
            self.driver_up.set((state == DriverState::Up).into());
            let submit_and_wait = async {
                let update = |node: &mut Node, out: &mut Output<'_>| {
                    node.set_driver_state(self.source, state, gpus, out);
                };
                self.submit(Timestamp::now(), update).await;
                schedule.next().await
            };
            tokio::select! {
                _ = submit_and_wait => {}
                () = control.changed() => {}
                () = self.check_now.notified() => {}
                Some(_) = gpu_tasks.join_next() => return,
            }
        }
    }

    /// Reads the GPU at position `slot` of the current session, at every interval.
    async fn poll_gpu(
        self: Arc<Self>,
        slot: usize,
        mut lane: Lane<()>,
        mut probes: watch::Receiver<Probes>,
    ) {
        let mut schedule = endless_schedule(self.interval);
        let mut log = GpuLog::new();
        let mut last_session = None;
        let mut was_known = false;
        loop {
            tokio::select! {
                _ = schedule.next() => {}
                Ok(()) = probes.changed() => {}
            }
            let Probes { session, list } = probes.borrow_and_update().clone();
            let Some(probe) = list.into_iter().nth(slot) else { continue };
            let time = Timestamp::now();
            let started = Instant::now();
            let is_first = last_session.replace(session) != Some(session);
            let timeout = if is_first { FIRST_CALL_TIMEOUTS * self.timeout } else { self.timeout };
            let read = move |(): &mut ()| Some(probe.upgrade()?.lock().read());
            let report = match lane.call(timeout, read).await {
                Some(Some(report)) => report,
                // The driver's session has closed. Wait, up to the timeout, for the task that
                // checks the driver to find out whether this GPU is still there.
                Some(None) => match tokio::time::timeout(self.timeout, probes.changed()).await {
                    Ok(_) => {
                        probes.mark_changed();
                        continue;
                    }
                    Err(_) if log.state == State::Up => Report::default(),
                    Err(_) => Report::of(log.state.clone()),
                },
                None => Report::of(State::Down(STUCK.into())),
            };
            tracing::debug!(
                parent: &self.span,
                gpu = slot,
                state = ?report.state,
                fields = report.readings.len(),
                missing = %report.describe_missing(),
                partitions = report.parts.as_ref().map(Vec::len),
                duration = ?started.elapsed(),
                "read a GPU"
            );
            for (counter, missed) in self.missing.iter().zip(report.missing) {
                counter.add(missed);
            }
            log.update(&self.span, slot, &report);
            let is_known = report.state != State::Unknown;
            if was_known && !is_known {
                self.check_now.notify_one();
            }
            was_known = is_known;
            let update = |node: &mut Node, out: &mut Output<'_>| {
                // Drop the report if the list of probes changed during the reading. The report may
                // come from a closed session, and would overwrite the GPU's newer state.
                if !probes.has_changed().unwrap_or(true) {
                    node.add_report(ProbeId { source: self.source, session, slot }, report, out);
                }
            };
            self.submit(time, update).await;
        }
    }

    fn open_log(&self, path: &Path) -> Result<KernelLog, String> {
        let log = KernelLog::open(path)?;
        self.node.lock().set_reads_log(self.source);
        tracing::debug!(parent: &self.span, path = %path.display(), "opened the kernel log");
        Ok(log)
    }

    /// Moves the log back to where it was last counted, and then waits for the first reading of each
    /// card, so that the XIDs that were logged meanwhile count under the cards' own labels.
    async fn resume_log(&self, log: &mut KernelLog) {
        let cursor = self.node.lock().log_cursor(self.source);
        if !cursor.is_some_and(|cursor| log.resume(&cursor)) {
            return self.node.lock().set_log_cursor(self.source, log.cursor());
        }
        let deadline = Instant::now() + 2 * FIRST_CALL_TIMEOUTS * self.timeout;
        while !self.node.lock().is_complete() && Instant::now() < deadline {
            tokio::time::sleep(CARDS_POLL_INTERVAL).await;
        }
    }

    /// Submits the XIDs in the kernel log at `path`, and keeps trying to open a log that is not yet
    /// open. Never returns.
    async fn poll_log(&self, path: Option<PathBuf>, mut log: Option<KernelLog>) {
        let Some(path) = path else { return std::future::pending().await };
        if let Some(log) = &mut log {
            self.resume_log(log).await;
        }
        let mut schedule = endless_schedule(self.interval.min(LOG_INTERVAL));
        let dropped = &self.missing[Missing::OverLimit as usize];
        while let Some(time) = schedule.next().await {
            if log.is_none()
                && let Ok(mut opened) = self.open_log(&path)
            {
                self.node.lock().set_log_cursor(self.source, opened.cursor());
                log = Some(opened);
            }
            let Some(log) = &mut log else { continue };
            let found = log.poll();
            dropped.add(found.overruns);
            if !found.xids.is_empty() {
                let cursor = log.cursor();
                let update = |node: &mut Node, out: &mut Output<'_>| {
                    dropped.add(node.add_log_xids(self.source, found.xids, out));
                    node.set_log_cursor(self.source, cursor);
                };
                self.submit(time, update).await;
            }
        }
    }
}
