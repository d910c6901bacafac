//! Reads request bodies within limits of size, time and memory.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::compress::Compression;
use crate::{DecodeError, MAX_BODY_BYTES};

const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// For all of a listener's requests together. The largest request fits, compressed and plain.
const IN_FLIGHT_BYTES: usize = 4 * MAX_BODY_BYTES;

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
    #[error("too many bytes are in flight; try again later")]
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

/// The memory that one receiver's request bodies may hold at once.
#[derive(Clone)]
pub struct Allowance(Arc<Semaphore>);

impl Allowance {
    /// That of the receiver which feeds this inlet.
    pub fn new(_: &gpupipe_pipeline::engine::Inlet) -> Self {
        Self(Arc::new(Semaphore::new(IN_FLIGHT_BYTES)))
    }

    /// An account for one request.
    pub fn charge(&self) -> Charge {
        Charge { allowance: self.clone(), held: None }
    }
}

/// One request's part of an [`Allowance`], given back when this is dropped.
pub struct Charge {
    allowance: Allowance,
    held: Option<OwnedSemaphorePermit>,
}

impl Charge {
    fn add(&mut self, bytes: usize) -> Result<(), BodyError> {
        let more = self.allowance.0.clone().try_acquire_many_owned(bytes as u32);
        let more = more.map_err(|_| BodyError::Busy)?;
        match &mut self.held {
            Some(held) => held.merge(more),
            None => self.held = Some(more),
        }
        Ok(())
    }

    /// The whole body, as it was sent.
    pub async fn read(&mut self, body: Incoming) -> Result<Bytes, BodyError> {
        let read = tokio::time::timeout(READ_TIMEOUT, collect(body, |bytes| self.add(bytes)));
        Ok(read.await.map_err(|_| BodyError::Slow)??.0)
    }

    /// The plain form of a body.
    pub fn decompress(&mut self, body: Bytes, how: Compression) -> Result<Bytes, BodyError> {
        let plain = how.decompress(body)?;
        self.add(if how == Compression::None { 0 } else { plain.len() })?;
        Ok(plain)
    }
}

/// A body and its trailers. `charge` is told of each piece before it is kept.
pub(super) async fn collect(
    mut body: Incoming,
    mut charge: impl FnMut(usize) -> Result<(), BodyError>,
) -> Result<(Bytes, HeaderMap), BodyError> {
    let announced = body.size_hint().lower();
    if announced > MAX_BODY_BYTES as u64 {
        return Err(DecodeError::body_too_large().into());
    }
    // An announced size is only a claim, so it reserves little.
    let mut bytes = Vec::with_capacity((announced as usize).min(1 << 20));
    let mut trailers = HeaderMap::new();
    while let Some(frame) = body.frame().await {
        match frame?.into_data() {
            Ok(data) if bytes.len() + data.len() > MAX_BODY_BYTES => {
                return Err(DecodeError::body_too_large().into());
            }
            Ok(data) => charge(data.len()).map(|()| bytes.extend_from_slice(&data))?,
            Err(frame) => trailers = frame.into_trailers().unwrap_or_default(),
        }
    }
    Ok((bytes.into(), trailers))
}
