//! What is sent to a remote-write backend, and what its answers mean.

use bytes::Bytes;
use gpupipe_wire::Encoder;
use gpupipe_wire::http::{Client, Url};
use gpupipe_wire::remote_write::RemoteWriteEncoder;
use gpupipe_wire::translate::Options;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use serde::Deserialize;

use crate::delivery::{Outcome, Transport};

#[derive(Clone, Copy, Default, Deserialize)]
pub(super) enum Version {
    #[default]
    #[serde(rename = "1.0")]
    One,
}

/// The keys that choose what is sent beside samples. `None` is the version's default.
#[derive(Clone, Copy)]
#[allow(dead_code)]
pub(super) struct Content {
    pub version: Version,
    pub metadata: Option<bool>,
    pub exemplars: Option<bool>,
    pub native_histograms: Option<bool>,
}

pub(super) fn encoder(_: Content, options: Options) -> Box<dyn Encoder> {
    Box::new(RemoteWriteEncoder::new(options))
}

pub(super) struct Backend {
    client: Client,
    url: Url,
    fixed: HeaderMap,
}

impl Backend {
    /// `name` is the exporter's, for the log.
    pub(super) fn new(client: Client, url: Url, _: Content, _name: &str) -> Self {
        let mut fixed = HeaderMap::new();
        fixed.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        fixed.insert(CONTENT_ENCODING, HeaderValue::from_static("snappy"));
        fixed.insert("x-prometheus-remote-write-version", HeaderValue::from_static("0.1.0"));
        Self { client, url, fixed }
    }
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
