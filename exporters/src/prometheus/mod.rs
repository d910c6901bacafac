//! The `prometheus` exporter: serves each series' latest value on `/metrics`, to be scraped.
//!
//! A series leaves the page at its stale marker, or after `expire_after` with no new point. The
//! page takes no new series while the series store is full, or while the page exceeds the store's
//! limit.

mod page;
mod planner;
mod renderer;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use gpupipe_model::state::StateError;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_net::http::{
    Headers, ListenerAuth, ListenerConfig, Purpose, Request, Response, Server, ServerTls, header,
    reply, text_reply,
};
use gpupipe_pipeline::component::{
    self, Context, Deferred, Exporter, ExporterContext, Stamp, StartError, Stop, Task,
};
use gpupipe_pipeline::config::{ConfigError, Listen, Period};
use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::text::write::CONTENT_TYPE;
use gpupipe_wire::translate::ResourceAttributes;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use http::{HeaderValue, StatusCode};
use page::{Keep, Row, Rows};
use parking_lot::Mutex;
use planner::Planner;
pub use renderer::TextRenderer;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::losses::Losses;
use crate::shared_keys::{default_suffixes, with_shared_keys};

/// The most scrapes that are rendered at once. Each holds a copy of the page's rows.
const CONCURRENT_SCRAPES: usize = 2;
/// The limit on the total size of rendered pages that clients have yet to read. However large one
/// page is, it counts for at most half of the limit.
const UNREAD_BYTES: usize = 256 << 20;
/// How long a scrape waits for the input log to have the results that its page shows.
const LOG_TIMEOUT: Duration = Duration::from_secs(5);

with_shared_keys! {
    [translation]
    /// `type = "prometheus"`
    #[derive(Deserialize, JsonSchema)]
    #[serde(default, deny_unknown_fields)]
    pub struct Config {
        /// The address to listen on.
        listen: Listen,
        /// The certificate to present, and the client certificates to require.
        tls: Option<ServerTls>,
        /// The credentials that may read the page.
        auth: Option<ListenerAuth>,
        /// HTTP headers to add to every response.
        headers: Headers,
        /// How long a series stays on the page with no new point. A stale marker removes it at
        /// once.
        expire_after: Period,
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Listen::loopback(9400),
            tls: None,
            auth: None,
            headers: Headers::default(),
            expire_after: Period(gpupipe_model::time::LOOKBACK),
            suffixes: default_suffixes(),
            scope_labels: false,
            resource_attributes: ResourceAttributes::default(),
        }
    }
}

impl component::Config<dyn Exporter> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let options = self.translation_options();
        let Self { listen, expire_after, .. } = self;
        let listener =
            ListenerConfig::new(Purpose::Pages, self.tls, self.auth, self.headers, context)?;
        let scrapes = Semaphore::new(CONCURRENT_SCRAPES);
        Ok(Box::new(Prometheus {
            listen,
            shared: Arc::new(Shared {
                rows: Mutex::default(),
                unlogged: watch::Sender::default(),
                expire_after: expire_after.0,
                scrapes,
                unread: Arc::new(Semaphore::new(UNREAD_BYTES)),
                listener,
            }),
            planner: Arc::new(Mutex::new(Planner::new(options))),
            planners: Arc::default(),
            replaced: None,
            meter: context.meter.clone(),
            sent: context.meter.sent(),
            losses: Losses::new(&context.meter),
        }))
    }
}

/// The state that the exporter shares with its HTTP server.
struct Shared {
    rows: Mutex<Rows>,
    /// The sequence numbers of the batches that are in `rows`, and not yet in the input log. A crash
    /// would take their counters back, so no page shows them yet.
    unlogged: watch::Sender<BTreeSet<u64>>,
    expire_after: Duration,
    scrapes: Semaphore,
    unread: Arc<Semaphore>,
    listener: ListenerConfig,
}

/// A rendered page, which holds its share of [`UNREAD_BYTES`] until its last byte has been sent.
struct Unread {
    body: Vec<u8>,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// The planner of each `prometheus` exporter by name, from which its replacement at a reload takes
/// the running totals.
#[derive(Default)]
struct Planners(Mutex<HashMap<String, Weak<Mutex<Planner>>>>);

struct Prometheus {
    listen: Listen,
    shared: Arc<Shared>,
    planner: Arc<Mutex<Planner>>,
    planners: Arc<Planners>,
    /// The planner of the exporter that this one is about to replace.
    replaced: Option<Arc<Mutex<Planner>>>,
    meter: Meter,
    sent: Counter,
    losses: Losses,
}

impl Exporter for Prometheus {
    fn open(&mut self, context: &ExporterContext) -> Result<(), StartError> {
        self.planners = context.shared.get();
        self.replaced = self.planners.0.lock().get(self.meter.name()).and_then(Weak::upgrade);
        Ok(())
    }

    fn start(&mut self, stop: Stop) -> Result<Task, StartError> {
        let server = Server::bind(self.listen, "`listen`", &self.shared.listener)?;
        tracing::info!(parent: self.meter.span(), "serving {}/metrics", server.url());
        let shared = self.shared.clone();
        Ok(Box::pin(server.serve(stop, move |request| answer(shared.clone(), request))))
    }

