//! The config keys that every listener has (`tls`, `auth` and `headers`), applied to requests.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;
use http::StatusCode;
use http::header::{
    AUTHORIZATION, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING,
    WWW_AUTHENTICATE,
};

use super::auth::{AuthError, Authenticator, ListenerAuth, Tenant};
use super::tls::{HandshakeConfig, ServerTls};
use crate::http::files::{KeyPath, Reloadable, Watcher};
use crate::http::headers::{Headers, ReloadableHeaders};
use crate::http::message::{Request, Response, header, text_reply};

/// What a listener is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The listener receives data, so its credentials may be bound to tenants.
    Receiver,
    /// The listener serves pages, and health probes that must work without a credential.
    Pages,
    /// The listener is the admin server. It serves pages and health probes, and is configured by
    /// the keys `admin_tls` and `admin_auth`.
    Admin,
}

/// A request extension that says that the client presented a trusted certificate.
#[derive(Clone, Copy)]
pub(super) struct VerifiedCertificate;

/// A listener's validated `tls`, `auth` and `headers`, kept up to date with their files.
#[derive(Clone)]
pub struct ListenerConfig(pub(super) Arc<Parts>);

pub(super) struct Parts {
    pub files: Watcher,
    pub meter: Meter,
    pub tls: Option<Reloadable<HandshakeConfig>>,
    is_mutual: bool,
    authenticator: Authenticator,
    headers: ReloadableHeaders,
    log: Throttle,
}

impl ListenerConfig {
    /// Validates a listener's keys, without using the network.
    pub fn new(
        purpose: Purpose,
        tls: Option<ServerTls>,
        auth: Option<ListenerAuth>,
        headers: Headers,
        context: &Context<'_>,
    ) -> Result<Self, ConfigError> {
        let (tls_key, auth_key) = match purpose {
            Purpose::Admin => (KeyPath::of("admin_tls"), KeyPath::of("admin_auth")),
            Purpose::Receiver | Purpose::Pages => (KeyPath::of("tls"), KeyPath::of("auth")),
        };
        let files = Watcher::new(context);
        let framing = [CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING];
        if let Some(name) = framing.iter().find(|name| headers.contains(name)) {
            let cause = format!("{name} would break the responses");
            return Err(ConfigError::new("headers", cause, "remove it"));
        }
        let is_receiver = purpose == Purpose::Receiver;
        let is_mutual = tls.as_ref().is_some_and(ServerTls::is_mutual);
        let tls = tls.map(|tls| tls.watch(&tls_key, &files, !is_receiver)).transpose()?;
        let authenticator =
            auth.map(|auth| Authenticator::new(auth, &auth_key, &files, is_receiver));
        Ok(Self(Arc::new(Parts {
            meter: context.meter.clone(),
            tls,
            is_mutual,
            authenticator: authenticator.transpose()?.unwrap_or_default(),
            headers: headers.watch(&files)?,
            files,
            log: Throttle::default(),
        })))
    }

    /// Whether the listener requires a token or a password.
    pub fn asks_for_secret(&self) -> bool {
        !self.0.authenticator.is_empty()
    }

    /// Whether any credential is bound to a tenant.
    pub fn has_tenants(&self) -> bool {
        self.0.authenticator.has_tenants()
    }

    /// Authenticates a request, without reading its body. Returns the tenant that the request's
    /// credential is bound to, if any.
    pub fn admit<B>(&self, request: &http::Request<B>) -> Result<Option<&Tenant>, AuthError> {
        let has_certificate = request.extensions().get::<VerifiedCertificate>().is_some();
        let result = if self.0.is_mutual && !has_certificate {
            Err(AuthError::Uncertified)
        } else {
            self.0.authenticator.admit(header(request.headers(), AUTHORIZATION))
        };
        let span = self.0.meter.span();
        let peer = request.extensions().get::<SocketAddr>().map(tracing::field::display);
        match result {
            Ok(entry) => {
                let tenant = entry.and_then(|entry| entry.tenant.as_ref());
                // A user name may itself be a secret, so the log gives the entry's place in `auth`.
                tracing::debug!(
                    parent: span,
                    peer,
                    auth_entry = entry.map(|entry| entry.index),
                    tenant = tenant.map(|tenant| &*tenant.name),
                    client_certificate = has_certificate,
                    "request admitted"
                );
                Ok(tenant)
            }
            Err(denied) => {
                tracing::debug!(parent: span, peer, reason = %denied, "request denied");
                Err(denied)
            }
        }
    }

    /// Builds the response to a refused request for a page. Every refusal is counted, and at most
    /// one a minute is logged.
    pub fn refuse(&self, request: &Request, status: StatusCode, cause: impl Display) -> Response {
        let Parts { meter, log, .. } = &*self.0;
        let help = "Requests from which nothing was taken, by HTTP status.";
        meter
            .counter("gpupipe_requests_refused_total", help, &[("status", status.as_str())])
            .add(1);
        if let Some(peer) = request.extensions().get::<SocketAddr>()
            && log.allows()
        {
            tracing::warn!(parent: meter.span(), "refused a request from {}: {cause}", peer.ip());
        }
        text_reply(status, cause)
    }

    /// Adds the configured headers to a response, and `WWW-Authenticate` to a 401. A header that
    /// the protocol has set is not replaced.
    pub(super) fn add_response_headers(&self, response: &mut Response) {
        if response.status() == StatusCode::UNAUTHORIZED {
            for challenge in &self.0.authenticator.challenges {
                response.headers_mut().append(WWW_AUTHENTICATE, challenge.clone());
            }
        }
        for (name, value) in &self.0.headers.get() {
            response.headers_mut().entry(name).or_insert_with(|| value.clone());
        }
    }
}
