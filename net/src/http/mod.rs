//! HTTP/1.1 and HTTP/2 for every listener and client, and gRPC's framing on top.

mod body;
mod client;
mod credentials;
mod files;
pub mod grpc;
mod headers;
mod message;
mod pem;
mod server;
#[cfg(test)]
mod tests;
mod url;

pub use body::{Allowance, BodyError, Charge};
pub use client::{Access, Allow, Answer, Client, ClientError, ClientTls, Proxy};
pub use credentials::Credentials;
pub use headers::Headers;
pub use message::{Request, Response, discard, header, reply, text_reply};
pub use server::{Denied, ListenerConfig, Purpose, Senders, Server, ServerTls, Tenant};
pub use url::Url;
