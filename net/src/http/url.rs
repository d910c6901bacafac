//! The URLs of backends, proxies and scrape targets, which never display their secrets.

use std::fmt;
use std::str::FromStr;

use http::{HeaderValue, Uri};
use serde::{Deserialize, Deserializer};

use super::credentials::Authorization;

/// An `http` or `https` URL. A user and password in the URL become basic authentication. The
/// credentials and the query are never displayed.
#[derive(Clone, PartialEq)]
pub struct Url {
    /// The URL without its credentials.
    pub(super) uri: Uri,
    pub(super) authorization: Option<HeaderValue>,
}

impl Url {
    /// Whether the scheme is `https`.
    pub fn is_secure(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }

    /// The host and port, with the scheme's port if none was given.
    pub fn host_and_port(&self) -> String {
        format!("{}:{}", self.host(), self.port())
    }

    /// The path, which begins with a slash.
    pub fn path(&self) -> &str {
        self.uri.path()
    }

    /// The query, without its question mark.
    pub fn query(&self) -> Option<&str> {
        self.uri.query()
    }

    /// The same URL with another path.
    pub fn with_path(&self, path: &str) -> Self {
        let query = self.query().map(|query| format!("?{query}")).unwrap_or_default();
        self.on_same_server(&format!("{path}{query}")).unwrap_or_else(|| self.clone())
    }

    /// The host, without the port.
    pub fn host(&self) -> &str {
        self.uri.host().unwrap_or_default()
    }

    /// The port, or the scheme's if none was given.
    pub fn port(&self) -> u16 {
        self.uri.port_u16().unwrap_or(if self.is_secure() { 443 } else { 80 })
    }

    /// The same URL on the server at `host:port`.
    pub fn with_server(&self, server: &str) -> Option<Self> {
        let mut parts = self.uri.clone().into_parts();
        parts.authority = Some(server.parse().ok()?);
        Some(Self { uri: Uri::from_parts(parts).ok()?, authorization: self.authorization.clone() })
    }

    /// Resolves a redirect's `Location` header. Returns `None` if it leads to another server.
    pub fn on_same_server(&self, location: &str) -> Option<Self> {
        let is_relative = !location.starts_with('/') && !location.contains("://");
        let resolved = is_relative.then(|| self.resolve(location));
        let location = resolved.as_deref().unwrap_or(location);
        let location = location.parse::<Uri>().ok()?;
        let mut parts = self.uri.clone().into_parts();
        let server = (location.scheme(), location.authority());
        if server != (None, None) && server != (self.uri.scheme(), self.uri.authority()) {
            return None;
        }
        parts.path_and_query = location.into_parts().path_and_query;
        Some(Self { uri: Uri::from_parts(parts).ok()?, authorization: self.authorization.clone() })
    }

    /// Resolves a relative reference such as `../metrics` to an absolute path and query.
    fn resolve(&self, mut reference: &str) -> String {
        let parent = |path: &str| path.rfind('/').unwrap_or(0);
        if reference.starts_with('?') {
            return format!("{}{reference}", self.path());
        }
        let mut folder = &self.path()[..parent(self.path())];
        while let Some((dots @ ("." | ".."), rest)) = reference.split_once('/') {
            folder = if dots == ".." { &folder[..parent(folder)] } else { folder };
            reference = rest;
        }
        format!("{folder}/{reference}")
    }
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Errors do not quote the URL, which may come from a variable that holds a secret.
        let wrong = |cause: &str| format!("{cause}; write a URL such as \"http://host:9090/path\"");
        let (scheme, rest) = match text.trim().split_once("://") {
            Some((scheme @ ("http" | "https"), rest)) => (scheme, rest),
            _ => return Err(wrong("the URL does not begin with http:// or https://")),
        };
        let authority = rest.split(['/', '?']).next().unwrap_or_default();
        let credentials = authority.rsplit_once('@').map(|(credentials, _)| credentials);
        let rest = &rest[credentials.map_or(0, |credentials| credentials.len() + 1)..];
        let uri: Uri =
            format!("{scheme}://{rest}").parse().map_err(|_| wrong("the URL is not valid"))?;
        let host = uri.host().unwrap_or_default();
        if host.is_empty() || uri.port().is_none() && uri.authority().is_some_and(|all| all != host)
        {
            return Err(wrong("the URL's host or port is not valid"));
        }
        let authorization = credentials.and_then(|credentials| {
            let mut plain: Vec<u8> = percent_encoding::percent_decode_str(credentials).collect();
            if !credentials.contains(':') {
                plain.push(b':');
            }
            Authorization::Basic(plain).header()
        });
        Ok(Self { uri, authorization })
    }
}

gpupipe_model::schema!(Url, |_| { "type": "string", "title": "URL" });

impl<'de> Deserialize<'de> for Url {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        gpupipe_model::from_text(deserializer, "a URL in quotes")
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = self.uri.scheme_str().unwrap_or_default();
        write!(f, "{scheme}://{}{}", self.host_and_port(), self.path())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_become_a_header_and_are_never_shown() {
        let url: Url = "https://me:p%40ss@host/write?token=secret".parse().unwrap();
        assert_eq!(url.to_string(), "https://host:443/write");
        assert_eq!(url.uri, "https://host/write?token=secret");
        assert_eq!(url.authorization.unwrap(), "Basic bWU6cEBzcw==");
    }

    #[test]
    fn refuses_what_cannot_be_reached() {
        for text in ["", "host:9090", "ftp://host", "http://", "http://host:99999", "http://a b"] {
            assert!(text.parse::<Url>().is_err(), "{text}");
        }
    }

    #[test]
    fn redirects_stay_on_the_server() {
        let url: Url = "http://a:1/metrics".parse().unwrap();
        assert_eq!(url.on_same_server("/metrics/").unwrap().uri, "http://a:1/metrics/");
        assert_eq!(url.on_same_server("http://a:1/x").unwrap().uri, "http://a:1/x");
        assert!(url.on_same_server("http://b:1/x").is_none());
        let url = url.with_path("/x/y/m");
        for (location, path) in [("m/", "/x/y/m/"), ("./../../../m", "/m"), ("?q", "/x/y/m?q")] {
            assert_eq!(url.on_same_server(location).unwrap().uri, *format!("http://a:1{path}"));
        }
    }
}
