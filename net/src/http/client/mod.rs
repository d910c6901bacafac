//! The HTTP client of every component that makes requests.
//!
//! The client is built on hyper and not on `reqwest`, which as of 0.13 lacks two things:
//! - It always takes the TLS server name from the URL, and its connector cannot be replaced. So
//!   `tls.server_name` could not change the name that is sent (SNI).
//! - A proxy's bearer token is fixed when its client is built, so a token that is rotated in its
//!   file would need a new client.
//!
//! The client follows no redirect, so credentials reach only the server that they were given for.

mod connect;
mod error;
mod proxy;
mod redact;
mod response;
mod settings;
mod tls;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use connect::Connector;
pub use error::ClientError;
use gpupipe_pipeline::component::StartError;
use http::header::{AUTHORIZATION, PROXY_AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method};
use http_body_util::Full;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;
pub use proxy::Proxy;
use redact::Redactor;
pub use response::{Allow, ClientResponse};
pub use settings::ClientSettings;
use tls::Certificates;
pub use tls::ClientTls;

use super::Url;

const AGENT: &str = concat!("gpupipe/", env!("CARGO_PKG_VERSION"));
const KEEP_ALIVE: Duration = Duration::from_secs(30);

type Pool = legacy::Client<HttpsConnector<Connector>, Full<Bytes>>;

/// Makes HTTP requests, and keeps connections open between them.
#[derive(Clone)]
pub struct Client {
    settings: ClientSettings,
    plain: Pool,
    /// The pool of TLS connections, with the certificates that it uses. It is built for the first
    /// `https` URL and rebuilt when a certificate changes, so no connection outlives its
    /// certificate.
    secure: Arc<Mutex<Option<(Certificates, Pool)>>>,
    timeout: Duration,
    http2_only: bool,
}

