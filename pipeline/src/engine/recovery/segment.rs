//! The files of the input log, version 1. Numbers are little-endian.
//!
//! ```text
//! segment  0 version   1 records
//! record   0 size of the payload   4 CRC-32 of the payload   8 payload: an event
//! ```
//!
//! Events are numbered one after another, and a segment is named after its first. The checksum also
//! covers the log's id and the event's number, so a record is valid in one place only.

use std::io;
use std::sync::Arc;

use crate::disk::File;

pub(super) const VERSION: u8 = 1;
const HEADER_BYTES: usize = 8;
const EXTENSION: &str = ".log";

/// The name of the segment whose first event has the number `start`.
pub(super) fn name(start: u64) -> String {
    format!("{start:020}{EXTENSION}")
}

/// The number of a segment's first event. `None` if the file is not a segment.
pub(super) fn start_of(name: &str) -> Option<u64> {
    name.strip_suffix(EXTENSION)?.parse().ok()
}

fn checksum(log: u64, sequence: u64, payload: &[u8]) -> [u8; 4] {
    let mut crc = crc32fast::Hasher::new();
    crc.update(&log.to_le_bytes());
    crc.update(&sequence.to_le_bytes());
    crc.update(payload);
    crc.finalize().to_le_bytes()
}

/// Appends a record to `out`, with the payload that `write` appends.
pub(super) fn append_record<R>(
    log: u64,
    sequence: u64,
    out: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>) -> R,
) -> R {
    let start = out.len();
    out.extend([0; HEADER_BYTES]);
    let result = write(out);
    let (header, payload) = out[start..].split_at_mut(HEADER_BYTES);
    header[..4].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    header[4..].copy_from_slice(&checksum(log, sequence, payload));
    result
}

/// Reads the records of one segment.
pub(super) struct Reader {
    file: Arc<dyn File>,
    size: u64,
    offset: u64,
    log: u64,
    /// The number of the next event.
    pub sequence: u64,
}

impl Reader {
    pub(super) fn new(file: Arc<dyn File>, size: u64, log: u64, start: u64) -> io::Result<Self> {
        // A power cut can leave a new file empty or zeroed.
        match file.read(0, 1)?[..] {
            [] | [0 | VERSION] => Ok(Self { file, size, offset: 1, log, sequence: start }),
            _ => Err(io::Error::other("its log is damaged, or was written by a later gpupipe")),
        }
    }

    /// The next record's payload. `None` at the end of the file, or at a record that is not whole.
    pub(super) fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let [s0, s1, s2, s3, ref crc @ ..] = self.file.read(self.offset, HEADER_BYTES)?[..] else {
            return Ok(None);
        };
        let size = u32::from_le_bytes([s0, s1, s2, s3]);
        let start = self.offset + HEADER_BYTES as u64;
        let end = start + u64::from(size);
        if size == 0 || end > self.size {
            return Ok(None);
        }
        let payload = self.file.read(start, size as usize)?;
        if *crc != checksum(self.log, self.sequence, &payload) {
            return Ok(None);
        }
        self.offset = end;
        self.sequence += 1;
        Ok(Some(payload))
    }
}
