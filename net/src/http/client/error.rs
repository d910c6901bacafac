//! The error of an HTTP request that got no complete response.

/// A request got no complete response. The text lists every cause, outermost first.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ClientError(pub(super) String);

impl ClientError {
    /// Joins the messages of `error` and of all its sources.
    pub(super) fn of(error: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        Self(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }

    /// Appends the setting to change, if this is a common TLS failure.
    ///
    /// The failure is recognised by its text, because the `h2` crate keeps only the text of an I/O
    /// error, so the `rustls` error is not always among the sources.
    pub(super) fn with_tls_advice(self) -> Self {
        let Self(text) = self;
        let advice = [
            ("UnknownIssuer", "give the authority that signed it as `tls.ca_file`"),
            ("not valid for name", "use that name in the URL, or as `tls.server_name`"),
            ("CertificateRequired", "the server wants `tls.cert_file` and `tls.key_file`"),
            ("InvalidContentType", "the server does not speak TLS"),
        ];
        match advice.iter().find(|(sign, _)| text.contains(sign)) {
            Some((_, advice)) => Self(format!("{text} ({advice})")),
            None => Self(text),
        }
    }
}
