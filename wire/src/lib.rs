//! The OTLP, remote write and text codecs. They do no I/O: the transports are in `gpupipe-net`.
//!
//! A decoder works in two steps. `decode` walks the bytes into a batch and needs no shared state; if
//! it fails, nothing has changed. `intern` then names each point's series by looking up each
//! distinct label set in the store, and parses one in full only on a miss.
//!
//! An [`Encoder`] keeps the encoded form of each name and label set, and copies it per point.

pub mod cache;
pub mod compress;
mod distinct;
pub mod otlp;
mod outcome;
mod proto;
pub mod remote_write;
pub mod scratch;
mod snappy;
pub mod split;
pub mod text;
pub mod translate;

use gpupipe_model::Batch;
use gpupipe_model::cumulative::Accumulator;
use gpupipe_model::store::{SeriesId, Store, Syntax};
pub use outcome::{DecodeError, MAX_BODY_BYTES, Rejections};

/// The size at which an encoder starts a new chunk.
const CHUNK_BYTES: usize = 1 << 20;

/// A whole protobuf request. Chunks joined end to end are one request too.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Chunk {
    pub bytes: Vec<u8>,
    pub points: u64,
}

/// Turns batches into requests.
pub trait Encoder: Send {
    /// Emits the batch as chunks of about a mebibyte, keeping each series' points in order.
    /// Returns the points that the protocol cannot carry.
    fn encode(&mut self, batch: &Batch, store: &Store, emit: &mut dyn FnMut(Chunk)) -> Rejections;

    /// As [`encode`](Self::encode), with each chunk compressed by snappy, and its points. `None`,
    /// with nothing done, unless that is quicker than compressing the chunks. The parts need a
    /// [`Review`](remote_write::Review).
    fn encode_snappy(
        &mut self,
        _batch: &Batch,
        _store: &Store,
        _emit: &mut dyn FnMut(compress::Part, u64),
    ) -> Option<Rejections> {
        None
    }

    /// Forgets the fragments that it has not used lately.
    fn sweep(&mut self);

    /// Names the series whose ids it depends on, so that no sweep removes them.
    fn holds(&self, _keep: &mut dyn FnMut(SeriesId)) {}

    /// Its totals of deltas, if it adds them up.
    fn totals(&mut self) -> Option<&mut Accumulator> {
        None
    }
}

/// Every kind of spelling that a decoder gives the store, listed here so that none is used twice.
#[derive(Clone, Copy)]
enum Spelling {
    RemoteWrite,
    Otlp,
    Text,
    TextBucket,
    TextQuantile,
    RemoteWriteTwo,
    NativeHistogram,
    /// The `_count` line of the histogram with this name.
    CountOf,
}

impl From<Spelling> for Syntax {
    fn from(spelling: Spelling) -> Self {
        Self(spelling as u8)
    }
}
