//! The status page, and its data as JSON.
//!
//! A tap in each GPU pipeline keeps the latest figures on a [`Board`], which outlasts reloads.
//! The views of the fleet and the tenants read that; the other two read the ledger. Nothing here
//! changes a point, and a full board only leaves GPUs off the page.

mod board;
mod book;
mod card;
pub mod last_errors;
mod layout;
mod settings;
mod tap;
mod views;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use board::Board;
use bytes::Bytes;
use gpupipe_net::http::{Response, reply, text_reply};
use gpupipe_pipeline::metrics::Registry;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode, Uri};
pub use layout::{Layout, Outline, Part};
use serde::Serialize;
pub use settings::Settings;
pub use tap::Watch;
use tokio::sync::Mutex;
pub use views::fleet::{Fleet, Gpu, Mean, Sums};

const JSON: &str = "application/json";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const ASSETS: [(&str, &str, &str); 11] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/page/main.js", SCRIPT, include_str!("page/main.js")),
    ("/page/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/page/fleet.js", SCRIPT, include_str!("page/fleet.js")),
    ("/page/heatmap.js", SCRIPT, include_str!("page/heatmap.js")),
    ("/page/gpu.js", SCRIPT, include_str!("page/gpu.js")),
    ("/page/tenants.js", SCRIPT, include_str!("page/tenants.js")),
    ("/page/cardinality.js", SCRIPT, include_str!("page/cardinality.js")),
    ("/page/pipeline.js", SCRIPT, include_str!("page/pipeline.js")),
];

/// Senders choose the labels, so the browser is told to parse no text as markup, and to load nothing
/// from elsewhere.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

/// A view is made this often at most, and its readers share the bytes.
const FRESH: Duration = Duration::from_millis(500);

type View = fn(&Board, &Registry) -> Bytes;

/// A view, and when it was made.
type Made = (Instant, Bytes);

const VIEWS: [(&str, View); 4] = [
    ("/api/v1/fleet", |board, _| json(&Fleet::of(board))),
    ("/api/v1/tenants", |board, _| json(&views::tenants::of(board))),
    ("/api/v1/cardinality", |board, registry| {
        json(&views::cardinality::of(&board.layout(), registry))
    }),
    ("/api/v1/pipeline", |board, registry| json(&views::pipeline::of(&board.layout(), registry))),
];

fn json(view: &impl Serialize) -> Bytes {
    serde_json::to_vec(view).unwrap_or_default().into()
}

/// Serves the status page and its JSON API.
pub struct Status {
    board: Board,
    registry: Registry,
    /// By [`VIEWS`].
    made: [Arc<Mutex<Option<Made>>>; VIEWS.len()],
}

impl Status {
    /// Makes a server whose views read `board` and `registry`.
    pub fn new(board: Board, registry: Registry) -> Self {
        Self { board, registry, made: Default::default() }
    }

    /// `None` if the route is not the page's.
    pub async fn answer(&self, uri: &Uri) -> Option<Response> {
        if !self.board.layout().settings.enabled.0 {
            return None;
        }
        let mut response = if uri.path() == "/api/v1/gpu" {
            self.gpu(uri.query().unwrap_or_default())
        } else if let Some(at) = VIEWS.iter().position(|(path, _)| *path == uri.path()) {
            reply(StatusCode::OK, JSON, self.view(at).await?)
        } else {
            let &(_, kind, text) = ASSETS.iter().find(|(path, ..)| *path == uri.path())?;
            reply(StatusCode::OK, kind, text)
        };
        let headers = [
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-store"),
        ];
        response.headers_mut().extend(headers.map(|(k, v)| (k, HeaderValue::from_static(v))));
        Some(response)
    }

    /// The lock goes with the work, so that clients who hang up cannot start many at once.
    async fn view(&self, at: usize) -> Option<Bytes> {
        let mut made = self.made[at].clone().lock_owned().await;
        if let Some((_, body)) = made.as_ref().filter(|(time, _)| time.elapsed() < FRESH) {
            return Some(body.clone());
        }
        let (board, registry) = (self.board.clone(), self.registry.clone());
        let make = move || {
            let body = VIEWS[at].1(&board, &registry);
            made.insert((Instant::now(), body)).1.clone()
        };
        tokio::task::spawn_blocking(make).await.ok()
    }

    fn gpu(&self, query: &str) -> Response {
        let Some(uuid) = query.split('&').find_map(|pair| pair.strip_prefix("uuid=")) else {
            return text_reply(StatusCode::BAD_REQUEST, "say which GPU, with ?uuid=");
        };
        let uuid = uuid.replace('+', " ");
        let uuid = percent_encoding::percent_decode_str(&uuid).decode_utf8_lossy();
        match views::gpu::of(&self.board, &uuid) {
            Some(gpu) => reply(StatusCode::OK, JSON, json(&gpu)),
            None => text_reply(StatusCode::NOT_FOUND, "no such GPU has reported lately"),
        }
    }
}
