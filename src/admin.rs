//! The admin server: the status page, health, readiness, gpupipe's own metrics, and an operator's orders.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpupipe_net::http::{
    Headers, ListenerConfig, Purpose, Request, Response, Senders, Server, ServerTls, header, reply,
    text_reply,
};
use gpupipe_pipeline::component::{Context, StartError, Stop};
use gpupipe_pipeline::config::{ConfigError, Listen, Period};
use gpupipe_pipeline::metrics::{Registry, Role};
use gpupipe_receivers::control::{Control, Resource};
use gpupipe_wire::text::write;
use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use schemars::JsonSchema;

use gpupipe_status::Status;

/// Orders without a credential must have it. A web page cannot add it to a request without the server's consent.
pub(crate) const ORDER_HEADER: HeaderName = HeaderName::from_static("gpupipe-order");
const MAX_HOLDER: usize = 64;
const NO_ORDERS: &str = "orders are taken from `gpupipe profiling` and `gpupipe driver` on loopback, \
                         or with a credential of `admin_auth`, and never from a browser";

const INDEX: &str = concat!(
    "gpupipe ",
    env!("CARGO_PKG_VERSION"),
    "\n\n",
    "/         the status page, unless [status] turns it off\n",
    "/metrics  gpupipe's own metrics, with the account of every point\n",
    "/healthz  200 while the process runs\n",
    "/readyz   200 while every component runs, 503 while shutting down",
);

/// `admin_tls` under `[service]`.
#[derive(Default, serde::Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub(crate) struct Tls(Option<ServerTls>);

/// `admin_auth` under `[service]`.
#[derive(Default, serde::Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub(crate) struct Auth(Option<Senders>);

/// The admin server's settings, checked.
pub(crate) struct Door {
    listen: Listen,
    entrance: ListenerConfig,
}

impl Door {
    pub(crate) fn new(
        listen: Listen,
        Tls(tls): Tls,
        Auth(auth): Auth,
        context: &Context<'_>,
    ) -> Result<Self, ConfigError> {
        let meter = context.meter.registry().meter(Role::Receiver, "(admin)");
        let context = Context::new(meter, context.directory);
        let entrance =
            ListenerConfig::new(Purpose::Admin, tls, auth, Headers::default(), &context)?;
        Ok(Self { listen, entrance })
    }

    /// Opens the port. Requests wait until the engine has started.
    pub(crate) fn open(self) -> Result<Port, StartError> {
        let setting = "`admin` under [service] (for the demo, --admin)";
        Ok(Port(Server::bind(self.listen, setting, &self.entrance)?, self.entrance))
    }
}

pub(crate) struct Port(Server, ListenerConfig);

impl Port {
    pub(crate) fn url(&self) -> String {
        self.0.url()
    }
}

pub(crate) struct Admin {
    pub registry: Registry,
    pub status: Status,
    pub control: Arc<Control>,
    pub draining: Stop,
    /// A component is down after a refused reload.
    pub is_short: Arc<AtomicBool>,
}

impl Admin {
    /// Serves until the process ends. Call it once the engine has started.
    pub(crate) async fn serve(self, Port(server, entrance): Port) {
        let admin = Arc::new(self);
        let answer = move |request| admin.clone().answer(entrance.clone(), request);
        server.serve(Stop::new(), answer).await;
    }

    async fn answer(self: Arc<Self>, entrance: ListenerConfig, request: Request) -> Response {
        let is_probe = matches!(request.uri().path(), "/healthz" | "/readyz");
        // A wrong secret is refused even from this machine, so that the mistake shows.
        let shows_secret =
            entrance.asks_for_secret() && request.headers().contains_key(AUTHORIZATION);
        let is_operator = !shows_secret && is_local_operator(&request);
        if let Err(denied) = entrance.admit(&request)
            && !is_probe
            && !is_operator
        {
            return entrance.refuse(&request, denied.status(), denied);
        }
        // A browser adds a remembered password to whatever any page sends here.
        let may_order = is_operator || shows_secret && !is_browser(request.headers());
        let order = match request.uri().path() {
            "/profiling/pause" => Some((Resource::Profiling, true)),
            "/profiling/resume" => Some((Resource::Profiling, false)),
            "/driver/release" => Some((Resource::Driver, true)),
            "/driver/resume" => Some((Resource::Driver, false)),
            _ => None,
        };
        match (request.method().clone(), order) {
            (Method::POST, Some(_)) if !may_order => {
                entrance.refuse(&request, StatusCode::FORBIDDEN, NO_ORDERS)
            }
            (Method::POST, Some((resource, take))) => self.obey(request, resource, take).await,
            (Method::GET | Method::HEAD, None) => {
                let uri = request.uri().clone();
                self.status.answer(&uri).await.unwrap_or_else(|| self.show(uri.path()))
            }
            (_, Some(_)) => {
                text_reply(StatusCode::METHOD_NOT_ALLOWED, "this route only answers POST")
            }
            (_, None) => text_reply(StatusCode::METHOD_NOT_ALLOWED, "this route only answers GET"),
        }
    }

