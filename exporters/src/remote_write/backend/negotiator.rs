//! Negotiates the remote-write version with a backend, and classifies the backend's responses.

use std::time::Duration;

use bytes::Bytes;
use gpupipe_net::http::{Client, ClientResponse, Url};
use gpupipe_wire::compress::Compression::Snappy;
use gpupipe_wire::remote_write::{self, Counts, Downgrade};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use tokio::time::Instant;
use tracing::Span;

use super::version::Version;
use crate::delivery::Outcome;

/// How long 1.0 is sent before 2.0 is tried again, in case the backend has been upgraded.
const FALLBACK_PERIOD: Duration = Duration::from_secs(600);
/// How often metric metadata is resent after falling back to 1.0.
const METADATA_PERIOD: Duration = Duration::from_secs(60);
/// A snappy-compressed 2.0 request with no series, and only the empty symbol.
const EMPTY_V2: &[u8] = b"\x02\x04\x22\x00";

/// The outcome of a request, with the detail that tells whether native histograms caused a failure.
pub(super) struct Reply {
    pub outcome: Outcome,
    /// The summary of the response, if its status was 500.
    pub internal_error: Option<String>,
}

impl From<Outcome> for Reply {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, internal_error: None }
    }
}

impl From<&ClientResponse> for Reply {
    fn from(response: &ClientResponse) -> Self {
        let outcome = if response.status.is_success() {
            Outcome::of_web_page(response).unwrap_or(Outcome::ACCEPTED)
        } else {
            Outcome::of_failure(response, response.status.is_server_error())
        };
        let is_internal = response.status == StatusCode::INTERNAL_SERVER_ERROR;
        Self { outcome, internal_error: is_internal.then(|| response.summary()) }
    }
}

/// What is known about the remote-write version that the backend accepts.
#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The config asks for 1.0.
    One,
    /// The config asks for 2.0, and the backend has not been asked yet.
    Untried,
    /// The backend accepts 2.0.
    Two,
    /// The backend has refused 2.0, and is sent 1.0 for now.
    FallenBack { until: Instant },
}

/// Sends requests in the configured remote-write version, and falls back from 2.0 to 1.0 if needed.
pub(super) struct Negotiator {
    client: Client,
    url: Url,
    span: Span,
    v1_headers: HeaderMap,
    v2_headers: HeaderMap,
    state: State,
    /// Whether the fallback to remote write 1.0 has been logged.
    has_warned: bool,
    downgrade: Downgrade,
    metadata_sent: Instant,
}

fn headers(content_type: &'static str, version: &'static str) -> HeaderMap {
    let mut fixed = HeaderMap::new();
    fixed.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    fixed.insert(CONTENT_ENCODING, HeaderValue::from_static("snappy"));
    fixed.insert("x-prometheus-remote-write-version", HeaderValue::from_static(version));
    fixed
}

fn unreadable(error: impl std::fmt::Display) -> Outcome {
    Outcome::Rejected(format!("the queued data cannot be read: {error}"))
}

impl Negotiator {
    pub(super) fn new(client: Client, url: Url, version: Version, span: Span) -> Self {
        Self {
            client,
            url,
            span,
            v1_headers: headers("application/x-protobuf", "0.1.0"),
            // The content type must have no space after its semicolon. With a space, Prometheus
            // answers 204 and stores nothing.
            v2_headers: headers(
                "application/x-protobuf;proto=io.prometheus.write.v2.Request",
                "2.0.0",
            ),
            state: if version == Version::One { State::One } else { State::Untried },
            has_warned: false,
            downgrade: Downgrade::default(),
            metadata_sent: Instant::now(),
        }
    }

    /// Sends a body of queued blocks, converted to the version that the backend accepts.
    pub(super) async fn send(&mut self, body: Bytes) -> Reply {
        let reply = match self.state {
            State::One => self.post(Version::One, body).await.map(|response| (&response).into()),
            _ => self.negotiate(body).await,
        };
        reply.unwrap_or_else(Reply::from)
    }

