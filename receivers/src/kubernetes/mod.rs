//! The cluster's GPU queue, free capacity and job results, from the API server.
//!
//! Of the processes that share a [`lease`], one watches. Invariants:
//! - An event is counted by its own time, and only once the Lease says that this time is counted.
//!   The next holder goes on from there, so nothing is counted twice.
//! - Nothing goes out while the Lease cannot be renewed, or a watch is behind.
//! - All holders write the same series, so none ends them when it gives up.

mod books;
mod capacity;
mod lease;
mod objects;
mod tally;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use books::Books;
use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Flag, Period};
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::Counter;
use gpupipe_pipeline::metrics::Gauge;
use gpupipe_pipeline::throttle::Throttle;
use lease::{Candidate, Standing};
use objects::Rules;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use tally::Tally;
use tokio::task::JoinSet;

use crate::queue_metrics::Page;
use crate::schedule::Schedule;
use crate::{cluster, owners};

/// An event is counted once it is this old. By then the kubelet has reported those before it.
const SETTLE: Duration = Duration::from_secs(3);
/// A new holder counts no older events than this, since all would seem to have happened at once.
const MAX_CATCH_UP: Duration = Duration::from_secs(3600);
/// Of `memory_limit`, for each pod, job or node that it may remember: several times what one takes.
const BYTES_PER_OBJECT: usize = 1024;

/// `type = "kubernetes"`
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// False turns the receiver off, so that a variable can.
    enabled: Flag,
    /// The time between two points of each series.
    interval: Period,
    /// The resources that count as GPUs. A `*` stands for any text.
    resources: Vec<String>,
    /// The labels of a node that may name its GPU model, the best first.
    model_labels: Vec<String>,
    /// Labels that tell tenants apart, beside `namespace`, and the pod labels that they are taken from.
    #[serde(deserialize_with = "cluster::pod_labels")]
    #[schemars(with = "cluster::PodLabels")]
    pod_labels: BTreeMap<String, String>,
    /// The name of the Lease.
    lease: String,
    /// The Lease's namespace. By default the pod's, or the kubeconfig's.
    lease_namespace: String,
    /// How long the Lease stands without being renewed.
    lease_duration: Period,
    /// How to reach the API server. By default `$KUBECONFIG`, else the pod's service account.
    kubeconfig: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        let list = |words: &[&str]| words.iter().map(|&word| word.into()).collect();
        Self {
            enabled: Flag(true),
            interval: Period::seconds(15),
            resources: list(&[
                "nvidia.com/gpu",
                "nvidia.com/gpu.shared",
                "nvidia.com/mig-*",
                "amd.com/gpu",
            ]),
            model_labels: list(&[
                "nvidia.com/gpu.product",
                "amd.com/gpu.product-name",
                "cloud.google.com/gke-accelerator",
                "karpenter.k8s.aws/instance-gpu-name",
            ]),
            pod_labels: BTreeMap::new(),
            lease: "gpupipe-queue".into(),
            lease_namespace: String::new(),
            lease_duration: Period::seconds(15),
            kubeconfig: PathBuf::new(),
        }
    }
}

impl Config {
    fn rules(&self) -> Result<Rules, ConfigError> {
        let patterns = self.resources.iter().map(|own| glob::Pattern::new(own).ok());
        let resources = patterns.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
        let resources = resources.ok_or_else(|| {
            let fix = "write a list such as [\"nvidia.com/gpu\", \"nvidia.com/mig-*\"]";
            ConfigError::new("resources", "these are not the names of resources", fix)
        })?;
        let (model_labels, pod_labels) = (self.model_labels.clone(), self.pod_labels.clone());
        Ok(Rules { resources, model_labels, pod_labels })
    }
}

