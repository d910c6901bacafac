//! A token, or a user and password, as clients and listeners both take them.

use std::path::PathBuf;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use gpupipe_pipeline::config::ConfigError;
use http::HeaderValue;
use schemars::JsonSchema;
use serde::Deserialize;

use super::files::{File, FileText, KeyPath, Reloadable, Watcher};

const TOKEN_FORM: &str = "give the token alone, in plain ASCII, without `Bearer` or spaces";

/// An `auth` table. An empty value is the same as none, so that `${VAR:-}` can leave it out.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { bearer_token_file = \"…\" }")]
#[schemars(rename = "auth")]
pub struct Credentials {
    /// A bearer token.
    bearer_token: String,
    /// A file that holds the token.
    bearer_token_file: PathBuf,
    /// For basic authentication.
    username: String,
    /// The password of `username`.
    password: String,
    /// A file that holds the password.
    password_file: PathBuf,
    /// On a receiver, the tenant that this credential is bound to.
    pub(super) tenant: Option<String>,
}

/// One way to prove who one is.
pub(super) enum Authorization {
    Bearer(String),
    /// `user:password`
    Basic(Vec<u8>),
}

impl Authorization {
    /// Reads an `Authorization` header.
    pub(super) fn parse(header: &str) -> Option<Self> {
        match header.trim().split_once(' ')? {
            (scheme, token) if scheme.eq_ignore_ascii_case("bearer") => {
                Some(Self::Bearer(token.trim().into()))
            }
            (scheme, pair) if scheme.eq_ignore_ascii_case("basic") => {
                STANDARD.decode(pair.trim()).ok().map(Self::Basic)
            }
            _ => None,
        }
    }

    /// Writes one.
    pub(super) fn header(&self) -> Option<HeaderValue> {
        let text = match self {
            Self::Bearer(token) => format!("Bearer {token}"),
            Self::Basic(pair) => format!("Basic {}", STANDARD.encode(pair)),
        };
        let mut value = HeaderValue::try_from(text).ok()?;
        value.set_sensitive(true);
        Some(value)
    }

    fn bearer(token: &str) -> Option<Self> {
        token.bytes().all(|byte| byte.is_ascii_graphic()).then(|| Self::Bearer(token.into()))
    }

    fn basic(username: &str, password: &str) -> Self {
        Self::Basic(format!("{username}:{password}").into())
    }
}

/// Where an `auth` table's proofs are.
pub(super) enum SecretSource {
    Inline(Authorization),
    /// With the user's name, if it holds a password and not tokens.
    File(File, Option<String>),
}

impl SecretSource {
    /// The proofs in a file: a token on each line that is no comment, or one password.
    pub(super) fn read(
        file: &FileText<'_>,
        user: Option<&str>,
    ) -> Result<Vec<Authorization>, ConfigError> {
        let lines = file.text.split(['\n', '\r']).map(str::trim).zip(1..);
        let mut lines = lines.filter(|(line, _)| !line.is_empty());
        if let Some(user) = user {
            return match (lines.next(), lines.next()) {
                (password, None) => {
                    Ok(Vec::from_iter(password.map(|p| Authorization::basic(user, p.0))))
                }
                _ => Err(file.error("has several lines", "put the password alone in it")),
            };
        }
        let token = |(line, number): (&str, usize)| {
            let wrong = || file.error(format_args!("has no token on line {number}"), TOKEN_FORM);
            Authorization::bearer(line).ok_or_else(wrong)
        };
        lines.filter(|(line, _)| !line.starts_with('#')).map(token).collect()
    }
}

impl Credentials {
    /// The token in this file; none if the path is empty.
    pub fn of_token_file(bearer_token_file: PathBuf) -> Self {
        Self { bearer_token_file, ..Self::default() }
    }

    pub(super) fn is_basic(&self) -> bool {
        !self.username.is_empty()
    }

    /// Whether it names a user with no password, which some backends take for a token.
    pub(super) fn lacks_password(&self) -> bool {
        self.is_basic() && self.password.is_empty() && self.password_file.as_os_str().is_empty()
    }

    /// `None` for an empty table.
    pub(super) fn source(
        self,
        key_path: &KeyPath,
        files: &Watcher,
    ) -> Result<Option<SecretSource>, ConfigError> {
        let Self { bearer_token, bearer_token_file, username, password, password_file, .. } = self;
        let token_file = files.file(key_path.key("bearer_token_file"), &bearer_token_file);
        let password_file = files.file(key_path.key("password_file"), &password_file);
        if username.contains(':') {
            return Err(key_path.key("username").error("the name has a colon", "use one without"));
        }
        let source = match (bearer_token.trim(), token_file, &*username, &*password, password_file)
        {
            ("", None, "", "", None) => return Ok(None),
            ("", None, "", _, _) => {
                return Err(key_path.error("there is no user", "add `username`"));
            }
            ("", Some(file), "", "", None) => SecretSource::File(file, None),
            (token, None, "", "", None) => {
                SecretSource::Inline(Authorization::bearer(token).ok_or_else(|| {
                    key_path.key("bearer_token").error("this is not a token", TOKEN_FORM)
                })?)
            }
            ("", None, user, "", Some(file)) => SecretSource::File(file, Some(user.into())),
            ("", None, user, password, None) => {
                SecretSource::Inline(Authorization::basic(user, password))
            }
            _ => {
                let fix = "keep one of `bearer_token`, `bearer_token_file`, `password` and \
                           `password_file`, and `username` only with a password";
                return Err(key_path.error("there are two credentials in one table", fix));
            }
        };
        Ok(Some(source))
    }

    /// The header that a client sends. Of a file's tokens, it has the first.
    pub(super) fn into_header(
        self,
        key_path: &KeyPath,
        files: &Watcher,
    ) -> Result<Option<Reloadable<HeaderValue>>, ConfigError> {
        if self.tenant.is_some() {
            let fix = "remove it; the receiver decides whose a credential is";
            return Err(key_path.key("tenant").error("a client has no `tenant`", fix));
        }
        Ok(match self.source(key_path, files)? {
            None => None,
            Some(SecretSource::Inline(credential)) => credential.header().map(Reloadable::fixed),
            Some(SecretSource::File(file, user)) => Some(files.watch([file], move |[file]| {
                let first = SecretSource::read(&file, user.as_deref())?
                    .first()
                    .and_then(Authorization::header);
                first.ok_or_else(|| file.error("is empty", "put the secret in it"))
            })?),
        })
    }
}
