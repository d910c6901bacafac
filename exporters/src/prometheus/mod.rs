//! Serves each series' latest value on `/metrics`, for Prometheus to scrape.
//!
//! A series leaves the page at its stale marker, or after `expire_after` with no point. The page
//! takes no new series once the store is full, or it is as large as the store may be.

mod page;
mod planner;
mod renderer;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_net::http::{
    Headers, ListenerConfig, Purpose, Request, Response, Senders, Server, ServerTls, header, reply,
    text_reply,
};
use gpupipe_pipeline::component::{self, Context, Deferred, Exporter, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Listen, Period};
use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::text::write::CONTENT_TYPE;
use gpupipe_wire::translate::{Options, ResourceAttributes};
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use http::{HeaderValue, StatusCode};
use page::{Keep, Row, Rows};
use parking_lot::Mutex;
use planner::Planner;
pub use renderer::TextRenderer;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::losses::Losses;

/// Each holds a copy of the page while it is written.
const CONCURRENT_SCRAPES: usize = 2;
/// Of finished pages that their clients have yet to read. One page takes half of it at most.
const UNREAD_BYTES: usize = 256 << 20;

/// `type = "prometheus"`
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The address to listen on.
    listen: Listen,
    /// The certificate to show, and those to ask for.
    tls: Option<ServerTls>,
    /// Who may read the page.
    auth: Option<Senders>,
    /// Added to every response.
    headers: Headers,
    /// How long a series stays with no new point. A stale marker removes it at once.
    expire_after: Period,
    /// Adds the unit and `_total` to OTLP names: the counter `hw.energy` in `J` becomes
    /// `hw_energy_joules_total`.
    suffixes: bool,
    /// Adds the `otel_scope_*` labels.
    scope_labels: bool,
    /// `labels` puts OTLP resource attributes on every series, which keeps resources apart.
    /// `target_info` puts them on one series for each `job` and `instance`.
    resource_attributes: ResourceAttributes,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Listen::loopback(9400),
            tls: None,
            auth: None,
            headers: Headers::default(),
            expire_after: Period::seconds(300),
            suffixes: true,
            scope_labels: false,
            resource_attributes: ResourceAttributes::default(),
        }
    }
}

impl component::Config<dyn Exporter> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let Self { listen, expire_after, suffixes, scope_labels, resource_attributes, .. } = self;
        let listener =
            ListenerConfig::new(Purpose::Pages, self.tls, self.auth, self.headers, context)?;
        let scrapes = Semaphore::new(CONCURRENT_SCRAPES);
        Ok(Box::new(Prometheus {
            listen,
            shared: Arc::new(Shared {
                rows: Mutex::default(),
                expire_after: expire_after.0,
                scrapes,
                unread: Arc::new(Semaphore::new(UNREAD_BYTES)),
                listener,
            }),
            planner: Planner::new(Options { suffixes, scope_labels, resource_attributes }),
            meter: context.meter.clone(),
            sent: context.meter.sent(),
            losses: Losses::new(&context.meter),
        }))
    }
}

struct Shared {
    rows: Mutex<Rows>,
    expire_after: Duration,
    scrapes: Semaphore,
    unread: Arc<Semaphore>,
    listener: ListenerConfig,
}

/// A page, which holds its part of [`UNREAD_BYTES`] until the last of it has been sent.
struct Unread {
    body: Vec<u8>,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

struct Prometheus {
    listen: Listen,
    shared: Arc<Shared>,
    planner: Planner,
    meter: Meter,
    sent: Counter,
    losses: Losses,
}

impl Exporter for Prometheus {
    fn start(&mut self, stop: Stop) -> Result<Task, StartError> {
        let server = Server::bind(self.listen, "`listen`", &self.shared.listener)?;
        tracing::info!("exporter `{}`: serving {}/metrics", self.meter.name(), server.url());
        let shared = self.shared.clone();
        Ok(Box::pin(server.serve(stop, move |request| answer(shared.clone(), request))))
    }

    fn write(&mut self, batch: &Batch, store: &Store, now: Timestamp) -> Option<Deferred> {
        let rejections = self.planner.write(&mut self.shared.rows.lock(), batch, store, now);
        self.sent.add(batch.len() as u64 - rejections.total());
        self.losses.add_all(&rejections);
        None
    }

    fn sweep(&mut self, now: Timestamp) {
        self.shared.rows.lock().retain(|row| now.since(row.updated) < self.shared.expire_after);
        self.planner.sweep();
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.shared.rows.lock().iter().for_each(|(&series, _)| keep(series));
    }
}

async fn answer(shared: Arc<Shared>, request: Request) -> Response {
    match request.uri().path() {
        "/metrics" => {}
        // Where probes that were written for dcgm-exporter look.
        "/health" => return text_reply(StatusCode::OK, "OK"),
        _ => return text_reply(StatusCode::NOT_FOUND, "the page is at /metrics"),
    }
    if let Err(denied) = shared.listener.admit(&request) {
        return shared.listener.refuse(&request, denied.status(), denied);
    }
    let mut codings = header(request.headers(), ACCEPT_ENCODING).split(',');
    let gzip = codings.any(|coding| coding.trim() == "gzip");
    let _turn = shared.scrapes.acquire().await;
    let (now, expire_after) = (Timestamp::now(), shared.expire_after);
    let fresh = |row: &&Row| now.since(row.updated) < expire_after;
    let rows = shared.rows.lock().iter().map(|(_, row)| row).filter(fresh).cloned().collect();
    let written = tokio::task::spawn_blocking(move || {
        let compression = if gzip { Compression::Gzip } else { Compression::None };
        let (part, mut body) =
            (compression.compress(page::render(rows, Keep::Latest).into_bytes())?, Vec::new());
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
