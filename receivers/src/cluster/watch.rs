//! Lists and then watches one kind of Kubernetes object, for ever, and reports the failures.
//!
//! The backoff is `backon`'s. `kube`'s `default_backoff()` does not fit: it has one fixed maximum,
//! and it hides when the wait happens, which a caller must know to tell whether a watch has
//! resumed.

use std::fmt::{Debug, Display};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::stream::{self, BoxStream, StreamExt};
use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_pipeline::throttle::Throttle;
use http::StatusCode;
use kube::Api;
use kube::api::{ApiResource, GroupVersionKind, Object};
use kube::runtime::watcher::{self, Event};
use serde::de::DeserializeOwned;

/// The wait after a watch's first failure, before jitter. Jitter makes each wait up to twice as
/// long.
const MIN_BACKOFF: Duration = Duration::from_millis(333);

/// Returns the counter of the API server errors that concern objects of one `kind`, such as `Pod`.
pub(crate) fn error_counter(meter: &Meter, kind: &str) -> Counter {
    let help = "Failed requests to the API server, and objects that there was no room for.";
    meter.counter("gpupipe_api_server_errors_total", help, &[("kind", kind)])
}

/// A kind of Kubernetes object to watch.
#[derive(Clone, Copy)]
pub(crate) struct WatchedKind {
    /// The API group, which is empty for the core group.
    pub group: &'static str,
    /// The API versions to try, newest first, until the server knows one.
    pub versions: &'static [&'static str],
    pub name: &'static str,
    /// What gpupipe needs these objects for, as error messages put it.
    pub purpose: &'static str,
}

impl WatchedKind {
    fn resource(&self, version_index: usize) -> ApiResource {
        let version = self.versions[version_index];
        ApiResource::from_gvk(&GroupVersionKind::gvk(self.group, version, self.name))
    }
}

/// A request of a [`Watch`] has failed. The failure has already been counted and logged.
pub(crate) struct WatchFailed;

/// The changes to one kind of object, of which only `Spec` and `Status` are parsed.
///
/// The caller loops over [`next`](Self::next), calls [`back_off`](Self::back_off) after each
/// failure, and calls [`reset_backoff`](Self::reset_backoff) once it trusts the watch again.
pub(crate) struct Watch<Spec: Clone, Status: Clone> {
    client: kube::Client,
    kind: WatchedKind,
    config: watcher::Config,
    /// The position, among the kind's versions, of the version in use.
    version_index: usize,
    events: BoxStream<'static, watcher::Result<Event<Object<Spec, Status>>>>,
    /// The number of objects in the list that is being read.
    listed: usize,
    backoff_policy: ExponentialBuilder,
    backoff: ExponentialBackoff,
    errors: Counter,
    meter: Meter,
    log: Throttle,
}

