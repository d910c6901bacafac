//! Keeps the books current: a list in small pages, and then a watch, for each kind.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;
use kube::Api;
use kube::api::{ApiResource, GroupVersionKind, Object};
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use super::books::{Books, Table};
use super::objects::{Rules, Status};
use crate::cluster::{errors, explain, status_code};

/// One page is in memory at a time, and a pod can be tens of kilobytes.
const PAGE: u32 = 250;
const MIN_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// A watch that has been resumed says nothing of it. It has worked if it goes on for this long.
const PROOF: Duration = Duration::from_secs(2);

/// What to watch, and where it goes.
struct Kind<Spec: Clone, Row> {
    group: &'static str,
    name: &'static str,
    table: fn(&mut Books) -> &mut Table<Row>,
    /// `None` if the object has no GPU, and false if there is no room for it.
    put: fn(&mut Books, &Rules, u64, Object<Spec, Status>) -> Option<bool>,
}

pub(super) fn start(
    client: kube::Client,
    rules: &Arc<Rules>,
    books: &Arc<Mutex<Books>>,
    meter: &Meter,
) -> JoinSet<()> {
    let watch = Watch { client, rules: rules.clone(), books: books.clone(), meter: meter.clone() };
    let mut tasks = JoinSet::new();
    tasks.spawn(watch.clone().run(Kind {
        group: "",
        name: "Pod",
        table: |books| &mut books.pods,
        put: |books, rules, id, pod| Some(books.put_pod(id, rules.pod(pod)?)),
    }));
    tasks.spawn(watch.clone().run(Kind {
        group: "batch",
        name: "Job",
        table: |books| &mut books.jobs,
        put: |books, rules, id, job| Some(books.put_job(id, rules.job(job)?)),
    }));
    tasks.spawn(watch.run(Kind {
        group: "",
        name: "Node",
        table: |books| &mut books.nodes,
        put: |books, rules, id, node| {
            Some(books.put_node(id, (node.metadata.name.clone()?, rules.node(node)?)))
        },
    }));
    tasks
}

#[derive(Clone)]
struct Watch {
    client: kube::Client,
    rules: Arc<Rules>,
    books: Arc<Mutex<Books>>,
    meter: Meter,
}

impl Watch {
    async fn run<Spec, Row>(self, kind: Kind<Spec, Row>)
    where
        Spec: Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(kind.group, "v1", kind.name));
        let api = Api::<Object<Spec, Status>>::all_with(self.client.clone(), &resource);
        let mut events =
            std::pin::pin!(watcher::watcher(api, watcher::Config::default().page_size(PAGE)));
        let (errors, log, mut backoff) =
            (errors(&self.meter, kind.name), Throttle::default(), MIN_BACKOFF);
        let complain = |cause: &str| {
            errors.add(1);
            if log.allows() {
                tracing::warn!("receiver `{}`: {cause}", self.meter.name());
            }
        };
        loop {
            match tokio::time::timeout(PROOF, events.next()).await {
                Ok(Some(Ok(event))) => {
                    if !self.apply(&kind, event) {
                        complain(
                            "the cluster has more GPU objects than there is room for; raise `memory_limit`",
                        );
                    }
                    // A list is parsed with no wait between its pages.
                    tokio::task::coop::consume_budget().await;
                }
                Ok(Some(Err(error))) => {
                    (kind.table)(&mut self.books.lock()).is_behind = true;
                    // The server ends an old watch as a matter of course.
                    if status_code(&error) != Some(410) {
                        complain(&explain(&resource.plural, "the GPU queue", &error));
                    }
                    tokio::time::sleep(backoff.mul_f64(0.5 + fastrand::f64())).await;
                    backoff = (backoff * 2).min(MAX_BACKOFF);
                }
                Ok(None) => return,
                Err(_) => {
                    ((kind.table)(&mut self.books.lock()).is_behind, backoff) = (false, MIN_BACKOFF)
                }
            }
        }
    }

    /// False if there was no room.
    fn apply<Spec: Clone, Row>(
        &self,
        kind: &Kind<Spec, Row>,
        event: Event<Object<Spec, Status>>,
    ) -> bool {
        let mut books = self.books.lock();
        (kind.table)(&mut books).is_behind = false;
        let (object, stays) = match event {
            Event::Init => {
                (kind.table)(&mut books).begin_list();
                return true;
            }
            Event::InitDone => {
                (kind.table)(&mut books).end_list();
                return true;
            }
            Event::InitApply(object) | Event::Apply(object) => (object, true),
            Event::Delete(object) => (object, false),
        };
        // Pods know their node by its name, and their job by its UID.
        let name = if kind.name == "Node" { &object.metadata.name } else { &object.metadata.uid };
        let id = books.id(name.as_deref().unwrap_or_default());
        // A deleted object's last state may tell of its end.
        let fits = (kind.put)(&mut books, &self.rules, id, object);
        if !stays || fits.is_none() {
            (kind.table)(&mut books).remove(id);
        }
        fits != Some(false)
    }
}
