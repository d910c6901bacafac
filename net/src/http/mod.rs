//! HTTP/1.1 and HTTP/2 for every listener and client, and gRPC's framing on top.

mod body;
mod client;
mod credentials;
mod files;
pub mod grpc;
mod headers;
mod pem;
mod server;
mod url;

pub use body::{Allowance, BodyError, Charge};
pub use client::{Access, Allow, Answer, Client, ClientError, ClientTls, Proxy};
pub use credentials::Credentials;
pub use headers::Headers;
pub use server::{
    Denied, ListenerConfig, Purpose, Request, Response, Senders, Server, ServerTls, Tenant,
    discard, reply, text_reply,
};
pub use url::Url;

/// The text of a header; empty if it is missing or not ASCII.
pub fn header(headers: &http::HeaderMap, name: impl http::header::AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
