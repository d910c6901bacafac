//! Reads request bodies within limits of size, time and memory.

use std::time::Duration;

use bytes::Bytes;
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::memory::{self, Memory};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::scratch::Scratch;
use gpupipe_wire::{DecodeError, MAX_BODY_BYTES};
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the rest of a refused request body is read and discarded.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Why a request body could not be read or decompressed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum BodyError {
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error("the body broke off: {0}")]
    Broken(#[from] hyper::Error),
    #[error("the body took over {} s to arrive", READ_TIMEOUT.as_secs())]
    Slow,
    #[error("gpupipe is near its `memory_limit`; try again later")]
    Busy,
}

impl BodyError {
    /// The HTTP status that tells the sender of this error.
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Decode(DecodeError::Malformed(_)) | Self::Broken(_) => StatusCode::BAD_REQUEST,
            Self::Decode(DecodeError::TooLarge(_)) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Slow => StatusCode::REQUEST_TIMEOUT,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

/// The memory budget that all request bodies in flight share.
#[derive(Clone)]
pub struct BodyBudget(Memory);

impl BodyBudget {
    /// Makes the memory budget for the request bodies of the receiver that writes to `appender`.
    pub fn new(appender: &Appender) -> Self {
        Self(appender.memory().clone())
    }

    /// Starts counting the memory of one request.
    pub fn charge(&self) -> Charge {
        Charge { held: self.0.charge(), max_bytes: MAX_BODY_BYTES.min(self.0.limit() / 8) }
    }
}

/// The memory that one request holds. Dropping the charge returns it to the [`BodyBudget`].
pub struct Charge {
    held: memory::Charge,
    /// The largest body allowed, both before and after decompression.
    max_bytes: usize,
}

impl Charge {
    fn check(&self, bytes: usize) -> Result<(), BodyError> {
        if bytes <= self.max_bytes {
            return Ok(());
        }
        if self.max_bytes == MAX_BODY_BYTES {
            return Err(DecodeError::body_too_large().into());
        }
        Err(BodyError::Decode(DecodeError::TooLarge(format!(
            "the body is over the limit of {} MiB, an eighth of `memory_limit`",
            self.max_bytes >> 20
        ))))
    }

    /// Returns a callback that counts each piece of one request body against the memory budget. The
    /// callback fails if the body is too large, or if the budget has no room.
    fn byte_counter(&mut self) -> impl FnMut(usize) -> Result<(), BodyError> {
        let mut bytes = 0usize;
        move |more| {
            bytes = bytes.saturating_add(more);
            self.check(bytes)?;
            if self.held.add(more) { Ok(()) } else { Err(BodyError::Busy) }
        }
    }

    /// Reads a whole request body, without decompressing it.
    pub async fn read(&mut self, mut body: Incoming) -> Result<Bytes, BodyError> {
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        let read = async {
            self.check(announced)?;
            collect(&mut body, self.byte_counter()).await
        };
        let read = tokio::time::timeout(READ_TIMEOUT, read).await.map_err(|_| BodyError::Slow)?;
        match &read {
            Ok(bytes) => tracing::debug!(bytes = bytes.len(), "request body read"),
            Err(error) => {
                tracing::debug!(%error, "request body refused");
                // Many senders read no response until they have written the whole body. A separate
                // task drains the body, so that the response is not delayed.
                let drain = async move { while let Some(Ok(_)) = body.frame().await {} };
                tokio::spawn(tokio::time::timeout(DRAIN_TIMEOUT, drain));
            }
        }
        read
    }

    /// Decompresses a request body, charging the output as it grows.
    pub fn decompress(
        &mut self,
        body: Bytes,
        compression: Compression,
    ) -> Result<Bytes, BodyError> {
        let bytes = body.len();
        let plain = compression.decompress_within(body, self.byte_counter())?;
        let encoding = compression.name();
        tracing::debug!(encoding, bytes, plain_bytes = plain.len(), "request body decompressed");
        Ok(plain)
    }
}

/// Joins a body's data frames, calling `charge` with the size of each before keeping it. Trailers
/// are ignored.
async fn collect(
    body: &mut Incoming,
    mut charge: impl FnMut(usize) -> Result<(), BodyError>,
) -> Result<Bytes, BodyError> {
    // Content-Length is only the sender's claim, so no memory is reserved for it.
    let mut bytes = Scratch::new(0);
    while let Some(frame) = body.frame().await {
        let Ok(data) = frame?.into_data() else { continue };
        if bytes.as_ref().len() + data.len() > MAX_BODY_BYTES {
            return Err(DecodeError::body_too_large().into());
        }
        charge(data.len())?;
        bytes.extend(&data);
    }
    Ok(Bytes::from_owner(bytes))
}
