//! The keys that every listener takes, and what they ask of a request.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;
use http::StatusCode;
use http::header::{
    AUTHORIZATION, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING,
    WWW_AUTHENTICATE,
};
use http_body_util::BodyExt;

use super::auth::Authenticator;
use super::tls::HandshakeConfig;
use super::{Denied, Request, Response, Senders, ServerTls, Tenant, text_reply};
use crate::http::files::{KeyPath, Reloadable, Watcher};
use crate::http::headers::ReloadableHeaders;
use crate::http::{Headers, header};

/// How much of a refused request is read, and for how long.
const DISCARDED_BYTES: usize = 8 << 20;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

/// What a listener is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// It takes data, so credentials may be bound to tenants.
    Receiver,
    /// It serves pages, and probes that must work without a credential.
    Pages,
    /// The same, under the keys `admin_tls` and `admin_auth`.
    Admin,
}

/// In the extensions of a request whose client showed a trusted certificate.
#[derive(Clone, Copy)]
pub(super) struct VerifiedCertificate;

/// A listener's `tls`, `auth` and `headers`, checked.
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
    /// Checks the keys. It touches no network.
    pub fn new(
        purpose: Purpose,
        tls: Option<ServerTls>,
        auth: Option<Senders>,
        headers: Headers,
        context: &Context<'_>,
    ) -> Result<Self, ConfigError> {
        let keys =
            if purpose == Purpose::Admin { ["admin_tls", "admin_auth"] } else { ["tls", "auth"] };
        let ([tls_key, auth_key], files) = (keys.map(KeyPath::of), Watcher::new(context));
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

    /// Whether it asks for a token or a password.
    pub fn asks_for_secret(&self) -> bool {
        !self.0.authenticator.is_empty()
    }

    /// Whether any credential is bound to a tenant.
    pub fn has_tenants(&self) -> bool {
        self.0.authenticator.has_tenants()
    }

    /// Judges a request by its headers alone. Gives its tenant, if its credential has one.
    pub fn admit<B>(&self, request: &http::Request<B>) -> Result<Option<&Tenant>, Denied> {
        if self.0.is_mutual && request.extensions().get::<VerifiedCertificate>().is_none() {
            return Err(Denied::Uncertified);
        }
        self.0.authenticator.admit(header(request.headers(), AUTHORIZATION))
    }

    /// Counts a refused request for a page, now and then logs it, and answers it.
    pub fn refuse(&self, request: &Request, status: StatusCode, cause: impl Display) -> Response {
        let Parts { meter, log, .. } = &*self.0;
        let help = "Requests from which nothing was taken, by HTTP status.";
        meter
            .counter("gpupipe_requests_refused_total", help, &[("status", status.as_str())])
            .add(1);
        if let Some(peer) = request.extensions().get::<SocketAddr>().filter(|_| log.allows()) {
            tracing::warn!("`{}`: refused a request from {}: {cause}", meter.name(), peer.ip());
        }
        text_reply(status, cause)
    }

    /// Adds the user's headers, which replace none of the protocol's.
    pub(super) fn complete(&self, response: &mut Response) {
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

/// Reads a refused request's body for a moment, keeping none of it. To answer over an unread body
/// resets the connection, and the sender would never learn why.
pub async fn discard(request: Request) {
    // This sender waits to be asked for it.
    if request.headers().contains_key(EXPECT) {
        return;
    }
    let mut body = http_body_util::Limited::new(request.into_body(), DISCARDED_BYTES);
    let read = async { while let Some(Ok(_)) = body.frame().await {} };
    tokio::time::timeout(DISCARD_TIMEOUT, read).await.ok();
}
