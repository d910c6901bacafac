//! The on-disk part of a queue: an append-only log of records, in numbered segment files.
//!
//! Invariants:
//! - Only the last segment is written, and only by the process that created it. So a crash can tear
//!   only the end of a file that is never written again.
//! - A segment is removed whole, once all of its points are delivered or dropped.
//! - Losing the cursor file, or any write to it, causes repeats but loses no data.
//! - A segment stays open until its points are acknowledged, so that its deletion is noticed.
//! - No memory is used for each record, except for a small cache of records about to be read.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::disk::{File, Folder};

use super::cursor::CursorFile;
use super::record::{self, Cursor, HEADER_BYTES, Record};
use super::recovery::{Recovered, recover};
use super::segment::{Segment, ignore_damage};
use crate::delivery::block::Block;

/// The file system's block size. A file takes a whole number of blocks.
const DISK_BLOCK_BYTES: u64 = 4096;
const MAX_SEGMENT_BYTES: u64 = 16 << 20;
/// How many of the oldest segments are kept open, so that they can be written again if they are
/// deleted. A queue of up to 256 MiB has no more.
const OPEN_SEGMENTS: usize = 20;
/// The size of the cache of unread records: enough for one send window, and for what arrives while
/// that window is sent.
const MAX_CACHED_BYTES: u64 = 6 << 20;

/// The disk space that a file of `bytes` takes.
fn disk_usage(bytes: u64) -> u64 {
    bytes.next_multiple_of(DISK_BLOCK_BYTES)
}

/// A record that is also in memory, so that it need not be read back from the disk.
struct CachedRecord {
    position: u64,
    block: Block,
    /// The `start` of the segment that holds the record.
    segment_start: u64,
    /// The record's byte offset in its segment.
    offset: u64,
}

/// What a read of the log found: the next record, a record that the caller does not want yet, or
/// the end of the log.
pub(super) enum ReadResult {
    /// The record's queue position, and its block.
    Block(u64, Block),
    /// The caller's filter refused the next record, which stays unread.
    Unwanted,
    End,
}

/// Decides whether to read a record now, given its queue position, uncompressed size and time.
pub(super) trait RecordFilter: Fn(u64, usize, Timestamp) -> bool {}

impl<F: Fn(u64, usize, Timestamp) -> bool> RecordFilter for F {}

/// A blocking call that makes the writes so far survive a power cut.
pub(super) type SyncJob = Box<dyn FnOnce() -> io::Result<()> + Send>;

pub(super) struct Log {
    folder: Arc<dyn Folder>,
    segments: VecDeque<Segment>,
    /// Whether the last segment still takes records.
    is_open: bool,
    /// The index in `segments` of the segment to read next.
    read_index: usize,
    /// The byte offset of the next read in that segment.
    read_offset: u64,
    /// Unread records that are also in memory, oldest first.
    cache: VecDeque<CachedRecord>,
    /// The sum of the [`cost`](Self::cost) of the cached records.
    cached_bytes: u64,
    /// The memory that the cache of unread records may use.
    pub spare_bytes: u64,
    cursor: CursorFile,
    /// Released segments whose files could not be removed yet.
    unremoved: Vec<Segment>,
    /// The disk space that the log's files take.
    bytes: u64,
    end: u64,
    /// The position up to which the records have been [checked](Self::check).
    checked: u64,
    /// The files that have been written since the last sync.
    unsynced: Vec<Arc<dyn File>>,
    /// Whether a file has been created since the last sync, so the folder needs a sync too.
    has_new_file: bool,
    /// Whether a deleted file has been written again, and the folder has not been synced since.
    is_folder_unsynced: bool,
}

