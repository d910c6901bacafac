//! The part of a queue that is on the disk: records, appended to numbered segments.
//!
//! Invariants:
//! - Only the last segment is written, and only by the process that made it. So a crash can tear
//!   nothing but the end of a file that is never written again.
//! - A segment is removed whole, once all of its points are settled.
//! - Losing the cursor, or any write to it, costs repeats and no data.
//! - Nothing is kept in memory for each record, but for a few that are about to be read.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use gpupipe_model::Timestamp;

use super::folder::{File, Folder};
use super::record::{self, CURSOR_BYTES, Cursor, HEADER_BYTES, Header};
use crate::delivery::block::Block;

const CURSOR: &str = "cursor";
const EXTENSION: &str = ".v1";
/// Files take whole blocks of the file system.
const DISK_BLOCK_BYTES: u64 = 4096;
const MAX_SEGMENT_BYTES: u64 = 16 << 20;
const SEARCH_BYTES: usize = 64 << 10;
/// Of the records that are also kept in memory: a round and what comes while it is sent.
const MAX_CACHED_BYTES: u64 = 6 << 20;
const EIO: i32 = 5;

fn disk_usage(bytes: u64) -> u64 {
    bytes.next_multiple_of(DISK_BLOCK_BYTES)
}

struct Segment {
    /// The position of its first record, and that after its last.
    start: u64,
    end: u64,
    salt: u32,
    size: u64,
    /// Open while it is read or written.
    file: Option<Arc<dyn File>>,
}

impl Segment {
    fn name(&self) -> String {
        format!("{:019}-{:08x}{EXTENSION}", self.start, self.salt)
    }

    fn named(name: &str, size: u64) -> Option<Self> {
        let (start, salt) = name.strip_suffix(EXTENSION)?.split_once('-')?;
        let (start, salt) = (start.parse().ok()?, u32::from_str_radix(salt, 16).ok()?);
        Some(Self { start, end: start, salt, size, file: None })
            .filter(|own| start < 1 << 63 && own.name() == name)
    }

    fn file(&mut self, folder: &dyn Folder) -> io::Result<&Arc<dyn File>> {
        let file = self.file.take().map_or_else(|| folder.open(&self.name(), false), Ok)?;
        Ok(self.file.insert(file))
    }

    /// Moves `offset` to the next whole header.
    fn seek(&mut self, folder: &dyn Folder, offset: &mut u64) -> io::Result<Option<Header>> {
        let (salt, mut size) = (self.salt, HEADER_BYTES);
        while *offset + HEADER_BYTES as u64 <= self.size {
            let bytes = self.file(folder)?.read(*offset, size)?;
            if let Some(at) = Header::find(&bytes, salt) {
                *offset += at as u64;
                return Ok(Header::decode(&bytes[at..], salt));
            }
            *offset += (size - HEADER_BYTES + 1) as u64;
            size = SEARCH_BYTES;
        }
        Ok(None)
    }
}

/// A record that need not be read back.
struct CachedRecord {
    position: u64,
    block: Block,
    /// The start of its segment, and its offset there.
    place: (u64, u64),
}

/// What a read found.
pub(super) enum ReadResult {
    /// With its position.
    Block(u64, Block),
    /// The next record is not wanted yet.
    Unwanted,
    End,
}

/// Whether a record is wanted now, by its position, plain size and time.
pub(super) trait RecordFilter: Fn(u64, usize, Timestamp) -> bool {}

impl<F: Fn(u64, usize, Timestamp) -> bool> RecordFilter for F {}

/// Makes what has been written outlast a power cut. It blocks.
pub(super) type SyncJob = Box<dyn FnOnce() -> io::Result<()> + Send>;

pub(super) struct Log {
    folder: Arc<dyn Folder>,
    segments: VecDeque<Segment>,
    /// The last segment takes more records.
    is_open: bool,
    /// The next read: a place in `segments`, and an offset.
    reading: (usize, u64),
    /// Records that have not been read, oldest first, and the sum of their [`cost`](Self::cost).
    kept: (VecDeque<CachedRecord>, u64),
    /// The memory that those may take.
    pub spare_bytes: u64,
    cursor: Option<Arc<dyn File>>,
    /// What the files take.
    bytes: u64,
    end: u64,
    /// Files with writes that are not synced, and whether any of them is new.
    unsynced: (Vec<Arc<dyn File>>, bool),
}

