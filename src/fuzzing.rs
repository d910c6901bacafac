//! Entry points to the config's private parsers, for the fuzzer and its tests.

use std::ops::Range;

use crate::config::diagnostic::redact;
use crate::config::variables::syntax;

/// Expands each `${NAME}` and `${NAME:-default}` in `text`. `None` if a reference is malformed, or
/// names a variable that `lookup` lacks and has no default.
pub fn substitute_variables(text: &str, lookup: impl Fn(&str) -> Option<String>) -> Option<String> {
    syntax::substitute(text, lookup).ok()
}

/// What a config error may show, once secrets are hidden.
pub struct Redacted {
    /// The config's text.
    pub text: String,
    /// The position of the error in `text`.
    pub span: Range<usize>,
    /// The error's message.
    pub cause: String,
}

/// Hides the secrets in a config's `text`, and in the `cause` of an error at `span`.
pub fn redact(text: &str, span: Range<usize>, cause: &str) -> Redacted {
    let redacted = redact::Redacted::new(text, span, cause);
    Redacted { text: redacted.text, span: redacted.span, cause: redacted.cause }
}