impl Client {
    /// Reads the certificate and secret files, and builds a client. gRPC needs `http2_only`.
    ///
    /// The client can request any URL. `urls` serves only for early checks: if one is `https`,
    /// missing root certificates are reported now.
    pub fn new<'a>(
        urls: impl IntoIterator<Item = &'a Url>,
        settings: &ClientSettings,
        timeout: Duration,
        http2_only: bool,
    ) -> Result<Self, StartError> {
        let settings::Parts { files, tls_settings, .. } = &*settings.0;
        files.start()?;
        let plain =
            pool(settings, &tls_settings.certificates(), false, http2_only).map_err(StartError)?;
        let secure = Arc::default();
        let client = Self { settings: settings.clone(), plain, secure, timeout, http2_only };
        match urls.into_iter().max_by_key(|url| url.is_secure()) {
            Some(url) if url.is_secure() => drop(client.secure_pool().map_err(StartError)?),
            Some(url) if tls_settings.expects_tls() => {
                tracing::warn!(
                    parent: files.span(),
                    "`tls` has no effect on {url}, which is not https"
                );
            }
            _ => {}
        }
        Ok(client)
    }

    /// The pool for `https` URLs, rebuilt first if a certificate has changed.
    fn secure_pool(&self) -> Result<Pool, String> {
        let mut secure = self.secure.lock();
        let certificates = self.settings.0.tls_settings.certificates();
        if let Some((built_with, pool)) = &*secure
            && *built_with == certificates
        {
            return Ok(pool.clone());
        }
        let new = pool(&self.settings, &certificates, true, self.http2_only)?;
        *secure = Some((certificates, new.clone()));
        Ok(new)
    }

    /// Sends a GET request. It fails as soon as `allow` refuses memory for the response.
    pub async fn get(
        &self,
        url: &Url,
        fixed: &HeaderMap,
        allow: &mut Allow<'_>,
    ) -> Result<ClientResponse, ClientError> {
        self.exchange(Method::GET, url, fixed, Bytes::new(), allow).await
    }

    /// Sends one request. `fixed` holds the protocol's headers, which configured headers cannot
    /// replace. Unless the method is GET, the response is truncated at a few MiB.
    pub async fn send(
        &self,
        method: Method,
        url: &Url,
        fixed: &HeaderMap,
        body: Bytes,
    ) -> Result<ClientResponse, ClientError> {
        self.exchange(method, url, fixed, body, &mut |_| true).await
    }

    /// Sends one request, and logs it and its result at the debug level.
    async fn exchange(
        &self,
        method: Method,
        url: &Url,
        fixed: &HeaderMap,
        body: Bytes,
        allow: &mut Allow<'_>,
    ) -> Result<ClientResponse, ClientError> {
        // The URL is safe to log, because `Url` displays neither its credentials nor its query.
        let span = self.settings.0.files.span();
        tracing::debug!(parent: span, %method, %url, bytes = body.len(), "HTTP request sent");
        let started = Instant::now();
        let result = self.round_trip(method, url, fixed, body, allow).await;
        let duration = started.elapsed();
        match &result {
            Ok(response) => tracing::debug!(
                parent: span,
                %url,
                status = response.status.as_u16(),
                bytes = response.body.len(),
                ?duration,
                "HTTP response received"
            ),
            Err(error) => {
                tracing::debug!(parent: span, %url, %error, ?duration, "HTTP request failed");
            }
        }
        result
    }

    async fn round_trip(
        &self,
        method: Method,
        url: &Url,
        fixed: &HeaderMap,
        body: Bytes,
        allow: &mut Allow<'_>,
    ) -> Result<ClientResponse, ClientError> {
        let secure =
            if url.is_secure() { Some(self.secure_pool().map_err(ClientError)?) } else { None };
        let proxy = self.settings.0.proxy_selector.select(&url.uri);
        let proxy_secret = proxy.and_then(|proxy| proxy.authorization);
        let mut configured = HeaderMap::new();
        if let Some(value) = &url.authorization {
            configured.insert(AUTHORIZATION, value.clone());
        }
        configured.extend(self.settings.0.headers.get());
        // Add the proxy's credentials only if the proxy itself reads and forwards the request.
        // Inside a CONNECT tunnel, the header would pass through to the server.
        if let Some(value) = &proxy_secret
            && connect::is_forwarded(&url.uri, self.http2_only)
        {
            configured.append(PROXY_AUTHORIZATION, value.clone());
        }

        let wants_page = method == Method::GET;
        let mut request = http::Request::new(Full::new(body));
        *request.method_mut() = method;
        *request.uri_mut() = url.uri.clone();
        let headers = request.headers_mut();
        headers.clone_from(&configured);
        headers.extend(fixed.clone());
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(AGENT));

        let exchange = async {
            let response = secure.as_ref().unwrap_or(&self.plain).request(request).await;
            let response = response.map_err(|error| ClientError::of(&error).with_tls_advice())?;
            ClientResponse::read(response, wants_page, allow).await
        };
        let late = |_| ClientError(format!("no answer within {:?}", self.timeout));
        let mut response = tokio::time::timeout(self.timeout, exchange).await.map_err(late)??;
        if let Some(message) = response.tls_mismatch() {
            return Err(ClientError(format!("{message} (check the URL's scheme, and `tls`)")));
        }
        let has_text = !response.body.is_empty() || response.headers.contains_key("grpc-message");
        if has_text && !(wants_page && response.status.is_success()) {
            let query = url.query().unwrap_or_default();
            Redactor::of(configured.values().chain(&proxy_secret), query)
                .redact_response(&mut response);
        }
        Ok(response)
    }
}

/// Builds a connection pool for `https` URLs if `is_secure`, and otherwise for `http` URLs.
fn pool(
    settings: &ClientSettings,
    certificates: &Certificates,
    is_secure: bool,
    http2_only: bool,
) -> Result<Pool, String> {
    let settings::Parts { tls_settings, proxy_selector, .. } = &*settings.0;
    let tls = tls_settings.config(certificates, is_secure)?;
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = &tls_settings.server_name {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name.clone()));
    }
    let tcp = Connector { proxy_selector: proxy_selector.clone(), http2_only };
    let connector = if http2_only {
        https.enable_http2().wrap_connector(tcp)
    } else {
        https.enable_http1().wrap_connector(tcp)
    };
    Ok(legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_only(http2_only)
        // A request's timeout does not close an HTTP/2 connection, so pings must find a dead one.
        .http2_keep_alive_interval(KEEP_ALIVE)
        .build(connector))
}
