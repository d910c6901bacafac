//! Authenticates a listener's requests, and finds the tenant that each belongs to.
//!
//! Secrets are compared only as digests, and every digest is compared for every request. So the
//! response time reveals nothing about a secret's content, length or position.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use gpupipe_pipeline::config::ConfigError;
use http::{HeaderValue, StatusCode};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::{Deserialize, Deserializer, de};
use subtle::{Choice, ConstantTimeEq};

use crate::http::Credentials;
use crate::http::credentials::{Authorization, SecretSource};
use crate::http::files::{KeyPath, Reloadable, Watcher};

/// The `auth` key of a listener: one table of credentials, or a list of them.
pub struct ListenerAuth {
    tables: Vec<Credentials>,
    is_list: bool,
}

gpupipe_model::schema!(ListenerAuth, |of| {
    "anyOf": [of.subschema_for::<Credentials>(), of.subschema_for::<Vec<Credentials>>()]
});

impl<'de> Deserialize<'de> for ListenerAuth {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> de::Visitor<'de> for Either {
            type Value = ListenerAuth;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table such as { bearer_token_file = \"…\" }, or a list of them")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<ListenerAuth, A::Error> {
                let table = Credentials::deserialize(MapAccessDeserializer::new(map))?;
                Ok(ListenerAuth { tables: vec![table], is_list: false })
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<ListenerAuth, A::Error> {
                let tables = Vec::deserialize(SeqAccessDeserializer::new(list))?;
                Ok(ListenerAuth { tables, is_list: true })
            }
        }

        deserializer.deserialize_any(Either)
    }
}

/// The tenant that a credential is bound to.
#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    /// A number that identifies the tenant among one listener's tenants.
    pub number: u32,
    /// The value of the tenant label.
    pub name: Arc<str>,
}

/// Why a request failed authentication.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs)]
pub enum AuthError {
    #[error("a bearer token or a password is required")]
    Missing,
    #[error("the token or password is wrong")]
    Wrong,
    #[error("the credential is listed for several tenants, so it is valid for none")]
    Ambiguous,
    #[error("a client certificate is required")]
    Uncertified,
}

impl AuthError {
    /// The HTTP status of the refusal.
    pub fn status(self) -> StatusCode {
        match self {
            Self::Missing | Self::Wrong => StatusCode::UNAUTHORIZED,
            Self::Ambiguous | Self::Uncertified => StatusCode::FORBIDDEN,
        }
    }
}

type Digest = [u128; 2];

fn digest(credential: &Authorization) -> Digest {
    let mut hasher = ring::digest::Context::new(&ring::digest::SHA256);
    let (scheme, secret) = match credential {
        Authorization::Bearer(token) => (b"t", token.as_bytes()),
        Authorization::Basic(pair) => (b"p", &pair[..]),
    };
    hasher.update(scheme);
    hasher.update(secret);
    let sum = hasher.finish();
    std::array::from_fn(|half| u128::from_le_bytes(sum.as_ref().as_chunks().0[half]))
}

/// One table of a listener's `auth` key.
pub(super) struct Entry {
    /// The table's position in the `auth` list, from 0.
    pub index: usize,
    pub tenant: Option<Tenant>,
    digests: Reloadable<Vec<Digest>>,
}

/// Checks requests against a validated `auth` key. With no entries, every request is admitted.
#[derive(Default)]
pub(super) struct Authenticator {
    entries: Vec<Entry>,
    /// The `WWW-Authenticate` headers of a 401 response.
    pub challenges: Vec<HeaderValue>,
}