    fn commit(&mut self) {
        if let Some(old) = self.replaced.take() {
            self.planner.lock().totals.take_over(&mut old.lock().totals);
        }
        let mut planners = self.planners.0.lock();
        planners.retain(|_, planner| planner.strong_count() > 0);
        planners.insert(self.meter.name().into(), Arc::downgrade(&self.planner));
    }

    fn forget_totals(&mut self) {
        self.planner.lock().totals.clear();
        self.shared.rows.lock().retain(|row| !row.info.is_delta);
    }

    fn keeps_totals(&self) -> bool {
        true
    }

    fn absorb(&mut self, batch: &Batch, store: &Store, now: Timestamp) {
        self.planner.lock().absorb(&mut self.shared.rows.lock(), batch, store, now);
    }

    fn save_totals(&mut self, store: &Store) -> Result<Vec<u8>, StateError> {
        self.planner.lock().totals.to_bytes(store)
    }

    fn load_totals(&mut self, saved: &[u8], store: &mut Store) -> Result<(), StateError> {
        self.planner.lock().totals.load_bytes(saved, store)
    }

    fn write(&mut self, batch: &Batch, store: &Store, now: Timestamp) -> Option<Deferred> {
        let rejections = self.planner.lock().write(&mut self.shared.rows.lock(), batch, store, now);
        self.sent.add(batch.len() as u64 - rejections.total());
        self.losses.add_all(&rejections);
        None
    }

    fn write_logged(
        &mut self,
        batch: &Batch,
        store: &Store,
        now: Timestamp,
        stamp: Stamp,
    ) -> Option<Deferred> {
        let shared = self.shared.clone();
        shared.unlogged.send_if_modified(|unlogged| unlogged.insert(stamp.sequence));
        self.write(batch, store, now);
        Some(Box::new(move || {
            shared.unlogged.send_if_modified(|unlogged| unlogged.remove(&stamp.sequence));
        }))
    }

    fn sweep(&mut self, now: Timestamp) {
        self.shared.rows.lock().retain(|row| now.since(row.updated) < self.shared.expire_after);
        self.planner.lock().sweep(now);
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.planner.lock().totals.holds(keep);
        for (&series, _) in self.shared.rows.lock().iter() {
            keep(series);
        }
    }
}

/// Waits until the input log has every batch that has been written to the page so far.
async fn is_logged(shared: &Shared) -> bool {
    let mut unlogged = shared.unlogged.subscribe();
    let Some(newest) = unlogged.borrow().last().copied() else { return true };
    let logged =
        unlogged.wait_for(|unlogged| unlogged.first().is_none_or(|&oldest| oldest > newest));
    tokio::time::timeout(LOG_TIMEOUT, logged).await.is_ok()
}

async fn answer(shared: Arc<Shared>, request: Request) -> Response {
    match request.uri().path() {
        "/metrics" => {}
        // Health probes that were written for dcgm-exporter use this path.
        "/health" => return text_reply(StatusCode::OK, "OK"),
        _ => return text_reply(StatusCode::NOT_FOUND, "the page is at /metrics"),
    }
    if let Err(denied) = shared.listener.admit(&request) {
        return shared.listener.refuse(&request, denied.status(), denied);
    }
    let mut codings = header(request.headers(), ACCEPT_ENCODING).split(',');
    let gzip = codings.any(|coding| coding.trim() == "gzip");
    let _permit = shared.scrapes.acquire().await;
    let now = Timestamp::now();
    let expire_after = shared.expire_after;
    let fresh = |row: &&Row| now.since(row.updated) < expire_after;
    let rows = shared.rows.lock().iter().map(|(_, row)| row).filter(fresh).cloned().collect();
    if !is_logged(&shared).await {
        let cause = "the input log in `state_dir` cannot be written";
        return shared.listener.refuse(&request, StatusCode::SERVICE_UNAVAILABLE, cause);
    }
    let written = tokio::task::spawn_blocking(move || {
        let compression = if gzip { Compression::Gzip } else { Compression::None };
        let part = compression.compress(page::render(rows, Keep::Latest).into_bytes())?;
        let mut body = Vec::new();
        compression.join([&part].into_iter(), &mut body);
        Ok::<_, std::io::Error>(body)
    });
    match written.await.unwrap_or_else(|error| Err(error.into())) {
        Ok(body) => {
            let size = body.len().min(UNREAD_BYTES / 2) as u32;
            let Ok(_room) = shared.unread.clone().try_acquire_many_owned(size) else {
                let limit = UNREAD_BYTES >> 20;
                let cause =
                    format!("other clients have yet to read {limit} MiB of pages, the limit");
                return shared.listener.refuse(&request, StatusCode::SERVICE_UNAVAILABLE, cause);
            };
            let body = Bytes::from_owner(Unread { body, _room });
            let mut response = reply(StatusCode::OK, CONTENT_TYPE, body);
            if gzip {
                response.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
            }
            response
        }
        Err(error) => text_reply(StatusCode::INTERNAL_SERVER_ERROR, error),
    }
}
