//! Pushes OTLP over gRPC or HTTP.

use bytes::Bytes;
use gpupipe_pipeline::component::{self, Context, Exporter};
use gpupipe_pipeline::config::{ConfigError, Flag, Period, Size};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::http::{
    Access, Answer, Client, ClientTls, Credentials, Headers, Proxy, Url, grpc, header,
};
use gpupipe_wire::otlp;
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderValue, Method};
use serde::Deserialize;
use tonic::Code;
use tonic_types::StatusExt;

use crate::delivery::{self, Delivery, Format, OnFull, Outcome, Packing, Settings, Transport};

/// `type = "otlp"`
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The backend's URL. For HTTP, `/v1/metrics` is added unless the path ends with it.
    endpoint: Url,
    /// `grpc` or `http`.
    #[serde(default)]
    protocol: Protocol,
    /// `gzip`, `zstd` or `none`.
    #[serde(default)]
    compression: Codec,
    /// Turn Prometheus samples into OTLP by the compatibility specification.
    #[serde(default)]
    translate_prometheus: bool,
    /// Sent with every request.
    #[serde(default)]
    headers: Headers,
    /// The certificates to trust and to show.
    #[serde(default)]
    tls: ClientTls,
    /// The token, or the user and password.
    #[serde(default)]
    auth: Credentials,
    /// The proxy to go through.
    #[serde(default)]
    proxy: Proxy,
    /// The longest that one attempt may take.
    #[serde(default = "delivery::default_timeout")]
    timeout: Period,
    /// The size of the queue, compressed.
    #[serde(default = "delivery::default_queue_size")]
    max_queue_size: Size,
    /// What to do when the queue is full.
    #[serde(default)]
    on_full: OnFull,
    /// Drop what has waited for longer than this.
    max_queue_age: Option<Period>,
    /// Acknowledge only what would outlast a power cut.
    fsync: Option<Flag>,
    /// The most requests in flight.
    concurrency: Option<u32>,
    /// How long the backend may fail on a request before it is probed.
    give_up_after: Option<Period>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Protocol {
    #[default]
    Grpc,
    Http,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Codec {
    #[default]
    Gzip,
    Zstd,
    None,
}

impl component::Config<dyn Exporter> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let Self { endpoint, protocol, timeout, .. } = self;
        let access = Access::new(self.headers, self.tls, self.auth, self.proxy, context)?;

        let compression = match self.compression {
            Codec::Gzip => Compression::Gzip,
            Codec::Zstd => Compression::Zstd,
            Codec::None => Compression::None,
        };
        let is_compressed = compression != Compression::None;
        let base = endpoint.path().trim_end_matches('/');
        let mut fixed = HeaderMap::new();
        let (path, content_type, encoding_header) = match protocol {
            Protocol::Grpc if !base.is_empty() => {
                let fix = "remove the path, or set protocol = \"http\"";
                return Err(ConfigError::new("endpoint", "a gRPC endpoint has no path", fix));
            }
            Protocol::Grpc => {
                fixed.insert(TE, HeaderValue::from_static("trailers"));
                (otlp::GRPC_PATH.into(), grpc::CONTENT_TYPE, grpc::ENCODING)
            }
            Protocol::Http => {
                let base = base.strip_suffix(otlp::HTTP_PATH).unwrap_or(base);
                let path = format!("{base}{}", otlp::HTTP_PATH);
                (path, "application/x-protobuf", "content-encoding")
            }
        };
        fixed.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        if is_compressed {
            fixed.insert(encoding_header, HeaderValue::from_static(compression.name()));
        }
        let url = endpoint.with_path(&path);
        let connect = move || {
            let client = Client::new([&url], &access, timeout.0, protocol == Protocol::Grpc)?;
            Ok(Backend { client, url: url.clone(), fixed: fixed.clone(), protocol, is_compressed })
        };
        let encoder = move || crate::from_prometheus::encoder(self.translate_prometheus);
        let packing = Packing { format: Format::Otlp, compression };
        let settings =
            Settings::new(self.max_queue_size, self.max_queue_age, self.on_full, self.fsync)
                .with_concurrency(self.concurrency)?
                .giving_up_after(self.give_up_after);
        Ok(Box::new(Delivery::new(&context.meter, settings, encoder, packing, connect)))
    }
}

struct Backend {
    client: Client,
    url: Url,
    fixed: HeaderMap,
    protocol: Protocol,
    is_compressed: bool,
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
            (Ok(answer), Protocol::Grpc) => grpc_outcome(answer),
            (Ok(answer), Protocol::Http) if answer.status.is_success() => {
                Outcome::of_web_page(&answer).unwrap_or_else(|| accepted(&answer.body))
            }
            (Ok(answer), Protocol::Http) => {
                Outcome::of_failure(&answer, matches!(answer.status.as_u16(), 502..=504))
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

/// A success stays one even if its body cannot be read: sending again would duplicate.
fn accepted(body: &[u8]) -> Outcome {
    let otlp::Response { rejected_points, message } =
        otlp::Response::decode(body).unwrap_or_default();
    Outcome::Accepted { rejected: rejected_points, message }
}

fn grpc_outcome(answer: Answer) -> Outcome {
    let Some(status) = grpc::status(&answer.headers) else {
        // A proxy answered, or a server that doesn't speak gRPC. Neither has judged the data.
        return Outcome::of_failure(&answer, true);
    };
    let after = status.get_details_retry_info().map(|info| info.retry_delay.unwrap_or_default());
    let cause = format!("gRPC {:?}: {:.300}", status.code(), status.message());
    // These are to be retried, but do not say whether the data is the cause.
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
            let message = grpc::unframe(&answer.body).and_then(|(is_compressed, message)| {
                let named = Compression::parse(header(&answer.headers, grpc::ENCODING));
                named.filter(|_| is_compressed).unwrap_or(Compression::None).decompress(message)
            });
            accepted(&message.unwrap_or_default())
        }
        Code::ResourceExhausted if after.is_none() => Outcome::TooLarge(cause),
        _ if is_vague && after.is_none() => Outcome::Failed(cause),
        _ if is_vague => Outcome::Retry { after, cause },
        Code::Unavailable | Code::ResourceExhausted => Outcome::Retry { after, cause },
        // As over HTTP, data outlasts what an operator can fix.
        Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented => {
            Outcome::Retry { after, cause }
        }
        _ => Outcome::Rejected(cause),
    }
}
