//! The admin server: the status page, health, readiness, gpupipe's own metrics, and the commands of
//! `gpupipe profiling` and `gpupipe driver`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpupipe_net::http::{
    Headers, ListenerAuth, ListenerConfig, Purpose, Request, Response, Server, ServerTls, header,
    reply, text_reply,
};
use gpupipe_pipeline::component::{Context, StartError, Stop};
use gpupipe_pipeline::config::{ConfigError, Listen, Period};
use gpupipe_pipeline::metrics::{Registry, Role};
use gpupipe_receivers::control::{Control, Resource};
use gpupipe_status::Status;
use gpupipe_wire::text::write;
use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use schemars::JsonSchema;

/// The header that a command without a credential must have. A web page cannot add a custom header
/// to a request without the server's consent, so the header blocks cross-site requests.
pub(crate) const COMMAND_HEADER: HeaderName = HeaderName::from_static("gpupipe-order");
const MAX_HOLDER_LENGTH: usize = 64;
const COMMAND_FORBIDDEN: &str = "orders are taken from `gpupipe profiling` and `gpupipe driver` on loopback, \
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
pub(crate) struct Auth(Option<ListenerAuth>);

/// The admin server's validated settings.
pub(crate) struct AdminConfig {
    listen: Listen,
    listener: ListenerConfig,
}

impl AdminConfig {
    pub(crate) fn new(
        listen: Listen,
        Tls(tls): Tls,
        Auth(auth): Auth,
        context: &Context<'_>,
    ) -> Result<Self, ConfigError> {
        let meter = context.meter.registry().meter(Role::Receiver, "(admin)");
        let context = Context::new(meter, context.directory);
        let listener =
            ListenerConfig::new(Purpose::Admin, tls, auth, Headers::default(), &context)?;
        Ok(Self { listen, listener })
    }

    /// Opens the port. Requests wait until the engine has started.
    pub(crate) fn open(self) -> Result<AdminListener, StartError> {
        let setting = "`admin` under [service] (for the demo, --admin)";
        let server = Server::bind(self.listen, setting, &self.listener)?;
        Ok(AdminListener { server, listener: self.listener })
    }
}

/// The admin server's open port, which is not being served yet.
pub(crate) struct AdminListener {
    server: Server,
    listener: ListenerConfig,
}

impl AdminListener {
    pub(crate) fn url(&self) -> String {
        self.server.url()
    }
}

/// The state from which the admin server answers requests.
pub(crate) struct Admin {
    pub registry: Registry,
    pub status: Status,
    pub control: Arc<Control>,
    pub draining: Stop,
    /// Whether a component is down after a refused reload.
    pub is_degraded: Arc<AtomicBool>,
}

impl Admin {
    /// Serves the admin port until the process ends. Call this once the engine has started.
    pub(crate) async fn serve(self, AdminListener { server, listener }: AdminListener) {
        let admin = Arc::new(self);
        let answer = move |request| admin.clone().answer(listener.clone(), request);
        server.serve(Stop::new(), answer).await;
    }

    async fn answer(self: Arc<Self>, listener: ListenerConfig, request: Request) -> Response {
        let is_probe = matches!(request.uri().path(), "/healthz" | "/readyz");
        // A local command needs no credential, but one that it does send is checked. A wrong secret
        // is thus refused even from this machine, so that the user notices the mistake.
        let has_secret =
            listener.asks_for_secret() && request.headers().contains_key(AUTHORIZATION);
        let is_operator = !has_secret && is_local_operator(&request);
        if let Err(denied) = listener.admit(&request)
            && !is_probe
            && !is_operator
        {
            return listener.refuse(&request, denied.status(), denied);
        }
        // A browser's credential does not authorize a command, because a browser adds a remembered
        // password to the requests of any web page.
        let may_command = is_operator || has_secret && !is_browser(request.headers());
        let command = match request.uri().path() {
            "/profiling/pause" => Some((Resource::Profiling, true)),
            "/profiling/resume" => Some((Resource::Profiling, false)),
            "/driver/release" => Some((Resource::Driver, true)),
            "/driver/resume" => Some((Resource::Driver, false)),
            _ => None,
        };
        match (request.method().clone(), command) {
            (Method::POST, Some(_)) if !may_command => {
                listener.refuse(&request, StatusCode::FORBIDDEN, COMMAND_FORBIDDEN)
            }
            (Method::POST, Some((resource, take))) => {
                self.run_command(request, resource, take).await
            }
            (Method::GET | Method::HEAD, None) => {
                let uri = request.uri().clone();
                self.status
                    .answer(&uri)
                    .await
                    .unwrap_or_else(|| self.serve_builtin_page(uri.path()))
            }
            (_, Some(_)) => {
                text_reply(StatusCode::METHOD_NOT_ALLOWED, "this route only answers POST")
            }
            (_, None) => text_reply(StatusCode::METHOD_NOT_ALLOWED, "this route only answers GET"),
        }
    }

