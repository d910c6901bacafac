//! The interface that every protocol's encoder has.
use gpupipe_model::cumulative::Accumulator;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Timestamp};

use crate::compress::Part;
use crate::rejections::Rejections;

/// An encoded protobuf request. Chunks joined end to end are a valid request too.
#[derive(Debug)]
pub struct Chunk {
    /// The request, uncompressed.
    pub bytes: Vec<u8>,
    /// The number of points in the request.
    pub points: u64,
}

/// Turns batches into requests.
pub trait Encoder: Send {
    /// Emits the batch as chunks of about a mebibyte, keeping each series' points in order.
    /// Returns the points that the protocol cannot carry.
    fn encode(&mut self, batch: &Batch, store: &Store, emit: &mut dyn FnMut(Chunk)) -> Rejections;

    /// Like [`encode`](Self::encode), but emits each chunk already compressed by snappy, with its
    /// number of points. Pass each part through a [`Recompressor`](crate::remote_write::Recompressor).
    ///
    /// Returns `None`, and emits nothing, if encoding and then compressing would be no slower.
    fn encode_snappy(
        &mut self,
        _batch: &Batch,
        _store: &Store,
        _emit: &mut dyn FnMut(Part, u64),
    ) -> Option<Rejections> {
        None
    }

    /// Sets gpupipe's time for the next batches. Until this is called, the encoder reads the clock.
    fn set_time(&mut self, _now: Timestamp) {}

    /// Evicts the cached names and label sets that have not been used lately.
    fn sweep(&mut self);

    /// Calls `keep` for each series id that the encoder depends on, so that the store keeps it.
    fn holds(&self, _keep: &mut dyn FnMut(SeriesId)) {}

    /// The running totals of delta series, if this encoder converts deltas to cumulative values.
    /// The caller [expires](Accumulator::expire) them.
    fn totals(&mut self) -> Option<&mut Accumulator> {
        None
    }
}
