//! Pushes Prometheus remote write 1.0.

use bytes::Bytes;
use gpupipe_pipeline::component::{self, Context, Exporter};
use gpupipe_pipeline::config::{ConfigError, Period, Size};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::http::{Client, Headers, Url};
use gpupipe_wire::remote_write::RemoteWriteEncoder;
use gpupipe_wire::translate::{Options, ResourceAttributes};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use serde::Deserialize;

use crate::delivery::{self, Delivery, OnFull, Outcome, Packing, Transport};

/// `type = "remote_write"`
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The backend's write URL, path included.
    url: Url,
    /// The protocol's version. Only `"1.0"`.
    #[serde(default, rename = "version")]
    _version: Version,
    /// Sent with every request.
    #[serde(default)]
    headers: Headers,
    /// The longest that one attempt may take.
    #[serde(default = "delivery::default_timeout")]
    timeout: Period,
    /// The size of the queue, compressed.
    #[serde(default = "delivery::default_queue_size")]
    max_queue_size: Size,
    /// What to do when the queue is full.
    #[serde(default)]
    on_full: OnFull,
    /// Add the unit and `_total` to OTLP names.
    #[serde(default = "crate::yes")]
    suffixes: bool,
    /// Add the `otel_scope_*` labels.
    #[serde(default)]
    scope_labels: bool,
    /// Where OTLP resource attributes go.
    #[serde(default)]
    resource_attributes: ResourceAttributes,
}

#[derive(Default, Deserialize)]
enum Version {
    #[default]
    #[serde(rename = "1.0")]
    One,
}

impl component::Config<dyn Exporter> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let Self { url, headers, timeout, suffixes, scope_labels, resource_attributes, .. } = self;
        let encoder =
            RemoteWriteEncoder::new(Options { suffixes, scope_labels, resource_attributes });
        let connect = move || {
            let client = Client::new([&url], &headers, timeout.0, false)?;
            let mut fixed = HeaderMap::new();
            fixed.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
            fixed.insert(CONTENT_ENCODING, HeaderValue::from_static("snappy"));
            fixed.insert("x-prometheus-remote-write-version", HeaderValue::from_static("0.1.0"));
            Ok(Backend { client, url: url.clone(), fixed })
        };
        let (queue, packing) =
            ((self.max_queue_size, self.on_full), Packing::compressed(Compression::Snappy));
        Ok(Box::new(Delivery::new(&context.meter, queue, encoder, packing, connect)))
    }
}

struct Backend {
    client: Client,
    url: Url,
    fixed: HeaderMap,
}

impl Transport for Backend {
    async fn send(&mut self, body: Bytes) -> Outcome {
        match self.client.send(Method::POST, &self.url, &self.fixed, body).await {
            Ok(answer) if answer.status.is_success() => {
                Outcome::of_web_page(&answer).unwrap_or(Outcome::ACCEPTED)
            }
            Ok(answer) => Outcome::of_failure(&answer, answer.status.is_server_error()),
            Err(error) => Outcome::retry(format_args!("cannot reach {}: {error}", self.url)),
        }
    }
}
