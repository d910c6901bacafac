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
/// How long the rest of a refused body is read, and thrown away.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Why a body could not be had.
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
    /// The answer to a request with such a body.
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Decode(DecodeError::Malformed(_)) | Self::Broken(_) => StatusCode::BAD_REQUEST,
            Self::Decode(DecodeError::TooLarge(_)) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Slow => StatusCode::REQUEST_TIMEOUT,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

/// The memory that request bodies may hold at once.
#[derive(Clone)]
pub struct Allowance(Memory);

impl Allowance {
    /// That of the receiver which feeds this inlet.
    pub fn new(appender: &Appender) -> Self {
        Self(appender.memory().clone())
    }

    /// An account for one request.
    pub fn charge(&self) -> Charge {
        Charge { held: self.0.charge(), max_bytes: MAX_BODY_BYTES.min(self.0.limit() / 8) }
    }
}

/// One request's part of an [`Allowance`], given back when this is dropped.
pub struct Charge {
    held: memory::Charge,
    /// Of its body, before and after decompression.
    max_bytes: usize,
}

impl Charge {
    fn check(&self, bytes: usize) -> Result<(), BodyError> {
        match self.max_bytes {
            most if bytes <= most => Ok(()),
            MAX_BODY_BYTES => Err(DecodeError::body_too_large().into()),
            most => Err(BodyError::Decode(DecodeError::TooLarge(format!(
                "the body is over the limit of {} MiB, an eighth of `memory_limit`",
                most >> 20
            )))),
        }
    }

    /// Takes the pieces of one body.
    fn byte_counter(&mut self) -> impl FnMut(usize) -> Result<(), BodyError> {
        let mut bytes = 0usize;
        move |more| {
            bytes = bytes.saturating_add(more);
            self.check(bytes)?;
            self.held.add(more).then_some(()).ok_or(BodyError::Busy)
        }
    }

    /// The whole body, as it was sent.
    pub async fn read(&mut self, mut body: Incoming) -> Result<Bytes, BodyError> {
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        let read = async {
            self.check(announced)?;
            collect(&mut body, self.byte_counter()).await
        };
        let read = tokio::time::timeout(READ_TIMEOUT, read).await.map_err(|_| BodyError::Slow)?;
        if read.is_err() {
            // Many senders read no answer until they have written all. The answer does not wait.
            let drain = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(tokio::time::timeout(DRAIN_TIMEOUT, drain));
        }
        read
    }

    /// The plain form of a body.
    pub fn decompress(&mut self, body: Bytes, how: Compression) -> Result<Bytes, BodyError> {
        how.decompress_within(body, self.byte_counter())
    }
}

/// `charge` is told of each piece before it is kept. Trailers are ignored.
async fn collect(
    body: &mut Incoming,
    mut charge: impl FnMut(usize) -> Result<(), BodyError>,
) -> Result<Bytes, BodyError> {
    // An announced size is only a claim, so it reserves nothing.
    let mut bytes = Scratch::new(0);
    while let Some(frame) = body.frame().await {
        match frame?.into_data() {
            Ok(data) if bytes.as_ref().len() + data.len() > MAX_BODY_BYTES => {
                return Err(DecodeError::body_too_large().into());
            }
            Ok(data) => charge(data.len()).map(|()| bytes.extend(&data))?,
            Err(_) => {}
        }
    }
    Ok(Bytes::from_owner(bytes))
}
