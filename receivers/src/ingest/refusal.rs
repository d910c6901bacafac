//! The error for a request that is refused whole, and the HTTP status that each cause gets.

use gpupipe_net::http::{BodyError, Response};
use gpupipe_pipeline::engine::QueueFull;
use gpupipe_wire::DecodeError;
use http::header::{ALLOW, RETRY_AFTER};
use http::{HeaderValue, StatusCode};

/// Why none of a request's points were accepted, as the sender is told.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    /// Adds to `response` the header that the refusal's status calls for: `Retry-After` or `Allow`.
    pub(crate) fn add_headers(&self, mut response: Response) -> Response {
        let (name, value) = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => (RETRY_AFTER, "1"),
            StatusCode::METHOD_NOT_ALLOWED => (ALLOW, "POST"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

impl From<BodyError> for Refusal {
    fn from(error: BodyError) -> Self {
        Self::new(error.status(), error)
    }
}

impl From<DecodeError> for Refusal {
    fn from(error: DecodeError) -> Self {
        BodyError::from(error).into()
    }
}

/// A full queue is answered with 503, because by default Prometheus drops a batch that gets 429.
impl From<QueueFull> for Refusal {
    fn from(error: QueueFull) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
    }
}