    async fn post(&self, version: Version, body: Bytes) -> Result<ClientResponse, Outcome> {
        let headers = match version {
            Version::One => &self.v1_headers,
            Version::Two => &self.v2_headers,
        };
        let response = self.client.send(Method::POST, &self.url, headers, body);
        response
            .await
            .map_err(|error| Outcome::Failed(format!("cannot reach {}: {error}", self.url)))
    }

    /// Sends a body as 2.0 unless the backend is known, or found, to accept only 1.0.
    async fn negotiate(&mut self, body: Bytes) -> Result<Reply, Outcome> {
        if matches!(self.state, State::FallenBack { until } if until <= Instant::now()) {
            self.state = State::Untried;
        }
        if self.state == State::Untried {
            // Prometheus stores a request that it refuses with 415, and would then refuse the same
            // samples in 1.0 as out of order. So the version is tried with an empty request.
            let response = self.post(Version::Two, Bytes::from_static(EMPTY_V2)).await?;
            match (response.status, Reply::from(&response)) {
                (StatusCode::UNSUPPORTED_MEDIA_TYPE, _) => self.fall_back(&response),
                (StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT, reply)
                | (_, reply @ Reply { outcome: Outcome::Retry { .. }, internal_error: None }) => {
                    return Ok(reply);
                }
                _ => self.state = State::Two,
            }
        }
        let queued = Snappy.decompress(body).map_err(unreadable)?;
        if self.state != State::Two {
            return self.send_as_v1(&queued).await;
        }

        let (request, sent) = remote_write::to_v2(&queued).map_err(unreadable)?;
        let response =
            self.post(Version::Two, Snappy.body(request).map_err(unreadable)?.into()).await?;
        let reply = Reply::from(&response);
        let is_success = matches!(reply.outcome, Outcome::Accepted { .. });
        match (response.status, Counts::from_headers(&response.headers)) {
            (StatusCode::UNSUPPORTED_MEDIA_TYPE, _) => self.fall_back(&response),
            // A success with no written counts means that the backend read the 2.0 request as an
            // empty 1.0 request, unless the request had nothing to count.
            (_, None) if is_success && sent != Counts::default() => self.fall_back(&response),
            // A 400 with no counts of written samples may mean that the backend cannot read 2.0, or
            // that the data is bad. Resending the request as 1.0 shows which.
            (StatusCode::BAD_REQUEST, None) => {
                let again = self.send_as_v1(&queued).await?;
                if matches!(again.outcome, Outcome::Accepted { .. }) {
                    self.fall_back(&response);
                }
                return Ok(again);
            }
            // A partly written request must not be sent again, either whole or in halves.
            (status, Some(written))
                if is_success
                    || status == StatusCode::BAD_REQUEST && written != Counts::default() =>
            {
                let rejected = sent.samples.saturating_sub(written.samples)
                    + sent.histograms.saturating_sub(written.histograms);
                let message = format!("the backend did not write them all: {}", response.summary());
                return Ok(Outcome::Accepted { rejected, message }.into());
            }
            _ => return Ok(reply),
        }
        self.send_as_v1(&queued).await
    }

    async fn send_as_v1(&mut self, queued: &[u8]) -> Result<Reply, Outcome> {
        if self.metadata_sent.elapsed() >= METADATA_PERIOD {
            self.metadata_sent = Instant::now();
            self.downgrade.forget();
        }
        let request = self.downgrade.request(queued).map_err(unreadable)?;
        let body = Snappy.body(request).map_err(unreadable)?;
        Ok((&self.post(Version::One, body.into()).await?).into())
    }

    fn fall_back(&mut self, response: &ClientResponse) {
        self.state = State::FallenBack { until: Instant::now() + FALLBACK_PERIOD };
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                parent: &self.span,
                "the backend does not take remote write 2.0 (it answered {}), so 1.0 is sent",
                response.status
            );
        }
    }
}
