//! Answers the HTTP requests for the status page's files and its JSON API.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use gpupipe_net::http::{Response, reply, text_reply};
use gpupipe_pipeline::metrics::Registry;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode, Uri};
use serde::Serialize;
use tokio::sync::Mutex;

use crate::fleet_state::FleetState;
use crate::views;
use crate::views::fleet::Fleet;

const JSON: &str = "application/json";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The path, content type and text of each of the page's files.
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

/// The page's content security policy. Senders choose the labels, so the browser is told to parse no
/// text as markup, and to load nothing from elsewhere.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

/// How long a rendered view is served to all clients before it is rendered again.
const CACHE_TIME: Duration = Duration::from_millis(500);

/// Renders one view as JSON.
type Render = fn(&FleetState, &Registry) -> Bytes;

/// The path of each cached view, and the function that renders it.
const VIEWS: [(&str, Render); 4] = [
    ("/api/v1/fleet", |fleet_state, _| json(&Fleet::of(fleet_state))),
    ("/api/v1/tenants", |fleet_state, _| json(&views::tenants::of(fleet_state))),
    ("/api/v1/cardinality", |fleet_state, registry| {
        json(&views::cardinality::of(&fleet_state.config_outline(), registry))
    }),
    ("/api/v1/pipeline", |fleet_state, registry| {
        json(&views::pipeline::of(&fleet_state.config_outline(), registry))
    }),
];

fn json(view: &impl Serialize) -> Bytes {
    serde_json::to_vec(view).unwrap_or_default().into()
}

/// A view's JSON, and when it was rendered.
struct CachedView {
    rendered: Instant,
    body: Bytes,
}

/// Serves the status page and its JSON API.
pub struct Status {
    fleet_state: FleetState,
    registry: Registry,
    /// The last rendering of each of [`VIEWS`], in that order.
    cache: [Arc<Mutex<Option<CachedView>>>; VIEWS.len()],
}

impl Status {
    /// Makes a server whose views read `fleet_state` and `registry`.
    pub fn new(fleet_state: FleetState, registry: Registry) -> Self {
        Self { fleet_state, registry, cache: Default::default() }
    }

    /// Answers a request for `uri`. `None` if the page is disabled or has no such path.
    pub async fn answer(&self, uri: &Uri) -> Option<Response> {
        if !self.fleet_state.config_outline().settings.enabled.0 {
            return None;
        }
        let mut response = if uri.path() == "/api/v1/gpu" {
            self.gpu(uri.query().unwrap_or_default())
        } else if let Some(position) = VIEWS.iter().position(|(path, _)| *path == uri.path()) {
            reply(StatusCode::OK, JSON, self.view(position).await?)
        } else {
            let &(_, content_type, text) = ASSETS.iter().find(|(path, ..)| *path == uri.path())?;
            reply(StatusCode::OK, content_type, text)
        };
        let headers = response.headers_mut();
        headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Some(response)
    }

    /// The JSON of the view at `position` in [`VIEWS`], from the cache if it is recent. The rendering
    /// task owns the cache's lock, so that clients who hang up cannot start many renderings at once.
    async fn view(&self, position: usize) -> Option<Bytes> {
        let mut cache = self.cache[position].clone().lock_owned().await;
        if let Some(cached) = &*cache
            && cached.rendered.elapsed() < CACHE_TIME
        {
            return Some(cached.body.clone());
        }
        let (_, render) = VIEWS[position];
        let fleet_state = self.fleet_state.clone();
        let registry = self.registry.clone();
        let task = tokio::task::spawn_blocking(move || {
            let body = render(&fleet_state, &registry);
            *cache = Some(CachedView { rendered: Instant::now(), body: body.clone() });
            body
        });
        task.await.ok()
    }

    /// Answers `/api/v1/gpu`, whose `query` names one card.
    fn gpu(&self, query: &str) -> Response {
        let Some(uuid) = query.split('&').find_map(|pair| pair.strip_prefix("uuid=")) else {
            return text_reply(StatusCode::BAD_REQUEST, "say which GPU, with ?uuid=");
        };
        let uuid = uuid.replace('+', " ");
        let uuid = percent_encoding::percent_decode_str(&uuid).decode_utf8_lossy();
        match views::gpu::of(&self.fleet_state, &uuid) {
            Some(gpu) => reply(StatusCode::OK, JSON, json(&gpu)),
            None => text_reply(StatusCode::NOT_FOUND, "no such GPU has reported lately"),
        }
    }
}
