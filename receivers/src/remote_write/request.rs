//! One request, from its headers to its answer.

use std::sync::Arc;

use gpupipe_wire::compress::Compression;
use gpupipe_wire::http::{Request, Response, header, text_reply};
use gpupipe_wire::{Rejections, remote_write};
use http::StatusCode;
use http::header::CONTENT_TYPE;

use super::PATH;
use crate::ingest::{Ingest, Refusal, content_encoding, expect_post};

pub(super) async fn answer(ingest: Arc<Ingest>, request: Request) -> Response {
    match take(&ingest, request).await {
        Ok(rejections) if rejections.total() == 0 => {
            let mut response = Response::default();
            *response.status_mut() = StatusCode::NO_CONTENT;
            response
        }
        // The specification's answer when some samples were kept: it must not be retried.
        Ok(rejections) => {
            ingest.account(&rejections, "a request");
            let (total, first) = (rejections.total(), rejections.example());
            text_reply(StatusCode::BAD_REQUEST, format_args!("{total} samples rejected: {first}"))
        }
        Err(refusal) => {
            ingest.refused(&refusal);
            refusal.complete(text_reply(refusal.status, &refusal.message))
        }
    }
}

async fn take(ingest: &Ingest, request: Request) -> Result<Rejections, Refusal> {
    let (head, body) = request.into_parts();
    // Read first: answering over an unread body resets the connection under the sender.
    let mut charge = ingest.allowance.charge();
    let body = charge.read(body).await?;
    expect_post(&head, PATH)?;
    let unsupported = |message| Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message);
    if !is_version_one(header(&head.headers, CONTENT_TYPE)) {
        return Err(unsupported("send remote write 1.0 (prometheus.WriteRequest)"));
    }
    let compression = content_encoding(&head.headers, Compression::Snappy);
    let compression = compression.ok_or_else(|| unsupported("compress the body with snappy"))?;
    let body = charge.decompress(body, compression)?;

    let mut batch = ingest.inlet.batch();
    let decoded = remote_write::decode(&body, &mut batch)?;
    ingest.submit(&head, batch, |batch, store| decoded.intern(batch, store)).await
}

/// A 2.0 request would read as an empty 1.0 one, and be acknowledged with nothing taken.
fn is_version_one(content_type: &str) -> bool {
    let mut parts = content_type.split(';').map(str::trim);
    let protobuf =
        |kind: &str| kind.is_empty() || kind.eq_ignore_ascii_case("application/x-protobuf");
    parts.next().is_some_and(protobuf)
        && parts.filter_map(|parameter| parameter.split_once('=')).all(|(name, value)| {
            !name.trim().eq_ignore_ascii_case("proto")
                || value.trim_matches([' ', '"']) == "prometheus.WriteRequest"
        })
}
