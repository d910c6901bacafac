//! A response, read whole within a bound.

use bytes::Bytes;
use gpupipe_wire::{DecodeError, MAX_BODY_BYTES};
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use super::{Allow, ClientError};

/// What is kept of the answer to a push.
const MAX_PUSH_RESPONSE_BYTES: usize = 4 << 20;
/// What is kept of a failure, of which only the start is ever shown.
const MAX_FAILURE_BYTES: usize = 64 << 10;

/// How Go's servers and nginx say, with 400, that TLS is set up wrongly.
const TLS_MISMATCH_MESSAGES: [&str; 4] = [
    "Client sent an HTTP request to an HTTPS server",
    "The plain HTTP request was sent to HTTPS port",
    "No required SSL certificate was sent",
    "The SSL certificate error",
];

/// A complete response.
#[derive(Debug)]
pub struct Answer {
    /// Its status.
    pub status: StatusCode,
    /// Its headers, and its trailers.
    pub headers: HeaderMap,
    /// Its body. A page is as it was sent; anything else may be cut, and has no secret in it.
    pub body: Bytes,
}

impl Answer {
    /// A page that is too large is an error. Any other body is cut, since its status still counts:
    /// to send an accepted push again would duplicate it.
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
        // An announced size is only a claim, so it reserves little.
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

    /// The status and the start of the body, for the log.
    pub fn summary(&self) -> String {
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(300)]);
        let start = start.replace(|c: char| c.is_control() || c == '\u{fffd}', " ");
        format!("HTTP {} {}", self.status, start.trim()).trim_end().to_owned()
    }

    /// Such a 400 is no verdict on the data, which must be kept as if the server were away.
    pub(super) fn tls_mismatch(&self) -> Option<&'static str> {
        let start = &self.body[..self.body.len().min(100)];
        let says = |words: &&str| memchr::memmem::find(start, words.as_bytes()).is_some();
        TLS_MISMATCH_MESSAGES
            .into_iter()
            .filter(|_| self.status == StatusCode::BAD_REQUEST)
            .find(says)
    }
}
