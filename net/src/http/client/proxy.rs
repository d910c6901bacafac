//! The `proxy` key of a client, and the choice of a proxy for each server.

use std::fmt;

use gpupipe_pipeline::config::ConfigError;
use http::{HeaderValue, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, de};

use crate::http::files::{KeyPath, Reloadable, Watcher};
use crate::http::{Credentials, Url};

/// The `proxy` key of a client: a URL or `"environment"`, alone or as the `url` of a table that
/// has `auth` too.
#[derive(Clone, Default)]
pub struct Proxy(Table);

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "proxy")]
struct Table {
    /// The proxy's `http://` URL.
    url: String,
    /// The credentials that the proxy asks for.
    #[serde(default)]
    auth: Credentials,
}

gpupipe_model::schema!(Proxy, |of| {
    "anyOf": [{ "type": "string" }, of.subschema_for::<Table>()]
});

impl<'de> Deserialize<'de> for Proxy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> de::Visitor<'de> for Either {
            type Value = Table;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a URL in quotes, \"environment\", or a table with `url` and `auth`")
            }

            fn visit_str<E: de::Error>(self, url: &str) -> Result<Table, E> {
                Ok(Table { url: url.into(), ..Table::default() })
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Table, A::Error> {
                Table::deserialize(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(Either).map(Self)
    }
}

#[derive(Default)]
enum Choice {
    #[default]
    Direct,
    Fixed(Url),
    Environment(Box<Matcher>),
}

/// Chooses the proxy for each server, by a validated `proxy` key.
#[derive(Default)]
pub(super) struct ProxySelector {
    choice: Choice,
    authorization: Option<Reloadable<HeaderValue>>,
}

/// The proxy for one server.
pub(super) struct SelectedProxy {
    /// The proxy's URL, without credentials.
    pub uri: Uri,
    pub authorization: Option<HeaderValue>,
}

impl ProxySelector {
    pub(super) fn new(Proxy(table): Proxy, files: &Watcher) -> Result<Self, ConfigError> {
        let key_path = KeyPath::of("proxy");
        let choice = match table.url.trim() {
            "" => return Ok(Self::default()),
            "environment" => Choice::Environment(Matcher::from_env().into()),
            url => match url.parse::<Url>() {
                Ok(url) if !url.is_secure() => Choice::Fixed(url),
                _ => {
                    let fix = "write a URL such as \"http://proxy:3128\", or \"environment\"";
                    return Err(key_path.key("url").error("this is not an http:// URL", fix));
                }
            },
        };
        Ok(Self { choice, authorization: table.auth.into_header(&key_path.key("auth"), files)? })
    }

    /// The proxy for `server`, or `None` to connect directly. `auth` wins over credentials in the
    /// proxy's URL.
    pub(super) fn select(&self, server: &Uri) -> Option<SelectedProxy> {
        let (uri, in_url) = match &self.choice {
            Choice::Direct => return None,
            Choice::Fixed(url) => (url.uri.clone(), url.authorization.clone()),
            Choice::Environment(matcher) => {
                let found = matcher.intercept(server)?;
                (found.uri().clone(), found.basic_auth().cloned())
            }
        };
        let configured = self.authorization.as_ref().and_then(Reloadable::get);
        Some(SelectedProxy { uri, authorization: configured.as_deref().cloned().or(in_url) })
    }
}
