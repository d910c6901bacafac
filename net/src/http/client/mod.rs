//! The client of every component that makes requests.

mod access;
mod answer;
mod connect;
mod proxy;
mod redact;
mod tls;

use std::sync::Arc;
use std::time::Duration;

pub use access::Access;
pub use answer::Answer;
use bytes::Bytes;
use connect::Connector;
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
use tls::Certificates;
pub use tls::ClientTls;

use super::Url;

const AGENT: &str = concat!("gpupipe/", env!("CARGO_PKG_VERSION"));
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// No complete answer came. The text has every cause, outermost first.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ClientError(String);

impl ClientError {
    fn of(error: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        Self(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }

    /// Adds the setting to change, for the failures of TLS that have one.
    fn with_tls_advice(Self(text): Self) -> Self {
        let advice = [
            ("UnknownIssuer", "give the authority that signed it as `tls.ca_file`"),
            ("not valid for name", "use that name in the URL, or as `tls.server_name`"),
            ("CertificateRequired", "the server wants `tls.cert_file` and `tls.key_file`"),
            ("InvalidContentType", "the server does not speak TLS"),
        ];
        match advice.iter().find(|(sign, _)| text.contains(sign)) {
            Some((_, advice)) => Self(format!("{text} ({advice})")),
            None => Self(text),
        }
    }
}

/// Says whether so many more bytes may be kept in memory.
pub type Allow<'a> = dyn FnMut(usize) -> bool + Send + 'a;

type Pool = legacy::Client<HttpsConnector<Connector>, Full<Bytes>>;

/// Makes requests, and keeps connections open between them.
#[derive(Clone)]
pub struct Client {
    access: Access,
    plain: Pool,
    /// Made for the first `https` URL, and anew when a certificate changes, so that no connection
    /// outlasts what it was made with.
    secure: Arc<Mutex<Option<(Certificates, Pool)>>>,
    timeout: Duration,
    http2_only: bool,
}

impl Client {
    /// A client that has read its files. It can be sent to any URL; if one of `urls` is `https`,
    /// a lack of root certificates is found now. gRPC needs `http2_only`.
    pub fn new<'a>(
        urls: impl IntoIterator<Item = &'a Url>,
        access: &Access,
        timeout: Duration,
        http2_only: bool,
    ) -> Result<Self, StartError> {
        let access::Parts { files, tls_settings, .. } = &*access.0;
        files.start()?;
        let plain =
            pool(access, &tls_settings.certificates(), false, http2_only).map_err(StartError)?;
        let secure = Arc::default();
        let client = Self { access: access.clone(), plain, secure, timeout, http2_only };
        match urls.into_iter().max_by_key(|url| url.is_secure()) {
            Some(url) if url.is_secure() => drop(client.secure_pool().map_err(StartError)?),
            Some(url) if tls_settings.expects_tls() => {
                tracing::warn!(
                    "`{}`: `tls` has no effect on {url}, which is not https",
                    files.name()
                );
            }
            _ => {}
        }
        Ok(client)
    }

    fn secure_pool(&self) -> Result<Pool, String> {
        let (mut secure, certificates) =
            (self.secure.lock(), self.access.0.tls_settings.certificates());
        if let Some((_, known)) = secure.as_ref().filter(|(known, _)| *known == certificates) {
            return Ok(known.clone());
        }
        let new = pool(&self.access, &certificates, true, self.http2_only)?;
        *secure = Some((certificates, new.clone()));
        Ok(new)
    }

    /// Gets a page, for as long as `allow` lets it.
    pub async fn get(
        &self,
        url: &Url,
        fixed: &HeaderMap,
        allow: &mut Allow<'_>,
    ) -> Result<Answer, ClientError> {
        self.exchange(Method::GET, url, fixed, Bytes::new(), allow).await
    }

    /// Sends one request. `fixed` holds the protocol's headers, which the user's cannot replace.
    /// Only a GET may bring a whole page; other answers are cut at a few MiB.
    pub async fn send(
        &self,
        method: Method,
        url: &Url,
        fixed: &HeaderMap,
        body: Bytes,
    ) -> Result<Answer, ClientError> {
        self.exchange(method, url, fixed, body, &mut |_| true).await
    }

    async fn exchange(
        &self,
        method: Method,
        url: &Url,
        fixed: &HeaderMap,
        body: Bytes,
        allow: &mut Allow<'_>,
    ) -> Result<Answer, ClientError> {
        let secure =
            url.is_secure().then(|| self.secure_pool()).transpose().map_err(ClientError)?;
        let proxy_secret =
            self.access.0.proxy_selector.to(&url.uri).and_then(|hop| hop.authorization);
        let mut own = HeaderMap::from_iter(url.authorization.clone().map(|v| (AUTHORIZATION, v)));
        own.extend(self.access.0.headers.get());
        // Inside a tunnel it would reach the server.
        if connect::is_forwarded(&url.uri, self.http2_only) {
            own.extend(proxy_secret.clone().map(|value| (PROXY_AUTHORIZATION, value)));
        }

        let wants_page = method == Method::GET;
        let mut request = http::Request::new(Full::new(body));
        (*request.method_mut(), *request.uri_mut()) = (method, url.uri.clone());
        let headers = request.headers_mut();
        headers.clone_from(&own);
        headers.extend(fixed.clone());
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(AGENT));

        let exchange = async {
            let response = secure.as_ref().unwrap_or(&self.plain).request(request).await;
            Answer::read(
                response.map_err(|e| ClientError::with_tls_advice(ClientError::of(&e)))?,
                wants_page,
                allow,
            )
            .await
        };
        let late = |_| ClientError(format!("no answer within {:?}", self.timeout));
        let mut answer = tokio::time::timeout(self.timeout, exchange).await.map_err(late)??;
        if let Some(complaint) = answer.tls_mismatch() {
            return Err(ClientError(format!("{complaint} (check the URL's scheme, and `tls`)")));
        }
        let has_words = !answer.body.is_empty() || answer.headers.contains_key("grpc-message");
        if has_words && !(wants_page && answer.status.is_success()) {
            let query = url.query().unwrap_or_default();
            Redactor::of(own.values().chain(&proxy_secret), query).redact_response(&mut answer);
        }
        Ok(answer)
    }
}

fn pool(
    access: &Access,
    now: &Certificates,
    is_secure: bool,
    http2_only: bool,
) -> Result<Pool, String> {
    let access::Parts { tls_settings, proxy_selector, .. } = &*access.0;
    let tls = tls_settings.config(now, is_secure)?;
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = &tls_settings.server_name {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name.clone()));
    }
    let below = Connector { proxy_selector: proxy_selector.clone(), http2_only };
    let connector = if http2_only {
        https.enable_http2().wrap_connector(below)
    } else {
        https.enable_http1().wrap_connector(below)
    };
    Ok(legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_only(http2_only)
        // A timeout doesn't close an HTTP/2 connection, so a dead one must be found by pings.
        .http2_keep_alive_interval(KEEP_ALIVE)
        .build(connector))
}
