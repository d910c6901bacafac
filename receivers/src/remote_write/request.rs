//! One request, from its headers to its answer.

use std::sync::Arc;

use gpupipe_net::http::{Request, Response, header, text_reply};
use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_wire::Rejections;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::remote_write::{self, Counts, MESSAGE_V2, Taken};
use http::StatusCode;
use http::header::CONTENT_TYPE;

use super::PATH;
use crate::ingest::{Ingest, Refusal, content_encoding, expect_post};

#[derive(Clone, Copy, PartialEq)]
enum Version {
    One,
    Two,
}

pub(super) fn dropped_exemplars(meter: &Meter) -> Counter {
    let help = "Exemplars that were not valid, or came without a point of their series.";
    meter.counter("gpupipe_exemplars_dropped_total", help, &[])
}

pub(super) async fn answer(ingest: Arc<Ingest>, request: Request) -> Response {
    let version = version(header(request.headers(), CONTENT_TYPE));
    let (mut response, written) = match take(&ingest, request, version).await {
        Ok((rejections, written)) if rejections.total() == 0 => {
            let mut response = Response::default();
            *response.status_mut() = StatusCode::NO_CONTENT;
            (response, written)
        }
        // The specification's answer when some samples were kept: it must not be retried.
        Ok((rejections, written)) => {
            ingest.account(&rejections, "a request");
            let (total, first) = (rejections.total(), rejections.example());
            let message = format_args!("{total} samples rejected: {first}");
            (text_reply(StatusCode::BAD_REQUEST, message), written)
        }
        Err(refusal) => {
            ingest.refused(&refusal);
            (refusal.complete(text_reply(refusal.status, &refusal.message)), Counts::default())
        }
    };
    if version == Some(Version::Two) {
        written.announce(response.headers_mut());
    }
    response
}

async fn take(
    ingest: &Ingest,
    request: Request,
    version: Option<Version>,
) -> Result<(Rejections, Counts), Refusal> {
    let (head, body) = request.into_parts();
    // Read first: answering over an unread body resets the connection under the sender.
    let mut charge = ingest.allowance.charge();
    let body = charge.read(body).await?;
    expect_post(&head, PATH)?;
    let unsupported = |message| Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message);
    let decode = match version {
        Some(Version::One) => remote_write::decode,
        Some(Version::Two) => remote_write::decode_v2,
        None => return Err(unsupported("send remote write 1.0 or 2.0, as application/x-protobuf")),
    };
    let compression = content_encoding(&head.headers, Compression::Snappy)
        .ok_or_else(|| unsupported("compress the body with snappy or zstd"))?;
    let body = charge.decompress(body, compression)?;

    let mut batch = ingest.appender.batch();
    let decoded = decode(&body, &mut batch)?;
    let mut taken = Taken::default();
    let intern = |batch: &mut _, store: &mut _| {
        let (rejections, counted) = decoded.intern_counting(batch, store);
        taken = counted;
        rejections
    };
    let rejections = ingest.submit(&head, batch, intern).await?;
    if taken.dropped_exemplars > 0 {
        dropped_exemplars(ingest.appender.meter()).add(taken.dropped_exemplars);
    }
    Ok((rejections, taken.written))
}

/// By the content type alone: each version would read as an empty request of the other.
fn version(content_type: &str) -> Option<Version> {
    let mut parts = content_type.split(';').map(str::trim);
    parts
        .next()
        .filter(|own| own.is_empty() || own.eq_ignore_ascii_case("application/x-protobuf"))?;
    let mut parameters = parts.filter_map(|parameter| parameter.split_once('='));
    let message = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("proto"));
    match message.map(|(_, value)| value.trim_matches([' ', '"'])) {
        None | Some("prometheus.WriteRequest") => Some(Version::One),
        Some(name) => name.eq_ignore_ascii_case(MESSAGE_V2).then_some(Version::Two),
    }
}
