//! What queues hold and requests are made of.

use std::io;
use std::sync::Arc;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_wire::compress::{Compression, Part};
use gpupipe_wire::otlp::json;
use gpupipe_wire::split::Items;
use gpupipe_wire::{Chunk, DecodeError, Encoder, otlp, remote_write};

/// For the series of one block, while it is put in another format.
const SCRATCH_STORE_BYTES: usize = 64 << 20;

/// What a block's plain bytes are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    RemoteWrite,
    Otlp,
    /// One line of OTLP/JSON.
    Json,
}

/// How an exporter's chunks become blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Packing {
    pub format: Format,
    pub compression: Compression,
}

impl Packing {
    pub(super) fn is_file(self) -> bool {
        self.format == Format::Json
    }

    pub(super) fn pack(self, Chunk { bytes, points }: Chunk, time: Timestamp) -> io::Result<Block> {
        let plain = if self.format == Format::Json { json::from_protobuf(&bytes)? } else { bytes };
        Ok(Block { part: Arc::new(self.compression.compress(plain)?), packing: self, points, time })
    }
}

/// A compressed request. Blocks of one packing can be joined into a larger one.
#[derive(Clone, Debug)]
pub(super) struct Block {
    pub part: Arc<Part>,
    pub packing: Packing,
    pub points: u64,
    /// When it was queued.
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

    /// Its points, with a store of their own.
    pub(super) fn decode(&self) -> Result<(Batch, Store), DecodeError> {
        let (plain, mut batch, mut store) =
            (self.protobuf()?, Batch::default(), Store::new(SCRATCH_STORE_BYTES));
        if self.packing.format == Format::RemoteWrite {
            remote_write::decode(&plain, &mut batch)?.intern(&mut batch, &mut store);
        } else {
            otlp::decode(&plain, &mut batch)?.intern(&mut batch, &mut store);
        }
        Ok((batch, store))
    }

    /// Its two halves, unless it is a single item.
    pub(super) fn halve(&self) -> Option<[Self; 2]> {
        let halves = self.partition(2, |at, _, items| usize::from(at >= items.div_ceil(2)))?;
        halves.into_iter().flatten().collect::<Vec<_>>().try_into().ok()
    }

    /// Its part for each of `lanes`. A series always has the same lane.
    pub(super) fn by_series(&self, lanes: usize) -> Option<Vec<Option<Self>>> {
        self.partition(lanes, |_, series, _| series as usize % lanes)
    }

    /// `choose` is given an item's position, its series and the number of items. A point may be
    /// several items, so the points are shared out in proportion, and their sum stays exact.
    fn partition(
        &self,
        hands: usize,
        choose: impl Fn(usize, u32, usize) -> usize,
    ) -> Option<Vec<Option<Self>>> {
        let plain = self.plain().ok()?;
        let items = match self.packing.format {
            Format::RemoteWrite => Items::of_remote_write(&plain).ok()?,
            Format::Otlp => Items::of_otlp(&plain).ok()?,
            Format::Json => return None,
        };
        let (total, mut positions) = (items.series().len(), vec![Vec::new(); hands]);
        for (at, series) in items.series().enumerate() {
            positions[choose(at, series, total)].push(at);
        }
        let (mut dealt, share) = (0, |items: usize| self.points * items as u64 / total as u64);
        let hand = |positions: &Vec<usize>| {
            if positions.is_empty() {
                return Some(None);
            }
            dealt += positions.len();
            let points = share(dealt) - share(dealt - positions.len());
            let chunk = Chunk { bytes: items.request(positions), points };
            self.packing.pack(chunk, self.time).ok().map(Some)
        };
        positions.iter().map(hand).collect::<Option<_>>().filter(|_| total > 0)
    }

    /// The same points for an exporter whose config has changed since they were queued. Those that
    /// its protocol cannot carry are left out.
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
        // A histogram comes back from remote write as many samples, and was counted as one point.
        let mut left = self.points;
        let block = |chunk: Chunk| {
            let points = chunk.points.min(left);
            left -= points;
            packing.pack(Chunk { points, ..chunk }, self.time)
        };
        Ok(chunks.into_iter().map(block).collect::<Result<_, _>>()?)
    }
}