    fn show(&self, path: &str) -> Response {
        match path {
            "/" => text_reply(StatusCode::OK, INDEX),
            "/healthz" => text_reply(StatusCode::OK, "ok"),
            "/readyz" if self.draining.is_cancelled() => {
                text_reply(StatusCode::SERVICE_UNAVAILABLE, "shutting down")
            }
            "/readyz" if self.is_short.load(Relaxed) => {
                text_reply(StatusCode::SERVICE_UNAVAILABLE, "a component is down; see the log")
            }
            "/readyz" => text_reply(StatusCode::OK, "ready"),
            "/metrics" => reply(StatusCode::OK, write::CONTENT_TYPE, page(&self.registry)),
            _ => text_reply(StatusCode::NOT_FOUND, INDEX),
        }
    }

    async fn obey(&self, request: Request, resource: Resource, take: bool) -> Response {
        let (request, _body) = request.into_parts();
        let parameter = |key: &str| {
            let mut pairs = request.uri.query().unwrap_or_default().split('&');
            pairs.find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
        };
        let holder = parameter("holder");
        let outcome = match parameter("for").unwrap_or_default().parse::<Period>() {
            _ if holder.is_some_and(|holder| holder.len() > MAX_HOLDER) => {
                return text_reply(StatusCode::BAD_REQUEST, "the holder's name is too long");
            }
            _ if !take => self.control.give_back(resource, holder).await,
            Ok(length) => self.control.take(resource, holder.unwrap_or_default(), length.0).await,
            Err(cause) => return text_reply(StatusCode::BAD_REQUEST, cause),
        };
        match outcome {
            Ok(done) => text_reply(StatusCode::OK, done),
            Err(cause) => text_reply(StatusCode::CONFLICT, cause),
        }
    }
}

/// A browser names the page's origin on every POST, and scripts cannot remove these.
fn is_browser(headers: &HeaderMap) -> bool {
    headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site")
}

/// A page whose own name has been pointed at loopback needs no consent to add a header, but its
/// requests still bear that name. A proxy on this machine makes every client look local.
fn is_local_operator<B>(request: &http::Request<B>) -> bool {
    let (headers, peer) = (request.headers(), request.extensions().get::<SocketAddr>());
    let called = request.uri().authority().cloned().or_else(|| header(headers, HOST).parse().ok());
    let is_address = |called: Authority| {
        called.host().eq_ignore_ascii_case("localhost")
            || called.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    peer.is_some_and(|peer| peer.ip().to_canonical().is_loopback())
        && called.is_some_and(is_address)
        && headers.contains_key(ORDER_HEADER)
        && !is_browser(headers)
        && !["forwarded", "x-forwarded-for", "x-real-ip"].iter().any(|&n| headers.contains_key(n))
}

fn page(registry: &Registry) -> String {
    let mut out = String::new();
    for family in registry.read().chunk_by(|a, b| a.name == b.name) {
        write::header(&mut out, family[0].name, family[0].family, family[0].help);
        for reading in family {
            let labels = write::labels(reading.labels.iter().map(|(key, value)| (*key, &**value)));
            write::sample(&mut out, &[reading.name], &[&labels], reading.value);
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn orders_come_only_from_this_machine() {
        for (peer, expected) in
            [("127.0.0.1:1", true), ("[::ffff:127.0.0.1]:1", true), ("192.0.2.1:1", false)]
        {
            let request =
                http::Request::builder().header(ORDER_HEADER, "1").header(HOST, "[::1]:1");
            let request = request.extension(peer.parse::<SocketAddr>().unwrap()).body(()).unwrap();
            assert_eq!(is_local_operator(&request), expected, "{peer}");
        }
    }
}
