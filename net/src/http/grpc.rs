//! Unary gRPC calls and responses, on raw bytes.
//!
//! Messages are compressed before they are queued, and a generated client cannot send those. So the
//! five bytes of framing are written here, and `tonic` supplies only the statuses.

use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use gpupipe_wire::DecodeError;
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tonic::{Code, Status};

use super::client::ClientResponse;
use super::message::{Response, header, reply};

/// The content type of gRPC requests and responses.
pub const CONTENT_TYPE: &str = "application/grpc";
/// The header that names the compression of a message whose compressed flag is set.
pub const ENCODING: &str = "grpc-encoding";

/// The length of a message's prefix: a compressed flag, then a big-endian length.
const PREFIX: usize = 5;

/// Builds a gRPC frame around the message that `fill` appends.
pub fn frame(compressed: bool, fill: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = vec![compressed.into(), 0, 0, 0, 0];
    fill(&mut out);
    let length = (out.len() - PREFIX) as u32;
    out[1..PREFIX].copy_from_slice(&length.to_be_bytes());
    out
}

/// Unwraps a body of exactly one gRPC frame. Returns the compressed flag and the message.
pub fn unframe(body: &Bytes) -> Result<(bool, Bytes), DecodeError> {
    match body.split_first_chunk::<PREFIX>() {
        Some(([flag @ (0 | 1), length @ ..], rest))
            if u32::from_be_bytes(*length) as usize == rest.len() =>
        {
            Ok((*flag == 1, body.slice(PREFIX..)))
        }
        _ => Err(DecodeError::malformed("the body is not one gRPC message")),
    }
}

/// Builds the response to a unary call, from its reply message or its error status.
pub fn respond(outcome: Result<Vec<u8>, Status>) -> Response {
    let mut response = reply(StatusCode::OK, CONTENT_TYPE, Bytes::new());
    response.headers_mut().insert("grpc-accept-encoding", HeaderValue::from_static("gzip,zstd"));
    match outcome {
        Ok(message) => {
            let mut trailers = HeaderMap::new();
            trailers.insert(Status::GRPC_STATUS, HeaderValue::from_static("0"));
            let body = Full::new(frame(false, |out| out.extend(message)).into());
            *response.body_mut() = body.with_trailers(async { Some(Ok(trailers)) }).boxed_unsync();
        }
        Err(status) => {
            if status.add_header(response.headers_mut()).is_err() {
                *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
            }
        }
    }
    response
}

/// Why a gRPC call gave no reply.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The socket did not open.
    #[error(transparent)]
    Connect(std::io::Error),
    /// The call failed after the socket had opened.
    #[error("{0}")]
    Failed(String),
}

/// Makes one unary call to a Unix socket. The reply may be as large as any request body.
///
/// Each call opens a new connection, so nothing needs repair after the server restarts.
pub async fn call_socket(socket: &Path, method: &str, message: &[u8]) -> Result<Bytes, CallError> {
    let stream = tokio::net::UnixStream::connect(socket).await.map_err(CallError::Connect)?;
    let call = async {
        let handshake =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
        let (mut sender, connection) = handshake.await?;
        // The connection's task ends when the sender and its response have been dropped.
        tokio::spawn(connection);
        let request = http::Request::post(format!("http://localhost{method}"))
            .header(http::header::CONTENT_TYPE, CONTENT_TYPE)
            .header(http::header::TE, "trailers")
            .body(Full::new(Bytes::from(frame(false, |out| out.extend(message)))))?;
        let response =
            ClientResponse::read(sender.send_request(request).await?, true, &mut |_| true).await?;
        match status(&response.headers) {
            Some(status) if status.code() == Code::Ok => Ok(unframe(&response.body)?.1),
            Some(status) => Err(format!("{:?}: {}", status.code(), status.message()).into()),
            None => Err(format!("HTTP {} with no gRPC status", response.status).into()),
        }
    };
    call.await.map_err(|error: Box<dyn std::error::Error + Send + Sync>| {
        CallError::Failed(error.to_string())
    })
}

/// Reads the gRPC status from a response's headers or trailers.
///
/// `Status::from_header_map` is not used, because it panics on details that are not base64.
pub fn status(headers: &HeaderMap) -> Option<Status> {
    let code = Code::from_bytes(headers.get(Status::GRPC_STATUS)?.as_bytes());
    let message = percent_encoding::percent_decode_str(header(headers, Status::GRPC_MESSAGE));
    let details = header(headers, Status::GRPC_STATUS_DETAILS).trim_end_matches('=');
    let details = STANDARD_NO_PAD.decode(details).unwrap_or_default();
    Some(Status::with_details(code, message.decode_utf8_lossy(), details.into()))
}
