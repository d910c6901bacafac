//! The config keys that every HTTP client has: `headers`, `tls`, `auth` and `proxy`.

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

/// Declares a config struct with the HTTP client keys `headers`, `tls`, `auth` and `proxy` after
/// its own fields, and a method `client_settings(&self, context)` that validates them into a
/// [`ClientSettings`].
///
/// `#[serde(flatten)]` cannot do this: it disables `deny_unknown_fields`, and loses the line
/// numbers of errors.
///
/// ```ignore
/// gpupipe_net::with_client_keys! {
///     #[derive(Deserialize, JsonSchema)]
///     #[serde(deny_unknown_fields)]
///     pub struct Config {
///         url: Url,
///     }
/// }
/// ```
#[macro_export]
macro_rules! with_client_keys {
    ($(#[$attribute:meta])* $visibility:vis struct $name:ident { $($fields:tt)* }) => {
        $(#[$attribute])*
        $visibility struct $name {
            $($fields)*
            /// HTTP headers to send with every request.
            #[serde(default)]
            headers: $crate::http::Headers,
            /// The certificate authorities to trust, and the client certificate to present.
            #[serde(default)]
            tls: $crate::http::ClientTls,
            /// The bearer token, or the user and password, to send with every request.
            #[serde(default)]
            auth: $crate::http::Credentials,
            /// The proxy to go through: an `http://` URL, or `"environment"` to use `HTTP_PROXY`,
            /// `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`, which are otherwise ignored.
            #[serde(default)]
            proxy: $crate::http::Proxy,
        }

        impl $name {
            /// Validates the keys `headers`, `tls`, `auth` and `proxy`.
            fn client_settings(
                &self,
                context: &::gpupipe_pipeline::component::Context<'_>,
            ) -> Result<$crate::http::ClientSettings, ::gpupipe_pipeline::config::ConfigError> {
                $crate::http::ClientSettings::new(
                    self.headers.clone(),
                    self.tls.clone(),
                    self.auth.clone(),
                    self.proxy.clone(),
                    context,
                )
            }
        }
    };
}

/// A client's validated `headers`, `tls`, `auth` and `proxy`, kept up to date with their files.
#[derive(Clone)]
pub struct ClientSettings(pub(super) Arc<Parts>);

pub(super) struct Parts {
    pub files: Watcher,
    /// The configured headers, including the `Authorization` header that `auth` gives.
    pub headers: ReloadableHeaders,
    pub tls_settings: TlsSettings,
    pub proxy_selector: Arc<ProxySelector>,
}

impl ClientSettings {
    /// Validates the keys `headers`, `tls`, `auth` and `proxy`, without using the network.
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
        if let Some(value) = authorization {
            headers.0.push((AUTHORIZATION, value));
        }
        let tls_settings = TlsSettings::new(tls, &files)?;
        let proxy_selector = Arc::new(ProxySelector::new(proxy, &files)?);
        Ok(Self(Arc::new(Parts { files, headers, tls_settings, proxy_selector })))
    }
}

impl Default for ClientSettings {
    fn default() -> Self {
        let meter = Registry::default().meter(Role::Exporter, "");
        let files = Watcher::new(&Context::new(meter, Path::new("")));
        Self(Arc::new(Parts {
            files,
            headers: ReloadableHeaders::default(),
            tls_settings: TlsSettings::default(),
            proxy_selector: Arc::default(),
        }))
    }
}