impl Log {
    /// Takes up what is in `folder`. Damage fails nothing: it shows as a gap in the positions.
    pub(super) fn open(folder: Arc<dyn Folder>) -> io::Result<(Self, Cursor)> {
        let files = folder.list()?;
        let mut segments: Vec<_> =
            files.iter().filter_map(|(name, size)| Segment::named(name, *size)).collect();
        segments.sort_by_key(|segment| segment.start);
        // With a full disk it may not open, and the queue must be delivered all the same.
        let file = folder.open(CURSOR, true).ok();
        let stored = file.as_ref().and_then(|file| file.read(0, CURSOR_BYTES).ok());
        let stored = stored.and_then(|bytes| Cursor::decode(&bytes)).unwrap_or_default();

        let mut end = stored.end.max(stored.taken).max(stored.settled);
        if let Some(last) = segments.last_mut() {
            let mut offset = 0;
            end = end.max(last.start);
            while let Some(header) = last.seek(&*folder, &mut offset).or_else(ignore_damage)? {
                end = end.max(header.position + header.points);
                offset += (HEADER_BYTES + header.size) as u64;
            }
            last.file = None;
        }
        segments.iter_mut().rev().fold(end, |next, own| {
            own.end = next;
            own.start
        });
        let settled = stored.settled.max(segments.first().map_or(end, |first| first.start));
        let cursor = Cursor { settled, taken: stored.taken.max(settled), end };
        let mut log = Self {
            folder,
            bytes: DISK_BLOCK_BYTES + segments.iter().map(|own| disk_usage(own.size)).sum::<u64>(),
            segments: segments.into(),
            is_open: false,
            reading: (0, 0),
            kept: Default::default(),
            spare_bytes: 0,
            cursor: file,
            end,
            unsynced: Default::default(),
        };
        // One that was begun and never written would share its start with the next.
        while let Some(last) = log.segments.pop_back_if(|last| last.start == end) {
            log.remove(&last);
        }
        log.release(settled);
        Ok((log, cursor))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The position after its last record.
    pub(super) fn end(&self) -> u64 {
        self.end
    }

    /// The position after its oldest segment.
    pub(super) fn oldest_end(&self) -> Option<u64> {
        self.segments.front().map(|segment| segment.end)
    }

    /// The most that appending `block` adds to [`bytes`](Self::bytes).
    pub(super) fn cost(block: &Block) -> u64 {
        disk_usage((HEADER_BYTES + block.part.size()) as u64)
    }

    /// Segments are a sixteenth of `max_bytes`, which is what waits to be freed at a time.
    pub(super) fn append(
        &mut self,
        position: u64,
        block: &Block,
        max_bytes: u64,
    ) -> io::Result<()> {
        let written = self.is_open.then(|| self.write(position, block));
        if !matches!(written, Some(Ok(()))) {
            // A file that has failed may just be at its limit, so a new one is tried if it fits.
            self.close_segment();
            written.filter(|_| self.bytes + Self::cost(block) > max_bytes).transpose()?;
            self.begin_segment(position)?;
            if let Err(error) = self.write(position, block) {
                self.is_open = false;
                self.segments.pop_back().inspect(|empty| self.remove(empty));
                self.reading = self.reading.min((self.segments.len(), 0));
                return Err(error);
            }
        }
        if self.segments.back().is_some_and(|own| own.size >= MAX_SEGMENT_BYTES.min(max_bytes / 16))
        {
            self.close_segment();
        }
        Ok(())
    }

    fn begin_segment(&mut self, start: u64) -> io::Result<()> {
        let mut segment =
            Segment { start, end: start, salt: fastrand::u32(..), size: 0, file: None };
        segment.file = Some(self.folder.open(&segment.name(), true)?);
        self.segments.push_back(segment);
        (self.is_open, self.unsynced.1) = (true, true);
        Ok(())
    }

    pub(super) fn close_segment(&mut self) {
        self.is_open = false;
        self.segments.back_mut().and_then(|last| last.file.take());
    }

    fn write(&mut self, position: u64, block: &Block) -> io::Result<()> {
        let last = self.segments.back_mut().ok_or(ErrorKind::NotFound)?;
        let (header, file) = (record::header(position, block, last.salt), last.file.clone());
        let place = (last.start, last.size);
        let file = file.ok_or(ErrorKind::NotFound)?;
        let written = file.write(last.size, &[&header, block.part.bytes()]);
        if written.is_ok() || file.truncate(last.size).is_err() {
            let size = last.size + (HEADER_BYTES + block.part.size()) as u64;
            self.bytes += disk_usage(size) - disk_usage(last.size);
            last.size = size;
        }
        written?;
        (last.end, self.end) = (position + block.points, position + block.points);
        if self.unsynced.0.last().is_none_or(|known| !Arc::ptr_eq(known, &file)) {
            self.unsynced.0.push(file);
        }
        if self.kept.1 + Self::cost(block) <= MAX_CACHED_BYTES.min(self.spare_bytes) {
            self.kept.0.push_back(CachedRecord { position, block: block.clone(), place });
            self.kept.1 += Self::cost(block);
        }
        Ok(())
    }

    /// The sync of all that has been written since the last, if anything has.
    pub(super) fn sync(&mut self) -> Option<SyncJob> {
        let ((files, has_new), folder) = (std::mem::take(&mut self.unsynced), self.folder.clone());
        (!files.is_empty()).then(|| -> SyncJob {
            Box::new(move || {
                files.iter().try_for_each(|file| file.sync())?;
                if has_new { folder.sync() } else { Ok(()) }
            })
        })
    }

    /// The next whole record that is not before `from`. An error may pass, and skips nothing.
    pub(super) fn read(&mut self, from: u64, wants: impl RecordFilter) -> io::Result<ReadResult> {
        self.evict_before(from);
        while self.reading.0 < self.segments.len() {
            let is_last = self.reading.0 + 1 == self.segments.len();
            match self.read_segment(from, &wants).or_else(ignore_damage)? {
                Some(found) => return Ok(found),
                None if is_last && self.is_open => break,
                None => self.segments[self.reading.0].file = None,
            }
            self.reading = (self.reading.0 + 1, 0);
        }
        Ok(ReadResult::End)
    }

    fn read_segment(
        &mut self,
        from: u64,
        wants: impl RecordFilter,
    ) -> io::Result<Option<ReadResult>> {
        let (segment, offset) = (&mut self.segments[self.reading.0], &mut self.reading.1);
        if let Some(CachedRecord { position, block, place }) = self.kept.0.front()
            && *place == (segment.start, *offset)
        {
            if !wants(*position, block.part.plain_size(), block.time) {
                return Ok(Some(ReadResult::Unwanted));
            }
            *offset += (HEADER_BYTES + block.part.size()) as u64;
            return Ok(Some(ReadResult::Block(*position, block.clone())));
        }
        while let Some(header) = segment.seek(&*self.folder, offset)? {
            let start = *offset + HEADER_BYTES as u64;
            let end = start + header.size as u64;
            if end <= segment.size && header.position < from {
                *offset = end;
                continue;
            } else if end <= segment.size && header.position + header.points <= self.end {
                if !wants(header.position, header.plain_size, header.time) {
                    return Ok(Some(ReadResult::Unwanted));
                }
                let payload = segment.file(&*self.folder)?.read(start, header.size)?;
                if let Some(block) = header.block(payload) {
                    *offset = end;
                    return Ok(Some(ReadResult::Block(header.position, block)));
                }
            }
            // Bytes may be missing, and the next record begin within what this one claims.
            *offset = start;
        }
        Ok(None)
    }

    fn evict_before(&mut self, before: u64) {
        while let Some(own) = self.kept.0.pop_front_if(|own| own.position < before) {
            self.kept.1 -= Self::cost(&own.block);
        }
    }

    /// Stores how far delivery has got. If that fails, a restart sends more again.
    pub(super) fn save_cursor(&mut self, settled: u64, taken: u64) -> io::Result<()> {
        let file = self.cursor.take().map_or_else(|| self.folder.open(CURSOR, true), Ok)?;
        self.cursor.insert(file).write(0, &[&Cursor { settled, taken, end: self.end }.encode()])
    }

    /// Leaves no file behind. All points must be settled.
    pub(super) fn clear(&mut self) {
        self.close_segment();
        self.release(self.end);
        if self.bytes == DISK_BLOCK_BYTES && self.folder.remove(CURSOR).is_ok() {
            self.cursor = None;
        }
    }

    /// Removes the closed segments that have nothing from `position` on.
    pub(super) fn release(&mut self, position: u64) {
        self.evict_before(position);
        while self.segments.len() > usize::from(self.is_open)
            && let Some(oldest) = self.segments.pop_front_if(|oldest| oldest.end <= position)
        {
            self.remove(&oldest);
            self.reading = self.reading.0.checked_sub(1).map_or((0, 0), |at| (at, self.reading.1));
        }
    }

    /// A file that cannot be removed still counts against the size.
    fn remove(&mut self, segment: &Segment) {
        let removed = self.folder.remove(&segment.name());
        if removed.err().is_none_or(|error| error.kind() == ErrorKind::NotFound) {
            self.bytes -= disk_usage(segment.size);
        }
    }
}

/// A file that is gone or has a bad sector is damage, and waiting would not mend it.
fn ignore_damage<T>(error: io::Error) -> io::Result<Option<T>> {
    let is_damage = error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(EIO);
    if is_damage { Ok(None) } else { Err(error) }
}
