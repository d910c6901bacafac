//! A local copy of one node's objects of one kind, kept current by a watch of the API server. While
//! the server is unreachable, the last copy is still served.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use gpupipe_pipeline::metrics::Meter;
use kube::api::{Object, ObjectMeta};
use kube::runtime::watcher::{self, Event};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cluster::{Watch, WatchedKind};

/// The most objects that one cache holds, which is more than a node has of any kind.
const MAX_OBJECTS: usize = 4096;
/// How long the first read of a cache waits for the API server's first list.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest wait after a failed request, before jitter. It is long because every node's agent
/// retries.
const MAX_BACKOFF: Duration = Duration::from_secs(40);

/// What is kept of each object, by the object's namespace and name.
pub(super) type Objects<T> = BTreeMap<(String, String), T>;

/// A kind of object that belongs to a node.
pub(super) struct NodeScopedKind {
    pub kind: WatchedKind,
    /// The object's field that holds the node's name, for a field selector.
    pub node_field: &'static str,
}

enum State<T> {
    /// The first list has neither ended nor failed.
    Listing,
    /// A request has failed, and no list has ended yet.
    Failed,
    /// A list has ended. The objects have every change that was seen since.
    Listed(Objects<T>),
}

/// One node's objects of one kind, each reduced to a `T`.
pub(super) struct ObjectCache<T> {
    state: watch::Receiver<State<T>>,
    has_waited: bool,
    /// The task that runs the watch. Dropping the set aborts the task.
    _task: JoinSet<()>,
}

impl<T: Send + Sync + 'static> ObjectCache<T> {
    /// Starts watching the objects of `node`. `extract` reduces each object to what is kept.
    pub(super) fn start<Spec, Status>(
        client: kube::Client,
        kind: &NodeScopedKind,
        node: &str,
        meter: &Meter,
        extract: impl Fn(Object<Spec, Status>) -> T + Send + 'static,
    ) -> Self
    where
        Spec: Clone + Debug + DeserializeOwned + Send + 'static,
        Status: Clone + Debug + Default + DeserializeOwned + Send + 'static,
    {
        // List from the API server's cache, so that a fleet of agents does not scan its database.
        let config = watcher::Config::default().any_semantic();
        let config = config.fields(&format!("{}={node}", kind.node_field));
        let mut events = Watch::new(client, kind.kind, config, MAX_BACKOFF, meter);
        let (sender, state) = watch::channel(State::Listing);
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut listing = Objects::new();
            loop {
                let Ok(event) = events.next().await else {
                    sender.send_modify(State::record_failure);
                    events.back_off().await;
                    continue;
                };
                // Reset the backoff only when the watch reports a changed object. A successful list
                // is not enough, because the watch that follows it may still fail.
                if matches!(event, Event::Apply(_)) {
                    events.reset_backoff();
                }
                sender.send_modify(|state| {
                    if !state.apply(event, &mut listing, &extract) {
                        events.count_error();
                    }
                });
            }
        });
        Self { state, has_waited: false, _task: task }
    }

    /// Calls `read` on the cached objects, or returns `None` if no list has succeeded yet. Only the
    /// first call waits for the list.
    pub(super) async fn read<R>(&mut self, read: impl FnOnce(&Objects<T>) -> R) -> Option<R> {
        if !self.has_waited {
            self.has_waited = true;
            let settled = self.state.wait_for(|state| !matches!(state, State::Listing));
            tokio::time::timeout(FIRST_LIST_TIMEOUT, settled).await.ok();
        }
        match &*self.state.borrow() {
            State::Listed(objects) => Some(read(objects)),
            State::Listing | State::Failed => None,
        }
    }
}

impl<T> State<T> {
    /// Ends the wait for the first list. Objects that are cached already stay.
    fn record_failure(&mut self) {
        if matches!(self, Self::Listing) {
            *self = Self::Failed;
        }
    }

    /// Applies a watch event. A list is gathered in `listing`, and replaces the cached objects only
    /// when it is complete. Returns false if there was no room for the event's object.
    fn apply<Spec: Clone, Status: Clone>(
        &mut self,
        event: Event<Object<Spec, Status>>,
        listing: &mut Objects<T>,
        extract: impl Fn(Object<Spec, Status>) -> T,
    ) -> bool {
        let insert = |objects: &mut Objects<T>, object: Object<Spec, Status>| {
            let key = key(&object.metadata);
            let fits = objects.len() < MAX_OBJECTS || objects.contains_key(&key);
            if fits {
                objects.insert(key, extract(object));
            }
            fits
        };
        match (event, self) {
            (Event::Init, _) => listing.clear(),
            (Event::InitApply(object), _) => return insert(listing, object),
            (Event::InitDone, state) => *state = Self::Listed(std::mem::take(listing)),
            (Event::Apply(object), Self::Listed(objects)) => return insert(objects, object),
            (Event::Delete(object), Self::Listed(objects)) => {
                objects.remove(&key(&object.metadata));
            }
            (Event::Apply(_) | Event::Delete(_), Self::Listing | Self::Failed) => {}
        }
        true
    }
}

fn key(metadata: &ObjectMeta) -> (String, String) {
    (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
}
