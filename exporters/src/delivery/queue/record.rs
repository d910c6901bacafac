//! The queue's stored format, version 2. Numbers are little-endian.
//!
//! ```text
//! record  0 version, "gpq"   4 CRC-32 of bytes 8 to 70   8 position   16 time in milliseconds
//!         24 points   28 size   32 plain size   36 CRC-32 of the plain bytes (gzip only)
//!         40 CRC-32 of the payload   44 format   45 compression
//!         46 acknowledged   54 has a stamp   55 log   63 sequence   71 payload
//! cursor  0 version, "gpc"   4 CRC-32 of the rest   8 settled   16 taken   24 end
//!         32 durable   40 has a stamp   41 log   49 sequence   57 generation
//! ```
//!
//! Version 1 is still read. Its header ends after the compression, and its cursor after the end.
//!
//! A header's checksum is seeded with its segment's random salt. After damage, the reader searches
//! for the next header, and the salt keeps it from accepting a fake header inside a label's value.

use std::sync::Arc;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::Stamp;
use gpupipe_wire::compress::{Compression, Part};

use super::stamps::Durable;
use crate::delivery::block::{Block, Format, Packing};

/// The size of the header that is written.
pub(super) const HEADER_BYTES: usize = 71;

/// A version of the stored format.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Version {
    V1 = 1,
    V2 = 2,
}

impl Version {
    fn record_magic(self) -> [u8; 4] {
        [self as u8, b'g', b'p', b'q']
    }

    fn cursor_magic(self) -> [u8; 4] {
        [self as u8, b'g', b'p', b'c']
    }

    pub(super) fn header_bytes(self) -> usize {
        if self == Self::V1 { 46 } else { HEADER_BYTES }
    }

    fn cursor_bytes(self) -> usize {
        if self == Self::V1 { 32 } else { 65 }
    }
}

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

fn take_position(fields: &mut &[u8]) -> Option<u64> {
    take(fields).map(u64::from_le_bytes).filter(|&position| position < 1 << 63)
}

fn put_stamp(fields: &mut Vec<u8>, stamp: Option<Stamp>) {
    fields.push(stamp.is_some().into());
    let Stamp { log, sequence } = stamp.unwrap_or(Stamp { log: 0, sequence: 0 });
    fields.extend([log, sequence].into_iter().flat_map(u64::to_le_bytes));
}

fn take_stamp(fields: &mut &[u8]) -> Option<Option<Stamp>> {
    let [has_stamp] = take(fields)?;
    let [log, sequence] = [take(fields)?, take(fields)?].map(u64::from_le_bytes);
    Some((has_stamp != 0).then_some(Stamp { log, sequence }))
}

/// A block that is about to be written, with the other fields of its [`Header`].
#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pub position: u64,
    pub block: &'a Block,
    pub acknowledged: u64,
    pub stamp: Option<Stamp>,
}

/// Encodes the header that precedes a record's payload.
pub(super) fn header(record: Record<'_>, salt: u32) -> Vec<u8> {
    let Record { position, block, acknowledged, stamp } = record;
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
    fields.extend(acknowledged.to_le_bytes());
    put_stamp(&mut fields, stamp);
    seal(Version::V2.record_magic(), salt, &fields)
}

/// A record's decoded header.
pub(super) struct Header {
    /// The number of points that were queued before this record.
    pub position: u64,
    pub points: u64,
    pub size: usize,
    pub plain_size: usize,
    pub time: Timestamp,
    pub packing: Packing,
    /// The position before which points could be acknowledged with no further sync, when the record
    /// was written.
    pub acknowledged: u64,
    /// The stamp of the logged batch that ends with this record.
    pub stamp: Option<Stamp>,
    plain_crc: u32,
    crc: u32,
}

impl Header {
    /// Decodes a header at the start of `bytes`.
    fn decode(bytes: &[u8], version: Version, salt: u32) -> Option<Self> {
        let bytes = bytes.get(..version.header_bytes())?;
        let fields = &mut unseal(version.record_magic(), salt, bytes)?;
        let position = take_position(fields)?;
        let millis = u64::from_le_bytes(take(fields)?);
        let mut word = || take(fields).map(u32::from_le_bytes);
        let points = u64::from(word()?);
        let size = word()? as usize;
        let plain_size = word()? as usize;
        let plain_crc = word()?;
        let crc = word()?;
        let [format, compression] = take(fields)?.map(usize::from);
        let packing =
            Packing { format: *FORMATS.get(format)?, compression: *COMPRESSIONS.get(compression)? };
        let time = Timestamp::from_millis(millis as i64)?;
        let (acknowledged, stamp) = match version {
            Version::V1 => (position + points, None),
            Version::V2 => (take_position(fields)?, take_stamp(fields)?),
        };
        Some(Self {
            position,
            points,
            size,
            plain_size,
            time,
            packing,
            acknowledged,
            stamp,
            plain_crc,
            crc,
        })
    }

    /// The first valid header in `bytes`, and its offset.
    pub(super) fn find(bytes: &[u8], version: Version, salt: u32) -> Option<(usize, Self)> {
        let magic = version.record_magic();
        let mut offsets = memchr::memmem::find_iter(bytes, &magic);
        offsets.find_map(|at| Some((at, Self::decode(&bytes[at..], version, salt)?)))
    }

    /// Whether `payload` is this record's, undamaged.
    pub(super) fn matches(&self, payload: &[u8]) -> bool {
        payload.len() == self.size && crc32fast::hash(payload) == self.crc
    }

    /// Builds the record's block from its payload. Returns `None` if the payload is damaged.
    pub(super) fn block(&self, payload: Vec<u8>) -> Option<Block> {
        if !self.matches(&payload) {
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
    /// The points before this position were stored and could be acknowledged, which tells how many
    /// a truncated file has lost.
    pub end: u64,
    pub durable: Durable,
}

impl Cursor {
    /// Encodes the cursor. `generation` tells which of two copies is newer.
    pub(super) fn encode(self, generation: u64) -> Vec<u8> {
        let positions = [self.settled, self.taken, self.end, self.durable.position];
        let mut fields = positions.map(u64::to_le_bytes).concat();
        put_stamp(&mut fields, self.durable.stamp);
        fields.extend(generation.to_le_bytes());
        seal(Version::V2.cursor_magic(), 0, &fields)
    }

    /// Decodes the cursor at the start of `bytes`, and its generation.
    pub(super) fn decode(bytes: &[u8]) -> Option<(Self, u64)> {
        let version = if bytes.first() == Some(&1) { Version::V1 } else { Version::V2 };
        let fields = &mut unseal(version.cursor_magic(), 0, bytes.get(..version.cursor_bytes())?)?;
        let settled = take_position(fields)?;
        let taken = take_position(fields)?;
        let end = take_position(fields)?;
        if version == Version::V1 {
            let durable = Durable { position: end, stamp: None };
            return Some((Self { settled, taken, end, durable }, 0));
        }
        let durable = Durable { position: take_position(fields)?, stamp: take_stamp(fields)? };
        Some((Self { settled, taken, end, durable }, take_position(fields)?))
    }
}
