//! A copy of some of the API server's objects, kept current by a watch. While the server is away
//! the copy stands.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use futures_util::StreamExt;
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;
use kube::Api;
use kube::api::{ApiResource, GroupVersionKind, Object};
use kube::runtime::watcher::{self, Event};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cluster::{errors, explain, status_code};

/// More than a node has of any kind.
const MAX_OBJECTS: usize = 4096;
/// How long the first reader waits for the first list.
const FIRST_LIST: Duration = Duration::from_secs(3);
const MIN_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// By namespace and name.
pub(super) type Objects<T> = BTreeMap<(String, String), T>;

/// What to watch.
pub(super) struct Kind {
    pub group: &'static str,
    /// The newest first. Each is tried until the server knows one.
    pub versions: &'static [&'static str],
    pub name: &'static str,
    /// The field that has the node's name.
    pub node_field: &'static str,
    /// What goes without it.
    pub purpose: &'static str,
}

enum State<T> {
    Listing,
    Failed,
    Current(Objects<T>),
}

pub(super) struct Mirror<T> {
    state: watch::Receiver<State<T>>,
    has_waited: bool,
    /// Dropping it ends the watch.
    _task: JoinSet<()>,
}

impl<T: Send + Sync + 'static> Mirror<T> {
    /// `keep` takes what is needed from each object of `node`.
    pub(super) fn start<Spec, Status>(
        client: kube::Client,
        kind: &'static Kind,
        node: &str,
        meter: &Meter,
        keep: impl Fn(Object<Spec, Status>) -> T + Send + 'static,
    ) -> Self
    where
        Spec: Clone + Debug + DeserializeOwned + Send + 'static,
        Status: Clone + Debug + Default + DeserializeOwned + Send + 'static,
    {
        // From the server's cache: a fleet of agents must not each scan its database.
        let config = watcher::Config::default().any_semantic();
        let config = config.fields(&format!("{}={node}", kind.node_field));
        let errors = errors(meter, kind.name);
        let (name, log) = (meter.name().to_owned(), Throttle::default());
        let (sender, state) = watch::channel(State::Listing);
        let mut _task = JoinSet::new();
        _task.spawn(async move {
            let mut backoff = MIN_BACKOFF;
            for (tried, version) in kind.versions.iter().cycle().enumerate() {
                let resource =
                    ApiResource::from_gvk(&GroupVersionKind::gvk(kind.group, version, kind.name));
                let api = Api::<Object<Spec, Status>>::all_with(client.clone(), &resource);
                let mut events = std::pin::pin!(watcher::watcher(api, config.clone()));
                let mut listed = Objects::new();
                while let Some(event) = events.next().await {
                    let error = match event {
                        Ok(event) => {
                            backoff = if matches!(event, Event::Apply(_)) {
                                MIN_BACKOFF
                            } else {
                                backoff
                            };
                            errors.add(u64::from(!apply(event, &keep, &mut listed, &sender)));
                            continue;
                        }
                        Err(error) => error,
                    };
                    let code = status_code(&error);
                    if code == Some(404) && (tried + 1) % kind.versions.len() != 0 {
                        break;
                    }
                    // The server ends an old watch as a matter of course.
                    if code != Some(410) {
                        errors.add(1);
                        if log.allows() {
                            tracing::warn!(
                                "receiver `{name}`: {}",
                                explain(&resource.plural, kind.purpose, &error)
                            );
                        }
                    }
                    sender.send_if_modified(|state| {
                        matches!(state, State::Listing).then(|| *state = State::Failed).is_some()
                    });
                    tokio::time::sleep(backoff.mul_f64(0.5 + fastrand::f64())).await;
                    backoff = (backoff * 2).min(MAX_BACKOFF);
                    if code == Some(404) {
                        break;
                    }
                }
            }
        });
        Self { state, has_waited: false, _task }
    }

    /// `None` until the objects have been listed.
    pub(super) async fn read<R>(&mut self, take: impl FnOnce(&Objects<T>) -> R) -> Option<R> {
        if !std::mem::replace(&mut self.has_waited, true) {
            let settled = self.state.wait_for(|state| !matches!(state, State::Listing));
            tokio::time::timeout(FIRST_LIST, settled).await.ok();
        }
        match &*self.state.borrow() {
            State::Current(objects) => Some(take(objects)),
            _ => None,
        }
    }
}

/// False if there was no room.
fn apply<Spec: Clone, Status: Clone, T>(
    event: Event<Object<Spec, Status>>,
    keep: impl Fn(Object<Spec, Status>) -> T,
    listed: &mut Objects<T>,
    sender: &watch::Sender<State<T>>,
) -> bool {
    let key = |Object { metadata, .. }: &Object<Spec, Status>| {
        (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
    };
    let mut fits = true;
    let mut insert = |objects: &mut Objects<T>, object| {
        fits = objects.len() < MAX_OBJECTS || objects.contains_key(&key(&object));
        objects.extend(fits.then(|| (key(&object), keep(object))));
    };
    sender.send_modify(|state| match (event, state) {
        (Event::Init, _) => listed.clear(),
        (Event::InitApply(object), _) => insert(listed, object),
        (Event::InitDone, state) => *state = State::Current(std::mem::take(listed)),
        (Event::Apply(object), State::Current(objects)) => insert(objects, object),
        (Event::Delete(object), State::Current(objects)) => drop(objects.remove(&key(&object))),
        _ => {}
    });
    fits
}