impl Authenticator {
    pub(super) fn new(
        ListenerAuth { tables, is_list }: ListenerAuth,
        key_path: &KeyPath,
        files: &Watcher,
        takes_tenants: bool,
    ) -> Result<Self, ConfigError> {
        // An empty `auth` is a config error. It may be empty by mistake, as from an unset variable,
        // and must not then admit everyone.
        let empty = |key_path: &KeyPath| {
            let fix = "give a token, or a user and a password; to let everyone in, remove the key";
            key_path.error("there is no secret to ask for", fix)
        };
        if tables.is_empty() {
            return Err(empty(key_path));
        }
        let mut authenticator = Self::default();
        let mut numbers = HashMap::new();
        let mut owners = HashMap::new();
        for (index, mut table) in tables.into_iter().enumerate() {
            let key_path = if is_list { key_path.index(index) } else { key_path.clone() };
            let tenant = match table.tenant.take() {
                Some(_) if !takes_tenants => {
                    return Err(key_path
                        .key("tenant")
                        .error("only a receiver has tenants", "remove it"));
                }
                Some(name) if name.is_empty() => {
                    return Err(key_path
                        .key("tenant")
                        .error("the tenant has no name", "give it one"));
                }
                name => name.map(|name| Tenant {
                    name: name.as_str().into(),
                    number: *numbers.entry(name).or_insert(index as u32),
                }),
            };
            let challenge = HeaderValue::from_static(if table.is_basic() {
                "Basic realm=\"gpupipe\", charset=\"UTF-8\""
            } else {
                "Bearer realm=\"gpupipe\""
            });
            if !authenticator.challenges.contains(&challenge) {
                authenticator.challenges.push(challenge);
            }
            let lacks_password = table.lacks_password();
            let source = table.source(&key_path, files)?.filter(|_| !lacks_password);
            let digests = watch(source.ok_or_else(|| empty(&key_path))?, files)?;
            for digest in digests.get().iter().flat_map(|digests| digests.iter()) {
                if *owners.entry(*digest).or_insert_with(|| tenant.clone()) != tenant {
                    let cause = "an earlier entry has the same secret, and another tenant";
                    return Err(key_path.error(cause, "give each tenant a secret of its own"));
                }
            }
            authenticator.entries.push(Entry { index, tenant, digests });
        }
        Ok(authenticator)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn has_tenants(&self) -> bool {
        self.entries.iter().any(|entry| entry.tenant.is_some())
    }

    /// Finds the entry that matches an `Authorization` header. Returns `None` if there are no
    /// entries, so that no credential is needed.
    pub(super) fn admit(&self, authorization: &str) -> Result<Option<&Entry>, AuthError> {
        if self.is_empty() {
            return Ok(None);
        }
        let presented = digest(&Authorization::parse(authorization).ok_or(AuthError::Missing)?);
        let mut matched: Option<&Entry> = None;
        let mut is_ambiguous = false;
        for entry in &self.entries {
            let mut is_match = Choice::from(0);
            for known in entry.digests.get().unwrap_or_default().iter() {
                is_match |= known.ct_eq(&presented);
            }
            if is_match.into() {
                is_ambiguous |= matched.get_or_insert(entry).tenant != entry.tenant;
            }
        }
        match matched {
            None => Err(AuthError::Wrong),
            Some(_) if is_ambiguous => Err(AuthError::Ambiguous),
            Some(entry) => Ok(Some(entry)),
        }
    }
}

/// The digests of an entry's secrets, reloaded when their file changes. Emptying or removing the
/// file revokes its secrets.
fn watch(source: SecretSource, files: &Watcher) -> Result<Reloadable<Vec<Digest>>, ConfigError> {
    let span = files.span().clone();
    match source {
        SecretSource::Inline(credential) => Ok(Reloadable::fixed(vec![digest(&credential)])),
        SecretSource::File(file, user) => files.watch([file.revocable()], move |[file]| {
            let credentials = SecretSource::read(&file, user.as_deref())?;
            if credentials.is_empty() {
                tracing::warn!(
                    parent: &span,
                    "{} is empty or gone, so it lets nobody in",
                    file.path()
                );
            }
            Ok(credentials.iter().map(digest).collect())
        }),
    }
}
