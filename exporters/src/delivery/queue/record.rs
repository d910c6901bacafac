//! The queue's stored format, version 1. Numbers are little-endian.
//!
//! ```text
//! record  0 version, "gpq"   4 CRC-32 of bytes 8 to 45   8 position   16 time in milliseconds
//!         24 points   28 size   32 plain size   36 CRC-32 of the plain bytes (gzip only)
//!         40 CRC-32 of the payload   44 format   45 compression   46 payload
//! cursor  0 version, "gpc"   4 CRC-32 of the rest   8 settled   16 taken   24 end
//! ```
//!
//! A header's checksum is seeded with its segment's random salt. After damage, the reader searches
//! for the next header, and the salt keeps it from accepting a fake header inside a label's value.

use std::sync::Arc;

use gpupipe_model::Timestamp;
use gpupipe_wire::compress::{Compression, Part};

use crate::delivery::block::{Block, Format, Packing};

const RECORD: [u8; 4] = *b"\x01gpq";
const CURSOR: [u8; 4] = *b"\x01gpc";
pub(super) const HEADER_BYTES: usize = 46;
pub(super) const CURSOR_BYTES: usize = 32;

/// The formats and compressions, which records store by index. Only ever append to these lists.
const FORMATS: [Format; 3] = [Format::RemoteWrite, Format::Otlp, Format::Json];
const COMPRESSIONS: [Compression; 4] =
    [Compression::None, Compression::Snappy, Compression::Gzip, Compression::Zstd];

fn checksum(salt: u32, bytes: &[u8]) -> [u8; 4] {
    let mut crc = crc32fast::Hasher::new_with_initial(salt);
    crc.update(bytes);
    crc.finalize().to_le_bytes()
}

/// Puts the magic bytes and a checksum in front of `fields`.
fn seal(magic: [u8; 4], salt: u32, fields: &[u8]) -> Vec<u8> {
    [&magic, &checksum(salt, fields), fields].concat()
}

/// Returns the fields of what [`seal`] wrote, if the magic bytes and the checksum are right.
fn unseal(magic: [u8; 4], salt: u32, bytes: &[u8]) -> Option<&[u8]> {
    let (crc, fields) = bytes.strip_prefix(&magic)?.split_first_chunk()?;
    (*crc == checksum(salt, fields)).then_some(fields)
}

fn take<const N: usize>(fields: &mut &[u8]) -> Option<[u8; N]> {
    fields.split_off(..N)?.try_into().ok()
}

/// Encodes the header that precedes a record's payload.
pub(super) fn header(position: u64, block: &Block, salt: u32) -> Vec<u8> {
    let payload = block.part.bytes();
    let Packing { format, compression } = block.packing;
    let mut fields = [position, block.time.millis()].map(u64::to_le_bytes).concat();
    let sizes = [block.points as u32, payload.len() as u32, block.part.plain_size() as u32];
    let sums = [block.part.plain_crc(), crc32fast::hash(payload)];
    fields.extend(sizes.into_iter().chain(sums).flat_map(u32::to_le_bytes));
    fields.extend(FORMATS.iter().position(|&known| known == format).map(|index| index as u8));
    fields.extend(
        COMPRESSIONS.iter().position(|&known| known == compression).map(|index| index as u8),
    );
    seal(RECORD, salt, &fields)
}

/// A record's decoded header.
pub(super) struct Header {
    /// The number of points that were queued before this record.
    pub position: u64,
    pub points: u64,
    pub size: usize,
    pub plain_size: usize,
    pub time: Timestamp,
    plain_crc: u32,
    crc: u32,
    packing: Packing,
}

impl Header {
    /// Decodes a header at the start of `bytes`.
    pub(super) fn decode(bytes: &[u8], salt: u32) -> Option<Self> {
        let fields = &mut unseal(RECORD, salt, bytes.get(..HEADER_BYTES)?)?;
        let [position, millis] = [take(fields)?, take(fields)?].map(u64::from_le_bytes);
        let mut word = || take(fields).map(u32::from_le_bytes);
        let points = word()?.into();
        let size = word()? as usize;
        let plain_size = word()? as usize;
        let plain_crc = word()?;
        let crc = word()?;
        let [format, compression] = take(fields)?.map(usize::from);
        let packing =
            Packing { format: *FORMATS.get(format)?, compression: *COMPRESSIONS.get(compression)? };
        let time = Timestamp::from_millis(millis as i64)?;
        if position >= 1 << 63 {
            return None;
        }
        Some(Self { position, points, size, plain_size, time, plain_crc, crc, packing })
    }

    /// The offset of the first valid header in `bytes`.
    pub(super) fn find(bytes: &[u8], salt: u32) -> Option<usize> {
        let mut offsets = memchr::memmem::find_iter(bytes, &RECORD);
        offsets.find(|&at| Self::decode(&bytes[at..], salt).is_some())
    }

    /// Builds the record's block from its payload. Returns `None` if the payload is damaged.
    pub(super) fn block(&self, payload: Vec<u8>) -> Option<Block> {
        if payload.len() != self.size || crc32fast::hash(&payload) != self.crc {
            return None;
        }
        let part = Arc::new(Part::stored(payload, self.plain_size, self.plain_crc));
        Some(Block { part, packing: self.packing, points: self.points, time: self.time })
    }
}

/// The content of the cursor file: how far delivery has got, as queue positions.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Cursor {
    /// Every point before this position is delivered or dropped.
    pub settled: u64,
    /// The points from `settled` to this position may have reached the backend.
    pub taken: u64,
    /// The points before this position were written, which tells how many a truncated file has
    /// lost.
    pub end: u64,
}

impl Cursor {
    pub(super) fn encode(self) -> Vec<u8> {
        seal(CURSOR, 0, &[self.settled, self.taken, self.end].map(u64::to_le_bytes).concat())
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let fields = &mut unseal(CURSOR, 0, bytes)?;
        let positions = [take(fields)?, take(fields)?, take(fields)?].map(u64::from_le_bytes);
        let [settled, taken, end] = positions;
        if positions.iter().any(|&position| position >= 1 << 63) {
            return None;
        }
        Some(Self { settled, taken, end })
    }
}
