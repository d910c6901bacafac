//! What a backend's answer means for the data.

use std::time::{Duration, SystemTime};

use gpupipe_net::http::{Answer, header};
use http::StatusCode;

/// What became of one attempt. The texts are for the log.
#[derive(Debug, PartialEq)]
pub(crate) enum Outcome {
    /// It arrived, but for `rejected` points.
    Accepted { rejected: u64, message: String },
    /// The backend says that the data is not at fault. It is not sent again before `after`.
    Retry { after: Option<Duration>, cause: String },
    /// The backend broke on it, or did not answer. That may be an outage, or it may never end for this data.
    Failed(String),
    /// A smaller request may succeed.
    TooLarge(String),
    /// The backend will never take it.
    Rejected(String),
}

impl Outcome {
    pub(crate) const ACCEPTED: Self = Self::Accepted { rejected: 0, message: String::new() };

    pub(crate) fn retry(cause: impl ToString) -> Self {
        Self::Retry { after: None, cause: cause.to_string() }
    }

    /// For a success that is a web page. A proxy's login form answers so, having stored nothing.
    pub(crate) fn of_web_page(answer: &Answer) -> Option<Self> {
        let html = header(&answer.headers, http::header::CONTENT_TYPE).starts_with("text/html");
        (html && answer.status.is_success() && answer.body.trim_ascii_start().starts_with(b"<"))
            .then(|| Self::retry("a web page answered, not a backend. Check the URL and the login"))
    }

    /// For an HTTP status that is no success. The protocols differ in which are `retryable`.
    ///
    /// By the letter both drop data on a wrong token, address or compression. Here it is kept, since an
    /// operator can fix those and the data was acknowledged.
    pub(crate) fn of_failure(answer: &Answer, retryable: bool) -> Self {
        let fixable = answer.status.is_redirection()
            || matches!(answer.status.as_u16(), 401 | 403 | 404 | 405 | 407 | 408 | 415 | 429);
        if answer.status == StatusCode::PAYLOAD_TOO_LARGE {
            Self::TooLarge(answer.summary())
        } else if retryable || fixable {
            let after = header(&answer.headers, http::header::RETRY_AFTER).trim();
            let date =
                || httpdate::parse_http_date(after).ok()?.duration_since(SystemTime::now()).ok();
            let after = after.parse().ok().map(Duration::from_secs).or_else(date);
            match (after, answer.status.as_u16()) {
                (None, 500..=502 | 504..) => Self::Failed(answer.summary()),
                _ => Self::Retry { after, cause: answer.summary() },
            }
        } else {
            Self::Rejected(answer.summary())
        }
    }
}
