//! Handles one remote write request, from authentication to the response.

use std::sync::Arc;

use gpupipe_net::http::{Request, Response, header, text_reply};
use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_wire::Rejections;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::remote_write::{self, Accepted, Counts, MESSAGE_V2};
use http::StatusCode;
use http::header::CONTENT_TYPE;

use crate::ingest::{Ingest, Refusal, content_encoding, expect_post};

/// The path that senders post to.
pub(super) const PATH: &str = "/api/v1/write";

/// A version of the remote write protocol.
#[derive(Clone, Copy, PartialEq)]
enum Version {
    One,
    Two,
}

impl Version {
    /// Reads the version from a `Content-Type`, or returns `None` if the type is not remote write.
    /// The body is no guide, because each version decodes as an empty request of the other.
    fn of(content_type: &str) -> Option<Self> {
        let mut parts = content_type.split(';').map(str::trim);
        let media_type = parts.next()?;
        if !media_type.is_empty() && !media_type.eq_ignore_ascii_case("application/x-protobuf") {
            return None;
        }
        let mut parameters = parts.filter_map(|parameter| parameter.split_once('='));
        let message = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("proto"));
        match message.map(|(_, value)| value.trim_matches([' ', '"'])) {
            None | Some("prometheus.WriteRequest") => Some(Self::One),
            Some(name) if name.eq_ignore_ascii_case(MESSAGE_V2) => Some(Self::Two),
            Some(_) => None,
        }
    }

    /// Returns the protocol's name in the debug log.
    fn name(self) -> &'static str {
        match self {
            Self::One => "remote_write/1.0",
            Self::Two => "remote_write/2.0",
        }
    }
}

/// What was written and what was rejected, of a request whose points reached the pipelines in whole
/// or in part.
struct Submitted {
    rejections: Rejections,
    written: Counts,
}

/// Returns the receiver's counter of dropped exemplars, registering it if need be.
pub(super) fn dropped_exemplars(meter: &Meter) -> Counter {
    let help = "Exemplars that were not valid, or came without a point of their series.";
    meter.counter("gpupipe_exemplars_dropped_total", help, &[])
}

/// Authenticates a request, submits its points, and builds the response.
pub(super) async fn handle(ingest: Arc<Ingest>, request: Request) -> Response {
    let request = match ingest.authenticate(request).await {
        Ok(request) => request,
        Err(refusal) => {
            ingest.record_refusal(&refusal);
            return text_reply(refusal.status, refusal.message);
        }
    };
    let version = Version::of(header(request.headers(), CONTENT_TYPE));
    let (mut response, written) = match receive(&ingest, request, version).await {
        Ok(submitted) => (acknowledge(&ingest, &submitted.rejections), submitted.written),
        Err(refusal) => {
            ingest.record_refusal(&refusal);
            (refusal.add_headers(text_reply(refusal.status, &refusal.message)), Counts::default())
        }
    };
    if version == Some(Version::Two) {
        written.write_headers(response.headers_mut());
    }
    response
}

/// Builds the response to a request that was submitted: 204, or 400 if some samples were rejected.
/// The specification asks for 400 there, so that the samples which were kept are not sent again.
fn acknowledge(ingest: &Ingest, rejections: &Rejections) -> Response {
    let rejected = rejections.total();
    let mut response = Response::default();
    if rejected == 0 {
        *response.status_mut() = StatusCode::NO_CONTENT;
    } else {
        ingest.record_rejections(rejections, "a request");
        let message = format!("{rejected} samples rejected: {}", rejections.example());
        response = text_reply(StatusCode::BAD_REQUEST, message);
    }
    tracing::debug!(
        parent: ingest.span(),
        status = response.status().as_u16(),
        rejected,
        "acknowledged a request"
    );
    response
}

/// Reads and decodes a request's body, and hands its points to the pipelines.
async fn receive(
    ingest: &Ingest,
    request: Request,
    version: Option<Version>,
) -> Result<Submitted, Refusal> {
    let (head, body) = request.into_parts();
    // Read the body before any check: a response over an unread body resets the sender's
    // connection.
    let mut charge = ingest.body_budget.charge();
    let body = charge.read(body).await?;
    expect_post(&head, PATH)?;
    let unsupported = |message| Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message);
    let Some(version) = version else {
        return Err(unsupported("send remote write 1.0 or 2.0, as application/x-protobuf"));
    };
    let compression = content_encoding(&head.headers, Compression::Snappy)
        .ok_or_else(|| unsupported("compress the body with snappy or zstd"))?;
    let body = charge.decompress(body, compression)?;

    let mut batch = ingest.appender.batch();
    let decoded = match version {
        Version::One => remote_write::decode(&body, &mut batch)?,
        Version::Two => remote_write::decode_v2(&body, &mut batch)?,
    };
    let mut taken = Accepted::default();
    let intern = |batch: &mut _, store: &mut _| {
        let (rejections, counted) = decoded.intern_counting(batch, store);
        taken = counted;
        rejections
    };
    let rejections = ingest.submit(&head, version.name(), body.len(), batch, intern).await?;
    if taken.dropped_exemplars > 0 {
        dropped_exemplars(ingest.appender.meter()).add(taken.dropped_exemplars);
    }
    Ok(Submitted { rejections, written: taken.written })
}
