//! A listener's request and response types, and helpers that read and build them.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, EXPECT};
use http::{HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

/// The most bytes of a refused request's body that are read.
const DISCARDED_BYTES: usize = 8 << 20;
/// The longest that a refused request's body is read for.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

/// A request whose body is still to be read. Its extensions hold the client's
/// [`SocketAddr`](std::net::SocketAddr).
pub type Request = http::Request<hyper::body::Incoming>;
/// A response whose body is complete in memory.
pub type Response = http::Response<UnsyncBoxBody<Bytes, Infallible>>;

/// The text of a header; empty if it is missing or not ASCII.
pub fn header(headers: &http::HeaderMap, name: impl http::header::AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Builds a response with a body.
pub fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()).boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// Builds a response of one line of text.
pub fn text_reply(status: StatusCode, line: impl std::fmt::Display) -> Response {
    reply(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

/// Reads and discards a refused request's body, for a short time.
///
/// Responding over an unread body resets the connection, and the sender would never see the reason.
pub async fn discard(request: Request) {
    // With `Expect: 100-continue`, the sender sends no body until it is asked to, so there is
    // nothing to discard.
    if request.headers().contains_key(EXPECT) {
        return;
    }
    let mut body = http_body_util::Limited::new(request.into_body(), DISCARDED_BYTES);
    let read = async { while let Some(Ok(_)) = body.frame().await {} };
    tokio::time::timeout(DISCARD_TIMEOUT, read).await.ok();
}
