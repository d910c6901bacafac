//! Blocks: the compressed units that a queue stores, and that requests are joined from.

use std::io;
use std::sync::Arc;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_wire::compress::{Compression, Part};
use gpupipe_wire::otlp::json;
use gpupipe_wire::split::Items;
use gpupipe_wire::{Chunk, DecodeError, Encoder, otlp, remote_write};

/// The size of the temporary store that one block is decoded into.
const SCRATCH_STORE_BYTES: usize = 64 << 20;

/// The protocol of a block's uncompressed bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    RemoteWrite,
    Otlp,
    /// One line of OTLP/JSON.
    Json,
}

/// The protocol and compression of an exporter's blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Packing {
    pub format: Format,
    pub compression: Compression,
}

impl Packing {
    pub(super) fn is_file(self) -> bool {
        self.format == Format::Json
    }

    /// Compresses an encoded chunk into a block that was queued at `time`.
    pub(super) fn pack(self, Chunk { bytes, points }: Chunk, time: Timestamp) -> io::Result<Block> {
        let plain = if self.format == Format::Json { json::from_protobuf(&bytes)? } else { bytes };
        Ok(Block { part: Arc::new(self.compression.compress(plain)?), packing: self, points, time })
    }
}

/// A compressed request. Blocks with the same packing can be joined into one larger request.
#[derive(Clone, Debug)]
pub(super) struct Block {
    pub part: Arc<Part>,
    pub packing: Packing,
    pub points: u64,
    /// When the block was queued.
    pub time: Timestamp,
}

impl Block {
    fn plain(&self) -> Result<bytes::Bytes, DecodeError> {
        let mut body = Vec::new();
        self.packing.compression.join([&*self.part].into_iter(), &mut body);
        self.packing.compression.decompress(body.into())
    }

    fn protobuf(&self) -> Result<bytes::Bytes, DecodeError> {
        let plain = self.plain()?;
        if self.packing.is_file() { Ok(json::to_protobuf(&plain)?.into()) } else { Ok(plain) }
    }

    /// Decodes the block's points into a new store.
    pub(super) fn decode(&self) -> Result<(Batch, Store), DecodeError> {
        let plain = self.protobuf()?;
        let mut batch = Batch::default();
        let mut store = Store::new(SCRATCH_STORE_BYTES);
        if self.packing.format == Format::RemoteWrite {
            remote_write::decode(&plain, &mut batch)?.intern(&mut batch, &mut store);
        } else {
            otlp::decode(&plain, &mut batch)?.intern(&mut batch, &mut store);
        }
        Ok((batch, store))
    }

    /// Splits the block in two. Returns `None` if it is a single item.
    pub(super) fn halve(&self) -> Option<[Self; 2]> {
        let half_of = |index: usize, _, total: usize| if index < total.div_ceil(2) { 0 } else { 1 };
        let halves = self.partition(2, half_of)?;
        halves.into_iter().flatten().collect::<Vec<_>>().try_into().ok()
    }

    /// Splits the block into one part for each of `lanes`. A series always gets the same lane.
    pub(super) fn by_series(&self, lanes: usize) -> Option<Vec<Option<Self>>> {
        self.partition(lanes, |_, series, _| series as usize % lanes)
    }

    /// Splits the block into `parts` blocks, of which the empty ones are `None`. Returns `None` if
    /// the block cannot be split.
    ///
    /// `choose` gets an item's index, its series' hash and the number of items, and returns the
    /// item's part. One point may be several items, so the block's point count is shared among the
    /// parts in proportion, and the sum stays exact.
    fn partition(
        &self,
        parts: usize,
        choose: impl Fn(usize, u32, usize) -> usize,
    ) -> Option<Vec<Option<Self>>> {
        let plain = self.plain().ok()?;
        let items = match self.packing.format {
            Format::RemoteWrite => Items::of_remote_write(&plain).ok()?,
            Format::Otlp => Items::of_otlp(&plain).ok()?,
            Format::Json => return None,
        };
        let total = items.series().len();
        if total == 0 {
            return None;
        }
        let mut indexes_by_part = vec![Vec::new(); parts];
        for (index, series) in items.series().enumerate() {
            indexes_by_part[choose(index, series, total)].push(index);
        }
        let points_in = |items: usize| self.points * items as u64 / total as u64;
        let mut blocks = Vec::with_capacity(parts);
        let mut items_done = 0;
        for indexes in &indexes_by_part {
            if indexes.is_empty() {
                blocks.push(None);
                continue;
            }
            let points = points_in(items_done + indexes.len()) - points_in(items_done);
            items_done += indexes.len();
            let chunk = Chunk { bytes: items.request(indexes), points };
            blocks.push(Some(self.packing.pack(chunk, self.time).ok()?));
        }
        Some(blocks)
    }

    /// Re-encodes the block for an exporter whose protocol or compression has changed since the
    /// block was queued. Points that the new protocol cannot carry are left out.
    pub(super) fn repack(
        &self,
        packing: Packing,
        encoder: impl FnOnce() -> Box<dyn Encoder>,
    ) -> Result<Vec<Self>, Box<dyn std::error::Error>> {
        let is_remote_write = |packing: Packing| packing.format == Format::RemoteWrite;
        if is_remote_write(self.packing) == is_remote_write(packing) {
            let chunk = Chunk { bytes: self.protobuf()?.into(), points: self.points };
            return Ok(vec![packing.pack(chunk, self.time)?]);
        }
        let (batch, store) = self.decode()?;
        let mut chunks = Vec::new();
        encoder().encode(&batch, &store, &mut |chunk| chunks.push(chunk));
        // The new blocks must not count more points than the old block did. They could, because a
        // histogram that was queued as one point is decoded from remote write as many samples.
        let mut left = self.points;
        let block = |chunk: Chunk| {
            let points = chunk.points.min(left);
            left -= points;
            packing.pack(Chunk { points, ..chunk }, self.time)
        };
        Ok(chunks.into_iter().map(block).collect::<Result<_, _>>()?)
    }
}

/// The uncompressed size of `blocks`.
pub(super) fn plain_size(blocks: &[Block]) -> usize {
    blocks.iter().map(|block| block.part.plain_size()).sum()
}

/// The number of points in `blocks`.
pub(super) fn points(blocks: &[Block]) -> u64 {
    blocks.iter().map(|block| block.points).sum()
}
