//! The main loop of one `kubernetes` receiver: it competes for the Lease, and while it holds the
//! Lease it watches the cluster and publishes the metrics.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::Stop;
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::{Counter, Gauge};
use gpupipe_pipeline::throttle::Throttle;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::cache::ClusterCache;
use super::lease::{Candidate, Intent, LeaseSettings, Role};
use super::objects::Rules;
use super::totals::Totals;
use super::{capacity, watch};
use crate::cluster;
use crate::queue_metrics::Page;
use crate::schedule::Schedule;

/// How old an event must be to be counted. By then the kubelets have reported all earlier events.
const EVENT_DELAY: Duration = Duration::from_secs(3);
/// The age of the oldest events that a new leader counts. Older events are left out, since they
/// would all seem to have happened at once.
const MAX_CATCH_UP: Duration = Duration::from_secs(3600);
/// The cache may hold one pod, job or node for this many bytes of `memory_limit`. That is several
/// times what an object takes.
const BYTES_PER_OBJECT: usize = 1024;
/// The id under which the engine remembers the receiver's last series.
const SNAPSHOT_ID: usize = 0;

/// The validated settings of a `kubernetes` receiver.
pub(super) struct Settings {
    pub interval: Duration,
    pub kubeconfig: PathBuf,
    pub lease: LeaseSettings,
    pub rules: Arc<Rules>,
}

/// The state that a replica has only while it holds the Lease.
struct Term {
    cache: Arc<Mutex<ClusterCache>>,
    totals: Totals,
    last_published: Timestamp,
    /// The tasks that run the watches. Dropping the set aborts them.
    _watches: JoinSet<()>,
}

/// One of the processes that share a Lease.
pub(super) struct Replica {
    settings: Settings,
    appender: Appender,
    /// `None` until a client of the API server has been created.
    candidate: Option<Candidate>,
    term: Option<Term>,
    is_leader: Gauge,
    errors: Counter,
    log: Throttle,
}

impl Replica {
    pub(super) fn new(settings: Settings, appender: Appender) -> Self {
        let help = "1 while this process holds the Lease, and watches the cluster.";
        Self {
            settings,
            candidate: None,
            term: None,
            is_leader: appender.meter().gauge("gpupipe_kubernetes_leader", help, &[]),
            errors: cluster::error_counter(appender.meter(), "Lease"),
            log: Throttle::default(),
            appender,
        }
    }

    /// Runs until `stop`. A leader then publishes once more, and releases the Lease.
    pub(super) async fn run(mut self, stop: Stop) {
        // Choose a tick period that renews the Lease at least three times within its duration, and
        // that divides the publishing interval evenly.
        let interval = self.settings.interval;
        let ticks_per_interval = interval.div_duration_f64(self.settings.lease.duration / 3).ceil();
        let period = interval / ticks_per_interval as u32;
        let mut schedule = Schedule::new(period, Duration::ZERO, stop.clone());
        while let Some(now) = schedule.next().await {
            let is_due = self
                .term
                .as_ref()
                .is_some_and(|term| now.since(term.last_published) + period / 2 >= interval);
            stop.run_until_cancelled(self.tick(now, is_due, Intent::Hold)).await;
        }
        if self.term.is_some() {
            self.tick(Timestamp::now() + Duration::from_millis(2), true, Intent::Release).await;
        }
        self.end_term();
    }

    /// Runs [`try_tick`](Self::try_tick), and counts and logs its failure.
    async fn tick(&mut self, now: Timestamp, is_due: bool, intent: Intent) {
        if let Err(cause) = self.try_tick(now, is_due, intent).await {
            self.errors.add(1);
            if self.log.allows() {
                tracing::warn!(parent: self.appender.meter().span(), "{cause}");
            }
        }
    }

