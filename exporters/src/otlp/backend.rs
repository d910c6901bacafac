//! Sends a request to an OTLP backend, and classifies the response.

use bytes::Bytes;
use gpupipe_net::http::{Client, ClientResponse, Url, grpc, header};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::otlp;
use http::{HeaderMap, Method};
use tonic::Code;
use tonic_types::StatusExt;

use super::protocol::Protocol;
use crate::delivery::{self, Outcome, Transport};

/// The transport to one OTLP backend.
pub(super) struct Backend {
    pub client: Client,
    pub url: Url,
    /// The headers that the protocol requires.
    pub fixed: HeaderMap,
    pub protocol: Protocol,
    pub is_compressed: bool,
}

impl Transport for Backend {
    fn frame(&self, content: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        match self.protocol {
            Protocol::Grpc => grpc::frame(self.is_compressed, content),
            Protocol::Http => delivery::unframed(content),
        }
    }

    async fn send(&mut self, body: Bytes) -> Outcome {
        match (self.client.send(Method::POST, &self.url, &self.fixed, body).await, self.protocol) {
            (Ok(response), Protocol::Grpc) => grpc_outcome(response),
            (Ok(response), Protocol::Http) if response.status.is_success() => {
                Outcome::of_web_page(&response).unwrap_or_else(|| accepted(&response.body))
            }
            (Ok(response), Protocol::Http) => {
                Outcome::of_failure(&response, matches!(response.status.as_u16(), 502..=504))
            }
            (Err(error), protocol) => {
                let server = self.url.host_and_port();
                let (ours, other) = match protocol {
                    Protocol::Grpc => ("gRPC", "http"),
                    Protocol::Http => ("HTTP", "grpc"),
                };
                Outcome::Failed(format!(
                    "cannot reach {server} over {ours}: {error} (if it listens, check the URL's \
                     scheme, or try protocol = \"{other}\")"
                ))
            }
        }
    }
}

/// The outcome of a successful response. It counts as accepted even if its body cannot be decoded,
/// because resending the request would duplicate the data.
fn accepted(body: &[u8]) -> Outcome {
    let otlp::Response { rejected_points, message } =
        otlp::Response::decode(body).unwrap_or_default();
    Outcome::Accepted { rejected: rejected_points, message }
}

fn grpc_outcome(response: ClientResponse) -> Outcome {
    let Some(status) = grpc::status(&response.headers) else {
        // A response with no gRPC status comes from a proxy, or from a server that does not speak
        // gRPC, so the data is not at fault.
        return Outcome::of_failure(&response, true);
    };
    let after = status.get_details_retry_info().map(|info| info.retry_delay.unwrap_or_default());
    let cause = format!("gRPC {:?}: {:.300}", status.code(), status.message());
    // OTLP says to retry the gRPC status codes below, but they do not tell whether an outage or the
    // data caused the failure.
    let is_vague = matches!(
        status.code(),
        Code::Cancelled
            | Code::DeadlineExceeded
            | Code::Aborted
            | Code::OutOfRange
            | Code::DataLoss
    );
    match status.code() {
        Code::Ok => {
            let message = grpc::unframe(&response.body).and_then(|(is_compressed, message)| {
                let named = Compression::parse(header(&response.headers, grpc::ENCODING));
                named.filter(|_| is_compressed).unwrap_or(Compression::None).decompress(message)
            });
            accepted(&message.unwrap_or_default())
        }
        Code::ResourceExhausted if after.is_none() => Outcome::TooLarge(cause),
        _ if is_vague && after.is_none() => Outcome::Failed(cause),
        _ if is_vague => Outcome::Retry { after, cause },
        Code::Unavailable | Code::ResourceExhausted => Outcome::Retry { after, cause },
        // As over HTTP, the data is kept through failures that an operator can fix.
        Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented => {
            Outcome::Retry { after, cause }
        }
        _ => Outcome::Rejected(cause),
    }
}
