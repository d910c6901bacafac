//! A GPU receiver's tasks: one surveys the driver, one follows each GPU, and one the kernel log.
//! Each keeps its own beat, so none waits for another.

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::{StartError, Stop, Task};
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::Counter;
use gpupipe_pipeline::metrics::Gauge;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::node::{Node, Standing};
use super::series::Out;
use super::supervisor::{Probes, STUCK, Supervisor, Survey};
use super::{Driver, Hardware, Inbox, KernelLog, Kind, Lane, Missing, Profiling, Report, State};
use crate::control::{Answer, Control, Line};
use crate::schedule::Schedule;

/// Opening a driver, and setting up on a GPU for its first round, get this many timeouts.
const OPENING: u32 = 4;
/// An XID from the kernel log goes out within this, however long the interval.
const LOG_INTERVAL: Duration = Duration::from_secs(1);
const CLOSING: Duration = Duration::from_secs(1);

pub(crate) struct Settings {
    pub kind: Kind,
    pub interval: Duration,
    /// How long a GPU may take to answer.
    pub timeout: Duration,
    /// The `node` label. By default `$NODE_NAME`, or else the host name.
    pub node: Option<String>,
    pub kernel_log: Option<PathBuf>,
}

pub(crate) fn node_name(given: Option<String>) -> String {
    let mut names = given.into_iter().chain(std::env::var("NODE_NAME"));
    let named = names.find(|name| !name.is_empty());
    let host = || std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    named.unwrap_or_else(host).trim().to_owned()
}

pub(crate) fn start(
    driver: impl Driver,
    settings: Settings,
    appender: Appender,
    stop: Stop,
) -> Result<Task, StartError> {
    let Settings { kind, interval, timeout, node, kernel_log } = settings;
    let (meter, name) = (appender.meter(), appender.meter().name().to_owned());
    let (inbox, doubt) = (Inbox::default(), Notify::new());
    let supervisor = Supervisor::new(Box::new(driver), timeout, inbox.clone());
    let mut lane = Lane::spawn("gpu-driver".into(), supervisor).map_err(StartError)?;
    let line = appender.process_state().get::<Control>().join(&name);
    let hardware = appender.shared().get::<Hardware>();
    let (label, node) = (node_name(node), hardware.node(&appender, kind));
    let source = node.lock().join(name.clone(), kind, label);
    let help = "GPU readings that gave no point.";
    let missing = Missing::ALL
        .map(|(_, why)| meter.counter("gpupipe_readings_missing_total", help, &[("reason", why)]));
    let driver_up = meter.gauge("gpupipe_driver_up", "1 if the GPU driver answers.", &[]);
    let collector = Arc::new(Collector {
        name,
        interval,
        timeout,
        appender,
        hardware,
        node,
        source,
        inbox,
        doubt,
        missing,
        driver_up,
    });
    // Opened now, so that the first report already knows that XIDs are watched.
    let log = kernel_log.map(|path| {
        let log = collector.open_log(&path);
        log.as_ref().map_err(|cause| tracing::warn!("receiver `{}`: {cause}", collector.name)).ok();
        (path, log.ok())
    });
    Ok(Box::pin(async move {
        let work = async {
            tokio::select! {
                () = collector.survey(&mut lane, line) => {}
                () = collector.follow_log(log) => {}
            }
        };
        stop.run_until_cancelled(work).await;
        lane.call(CLOSING, Supervisor::finish).await;
        // The XIDs since the last round.
        tokio::time::timeout(CLOSING, collector.publish(Timestamp::now(), |_, _| {})).await.ok();
    }))
}

struct Collector {
    name: String,
    interval: Duration,
    timeout: Duration,
    appender: Appender,
    hardware: Arc<Hardware>,
    node: Arc<Mutex<Node>>,
    source: usize,
    inbox: Inbox,
    /// A probe has lost touch with the driver, so a survey is due.
    doubt: Notify,
    /// By [`Missing`].
    missing: [Counter; Missing::ALL.len()],
    driver_up: Gauge,
}

/// These tasks end by being dropped.
fn beat(interval: Duration) -> Schedule {
    Schedule::new(interval, Duration::ZERO, Stop::new())
}

impl Collector {
    async fn publish(&self, time: Timestamp, write: impl FnOnce(&mut Node, &mut Out<'_>)) {
        let fill = |batch: &mut _, store: &mut _| {
            let (mut node, out) = (self.node.lock(), &mut Out { batch, store, time });
            write(&mut node, out);
            let refused = node.collect(self.source, &self.inbox, out);
            self.missing[Missing::OverLimit as usize].add(refused);
            if std::mem::take(&mut node.has_changed) {
                drop(node);
                self.hardware.announce(&self.appender, out);
            }
        };
        self.appender.submit_own(fill).await;
    }

    /// Returns only if a GPU's task has failed.
    async fn survey(self: &Arc<Self>, lane: &mut Lane<Supervisor>, mut line: Line) {
        let (probes, mut followers) = (watch::Sender::new(Probes::new()), JoinSet::new());
        let (mut schedule, mut said) = (beat(self.interval), String::new());
        let mut was_paused = false;
        schedule.next().await;
        loop {
            let orders = line.orders();
            let survey = lane.call(OPENING * self.timeout, move |it| it.survey(orders)).await;
            // If the survey hangs, the probes that there are go on.
            let Survey { probes: found, trouble, answer } = survey.unwrap_or_else(|| Survey {
                probes: probes.borrow().clone(),
                trouble: Some(STUCK.into()),
                answer: Answer { profiling: Err(STUCK.into()), driver: Err(STUCK.into()) },
            });
            line.answer(orders, answer);
            let count = found.len();
            probes.send_if_modified(|known| {
                let same = known.len() == count
                    && known.iter().zip(&found).all(|(a, b)| Weak::ptr_eq(a, b));
                *known = found;
                // The GPUs are read at once, so that a pause shows however short it is.
                !same | (std::mem::replace(&mut was_paused, orders.paused) != orders.paused)
            });
            for slot in followers.len()..count {
                match Lane::spawn(format!("gpu-{slot}"), ()) {
                    Ok(lane) => {
                        drop(followers.spawn(self.clone().follow(slot, lane, probes.subscribe())))
                    }
                    Err(cause) => return tracing::error!("receiver `{}`: {cause}", self.name),
                }
            }
            let standing = self.announce(orders.released, trouble, count, &mut said);
            let rest = async {
                let write = |node: &mut Node, out: &mut Out<'_>| {
                    node.survey(self.source, standing, count, out)
                };
                self.publish(Timestamp::now(), write).await;
                schedule.next().await
            };
            tokio::select! {
                _ = rest => {}
                () = line.changed() => {}
                () = self.doubt.notified() => {}
                Some(_) = followers.join_next() => return,
            }
        }
    }

