//! The interface between the shared delivery code and each exporter's protocol.

use bytes::Bytes;

use super::outcome::Outcome;

/// Sends requests to one backend. Each lane has its own transport.
pub(crate) trait Transport: Send + 'static {
    /// Builds a request body: the protocol's framing around the bytes that `content` appends.
    fn frame(&self, content: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        unframed(content)
    }

    /// Sends a body once, with no retry. The transport must enforce its own timeout.
    fn send(&mut self, body: Bytes) -> impl Future<Output = Outcome> + Send;
}

/// Builds a request body that has no framing.
pub(crate) fn unframed(content: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut body = Vec::new();
    content(&mut body);
    body
}