impl<Spec, Status> Watch<Spec, Status>
where
    Spec: Clone + Debug + DeserializeOwned + Send + 'static,
    Status: Clone + Debug + Default + DeserializeOwned + Send + 'static,
{
    /// Prepares a watch, which sends nothing until [`next`](Self::next) is called. `max_backoff` is
    /// the longest wait after a failure, before jitter.
    pub(crate) fn new(
        client: kube::Client,
        kind: WatchedKind,
        config: watcher::Config,
        max_backoff: Duration,
        meter: &Meter,
    ) -> Self {
        let backoff_policy = ExponentialBuilder::new()
            .with_min_delay(MIN_BACKOFF)
            .with_max_delay(max_backoff)
            .with_jitter()
            .without_max_times();
        let mut watch = Self {
            client,
            kind,
            config,
            version_index: 0,
            events: stream::empty().boxed(),
            listed: 0,
            backoff_policy,
            backoff: backoff_policy.build(),
            errors: error_counter(meter, kind.name),
            meter: meter.clone(),
            log: Throttle::default(),
        };
        watch.restart(0);
        watch
    }

    /// Starts again from a new list, with the API version at `version_index`.
    fn restart(&mut self, version_index: usize) {
        self.version_index = version_index;
        let api = Api::all_with(self.client.clone(), &self.kind.resource(version_index));
        self.events = watcher::watcher(api, self.config.clone()).boxed();
    }

    /// Waits for the next event or failure. Cancelling the wait loses no event.
    ///
    /// If the server does not know an API version, the next older version is tried at once. Only
    /// the oldest version's 404 is a failure, after which the newest is tried again.
    pub(crate) async fn next(&mut self) -> Result<Event<Object<Spec, Status>>, WatchFailed> {
        loop {
            let error = match self.events.next().await {
                Some(Ok(event)) => {
                    self.log_listing(&event);
                    return Ok(event);
                }
                Some(Err(error)) => error,
                None => {
                    self.restart(0);
                    return Err(WatchFailed);
                }
            };
            let status = status_code(&error);
            tracing::debug!(
                parent: self.meter.span(),
                kind = self.kind.name,
                version = self.kind.versions[self.version_index],
                status = status.map(|status| status.as_u16()),
                "a request to the API server failed"
            );
            if status == Some(StatusCode::NOT_FOUND) {
                let older = self.version_index + 1;
                if older < self.kind.versions.len() {
                    self.restart(older);
                    continue;
                }
                self.restart(0);
            }
            // The server routinely ends an old watch with 410 Gone, which is nothing to report.
            if status != Some(StatusCode::GONE) {
                self.report(self.explain(&error));
            }
            return Err(WatchFailed);
        }
    }

    /// Writes a debug line at the start and at the end of each list. Single objects are not logged,
    /// since a large cluster has too many.
    fn log_listing(&mut self, event: &Event<Object<Spec, Status>>) {
        match event {
            Event::Init => {
                self.listed = 0;
                tracing::debug!(
                    parent: self.meter.span(),
                    kind = self.kind.name,
                    version = self.kind.versions[self.version_index],
                    "listing objects from the API server"
                );
            }
            Event::InitApply(_) => self.listed += 1,
            Event::InitDone => tracing::debug!(
                parent: self.meter.span(),
                kind = self.kind.name,
                objects = self.listed,
                "listed objects from the API server"
            ),
            Event::Apply(_) | Event::Delete(_) => {}
        }
    }

    /// Sleeps after a failure, for a time that doubles with each call up to the maximum.
    pub(crate) async fn back_off(&mut self) {
        let delay = self.backoff.next().unwrap_or(MIN_BACKOFF);
        tracing::debug!(
            parent: self.meter.span(),
            kind = self.kind.name,
            ?delay,
            "waiting to watch the API server again"
        );
        tokio::time::sleep(delay).await;
    }

    /// Makes the next [`back_off`](Self::back_off) the shortest again.
    pub(crate) fn reset_backoff(&mut self) {
        self.backoff = self.backoff_policy.build();
    }

    /// Counts a problem with the watched objects, without logging it.
    pub(crate) fn count_error(&self) {
        self.errors.add(1);
    }

    /// Counts a problem with the watched objects, and warns of it at a limited rate.
    pub(crate) fn report(&self, message: impl Display) {
        self.count_error();
        if self.log.allows() {
            tracing::warn!(parent: self.meter.span(), "{message}");
        }
    }

    /// Words a failed request for the operator: what is missing, and what to do.
    fn explain(&self, error: &watcher::Error) -> String {
        let plural = self.kind.resource(self.version_index).plural;
        let purpose = self.kind.purpose;
        if status_code(error) == Some(StatusCode::FORBIDDEN) {
            format!("may not read {plural}, for {purpose}. Grant it `list` and `watch` on them")
        } else {
            format!("cannot watch {plural}, for {purpose} ({error}). It will keep trying")
        }
    }
}

/// Returns the HTTP status of a failed request, or `None` if the API server gave no status.
fn status_code(error: &watcher::Error) -> Option<StatusCode> {
    match error {
        watcher::Error::InitialListFailed(kube::Error::Api(status))
        | watcher::Error::WatchStartFailed(kube::Error::Api(status))
        | watcher::Error::WatchFailed(kube::Error::Api(status))
        | watcher::Error::WatchError(status) => StatusCode::from_u16(status.code).ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use gpupipe_pipeline::metrics::{Registry, Role};
    use kube::api::NotUsed;

    use super::*;

    /// Watches a mock API server, which answers each request with the status that `status_of` gives
    /// for the request's first line. A 200 has an empty list.
    fn watch_mock(status_of: fn(&str) -> u16) -> Watch<NotUsed, NotUsed> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let code = status_of(&head[0]);
                let body = match code {
                    200 => serde_json::json!({"metadata": {"resourceVersion": "1"}, "items": []}),
                    _ => serde_json::json!({"status": "Failure", "code": code}),
                };
                write!(stream, "HTTP/1.1 {code} X\r\nconnection: close\r\n\r\n{body}").unwrap();
            }
        });
        let client = kube::Client::try_from(kube::Config::new(url.parse().unwrap())).unwrap();
        let kind =
            WatchedKind { group: "g", versions: &["v2", "v1"], name: "Thing", purpose: "a test" };
        let meter = Registry::default().meter(Role::Receiver, "test");
        Watch::new(client, kind, watcher::Config::default(), Duration::from_secs(10), &meter)
    }

    /// Reads events until a list has ended, which gives true, or until a failure.
    async fn lists(watch: &mut Watch<NotUsed, NotUsed>) -> bool {
        loop {
            match watch.next().await {
                Ok(Event::InitDone) => return true,
                Ok(_) => {}
                Err(WatchFailed) => return false,
            }
        }
    }

    #[tokio::test]
    async fn an_unknown_api_version_falls_back_to_an_older_one_with_no_error() {
        let mut watch = watch_mock(|request| if request.contains("/v2/") { 404 } else { 200 });
        assert!(lists(&mut watch).await);
        assert_eq!(watch.errors.get(), 0);
    }

    #[tokio::test]
    async fn every_failure_is_counted_except_an_expired_watch() {
        let forbidden: fn(&str) -> u16 = |_| 403;
        for (status_of, errors) in [(forbidden, 2), (|_| 404, 2), (|_| 410, 0)] {
            let mut watch = watch_mock(status_of);
            assert!(!lists(&mut watch).await);
            assert!(!lists(&mut watch).await);
            assert_eq!(watch.errors.get(), errors);
            assert_eq!(watch.version_index, 0);
        }
    }
}
