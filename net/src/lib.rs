//! The transports: HTTP and gRPC with their TLS and authentication, DNS, and Kafka's client.

pub mod dns;
pub mod http;
#[cfg(feature = "kafka")]
pub mod kafka;
