//! What the receivers of outside data share: authenticating a request, submitting its points, and
//! counting and logging what is refused.

mod refusal;
mod tenancy;

use std::fmt::Display;
use std::net::SocketAddr;

use gpupipe_model::Batch;
use gpupipe_model::store::Store;
use gpupipe_net::http::{
    BodyBudget, Headers, ListenerAuth, ListenerConfig, Purpose, Request, ServerTls, Tenant,
    discard, header,
};
use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_wire::Rejections;
use gpupipe_wire::compress::Compression;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
pub(crate) use refusal::Refusal;
use tenancy::{TenantBinder, TenantLabel};
use tracing::Span;

/// Refuses any request that is not a POST to `path`.
pub(crate) fn expect_post(head: &Parts, path: &str) -> Result<(), Refusal> {
    let status = if head.uri.path() != path {
        StatusCode::NOT_FOUND
    } else if head.method != Method::POST {
        StatusCode::METHOD_NOT_ALLOWED
    } else {
        return Ok(());
    };
    Err(Refusal::new(status, format_args!("send metrics with POST {path}")))
}

/// Returns the `Content-Type` in lower case, without its parameters.
pub(crate) fn media_type(headers: &HeaderMap) -> String {
    let essence = header(headers, CONTENT_TYPE).split(';').next().unwrap_or_default();
    essence.trim().to_ascii_lowercase()
}

/// Returns the compression that `Content-Encoding` names, or `default` if the header is absent.
/// Returns `None` for an unknown encoding.
pub(crate) fn content_encoding(headers: &HeaderMap, default: Compression) -> Option<Compression> {
    match header(headers, CONTENT_ENCODING) {
        "" => Some(default),
        name => Compression::parse(name),
    }
}

/// The validated config keys that say who may push to a receiver, and as which tenant.
pub(crate) struct PushConfig {
    pub listener: ListenerConfig,
    tenant_label: Option<TenantLabel>,
}

impl PushConfig {
    /// Validates the keys. `tenant_label` must be set exactly when some credential has a tenant.
    pub(crate) fn new(
        tls: Option<ServerTls>,
        auth: Option<ListenerAuth>,
        headers: Headers,
        tenant_label: Option<String>,
        context: &Context<'_>,
    ) -> Result<Self, ConfigError> {
        let listener = ListenerConfig::new(Purpose::Receiver, tls, auth, headers, context)?;
        if listener.has_tenants() && tenant_label.is_none() {
            let fix = "add `tenant_label` to the receiver, the same as the budget's";
            return Err(ConfigError::new("auth", "there is no label to put the tenant in", fix));
        }
        if !listener.has_tenants() && tenant_label.is_some() {
            let cause = "no credential has a `tenant`, so senders could write any";
            let fix = "add one under `auth`, or remove this";
            return Err(ConfigError::new("tenant_label", cause, fix));
        }
        let tenant_label = tenant_label.map(TenantLabel::new).transpose()?;
        Ok(Self { listener, tenant_label })
    }
}

/// A receiver's [`Appender`], with the checks, counters and logs that untrusted input needs.
pub(crate) struct Ingest {
    pub appender: Appender,
    /// Bounds the memory that request bodies take.
    pub body_budget: BodyBudget,
    /// Authenticates requests. `None` for a receiver that fetches its input.
    listener: Option<ListenerConfig>,
    /// Sets the tenant label on series. This mutex is only ever taken under the engine's lock.
    tenant_binder: Option<Mutex<TenantBinder>>,
    rejection_log: Throttle,
    refusal_log: Throttle,
}

impl Ingest {
    /// Creates the ingest path of a receiver that fetches its input, and so authenticates nobody.
    pub(crate) fn new(appender: Appender) -> Self {
        Self {
            body_budget: BodyBudget::new(&appender),
            appender,
            listener: None,
            tenant_binder: None,
            rejection_log: Throttle::default(),
            refusal_log: Throttle::default(),
        }
    }

