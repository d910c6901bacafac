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

pub use body::{BodyBudget, BodyError, Charge};
pub use client::{Allow, Client, ClientError, ClientResponse, ClientSettings, ClientTls, Proxy};
pub use credentials::Credentials;
pub use headers::Headers;
pub use message::{Request, Response, discard, header, reply, text_reply};
pub use server::{AuthError, ListenerAuth, ListenerConfig, Purpose, Server, ServerTls, Tenant};
pub use url::Url;
