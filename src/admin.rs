//! The admin server: health, readiness, gpupipe's own metrics, and an operator's orders.

use std::net::SocketAddr;
use std::sync::Arc;

use gpupipe_pipeline::component::{Context, StartError, Stop};
use gpupipe_pipeline::config::{ConfigError, Listen, Period};
use gpupipe_pipeline::ledger::Ledger;
use gpupipe_receivers::control::{Control, Resource};
use gpupipe_wire::http::{Request, Response, Server, reply, text_reply};
use gpupipe_wire::text::write;
use http::header::ORIGIN;
use http::{HeaderName, Method, StatusCode};

/// Orders must have it. A web page cannot add it to a request without the server's consent.
pub(crate) const ORDER_HEADER: HeaderName = HeaderName::from_static("gpupipe-order");
const MAX_HOLDER: usize = 64;

const INDEX: &str = concat!(
    "gpupipe ",
    env!("CARGO_PKG_VERSION"),
    "\n\n",
    "/metrics  gpupipe's own metrics, with the account of every point\n",
    "/healthz  200 while the process runs\n",
    "/readyz   200 once every component has started, 503 while shutting down",
);

/// `admin_tls` under `[service]`.
#[derive(Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tls {}

/// `admin_auth` under `[service]`.
#[derive(Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Auth {}

/// The admin server's settings, checked.
pub(crate) struct Door {
    listen: Listen,
}

impl Door {
    pub(crate) fn new(
        listen: Listen,
        _: Tls,
        _: Auth,
        _: &Context<'_>,
    ) -> Result<Self, ConfigError> {
        Ok(Self { listen })
    }

    /// Opens the port. Requests wait until the engine has started.
    pub(crate) fn open(self) -> Result<Port, StartError> {
        Server::bind(self.listen, "`admin` under [service] (for the demo, --admin)").map(Port)
    }
}

pub(crate) struct Port(Server);

impl Port {
    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.0.address())
    }
}

pub(crate) struct Admin {
    pub ledger: Ledger,
    pub control: Arc<Control>,
    pub draining: Stop,
}

impl Admin {
    /// Serves until the process ends. Call it once the engine has started.
    pub(crate) async fn serve(self, Port(server): Port) {
        let admin = Arc::new(self);
        server.serve(Stop::new(), move |request| admin.clone().answer(request)).await;
    }

    async fn answer(self: Arc<Self>, request: Request) -> Response {
        let order = match request.uri().path() {
            "/profiling/pause" => Some((Resource::Profiling, true)),
            "/profiling/resume" => Some((Resource::Profiling, false)),
            "/driver/release" => Some((Resource::Driver, true)),
            "/driver/resume" => Some((Resource::Driver, false)),
            _ => None,
        };
        match (request.method().clone(), order) {
            (Method::POST, Some((resource, take))) => self.obey(request, resource, take).await,
            (Method::GET | Method::HEAD, None) => self.show(request.uri().path()),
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
            "/readyz" => text_reply(StatusCode::OK, "ready"),
            "/metrics" => reply(StatusCode::OK, write::CONTENT_TYPE, page(&self.ledger)),
            _ => text_reply(StatusCode::NOT_FOUND, INDEX),
        }
    }

    async fn obey(&self, request: Request, resource: Resource, take: bool) -> Response {
        let (request, _body) = request.into_parts();
        if !is_local_operator(&request) {
            let refusal = "orders are taken only on loopback, and only from `gpupipe profiling` and `gpupipe driver`";
            return text_reply(StatusCode::FORBIDDEN, refusal);
        }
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

/// A browser names the page's origin on every POST.
fn is_local_operator(request: &http::request::Parts) -> bool {
    request
        .extensions
        .get::<SocketAddr>()
        .is_some_and(|peer| peer.ip().to_canonical().is_loopback())
        && request.headers.contains_key(ORDER_HEADER)
        && !request.headers.contains_key(ORIGIN)
}

fn page(ledger: &Ledger) -> String {
    let mut out = String::new();
    for family in ledger.read().chunk_by(|a, b| a.name == b.name) {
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
            let request = http::Request::builder().header(ORDER_HEADER, "1");
            let request = request.extension(peer.parse::<SocketAddr>().unwrap()).body(()).unwrap();
            assert_eq!(is_local_operator(&request.into_parts().0), expected, "{peer}");
        }
    }
}
