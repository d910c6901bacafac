use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gpupipe_pipeline::component::StartError;
use http::header::{AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use http_body_util::Full;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use serde::Deserialize;

use super::{Access, Url};

const AGENT: &str = concat!("gpupipe/", env!("CARGO_PKG_VERSION"));
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// The `headers` table of a config.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Headers(HeaderMap);

impl TryFrom<BTreeMap<String, String>> for Headers {
    type Error = String;

    fn try_from(table: BTreeMap<String, String>) -> Result<Self, String> {
        let header = |(name, value): (String, String)| {
            let wrong =
                |part| format!("the {part} of header {name:?} is not valid; use plain ASCII");
            let mut value = HeaderValue::try_from(value.trim()).map_err(|_| wrong("value"))?;
            value.set_sensitive(true);
            Ok((HeaderName::try_from(&name).map_err(|_| wrong("name"))?, value))
        };
        table.into_iter().map(header).collect::<Result<_, _>>().map(Self)
    }
}

/// No complete answer came. The text has every cause, outermost first.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ClientError(String);

impl ClientError {
    fn of(error: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        Self(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }
}

/// A complete response.
#[derive(Debug)]
pub struct Answer {
    /// Its status.
    pub status: StatusCode,
    /// Its headers, and its trailers.
    pub headers: HeaderMap,
    /// Its body, as it was sent.
    pub body: Bytes,
}

impl Answer {
    /// The status and the start of the body, for the log.
    pub fn summary(&self) -> String {
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(300)]);
        let start = start.replace(|c: char| c.is_control() || c == '\u{fffd}', " ");
        format!("HTTP {} {}", self.status, start.trim()).trim_end().to_owned()
    }
}

/// Makes requests, and keeps connections open between them.
#[derive(Clone)]
pub struct Client {
    inner: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    headers: HeaderMap,
    timeout: Duration,
}

impl Client {
    /// A client for `urls`. `https` is checked against the system's root certificates, which are
    /// loaded only if needed. gRPC needs `http2_only`.
    pub fn new<'a>(
        urls: impl IntoIterator<Item = &'a Url>,
        access: &Access,
        timeout: Duration,
        http2_only: bool,
    ) -> Result<Self, StartError> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| StartError(error.to_string()))?;
        let tls = if urls.into_iter().any(Url::is_secure) {
            tls.with_native_roots().map_err(|error| {
                StartError(format!(
                    "cannot check https servers: {error}. Install the ca-certificates package, \
                     or set SSL_CERT_FILE"
                ))
            })?
        } else {
            tls.with_root_certificates(rustls::RootCertStore::empty())
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let https = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
        let connector = if http2_only {
            https.https_or_http().enable_http2().wrap_connector(tcp)
        } else {
            https.https_or_http().enable_http1().wrap_connector(tcp)
        };
        let inner = legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .http2_only(http2_only)
            // A timeout doesn't close an HTTP/2 connection, so a dead one must be found by pings.
            .http2_keep_alive_interval(KEEP_ALIVE)
            .build(connector);
        Ok(Self { inner, headers: access.headers.0.clone(), timeout })
    }

    /// Sends one request. `fixed` holds the protocol's headers, which the user's cannot replace.
    pub async fn send(
        &self,
        method: Method,
        url: &Url,
        fixed: &HeaderMap,
        body: Bytes,
    ) -> Result<Answer, ClientError> {
        let mut request = http::Request::new(Full::new(body));
        (*request.method_mut(), *request.uri_mut()) = (method, url.uri.clone());
        let headers = request.headers_mut();
        headers.extend(url.authorization.clone().map(|value| (AUTHORIZATION, value)));
        headers.extend(self.headers.clone());
        headers.extend(fixed.clone());
        headers.insert(USER_AGENT, HeaderValue::from_static(AGENT));

        let exchange = async {
            let response = self.inner.request(request).await.map_err(|e| ClientError::of(&e))?;
            let (mut head, body) = response.into_parts();
            let collected = super::body::collect(body, |_| Ok(())).await;
            let (body, trailers) = collected.map_err(|error| ClientError(error.to_string()))?;
            head.headers.extend(trailers);
            Ok(Answer { status: head.status, headers: head.headers, body })
        };
        let late = |_| ClientError(format!("no answer within {:?}", self.timeout));
        tokio::time::timeout(self.timeout, exchange).await.map_err(late)?
    }
}
