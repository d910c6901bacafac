//! The `auth` table of clients and listeners: a bearer token, or a user and password.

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
    /// A file that holds the bearer token.
    bearer_token_file: PathBuf,
    /// The user name for basic authentication.
    username: String,
    /// The password of `username`.
    password: String,
    /// A file that holds the password.
    password_file: PathBuf,
    /// On a receiver, the tenant that this credential is bound to.
    pub(super) tenant: Option<String>,
}

/// The content of an `Authorization` header.
pub(super) enum Authorization {
    Bearer(String),
    /// Basic authentication, as `user:password`.
    Basic(Vec<u8>),
}

impl Authorization {
    /// Parses an `Authorization` header.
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

    /// Formats an `Authorization` header, marked as sensitive.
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

/// Where an `auth` table's secret is: in the config or in a file.
pub(super) enum SecretSource {
    Inline(Authorization),
    /// A file of bearer tokens or, if there is a user name, a file with that user's password.
    File(File, Option<String>),
}

impl SecretSource {
    /// Parses a secret file: the one password of `user`, or else a token on each line that is not
    /// a comment.
    pub(super) fn read(
        file: &FileText<'_>,
        user: Option<&str>,
    ) -> Result<Vec<Authorization>, ConfigError> {
        let lines = file.text.split(['\n', '\r']).map(str::trim).zip(1..);
        let mut lines = lines.filter(|(line, _)| !line.is_empty());
        if let Some(user) = user {
            let Some((password, _)) = lines.next() else { return Ok(Vec::new()) };
            if lines.next().is_some() {
                return Err(file.error("has several lines", "put the password alone in it"));
            }
            return Ok(vec![Authorization::basic(user, password)]);
        }
        let mut tokens = Vec::new();
        for (line, number) in lines.filter(|(line, _)| !line.starts_with('#')) {
            let Some(token) = Authorization::bearer(line) else {
                return Err(file.error(format_args!("has no token on line {number}"), TOKEN_FORM));
            };
            tokens.push(token);
        }
        Ok(tokens)
    }
}

impl Credentials {
    /// Credentials that read a bearer token from a file. An empty path means no credentials.
    pub fn of_token_file(bearer_token_file: PathBuf) -> Self {
        Self { bearer_token_file, ..Self::default() }
    }

    pub(super) fn is_basic(&self) -> bool {
        !self.username.is_empty()
    }

    /// Whether the table has a user and no password. Some backends take a token as the user name.
    pub(super) fn lacks_password(&self) -> bool {
        self.is_basic() && self.password.is_empty() && self.password_file.as_os_str().is_empty()
    }

    /// Validates the table and says where its secret is. Returns `None` for an empty table.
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

    /// The `Authorization` header that a client sends. If a file has several tokens, the first is
    /// used.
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
