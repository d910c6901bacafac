//! Reads an HTTP response into memory, up to a size limit.

use bytes::Bytes;
use gpupipe_wire::{DecodeError, MAX_BODY_BYTES};
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use super::error::ClientError;

/// The most bytes kept of a successful response to a push.
const MAX_PUSH_RESPONSE_BYTES: usize = 4 << 20;
/// The most bytes kept of an error response. Only its start is ever shown.
const MAX_FAILURE_BYTES: usize = 64 << 10;

/// The bodies with which Go's servers and nginx report wrong TLS settings, under status 400.
const TLS_MISMATCH_MESSAGES: [&str; 4] = [
    "Client sent an HTTP request to an HTTPS server",
    "The plain HTTP request was sent to HTTPS port",
    "No required SSL certificate was sent",
    "The SSL certificate error",
];

/// A callback that says whether this many more bytes of a response may be kept in memory.
pub type Allow<'a> = dyn FnMut(usize) -> bool + Send + 'a;

/// An HTTP response that has been read into memory.
#[derive(Debug)]
pub struct ClientResponse {
    /// The HTTP status.
    pub status: StatusCode,
    /// The headers and the trailers together.
    pub headers: HeaderMap,
    /// The body. A successful GET's is complete and unchanged. Any other may be truncated, and has
    /// the request's secrets redacted.
    pub body: Bytes,
}

impl ClientResponse {
    /// Reads a response's body and trailers.
    ///
    /// With `wants_page`, a successful body over the limit is an error. Any other body is
    /// truncated, because its status still counts: resending an accepted push would duplicate it.
    pub(in crate::http) async fn read(
        response: http::Response<Incoming>,
        wants_page: bool,
        allow: &mut Allow<'_>,
    ) -> Result<Self, ClientError> {
        let (mut head, mut body) = response.into_parts();
        let limit = match (head.status.is_success(), wants_page) {
            (true, true) => MAX_BODY_BYTES,
            (true, false) => MAX_PUSH_RESPONSE_BYTES,
            (false, _) => MAX_FAILURE_BYTES,
        };
        let is_page = wants_page && head.status.is_success();
        let too_large = || ClientError(DecodeError::body_too_large().to_string());
        let announced = body.size_hint().lower();
        if is_page && announced > limit as u64 {
            return Err(too_large());
        }
        // Content-Length is only the server's claim, so at most 1 MiB is reserved for it.
        let mut bytes = Vec::with_capacity(announced.min(limit.min(1 << 20) as u64) as usize);
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|e| ClientError(format!("the body broke off: {e}")))?;
            match frame.into_data() {
                Ok(data) if !allow(data.len()) => return Err(too_large()),
                Ok(data) if bytes.len() + data.len() <= limit => bytes.extend_from_slice(&data),
                Ok(_) if is_page => return Err(too_large()),
                Ok(data) => {
                    bytes.extend_from_slice(&data[..limit - bytes.len()]);
                    break;
                }
                Err(frame) => head.headers.extend(frame.into_trailers().unwrap_or_default()),
            }
        }
        Ok(Self { status: head.status, headers: head.headers, body: bytes.into() })
    }

    /// The HTTP status and the start of the body, for the log.
    pub fn summary(&self) -> String {
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(300)]);
        let start = start.replace(|c: char| c.is_control() || c == '\u{fffd}', " ");
        format!("HTTP {} {}", self.status, start.trim()).trim_end().to_owned()
    }

    /// The server's message, if this is a 400 caused by wrong TLS settings. Such a response says
    /// nothing about the data, which must be kept as in an outage.
    pub(super) fn tls_mismatch(&self) -> Option<&'static str> {
        if self.status != StatusCode::BAD_REQUEST {
            return None;
        }
        let start = &self.body[..self.body.len().min(100)];
        TLS_MISMATCH_MESSAGES
            .into_iter()
            .find(|message| memchr::memmem::find(start, message.as_bytes()).is_some())
    }
}
