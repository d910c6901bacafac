//! Keeps the [`ClusterCache`] current, with one list-and-watch each for pods, jobs and nodes.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_pipeline::metrics::Meter;
use kube::api::Object;
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use super::cache::{CacheFull, ClusterCache, Table};
use super::objects::Rules;
use super::schema::{JobSpec, NodeSpec, PodSpec, Status};
use crate::cluster::{Watch, WatchFailed, WatchedKind};

/// The objects in one page of a list. A whole page is in memory at once, and a pod can be tens of
/// kilobytes.
const PAGE_SIZE: u32 = 250;
/// The longest wait after a failed request, before jitter.
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// How long a watch must run without an error to count as working again. A resumed watch sends no
/// event to say that it has resumed.
const RESUMED_AFTER: Duration = Duration::from_secs(2);

/// The `spec` of a watched kind of object, which knows how that kind is cached.
trait Cached: Clone + Debug + DeserializeOwned + Send + 'static {
    /// What the cache keeps of one object.
    type Row;
    const GROUP: &str;
    const KIND: &str;

    fn table(cache: &mut ClusterCache) -> &mut Table<Self::Row>;

    /// Returns the text by which other objects refer to `object`. A pod names its job by UID.
    fn key(object: &Object<Self, Status>) -> Option<&str> {
        object.metadata.uid.as_deref()
    }

    /// Stores `object` under `id`. Returns `None`, and stores nothing, if the object has no GPUs.
    fn put(
        cache: &mut ClusterCache,
        rules: &Rules,
        id: u64,
        object: Object<Self, Status>,
    ) -> Option<Result<(), CacheFull>>;
}

impl Cached for PodSpec {
    type Row = super::cache::Pod;
    const GROUP: &str = "";
    const KIND: &str = "Pod";

    fn table(cache: &mut ClusterCache) -> &mut Table<Self::Row> {
        &mut cache.pods
    }

    fn put(
        cache: &mut ClusterCache,
        rules: &Rules,
        id: u64,
        pod: Object<Self, Status>,
    ) -> Option<Result<(), CacheFull>> {
        Some(cache.put_pod(id, rules.pod(pod)?))
    }
}

impl Cached for JobSpec {
    type Row = super::cache::Job;
    const GROUP: &str = "batch";
    const KIND: &str = "Job";

    fn table(cache: &mut ClusterCache) -> &mut Table<Self::Row> {
        &mut cache.jobs
    }

    fn put(
        cache: &mut ClusterCache,
        rules: &Rules,
        id: u64,
        job: Object<Self, Status>,
    ) -> Option<Result<(), CacheFull>> {
        Some(cache.put_job(id, rules.job(job)?))
    }
}

impl Cached for NodeSpec {
    type Row = super::objects::Node;
    const GROUP: &str = "";
    const KIND: &str = "Node";

    fn table(cache: &mut ClusterCache) -> &mut Table<Self::Row> {
        &mut cache.nodes
    }

    /// A pod refers to its node by name, not by UID.
    fn key(node: &Object<Self, Status>) -> Option<&str> {
        node.metadata.name.as_deref()
    }

    fn put(
        cache: &mut ClusterCache,
        rules: &Rules,
        id: u64,
        node: Object<Self, Status>,
    ) -> Option<Result<(), CacheFull>> {
        Some(cache.put_node(id, rules.node(node)?))
    }
}

/// Starts the three watches that fill `cache`. They run until the returned set is dropped.
pub(super) fn start(
    client: kube::Client,
    rules: &Arc<Rules>,
    cache: &Arc<Mutex<ClusterCache>>,
    meter: &Meter,
) -> JoinSet<()> {
    let updater =
        Updater { client, rules: rules.clone(), cache: cache.clone(), meter: meter.clone() };
    let mut tasks = JoinSet::new();
    tasks.spawn(updater.clone().run::<PodSpec>());
    tasks.spawn(updater.clone().run::<JobSpec>());
    tasks.spawn(updater.run::<NodeSpec>());
    tasks
}

/// Applies one watch's events to the cache.
#[derive(Clone)]
struct Updater {
    client: kube::Client,
    rules: Arc<Rules>,
    cache: Arc<Mutex<ClusterCache>>,
    meter: Meter,
}

impl Updater {
    async fn run<Spec: Cached>(self) {
        let kind = WatchedKind {
            group: Spec::GROUP,
            versions: &["v1"],
            name: Spec::KIND,
            purpose: "the GPU queue",
        };
        let config = watcher::Config::default().page_size(PAGE_SIZE);
        let mut watch = Watch::new(self.client.clone(), kind, config, MAX_BACKOFF, &self.meter);
        loop {
            match tokio::time::timeout(RESUMED_AFTER, watch.next()).await {
                Ok(Ok(event)) => {
                    if self.apply::<Spec>(event).is_err() {
                        watch.report(
                            "the cluster has more GPU objects than there is room for; raise \
                             `memory_limit`",
                        );
                    }
                    // Let other tasks run: a long list is parsed with no wait between its pages.
                    tokio::task::coop::consume_budget().await;
                }
                Ok(Err(WatchFailed)) => {
                    Spec::table(&mut self.cache.lock()).is_behind = true;
                    watch.back_off().await;
                }
                Err(_elapsed) => {
                    Spec::table(&mut self.cache.lock()).is_behind = false;
                    watch.reset_backoff();
                }
            }
        }
    }

    /// Applies one watch event to the cache.
    fn apply<Spec: Cached>(&self, event: Event<Object<Spec, Status>>) -> Result<(), CacheFull> {
        let mut cache = self.cache.lock();
        Spec::table(&mut cache).is_behind = false;
        let is_deleted = matches!(event, Event::Delete(_));
        let object = match event {
            Event::Init => {
                Spec::table(&mut cache).begin_list();
                return Ok(());
            }
            Event::InitDone => {
                Spec::table(&mut cache).end_list();
                return Ok(());
            }
            Event::InitApply(object) | Event::Apply(object) | Event::Delete(object) => object,
        };
        let id = cache.id(Spec::key(&object).unwrap_or_default());
        // Even a deleted object is stored first, because its last state may show how it ended.
        let stored = Spec::put(&mut cache, &self.rules, id, object);
        if is_deleted || stored.is_none() {
            Spec::table(&mut cache).remove(id);
        }
        stored.unwrap_or(Ok(()))
    }
}
