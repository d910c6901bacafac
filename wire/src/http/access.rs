//! How a client reaches its servers, and proves who it is.

use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::ConfigError;
use serde::Deserialize;

use super::Headers;

/// The `tls` table of a client.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientTls {}

/// The `auth` table of a client.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credentials {}

/// The `proxy` key of a client.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {}

/// The keys that every client takes, checked.
#[derive(Clone, Default)]
pub struct Access {
    pub(super) headers: Headers,
}

impl Access {
    /// Checks the keys `headers`, `tls`, `auth` and `proxy`. It touches no network.
    pub fn new(
        headers: Headers,
        _: ClientTls,
        _: Credentials,
        _: Proxy,
        _: &Context<'_>,
    ) -> Result<Self, ConfigError> {
        Ok(Self { headers })
    }
}
