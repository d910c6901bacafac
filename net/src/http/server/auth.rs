//! Who may use a listener, and whose data theirs is.
//!
//! Only digests of the secrets are compared, each of them every time, so the time that an answer
//! takes says nothing of a secret's content, length or position.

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
pub struct Senders {
    tables: Vec<Credentials>,
    is_list: bool,
}

gpupipe_model::schema!(Senders, |of| {
    "anyOf": [of.subschema_for::<Credentials>(), of.subschema_for::<Vec<Credentials>>()]
});

impl<'de> Deserialize<'de> for Senders {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> de::Visitor<'de> for Either {
            type Value = Senders;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table such as { bearer_token_file = \"…\" }, or a list of them")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Senders, A::Error> {
                let table = Credentials::deserialize(MapAccessDeserializer::new(map))?;
                Ok(Senders { tables: vec![table], is_list: false })
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Senders, A::Error> {
                let tables = Vec::deserialize(SeqAccessDeserializer::new(list))?;
                Ok(Senders { tables, is_list: true })
            }
        }

        deserializer.deserialize_any(Either)
    }
}

/// The tenant that a credential is bound to.
#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    /// Stands for the name, among one listener's tenants.
    pub number: u32,
    /// The value of the tenant label.
    pub name: Arc<str>,
}

/// Why a request is not let in.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Denied {
    #[error("a bearer token or a password is required")]
    Missing,
    #[error("the token or password is wrong")]
    Wrong,
    #[error("the credential is listed for several tenants, so it is valid for none")]
    Ambiguous,
    #[error("a client certificate is required")]
    Uncertified,
}

impl Denied {
    /// The status of the answer.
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

/// An `auth` key, checked. With no entries, it lets everyone in.
#[derive(Default)]
pub(super) struct Authenticator {
    entries: Vec<(Reloadable<Vec<Digest>>, Option<Tenant>)>,
    /// The `WWW-Authenticate` headers of a refusal.
    pub challenges: Vec<HeaderValue>,
}

impl Authenticator {
    pub(super) fn new(
        Senders { tables, is_list }: Senders,
        key_path: &KeyPath,
        files: &Watcher,
        takes_tenants: bool,
    ) -> Result<Self, ConfigError> {
        // A variable that is empty by mistake must not open the listener.
        let empty = |key_path: &KeyPath| {
            let fix = "give a token, or a user and a password; to let everyone in, remove the key";
            key_path.error("there is no secret to ask for", fix)
        };
        if tables.is_empty() {
            return Err(empty(key_path));
        }
        let (mut authenticator, mut numbers, mut owners) =
            (Self::default(), HashMap::new(), HashMap::new());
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
            let challenge = HeaderValue::from_static(match table.is_basic() {
                true => "Basic realm=\"gpupipe\", charset=\"UTF-8\"",
                false => "Bearer realm=\"gpupipe\"",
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
            authenticator.entries.push((digests, tenant));
        }
        Ok(authenticator)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn has_tenants(&self) -> bool {
        self.entries.iter().any(|(_, tenant)| tenant.is_some())
    }

    /// The tenant of the credential in an `Authorization` header, if it has one.
    pub(super) fn admit(&self, authorization: &str) -> Result<Option<&Tenant>, Denied> {
        if self.is_empty() {
            return Ok(None);
        }
        let shown = digest(&Authorization::parse(authorization).ok_or(Denied::Missing)?);
        let mut outcome = Err(Denied::Wrong);
        for (digests, tenant) in &self.entries {
            let digests = digests.get().unwrap_or_default();
            if digests.iter().fold(Choice::from(0), |any, own| any | own.ct_eq(&shown)).into() {
                let agrees = outcome == Err(Denied::Wrong) || outcome == Ok(tenant.as_ref());
                outcome = if agrees { Ok(tenant.as_ref()) } else { Err(Denied::Ambiguous) };
            }
        }
        outcome
    }
}

/// To empty or remove a file is how its secrets are revoked, so neither keeps the old ones.
fn watch(source: SecretSource, files: &Watcher) -> Result<Reloadable<Vec<Digest>>, ConfigError> {
    match source {
        SecretSource::Inline(credential) => Ok(Reloadable::fixed(vec![digest(&credential)])),
        SecretSource::File(file, user) => files.watch([file.revocable()], move |[file]| {
            let credentials = SecretSource::read(&file, user.as_deref())?;
            if credentials.is_empty() {
                tracing::warn!("{} is empty or gone, so it lets nobody in", file.path());
            }
            Ok(credentials.iter().map(digest).collect())
        }),
    }
}