    fn serve_builtin_page(&self, path: &str) -> Response {
        match path {
            "/" => text_reply(StatusCode::OK, INDEX),
            "/healthz" => text_reply(StatusCode::OK, "ok"),
            "/readyz" if self.draining.is_cancelled() => {
                text_reply(StatusCode::SERVICE_UNAVAILABLE, "shutting down")
            }
            "/readyz" if self.is_degraded.load(Relaxed) => {
                text_reply(StatusCode::SERVICE_UNAVAILABLE, "a component is down; see the log")
            }
            "/readyz" => text_reply(StatusCode::OK, "ready"),
            "/metrics" => reply(StatusCode::OK, write::CONTENT_TYPE, metrics_page(&self.registry)),
            _ => text_reply(StatusCode::NOT_FOUND, INDEX),
        }
    }

    /// Hands `resource` over to another tool if `take` is true, and otherwise gives it back to gpupipe.
    async fn run_command(&self, request: Request, resource: Resource, take: bool) -> Response {
        let (request, _body) = request.into_parts();
        let parameter = |key: &str| {
            let mut pairs = request.uri.query().unwrap_or_default().split('&');
            pairs.find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
        };
        let holder = parameter("holder");
        if holder.is_some_and(|holder| holder.len() > MAX_HOLDER_LENGTH) {
            return text_reply(StatusCode::BAD_REQUEST, "the holder's name is too long");
        }
        let outcome = if take {
            let length = match parameter("for").unwrap_or_default().parse::<Period>() {
                Ok(length) => length.0,
                Err(cause) => return text_reply(StatusCode::BAD_REQUEST, cause),
            };
            self.control.take(resource, holder.unwrap_or_default(), length).await
        } else {
            self.control.give_back(resource, holder).await
        };
        match outcome {
            Ok(done) => text_reply(StatusCode::OK, done),
            Err(cause) => text_reply(StatusCode::CONFLICT, cause),
        }
    }
}

/// Whether a request comes from a browser. A browser adds these headers to every POST, and a page's
/// scripts cannot remove them.
fn is_browser(headers: &HeaderMap) -> bool {
    headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site")
}

/// Whether a request comes from gpupipe's command line on this machine, and so needs no credential.
///
/// The request's host must be an IP address or `localhost`: a web page whose DNS name has been
/// rebound to loopback can add any header, but still sends that name. Forwarded requests do not
/// count, since a proxy on this machine makes every client look local.
fn is_local_operator<B>(request: &http::Request<B>) -> bool {
    let headers = request.headers();
    let peer = request.extensions().get::<SocketAddr>();
    let authority =
        request.uri().authority().cloned().or_else(|| header(headers, HOST).parse().ok());
    let is_address = |authority: Authority| {
        authority.host().eq_ignore_ascii_case("localhost")
            || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    peer.is_some_and(|peer| peer.ip().to_canonical().is_loopback())
        && authority.is_some_and(is_address)
        && headers.contains_key(COMMAND_HEADER)
        && !is_browser(headers)
        && !["forwarded", "x-forwarded-for", "x-real-ip"].iter().any(|&n| headers.contains_key(n))
}

/// Renders gpupipe's own metrics in Prometheus's text format.
fn metrics_page(registry: &Registry) -> String {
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
    fn commands_without_a_credential_come_only_from_this_machine() {
        for (peer, expected) in
            [("127.0.0.1:1", true), ("[::ffff:127.0.0.1]:1", true), ("192.0.2.1:1", false)]
        {
            let request =
                http::Request::builder().header(COMMAND_HEADER, "1").header(HOST, "[::1]:1");
            let request = request.extension(peer.parse::<SocketAddr>().unwrap()).body(()).unwrap();
            assert_eq!(is_local_operator(&request), expected, "{peer}");
        }
    }
}