impl component::Config<dyn Receiver> for Config {
    fn build(mut self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        cluster::check_pod_labels(&self.pod_labels, &["resource", "result", "le"])?;
        let is_name = |name: &str| {
            name.bytes().all(|own| matches!(own, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
        };
        let names = "use lower-case letters, digits and `-`";
        if self.lease.is_empty() || !is_name(&self.lease) {
            return Err(ConfigError::new("lease", "this is not a Lease's name", names));
        } else if !is_name(&self.lease_namespace) {
            return Err(ConfigError::new("lease_namespace", "this is not a namespace", names));
        } else if !(3..=3600).contains(&self.lease_duration.0.as_secs()) {
            return Err(ConfigError::new("lease_duration", "it is out of range", "write 3s to 1h"));
        }
        self.kubeconfig = context.resolve_unless_empty(&self.kubeconfig).unwrap_or_default();
        Ok(Box::new(Watcher { rules: Arc::new(self.rules()?), config: self }))
    }
}

struct Watcher {
    config: Config,
    rules: Arc<Rules>,
}

impl Receiver for Watcher {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        if !self.config.enabled.0 {
            return Ok(owners::disabled(stop));
        }
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        if self.config.kubeconfig.as_os_str().is_empty()
            && !is_set("KUBECONFIG")
            && !is_set("KUBERNETES_SERVICE_HOST")
        {
            return Err(StartError(cluster::NO_CLUSTER.into()));
        }
        let help = "1 while this process holds the Lease, and watches the cluster.";
        let is_leader = appender.meter().gauge("gpupipe_kubernetes_leader", help, &[]);
        let errors = cluster::errors(appender.meter(), "Lease");
        let replica = Replica {
            watcher: *self,
            appender,
            candidate: None,
            term: None,
            is_leader,
            errors,
            log: Throttle::default(),
        };
        Ok(Box::pin(replica.run(stop)))
    }
}

/// The time for which it has held the Lease.
struct Term {
    books: Arc<Mutex<Books>>,
    tally: Tally,
    published: Timestamp,
    /// Dropping it ends the watches.
    _watches: JoinSet<()>,
}

struct Replica {
    watcher: Watcher,
    appender: Appender,
    candidate: Option<Candidate>,
    term: Option<Term>,
    is_leader: Gauge,
    errors: Counter,
    log: Throttle,
}

impl Replica {
    async fn run(mut self, stop: Stop) {
        let Config { interval: Period(interval), lease_duration, .. } = self.watcher.config;
        let beats = interval.div_duration_f64(lease_duration.0 / 3).ceil() as u32;
        let beat = interval / beats;
        let mut schedule = Schedule::new(beat, Duration::ZERO, stop.clone());
        while let Some(now) = schedule.next().await {
            let is_due = self
                .term
                .as_ref()
                .is_some_and(|own| now.since(own.published) + beat / 2 >= interval);
            stop.run_until_cancelled(self.beat(now, is_due, false)).await;
        }
        if self.term.is_some() {
            self.beat(Timestamp::now() + Duration::from_millis(2), true, true).await;
        }
        self.resign();
    }

    fn resign(&mut self) {
        self.is_leader.set(0);
        self.appender.abandon(0);
        if self.term.take().is_some() {
            tracing::info!(
                "receiver `{}`: no longer watching the cluster",
                self.appender.meter().name()
            );
        }
    }

    async fn beat(&mut self, now: Timestamp, is_due: bool, is_last: bool) {
        if let Err(cause) = self.try_beat(now, is_due, is_last).await {
            self.errors.add(1);
            if self.log.allows() {
                tracing::warn!("receiver `{}`: {cause}", self.appender.meter().name());
            }
        }
    }

    async fn try_beat(
        &mut self,
        now: Timestamp,
        is_due: bool,
        is_last: bool,
    ) -> Result<(), String> {
        let Watcher { config, rules } = &self.watcher;
        let candidate = match &mut self.candidate {
            Some(candidate) => candidate,
            None => {
                let unusable =
                    |cause: &dyn std::fmt::Display| format!("cannot use the API server: {cause}");
                let client =
                    cluster::connect(&config.kubeconfig).await.map_err(|error| unusable(&error))?;
                let client = client.ok_or_else(|| unusable(&cluster::NO_CLUSTER))?;
                let place = (&*config.lease_namespace, &*config.lease);
                self.candidate.insert(Candidate::new(client, place, config.lease_duration.0))
            }
        };
        let is_current = self.term.as_ref().is_some_and(|term| term.books.lock().is_current());
        let until =
            (is_due && is_current && self.appender.has_room()).then(|| seconds(now - SETTLE));
        match (candidate.stand(until, is_last).await?, &mut self.term) {
            (Standing::Follows, _) => self.resign(),
            (Standing::Leads { is_new: false, .. }, Some(term)) => {
                if let Some(until) = until {
                    term.publish(until, now, &self.appender).await;
                }
            }
            (Standing::Leads { counted_until, .. }, _) => {
                let floor =
                    counted_until.unwrap_or(seconds(now - SETTLE)).max(seconds(now - MAX_CATCH_UP));
                let (meter, most) =
                    (self.appender.meter(), self.appender.memory().limit() / BYTES_PER_OBJECT);
                let books = Arc::new(Mutex::new(Books::new(floor, most)));
                let _watches = watch::start(candidate.client(), rules, &books, meter);
                self.term = Some(Term {
                    books,
                    tally: Tally::default(),
                    published: Timestamp(0),
                    _watches,
                });
                self.is_leader.set(1);
                self.appender.abandon(0);
                tracing::info!(
                    "receiver `{}`: holding the Lease, and watching the cluster",
                    meter.name()
                );
            }
        }
        Ok(())
    }
}

/// Kubernetes' times are in whole seconds.
fn seconds(time: Timestamp) -> u64 {
    time.millis() / 1000
}

impl Term {
    async fn publish(&mut self, until: u64, now: Timestamp, appender: &Appender) {
        let mut page = Page::default();
        {
            let mut books = self.books.lock();
            self.tally.add(books.settle(until), seconds(now));
            capacity::report(&books, seconds(now), &mut page);
        }
        self.tally.report(seconds(now), &mut page);
        self.published = now;
        let mut refused = 0;
        appender
            .submit_snapshot(0, now, appender.batch(), |batch, store, _| {
                refused = page.fill(now, batch, store)
            })
            .await;
        appender.reject("store_full", refused);
    }
}