impl Log {
    /// Recovers the log in `folder`. Damage is not an error: it shows as a gap in the positions.
    pub(super) fn open(folder: Arc<dyn Folder>) -> io::Result<(Self, Recovered)> {
        let files = folder.list()?;
        let mut segments: Vec<_> =
            files.iter().filter_map(|(name, size)| Segment::named(name, *size)).collect();
        segments.sort_by_key(|segment| segment.start);
        let (cursor, stored) = CursorFile::open(&*folder);
        let recovered = recover(&*folder, &mut segments, stored)?;
        let Cursor { settled, end, .. } = recovered.cursor;
        let mut log = Self {
            folder,
            bytes: DISK_BLOCK_BYTES
                + segments.iter().map(|segment| disk_usage(segment.size)).sum::<u64>(),
            segments: segments.into(),
            is_open: false,
            read_index: 0,
            read_offset: 0,
            cache: VecDeque::new(),
            cached_bytes: 0,
            spare_bytes: 0,
            cursor,
            unremoved: Vec::new(),
            end,
            checked: end,
            unsynced: Vec::new(),
            // The cursor file may be new.
            has_new_file: true,
            is_folder_unsynced: false,
        };
        // Remove any segment file at the end that was created and never written, because it would
        // begin at the same queue position as the next new segment.
        while let Some(last) = log.segments.pop_back_if(|last| last.start == end) {
            log.remove(last);
        }
        log.save_cursor(recovered.cursor).ok();
        log.release(settled, recovered.cursor.durable.stamp.is_some());
        log.open_oldest();
        Ok((log, recovered))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The queue position after the log's last record.
    pub(super) fn end(&self) -> u64 {
        self.end
    }

    /// The queue position after the log's oldest segment.
    pub(super) fn oldest_end(&self) -> Option<u64> {
        self.segments.front().map(|segment| segment.end)
    }

    /// The most that appending `block` adds to [`bytes`](Self::bytes).
    pub(super) fn cost(block: &Block) -> u64 {
        disk_usage((HEADER_BYTES + block.part.size()) as u64)
    }

    /// Appends a block. A segment is closed at a sixteenth of `max_bytes`, since disk space is
    /// freed only a whole segment at a time.
    pub(super) fn append(&mut self, record: Record<'_>, max_bytes: u64) -> io::Result<()> {
        if !self.is_open {
            self.write_to_new_segment(record)?;
        } else if let Err(error) = self.write(record) {
            // The write may have failed only because this file reached a size limit. So try a new
            // file, if the queue has room for the block.
            self.close_segment();
            if self.bytes + Self::cost(record.block) > max_bytes {
                return Err(error);
            }
            self.write_to_new_segment(record)?;
        }
        let full_size = MAX_SEGMENT_BYTES.min(max_bytes / 16);
        if self.segments.back().is_some_and(|last| last.size >= full_size) {
            self.close_segment();
        }
        Ok(())
    }

    /// Starts a segment with `record`. If the write fails, the empty segment is removed again.
    fn write_to_new_segment(&mut self, record: Record<'_>) -> io::Result<()> {
        self.close_segment();
        for segment in self.segments.iter_mut().skip(OPEN_SEGMENTS) {
            if segment.end <= self.checked {
                segment.file = None;
            }
        }
        self.segments.push_back(Segment::create(&*self.folder, record.position)?);
        self.is_open = true;
        self.has_new_file = true;
        let written = self.write(record);
        if written.is_err() {
            self.is_open = false;
            if let Some(empty) = self.segments.pop_back() {
                self.remove(empty);
            }
            if self.read_index >= self.segments.len() {
                self.read_index = self.segments.len();
                self.read_offset = 0;
            }
        }
        written
    }

    pub(super) fn close_segment(&mut self) {
        self.is_open = false;
    }

    /// Writes a record at the end of the last segment. A failed write is truncated away if
    /// possible.
    fn write(&mut self, record: Record<'_>) -> io::Result<()> {
        let Record { position, block, .. } = record;
        let last = self.segments.back_mut().ok_or(ErrorKind::NotFound)?;
        let header = record::header(record, last.salt);
        let file = last.file.clone().ok_or(ErrorKind::NotFound)?;
        let offset = last.size;
        let written = file.write(last.size, &[&header, block.part.bytes()]);
        if written.is_ok() || file.truncate(last.size).is_err() {
            let size = last.size + (HEADER_BYTES + block.part.size()) as u64;
            self.bytes += disk_usage(size) - disk_usage(last.size);
            last.size = size;
        }
        written?;
        last.end = position + block.points;
        self.end = last.end;
        if self.unsynced.last().is_none_or(|known| !Arc::ptr_eq(known, &file)) {
            self.unsynced.push(file);
        }
        if self.cached_bytes + Self::cost(block) <= MAX_CACHED_BYTES.min(self.spare_bytes) {
            let segment_start = last.start;
            self.cache.push_back(CachedRecord {
                position,
                block: block.clone(),
                segment_start,
                offset,
            });
            self.cached_bytes += Self::cost(block);
        }
        Ok(())
    }

    /// Returns a job that syncs every write since the last call, or `None` if there was no write.
    pub(super) fn sync(&mut self) -> Option<SyncJob> {
        let files = std::mem::take(&mut self.unsynced);
        if files.is_empty() {
            return None;
        }
        let has_new_file = std::mem::take(&mut self.has_new_file);
        let folder = self.folder.clone();
        Some(Box::new(move || {
            for file in &files {
                file.sync()?;
            }
            match has_new_file.then(|| folder.sync()) {
                // A deleted folder is left to `check`.
                Some(Err(error)) if error.kind() != ErrorKind::NotFound => Err(error),
                _ => Ok(()),
            }
        }))
    }

    pub(super) fn has_unsynced(&self) -> bool {
        !self.unsynced.is_empty()
    }

    /// Makes sure that a later process would find the records before `position`. Returns whether
    /// files had to be written again.
    pub(super) fn check(&mut self, position: u64) -> io::Result<bool> {
        let mut is_deleted = self.is_folder_unsynced;
        for segment in self.segments.iter().rev().take_while(|segment| segment.end > self.checked) {
            is_deleted |= segment.is_deleted(&*self.folder)?;
        }
        if is_deleted {
            self.mend()?;
        }
        self.checked = self.checked.max(position);
        Ok(is_deleted)
    }

    /// Writes again the open files that have been deleted, and retries failed removals. Returns
    /// whether a segment had been deleted.
    pub(super) fn mend(&mut self) -> io::Result<bool> {
        for segment in std::mem::take(&mut self.unremoved) {
            self.remove(segment);
        }
        self.open_oldest();
        let mut was_deleted = false;
        for segment in &mut self.segments {
            if segment.is_deleted(&*self.folder)? {
                was_deleted = true;
                self.is_folder_unsynced = true;
                segment.write_again(&*self.folder)?;
            }
        }
        // A cursor that cannot be written causes only repeats, so it holds up no sender.
        self.cursor.mend(&*self.folder).ok();
        if self.is_folder_unsynced && !self.segments.is_empty() {
            self.folder.sync()?;
        }
        self.is_folder_unsynced = false;
        Ok(was_deleted)
    }

    pub(super) fn has_unremoved(&self) -> bool {
        !self.unremoved.is_empty()
    }

    fn open_oldest(&mut self) {
        for segment in self.segments.iter_mut().take(OPEN_SEGMENTS) {
            segment.file(&*self.folder).ok();
        }
    }

    /// Reads the next undamaged record at or after the queue position `from`. An error skips no
    /// record, so the read can be tried again.
    pub(super) fn read(&mut self, from: u64, wants: impl RecordFilter) -> io::Result<ReadResult> {
        self.evict_before(from);
        while self.read_index < self.segments.len() {
            let is_last = self.read_index + 1 == self.segments.len();
            match self.read_segment(from, &wants).or_else(ignore_damage)? {
                Some(found) => return Ok(found),
                None if is_last && self.is_open => break,
                None => {}
            }
            self.read_index += 1;
            self.read_offset = 0;
        }
        Ok(ReadResult::End)
    }

    fn read_segment(
        &mut self,
        from: u64,
        wants: impl RecordFilter,
    ) -> io::Result<Option<ReadResult>> {
        let segment = &mut self.segments[self.read_index];
        let offset = &mut self.read_offset;
        if let Some(cached) = self.cache.front()
            && cached.segment_start == segment.start
            && cached.offset == *offset
        {
            let CachedRecord { position, block, .. } = cached;
            if !wants(*position, block.part.plain_size(), block.time) {
                return Ok(Some(ReadResult::Unwanted));
            }
            *offset += (HEADER_BYTES + block.part.size()) as u64;
            return Ok(Some(ReadResult::Block(*position, block.clone())));
        }
        while let Some(header) = segment.seek(&*self.folder, offset)? {
            let start = *offset + segment.header_bytes();
            let end = start + header.size as u64;
            if end <= segment.size && header.position < from {
                *offset = end;
                continue;
            }
            if end <= segment.size && header.position + header.points <= self.end {
                if !wants(header.position, header.plain_size, header.time) {
                    return Ok(Some(ReadResult::Unwanted));
                }
                let payload = segment.file(&*self.folder)?.read(start, header.size)?;
                if let Some(block) = header.block(payload) {
                    *offset = end;
                    return Ok(Some(ReadResult::Block(header.position, block)));
                }
            }
            // The record is damaged. If bytes are missing from it, the next record begins inside
            // the length that this header claims, so the search resumes right after the header.
            *offset = start;
        }
        Ok(None)
    }

    fn evict_before(&mut self, before: u64) {
        while let Some(cached) = self.cache.pop_front_if(|cached| cached.position < before) {
            self.cached_bytes -= Self::cost(&cached.block);
        }
    }

    /// Writes how far delivery has got to the cursor file. If that fails, a restart resends more.
    pub(super) fn save_cursor(&mut self, cursor: Cursor) -> io::Result<()> {
        self.cursor.save(&*self.folder, cursor)
    }

    /// Removes the log's files. Every point must have been delivered or dropped.
    pub(super) fn clear(&mut self, keeps_cursor: bool) {
        self.close_segment();
        self.release(self.end, keeps_cursor);
        if self.bytes == DISK_BLOCK_BYTES && !keeps_cursor {
            self.cursor.remove(&*self.folder);
        }
    }

    /// Removes the closed segments whose points are all before `position`. With `syncs_cursor`, the
    /// cursor is synced first, so that a power cut cannot lose both copies of a stamp.
    pub(super) fn release(&mut self, position: u64, mut syncs_cursor: bool) {
        self.evict_before(position);
        let open_segments = if self.is_open { 1 } else { 0 };
        while self.segments.len() > open_segments
            && let Some(oldest) = self.segments.pop_front_if(|oldest| oldest.end <= position)
        {
            if std::mem::take(&mut syncs_cursor) {
                self.cursor.sync().ok();
            }
            self.remove(oldest);
            if self.read_index == 0 {
                self.read_offset = 0;
            } else {
                self.read_index -= 1;
            }
        }
    }

    /// Deletes a segment's file. A file that cannot be deleted still counts against the queue's
    /// size.
    fn remove(&mut self, segment: Segment) {
        let removed = self.folder.remove(&segment.name());
        if removed.err().is_none_or(|error| error.kind() == ErrorKind::NotFound) {
            self.bytes -= disk_usage(segment.size);
        } else {
            self.unremoved.push(Segment { file: None, ..segment });
        }
    }
}
