//! Classifies a backend's response: whether the data is delivered, retried, split or dropped.

use std::time::{Duration, SystemTime};

use gpupipe_net::http::{ClientResponse, header};
use http::StatusCode;

/// The result of one attempt to send a request. The strings are for the log.
#[derive(Debug, PartialEq)]
pub(crate) enum Outcome {
    /// The request was delivered, except for `rejected` points.
    Accepted { rejected: u64, message: String },
    /// The backend says that the data is not at fault. The retry waits for at least `after`.
    Retry { after: Option<Duration>, cause: String },
    /// The backend failed on the request, or did not answer. The cause may be an outage, or data
    /// that will always fail.
    Failed(String),
    /// The request was too large, and a smaller request may succeed.
    TooLarge(String),
    /// The backend will never accept this request.
    Rejected(String),
}

impl Outcome {
    pub(crate) const ACCEPTED: Self = Self::Accepted { rejected: 0, message: String::new() };

    pub(crate) fn retry(cause: impl ToString) -> Self {
        Self::Retry { after: None, cause: cause.to_string() }
    }

    /// The outcome's name in the debug log.
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Accepted { rejected: 0, .. } => "accepted",
            Self::Accepted { .. } => "partly_accepted",
            Self::Retry { .. } => "retry",
            Self::Failed(_) => "failed",
            Self::TooLarge(_) => "too_large",
            Self::Rejected(_) => "rejected",
        }
    }

    /// Returns an outcome that retries the request, if a successful response is an HTML page. A
    /// proxy's login form answers like that, and has stored nothing.
    pub(crate) fn of_web_page(response: &ClientResponse) -> Option<Self> {
        let html = header(&response.headers, http::header::CONTENT_TYPE).starts_with("text/html");
        (html && response.status.is_success() && response.body.trim_ascii_start().starts_with(b"<"))
            .then(|| Self::retry("a web page answered, not a backend. Check the URL and the login"))
    }

    /// Classifies an HTTP error status. The protocol decides whether the status is `retryable`.
    ///
    /// The OTLP and remote-write specifications drop data on a wrong token, address or compression.
    /// Here such data is retried, since it was acknowledged and an operator can fix the cause.
    pub(crate) fn of_failure(response: &ClientResponse, retryable: bool) -> Self {
        let fixable = response.status.is_redirection()
            || matches!(response.status.as_u16(), 401 | 403 | 404 | 405 | 407 | 408 | 415 | 429);
        if response.status == StatusCode::PAYLOAD_TOO_LARGE {
            return Self::TooLarge(response.summary());
        }
        if !retryable && !fixable {
            return Self::Rejected(response.summary());
        }
        let after = retry_after(response);
        match (after, response.status.as_u16()) {
            (None, 500..=502 | 504..) => Self::Failed(response.summary()),
            _ => Self::Retry { after, cause: response.summary() },
        }
    }
}

/// The wait that a `Retry-After` header asks for, as seconds or as a date.
fn retry_after(response: &ClientResponse) -> Option<Duration> {
    let text = header(&response.headers, http::header::RETRY_AFTER).trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok()
}