    /// Logs a change in the driver's state.
    fn announce(
        &self,
        released: bool,
        trouble: Option<String>,
        gpus: usize,
        said: &mut String,
    ) -> Standing {
        let (standing, news) = match trouble {
            _ if released => (Standing::Released, "letting go of the driver, as ordered".into()),
            Some(cause) => (Standing::Down, format!("{cause}. It will keep trying")),
            None => {
                (Standing::Up, format!("reading {gpus} GPU{}", if gpus == 1 { "" } else { "s" }))
            }
        };
        match standing {
            _ if *said == news => {}
            Standing::Down => tracing::error!("receiver `{}`: {news}", self.name),
            _ => tracing::info!("receiver `{}`: {news}", self.name),
        }
        *said = news;
        self.driver_up.set((standing == Standing::Up).into());
        standing
    }

    async fn follow(
        self: Arc<Self>,
        slot: usize,
        mut lane: Lane<()>,
        mut probes: watch::Receiver<Probes>,
    ) {
        let (mut last_probe, mut was_known) = (None, false);
        let (mut schedule, mut said) = (beat(self.interval), (State::Up, None));
        loop {
            tokio::select! {
                _ = schedule.next() => {}
                Ok(()) = probes.changed() => {}
            }
            let Some(probe) = probes.borrow_and_update().get(slot).cloned() else { continue };
            let time = Timestamp::now();
            let is_new =
                last_probe.replace(probe.clone()).is_none_or(|last| !Weak::ptr_eq(&last, &probe));
            let timeout = if is_new { OPENING * self.timeout } else { self.timeout };
            let read = move |(): &mut ()| Some(probe.upgrade()?.lock().read());
            let report = match lane.call(timeout, read).await {
                Some(Some(report)) => report,
                // The session has closed. Its survey has the next word, unless that takes too long.
                Some(None) => match tokio::time::timeout(self.timeout, probes.changed()).await {
                    Ok(_) => {
                        probes.mark_changed();
                        continue;
                    }
                    Err(_) if said.0 == State::Up => Report::default(),
                    Err(_) => Report::of(said.0.clone()),
                },
                None => Report::of(State::Down(STUCK.into())),
            };
            self.missing.iter().zip(report.missing).for_each(|(count, missed)| count.add(missed));
            self.remark(slot, &report, &mut said);
            if std::mem::replace(&mut was_known, report.state != State::Unknown) && !was_known {
                self.doubt.notify_one();
            }
            let write = |node: &mut Node, out: &mut Out<'_>| {
                // What a closed session read must not undo what the survey has said since.
                if !probes.has_changed().unwrap_or(true) {
                    node.report(self.source, slot, report, out);
                }
            };
            self.publish(time, write).await;
        }
    }

    /// Logs a change in a GPU's state, or in that of its profiling.
    fn remark(&self, slot: usize, report: &Report, said: &mut (State, Option<Profiling>)) {
        let name = &self.name;
        if report.state != State::Unknown && report.state != said.0 {
            match &report.state {
                State::Down(cause) => {
                    tracing::error!("receiver `{name}`: GPU {slot} is down: {cause}")
                }
                _ => tracing::info!("receiver `{name}`: GPU {slot} is back"),
            }
            said.0 = report.state.clone();
        }
        if let Some(profiling) = report.profiling
            && said.1.replace(profiling) != Some(profiling)
            && let Some(reason) = profiling.reason()
            && ![Profiling::Unsupported, Profiling::Paused].contains(&profiling)
        {
            tracing::warn!(
                "receiver `{name}`: GPU {slot} has no profiling ({reason}). It will keep trying"
            );
        }
    }

    fn open_log(&self, path: &std::path::Path) -> Result<KernelLog, String> {
        KernelLog::open(path).inspect(|_| self.node.lock().begin_log(self.source))
    }

    async fn follow_log(&self, log: Option<(PathBuf, Option<KernelLog>)>) {
        let Some((path, mut log)) = log else { return std::future::pending().await };
        let mut schedule = beat(self.interval.min(LOG_INTERVAL));
        while let Some(time) = schedule.next().await {
            log = log.or_else(|| self.open_log(&path).ok());
            let (xids, overruns) = log.as_mut().map(KernelLog::poll).unwrap_or_default();
            let lost = &self.missing[Missing::OverLimit as usize];
            lost.add(overruns);
            if !xids.is_empty() {
                self.publish(time, |node, out| lost.add(node.log(self.source, xids, out))).await;
            }
        }
    }
}
