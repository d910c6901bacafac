//! Sends the OpenTelemetry SDK's requests with gpupipe's own HTTP client, so that the keys `tls`,
//! `auth`, `headers` and `proxy` mean what they do everywhere else. For gRPC, the same protobuf
//! message is wrapped in a gRPC frame.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpupipe_exporters::otlp::Protocol;
use gpupipe_net::http::{Client, ClientResponse, Url, grpc, header};
use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_terminal::harmless;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::otlp;
use http::header::CONTENT_TYPE;
use http::{Method, Request, Response};
use opentelemetry_http::{Bytes, HttpClient, HttpError};

/// Returns the protobuf message of a successful answer, or else why the request was refused.
fn message(protocol: Protocol, response: ClientResponse) -> Result<Bytes, String> {
    let is_page = header(&response.headers, CONTENT_TYPE).starts_with("text/html");
    match (protocol, grpc::status(&response.headers)) {
        (Protocol::Http, _) if response.status.is_success() && !is_page => Ok(response.body),
        (Protocol::Grpc, Some(status)) if i32::from(status.code()) == 0 => {
            let message = grpc::unframe(&response.body).and_then(|(gzip, message)| {
                if gzip { Compression::Gzip.decompress(message) } else { Ok(message) }
            });
            Ok(message.unwrap_or_default())
        }
        (Protocol::Grpc, Some(status)) => {
            Err(format!("gRPC {:?}: {:.300}", status.code(), status.message()))
        }
        _ => Err(response.summary()),
    }
}

pub(super) struct Transport {
    client: Client,
    url: Url,
    protocol: Protocol,
    failures: Counter,
    /// Whether the last push failed. Only a change between failing and working is logged.
    is_failing: AtomicBool,
}

impl Transport {
    pub(super) fn new(client: Client, url: Url, protocol: Protocol, meter: &Meter) -> Self {
        let help = "Pushes of gpupipe's own metrics that the backend did not take in full.";
        let failures = meter.counter("gpupipe_telemetry_failures_total", help, &[]);
        Self { client, url, protocol, failures, is_failing: AtomicBool::new(false) }
    }

    async fn push(&self, gzipped: Bytes) -> Result<(), String> {
        let body = match self.protocol {
            Protocol::Grpc => grpc::frame(true, |out| out.extend(gzipped)).into(),
            Protocol::Http => gzipped,
        };
        let response = self
            .client
            .send(Method::POST, &self.url, &self.protocol.headers(Compression::Gzip), body)
            .await;
        let message = message(self.protocol, response.map_err(|error| error.to_string())?)?;
        match otlp::Response::decode(&message).unwrap_or_default() {
            otlp::Response { rejected_points: 0, .. } => Ok(()),
            partly => Err(format!(
                "it refused {} points: {:.300}",
                partly.rejected_points, partly.message
            )),
        }
    }
}

#[async_trait::async_trait]
impl HttpClient for Transport {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let outcome = self.push(request.into_body()).await;
        let server = self.url.host_and_port();
        let was_failing = self.is_failing.swap(outcome.is_err(), Relaxed);
        if let Err(cause) = &outcome {
            self.failures.add(1);
            if !was_failing {
                tracing::warn!("telemetry: cannot push to {server}: {}", harmless(cause));
            }
        } else if was_failing {
            tracing::info!("telemetry: {server} takes pushes again");
        }
        Ok(outcome.map(|()| Response::default())?)
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Transport({})", self.url)
    }
}
