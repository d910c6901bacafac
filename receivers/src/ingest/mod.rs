//! What the receivers that take points from outside share: reading a request, and accounting for
//! what was refused.

mod tenancy;

use std::net::SocketAddr;

use gpupipe_model::Batch;
use gpupipe_model::store::Store;
use gpupipe_net::http::{
    Allowance, BodyError, Headers, ListenerConfig, Purpose, Request, Response, Senders, ServerTls,
    Tenant, discard, header,
};
use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::engine::{Appender, QueueFull};
use gpupipe_pipeline::metrics::Counter;
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::{DecodeError, Rejections};
use http::header::{ALLOW, CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use tenancy::{Tenancy, TenantLabel};

/// A request from which nothing was taken.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    /// Adds the headers that its status calls for.
    pub(crate) fn complete(&self, mut response: Response) -> Response {
        let (name, value) = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => (RETRY_AFTER, "1"),
            StatusCode::METHOD_NOT_ALLOWED => (ALLOW, "POST"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

impl From<BodyError> for Refusal {
    fn from(error: BodyError) -> Self {
        Self::new(error.status(), error)
    }
}

impl From<DecodeError> for Refusal {
    fn from(error: DecodeError) -> Self {
        BodyError::from(error).into()
    }
}

/// 503, not 429: Prometheus drops a batch on 429 unless told otherwise.
impl From<QueueFull> for Refusal {
    fn from(error: QueueFull) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
    }
}

/// Refuses anything but a POST to `path`.
pub(crate) fn expect_post(head: &http::request::Parts, path: &str) -> Result<(), Refusal> {
    let status = if head.uri.path() != path {
        StatusCode::NOT_FOUND
    } else if head.method != Method::POST {
        StatusCode::METHOD_NOT_ALLOWED
    } else {
        return Ok(());
    };
    Err(Refusal::new(status, format_args!("send metrics with POST {path}")))
}

/// The content type in lower case, without its parameters.
pub(crate) fn media_type(headers: &HeaderMap) -> String {
    let essence = header(headers, CONTENT_TYPE).split(';').next().unwrap_or_default();
    essence.trim().to_ascii_lowercase()
}

/// The `Content-Encoding`, or `default` if there is none.
pub(crate) fn content_encoding(headers: &HeaderMap, default: Compression) -> Option<Compression> {
    match header(headers, CONTENT_ENCODING) {
        "" => Some(default),
        name => Compression::parse(name),
    }
}

/// The keys that say who may push to a receiver, checked.
pub(crate) struct Gate {
    pub entrance: ListenerConfig,
    tenant_label: Option<TenantLabel>,
}

impl Gate {
    pub(crate) fn new(
        tls: Option<ServerTls>,
        auth: Option<Senders>,
        headers: Headers,
        tenant_label: Option<String>,
        context: &Context<'_>,
    ) -> Result<Self, ConfigError> {
        let entrance = ListenerConfig::new(Purpose::Receiver, tls, auth, headers, context)?;
        match (entrance.has_tenants(), tenant_label) {
            (true, None) => {
                let fix = "add `tenant_label` to the receiver, the same as the budget's";
                Err(ConfigError::new("auth", "there is no label to put the tenant in", fix))
            }
            (false, Some(_)) => {
                let cause = "no credential has a `tenant`, so senders could write any";
                Err(ConfigError::new("tenant_label", cause, "add one under `auth`, or remove this"))
            }
            (_, key) => Ok(Self { entrance, tenant_label: key.map(TenantLabel::new).transpose()? }),
        }
    }
}

/// An inlet, with the bookkeeping for input that may be bad.
pub(crate) struct Ingest {
    pub appender: Appender,
    pub allowance: Allowance,
    entrance: Option<ListenerConfig>,
    /// Locked only under the engine's lock.
    tenancy: Option<Mutex<Tenancy>>,
    point_log: Throttle,
    request_log: Throttle,
}

impl Ingest {
    pub(crate) fn new(appender: Appender) -> Self {
        let (point_log, request_log) = Default::default();
        let allowance = Allowance::new(&appender);
        Self { appender, allowance, entrance: None, tenancy: None, point_log, request_log }
    }

    /// For a receiver that listens.
    pub(crate) fn behind(Gate { entrance, tenant_label }: Gate, appender: Appender) -> Self {
        let tenancy = tenant_label.map(|label| Mutex::new(Tenancy::new(label)));
        Self { entrance: Some(entrance), tenancy, ..Self::new(appender) }
    }

    /// Lets a request in, with its tenant noted for [`submit`](Self::submit). The body of one that
    /// is refused is neither kept nor decompressed.
    pub(crate) async fn admit(&self, mut request: Request) -> Result<Request, Refusal> {
        match self.entrance.as_ref().map_or(Ok(None), |entrance| entrance.admit(&request)) {
            Ok(None) => {}
            Ok(Some(tenant)) => drop(request.extensions_mut().insert(tenant.clone())),
            Err(denied) => {
                let peer = request.extensions().get::<SocketAddr>();
                let from = peer.map(|peer| format!(" (from {})", peer.ip())).unwrap_or_default();
                discard(request).await;
                return Err(Refusal::new(denied.status(), format_args!("{denied}{from}")));
            }
        }
        Ok(request)
    }

    /// Submits the points of the request that began with `head`. `intern` names their series.
    pub(crate) async fn submit(
        &self,
        head: &http::request::Parts,
        batch: Batch,
        intern: impl FnOnce(&mut Batch, &mut Store) -> Rejections,
    ) -> Result<Rejections, Refusal> {
        let bound = self.tenancy.as_ref().zip(head.extensions.get::<Tenant>());
        let fill = |batch: &mut Batch, store: &mut Store| {
            let rejections = intern(batch, store);
            if let Some((tenancy, tenant)) = bound {
                tenancy.lock().bind(tenant, batch, store);
            }
            rejections
        };
        Ok(self.appender.submit(batch, fill).await?)
    }

    /// Puts rejected points in the ledger, and now and then in the log.
    pub(crate) fn account(&self, rejections: &Rejections, source: impl std::fmt::Display) {
        rejections
            .counts()
            .iter()
            .for_each(|&(reason, points)| self.appender.reject(reason, points));
        if rejections.total() > 0 && self.point_log.allows() {
            let (name, total) = (self.appender.meter().name(), rejections.total());
            let first = rejections.example();
            tracing::warn!("receiver `{name}`: skipped {total} of the points in {source}: {first}");
        }
    }

    /// Counts a refused request, and now and then logs it.
    pub(crate) fn refused(&self, refusal: &Refusal) {
        self.refusals(refusal.status).add(1);
        if self.request_log.allows() {
            let (name, Refusal { status, message }) = (self.appender.meter().name(), refusal);
            tracing::warn!("receiver `{name}`: refused a request with {status}: {message}");
        }
    }

    fn refusals(&self, status: StatusCode) -> Counter {
        self.appender.meter().counter(
            "gpupipe_requests_refused_total",
            "Requests from which nothing was taken, by HTTP status.",
            &[("status", status.as_str())],
        )
    }
}
