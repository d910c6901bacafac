//! How a client reaches its servers, and proves who it is.

use std::path::Path;
use std::sync::Arc;

use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::{Registry, Role};
use http::header::{AUTHORIZATION, CONTENT_LENGTH};

use super::proxy::{Proxy, ProxySelector};
use super::tls::{ClientTls, TlsSettings};
use crate::http::files::{KeyPath, Watcher};
use crate::http::headers::ReloadableHeaders;
use crate::http::{Credentials, Headers};

/// The keys that every client takes, checked.
#[derive(Clone)]
pub struct Access(pub(super) Arc<Parts>);

pub(super) struct Parts {
    pub files: Watcher,
    /// With the one that `auth` gives.
    pub headers: ReloadableHeaders,
    pub tls_settings: TlsSettings,
    pub proxy_selector: Arc<ProxySelector>,
}

impl Access {
    /// Checks the keys `headers`, `tls`, `auth` and `proxy`. It touches no network.
    pub fn new(
        headers: Headers,
        tls: ClientTls,
        auth: Credentials,
        proxy: Proxy,
        context: &Context<'_>,
    ) -> Result<Self, ConfigError> {
        let files = Watcher::new(context);
        let authorization = auth.into_header(&KeyPath::of("auth"), &files)?;
        if authorization.is_some() && headers.contains(&AUTHORIZATION) {
            let cause = "`headers` has an Authorization header too";
            return Err(ConfigError::new("auth", cause, "remove one of the two"));
        }
        if headers.contains(&CONTENT_LENGTH) {
            let cause = "Content-Length would cut the requests short";
            return Err(ConfigError::new("headers", cause, "remove it"));
        }
        let mut headers = headers.watch(&files)?;
        headers.0.extend(authorization.map(|value| (AUTHORIZATION, value)));
        let (tls_settings, proxy_selector) =
            (TlsSettings::new(tls, &files)?, ProxySelector::new(proxy, &files)?.into());
        Ok(Self(Arc::new(Parts { files, headers, tls_settings, proxy_selector })))
    }
}

impl Default for Access {
    fn default() -> Self {
        let meter = Registry::default().meter(Role::Exporter, "");
        let files = Watcher::new(&Context::new(meter, Path::new("")));
        let (headers, tls_settings, proxy_selector) = Default::default();
        Self(Arc::new(Parts { files, headers, tls_settings, proxy_selector }))
    }
}