    /// Acquires or renews the Lease. A leader then publishes the metrics, if publishing `is_due`,
    /// the cache is current, and the exporters have room.
    async fn try_tick(
        &mut self,
        now: Timestamp,
        is_due: bool,
        intent: Intent,
    ) -> Result<(), String> {
        let candidate = match &mut self.candidate {
            Some(candidate) => candidate,
            None => {
                let client = connect(&self.settings).await?;
                self.candidate.insert(Candidate::new(client, &self.settings.lease))
            }
        };
        let is_current = self.term.as_ref().is_some_and(|term| term.cache.lock().is_current());
        let will_publish = is_due && is_current && self.appender.has_room();
        let count_until = if will_publish { Some(seconds(now - EVENT_DELAY)) } else { None };
        let role = candidate.update(count_until, intent).await;
        let span = self.appender.meter().span();
        tracing::debug!(
            parent: span,
            role = role.as_ref().ok().map(tracing::field::debug),
            failed = role.is_err(),
            cache_is_current = is_current,
            "tried to hold the Lease"
        );
        match (role?, &mut self.term) {
            (Role::Follower, _) => self.end_term(),
            (Role::Leader { is_new: false, .. }, Some(term)) => {
                if let Some(until) = count_until {
                    term.publish(until, now, &self.appender).await;
                }
            }
            (Role::Leader { counted_until, .. }, _) => {
                let client = candidate.client();
                self.begin_term(client, counted_until, now);
            }
        }
        Ok(())
    }

    /// Starts watching the cluster, to count the events after the Lease's `counted_until`.
    fn begin_term(&mut self, client: kube::Client, counted_until: Option<u64>, now: Timestamp) {
        let counted_until =
            counted_until.unwrap_or(seconds(now - EVENT_DELAY)).max(seconds(now - MAX_CATCH_UP));
        let capacity = self.appender.memory().limit() / BYTES_PER_OBJECT;
        let cache = Arc::new(Mutex::new(ClusterCache::new(counted_until, capacity)));
        let meter = self.appender.meter();
        self.term = Some(Term {
            _watches: watch::start(client, &self.settings.rules, &cache, meter),
            cache,
            totals: Totals::default(),
            last_published: Timestamp(0),
        });
        self.is_leader.set(1);
        self.appender.abandon(SNAPSHOT_ID);
        tracing::info!(parent: meter.span(), "holding the Lease, and watching the cluster");
    }

    /// Stops watching the cluster. No series is ended, because the next leader continues them all.
    fn end_term(&mut self) {
        self.is_leader.set(0);
        self.appender.abandon(SNAPSHOT_ID);
        if self.term.take().is_some() {
            tracing::info!(parent: self.appender.meter().span(), "no longer watching the cluster");
        }
    }
}

async fn connect(settings: &Settings) -> Result<kube::Client, String> {
    match cluster::connect(&settings.kubeconfig).await {
        Ok(Some(client)) => Ok(client),
        Ok(None) => Err(format!("cannot use the API server: {}", cluster::NO_CLUSTER)),
        Err(error) => Err(format!("cannot use the API server: {error}")),
    }
}

/// Converts a time to whole seconds since 1970, which is the precision of Kubernetes' times.
fn seconds(time: Timestamp) -> u64 {
    time.millis() / 1000
}

impl Term {
    /// Counts the events up to the second `until`, and submits all of the receiver's series.
    async fn publish(&mut self, until: u64, now: Timestamp, appender: &Appender) {
        let mut page = Page::default();
        let (pods, jobs, nodes) = {
            let mut cache = self.cache.lock();
            self.totals.add(cache.take_events(until), seconds(now));
            capacity::report(&cache, seconds(now), &mut page);
            (cache.pods.len(), cache.jobs.len(), cache.nodes.len())
        };
        self.totals.report(seconds(now), &mut page);
        self.last_published = now;
        let mut refused = 0;
        let submit =
            appender.submit_snapshot(SNAPSHOT_ID, now, appender.batch(), |batch, store, _| {
                refused = page.fill(now, batch, store);
            });
        submit.await;
        appender.reject("store_full", refused);
        tracing::debug!(
            parent: appender.meter().span(),
            pods,
            jobs,
            nodes,
            rejected = refused,
            "submitted the queue's metrics"
        );
    }
}
