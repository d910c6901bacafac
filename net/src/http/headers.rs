//! The `headers` table, which clients add to requests and listeners to responses.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use gpupipe_pipeline::config::ConfigError;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, de};

use super::files::{KeyPath, Reloadable, Watcher};

/// The `headers` table of a config. A value is text, or `{ file = "…" }`.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, Value>")]
pub struct Headers(Vec<(HeaderName, Value)>);

gpupipe_model::schema!(Headers, |_| {
    "type": "object",
    "additionalProperties": {
        "type": ["string", "object"],
        "title": "text or `{ file = \"…\" }`",
        "properties": { "file": { "type": "string" } },
        "required": ["file"],
        "additionalProperties": false,
    },
});

#[derive(Clone)]
enum Value {
    Text(HeaderValue),
    File(PathBuf),
}

fn parse(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text.trim()).ok()?;
    value.set_sensitive(true);
    Some(value)
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Table {
            file: PathBuf,
        }

        struct Either;

        impl<'de> de::Visitor<'de> for Either {
            type Value = Value;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("text in quotes, or { file = \"…\" }")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
                let wrong = || E::custom("the header's value is not valid; use plain ASCII");
                parse(text).map(Value::Text).ok_or_else(wrong)
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Value, A::Error> {
                Ok(Value::File(Table::deserialize(MapAccessDeserializer::new(map))?.file))
            }
        }

        deserializer.deserialize_any(Either)
    }
}

impl TryFrom<BTreeMap<String, Value>> for Headers {
    type Error = &'static str;

    fn try_from(table: BTreeMap<String, Value>) -> Result<Self, Self::Error> {
        // The error does not quote the name, which may be a whole header line, secret and all.
        let wrong = "a header's name is not valid; use letters, digits and hyphens";
        let header = |(name, value)| Ok((HeaderName::try_from(name).map_err(|_| wrong)?, value));
        table.into_iter().map(header).collect::<Result<_, _>>().map(Self)
    }
}

impl Headers {
    pub(super) fn contains(&self, name: &HeaderName) -> bool {
        self.0.iter().any(|(configured, _)| configured == name)
    }

    /// Reads the values that come from files, and registers those files for reloading.
    pub(super) fn watch(self, files: &Watcher) -> Result<ReloadableHeaders, ConfigError> {
        let mut headers = Vec::new();
        for (name, value) in self.0 {
            let value = match value {
                Value::Text(value) => Reloadable::fixed(value),
                Value::File(path) => {
                    let Some(file) = files.file(KeyPath::of("headers"), &path) else { continue };
                    files.watch([file], |[file]| {
                        parse(file.text).filter(|value| !value.is_empty()).ok_or_else(|| {
                            file.error("holds no header's value", "put one line of ASCII in it")
                        })
                    })?
                }
            };
            headers.push((name, value));
        }
        Ok(ReloadableHeaders(headers))
    }
}

/// Configured headers, whose values are reloaded when their files change.
#[derive(Default)]
pub(super) struct ReloadableHeaders(pub Vec<(HeaderName, Reloadable<HeaderValue>)>);

impl ReloadableHeaders {
    pub(super) fn get(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        for (name, value) in &self.0 {
            if let Some(value) = value.get() {
                headers.append(name, HeaderValue::clone(&value));
            }
        }
        headers
    }
}