    /// Creates the ingest path of a receiver that senders push to.
    pub(crate) fn for_listener(config: PushConfig, appender: Appender) -> Self {
        Self {
            listener: Some(config.listener),
            tenant_binder: config.tenant_label.map(|label| Mutex::new(TenantBinder::new(label))),
            ..Self::new(appender)
        }
    }

    /// Returns the span that names the receiver in the log.
    pub(crate) fn span(&self) -> &Span {
        self.appender.meter().span()
    }

    /// Authenticates a request, and attaches its tenant for [`submit`](Self::submit) to read. The
    /// body of a refused request is neither kept nor decompressed.
    pub(crate) async fn authenticate(&self, mut request: Request) -> Result<Request, Refusal> {
        let Some(listener) = &self.listener else { return Ok(request) };
        match listener.admit(&request) {
            Ok(None) => Ok(request),
            Ok(Some(tenant)) => {
                request.extensions_mut().insert(tenant.clone());
                Ok(request)
            }
            Err(denied) => {
                let peer = request.extensions().get::<SocketAddr>();
                let from = peer.map(|peer| format!(" (from {})", peer.ip())).unwrap_or_default();
                discard(request).await;
                Err(Refusal::new(denied.status(), format_args!("{denied}{from}")))
            }
        }
    }

    /// Hands a decoded request's points to the pipelines, under the request's tenant if it has one.
    ///
    /// `intern` looks up or creates the points' series, and returns the points that it rejected.
    /// `protocol` and `bytes`, the size of the decompressed protobuf, are for the debug log.
    pub(crate) async fn submit(
        &self,
        head: &Parts,
        protocol: &'static str,
        bytes: usize,
        batch: Batch,
        intern: impl FnOnce(&mut Batch, &mut Store) -> Rejections,
    ) -> Result<Rejections, Refusal> {
        let tenant = head.extensions.get::<Tenant>();
        tracing::debug!(
            parent: self.span(),
            protocol,
            peer = head.extensions.get::<SocketAddr>().map(tracing::field::display),
            tenant = tenant.map(|tenant| &*tenant.name),
            bytes,
            points = batch.len(),
            "decoded a request"
        );
        let mut points = 0;
        let fill = |batch: &mut Batch, store: &mut Store| {
            let rejections = intern(batch, store);
            if let (Some(binder), Some(tenant)) = (&self.tenant_binder, tenant) {
                binder.lock().bind(tenant, batch, store);
            }
            points = batch.len();
            rejections
        };
        let rejections = self.appender.submit(batch, fill).await?;
        tracing::debug!(
            parent: self.span(),
            points,
            rejected = rejections.total(),
            reasons = ?rejections.counts(),
            "submitted a request"
        );
        Ok(rejections)
    }

    /// Counts rejected points by reason, and logs an example at a limited rate. `source` says where
    /// the points came from.
    pub(crate) fn record_rejections(&self, rejections: &Rejections, source: impl Display) {
        for &(reason, points) in rejections.counts() {
            self.appender.reject(reason, points);
        }
        let total = rejections.total();
        if total > 0 && self.rejection_log.allows() {
            let first = rejections.example();
            tracing::warn!(
                parent: self.span(),
                "skipped {total} of the points in {source}: {first}"
            );
        }
    }

    /// Counts a refused request by its status, and warns of it at a limited rate.
    pub(crate) fn record_refusal(&self, refusal: &Refusal) {
        let Refusal { status, message } = refusal;
        let refused = self.appender.meter().counter(
            "gpupipe_requests_refused_total",
            "Requests from which nothing was taken, by HTTP status.",
            &[("status", status.as_str())],
        );
        refused.add(1);
        tracing::debug!(
            parent: self.span(),
            status = status.as_u16(),
            reason = %message,
            "refused a request"
        );
        if self.refusal_log.allows() {
            tracing::warn!(parent: self.span(), "refused a request with {status}: {message}");
        }
    }
}
