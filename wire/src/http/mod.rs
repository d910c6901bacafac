//! HTTP/1.1 and HTTP/2 for every listener and client, and gRPC's framing on top.

mod access;
mod body;
mod client;
pub mod grpc;
mod server;
mod url;

pub use access::{Access, ClientTls, Credentials, Proxy};
pub use body::{Allowance, BodyError, Charge};
pub use client::{Answer, Client, ClientError, Headers};
pub use server::{Request, Response, Server, reply, text_reply};
pub use url::Url;

/// The text of a header; empty if it is missing or not ASCII.
pub fn header(headers: &http::HeaderMap, name: impl http::header::AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
