//! Serves each series' latest value on `/metrics`, for Prometheus to scrape.
//!
//! A series leaves the page at its stale marker, or after `expire_after` with no point. The page
//! takes no new series once the store is full, or it is as large as the store may be.

mod page;
mod planner;
mod transcript;

use std::sync::Arc;
use std::time::Duration;

use gpupipe_pipeline::component::{self, Context, Deferred, Exporter, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Listen, Period};
use gpupipe_pipeline::ledger::{Count, Meter};
use gpupipe_pipeline::model::{Batch, Timestamp};
use gpupipe_pipeline::store::{SeriesId, Store};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::http::{Request, Response, Server, header, reply, text_reply};
use gpupipe_wire::text::write::CONTENT_TYPE;
use gpupipe_wire::translate::{Options, ResourceAttributes};
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use http::{HeaderValue, StatusCode};
use page::{Keep, Row, Rows};
use parking_lot::Mutex;
use planner::Planner;
use serde::Deserialize;
use tokio::sync::Semaphore;
pub use transcript::Transcript;

use crate::losses::Losses;

/// Each holds a copy of the page while it is written.
const CONCURRENT_SCRAPES: usize = 2;

/// `type = "prometheus"`
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The address to listen on.
    listen: Listen,
    /// How long a series stays on the page after its last point.
    expire_after: Period,
    /// Add the unit and `_total` to OTLP names.
    suffixes: bool,
    /// Add the `otel_scope_*` labels.
    scope_labels: bool,
    /// Where OTLP resource attributes go.
    resource_attributes: ResourceAttributes,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Listen::loopback(9400),
            expire_after: Period::seconds(300),
            suffixes: true,
            scope_labels: false,
            resource_attributes: ResourceAttributes::default(),
        }
    }
}

impl component::Config<dyn Exporter> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let Self { listen, expire_after, suffixes, scope_labels, resource_attributes } = self;
        let scrapes = Semaphore::new(CONCURRENT_SCRAPES);
        Ok(Box::new(Prometheus {
            listen,
            shared: Arc::new(Shared {
                rows: Mutex::default(),
                expire_after: expire_after.0,
                scrapes,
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
}

struct Prometheus {
    listen: Listen,
    shared: Arc<Shared>,
    planner: Planner,
    meter: Meter,
    sent: Count,
    losses: Losses,
}

impl Exporter for Prometheus {
    fn start(&mut self, stop: Stop) -> Result<Task, StartError> {
        let server = Server::bind(self.listen, "`listen`")?;
        tracing::info!(
            "exporter `{}`: serving http://{}/metrics",
            self.meter.name(),
            server.address()
        );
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
            let mut response = reply(StatusCode::OK, CONTENT_TYPE, body);
            if gzip {
                response.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
            }
            response
        }
        Err(error) => text_reply(StatusCode::INTERNAL_SERVER_ERROR, error),
    }
}
