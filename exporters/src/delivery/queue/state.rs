//! A queue's contents, and every decision about them.
//!
//! This code reads no clock. It reads and writes files directly, and leaves syncing to its caller.
//!
//! Each point has a *position*: the number of points queued before it. In order of position come
//! the settled (delivered or dropped) points, the sender's window, the records on the disk, and the
//! slots in memory. A position that is in none of these was lost to damage, so that count is exact.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::disk::Folder;

use super::log::{Log, ReadResult, RecordFilter, SyncJob};
use crate::delivery::block::Block;
use crate::delivery::settings::{Limits, OnFull};

/// The memory that a slot takes in addition to its block's bytes.
const SLOT_BYTES: u64 = 160;
/// The smallest queue on a disk. With less, rounding to disk blocks would leave no room for
/// records.
const LEAST_DISK_BYTES: u64 = 64 << 10;
/// The most that a `drop_oldest` queue keeps in memory while its disk is failing.
const MAX_UNSAVED_BYTES: u64 = 8 << 20;
/// The longest time between a send window's first and last blocks. Prometheus refuses samples an
/// hour older than its newest, so lanes must not drift that far apart.
const MAX_WINDOW_SPAN: Duration = Duration::from_secs(600);
/// The most blocks in a send window, which bounds the memory of a window of tiny blocks.
const MAX_WINDOW_BLOCKS: usize = 8192;

/// A block in memory, or the reservation for a chunk that is still being compressed.
struct Slot {
    position: u64,
    /// The slot's memory: the uncompressed size until `block` arrives, then the compressed size.
    bytes: u64,
    block: Option<Block>,
}

/// The drops and disk errors that have yet to be counted and logged.
#[derive(Default)]
pub(super) struct Events {
    /// Points that `drop_oldest` discarded.
    pub shed: u64,
    /// Points that were damaged or missing.
    pub damaged: u64,
    pub disk_errors: Vec<io::Error>,
}

pub(super) struct State {
    pub limits: Limits,
    log: Option<Log>,
    slots: VecDeque<Slot>,
    slot_bytes: u64,
    /// The part of `slot_bytes` that belongs to chunks still being compressed.
    unfinished_bytes: u64,
    /// Every point before this position is delivered or dropped.
    settled: u64,
    /// The position at which the next send window begins.
    next: u64,
    /// The position at which the send window ends that an earlier process was sending when it
    /// stopped.
    replay: u64,
    /// The points of the current send window that are not yet delivered or dropped.
    in_window: u64,
    synced: u64,
    /// The position at which the queue's files ended when a sync last failed. Points before it may
    /// never have reached the disk, even if a later sync succeeds.
    sync_failed_before: u64,
    end: u64,
    /// The most disk space that the blocks of one batch have taken.
    largest_batch_bytes: u64,
    /// The time of the last batch's blocks, which identifies that batch.
    last_batch_time: Timestamp,
    /// The disk space that the last batch's blocks have taken so far.
    last_batch_bytes: u64,
    /// Whether `drop_oldest` has discarded the whole send window, of which the sender still holds a
    /// copy.
    pub is_overtaken: bool,
    pub events: Events,
}

impl State {
    /// Recovers the queue in `folder`. With no folder, the queue is empty and stays in memory.
    pub(super) fn open(limits: Limits, folder: Option<Arc<dyn Folder>>) -> io::Result<Self> {
        let (log, cursor) = folder.map(Log::open).transpose()?.unzip();
        let cursor = cursor.unwrap_or_default();
        Ok(Self {
            limits,
            log,
            slots: VecDeque::new(),
            slot_bytes: 0,
            unfinished_bytes: 0,
            settled: cursor.settled,
            next: cursor.settled,
            replay: cursor.taken,
            in_window: 0,
            synced: cursor.end,
            sync_failed_before: 0,
            end: cursor.end,
            largest_batch_bytes: 0,
            last_batch_time: Timestamp::default(),
            last_batch_bytes: 0,
            is_overtaken: false,
            events: Events::default(),
        })
    }

    pub(super) fn is_on_disk(&self) -> bool {
        self.log.is_some()
    }

    pub(super) fn end(&self) -> u64 {
        self.end
    }

    pub(super) fn settled(&self) -> u64 {
        self.settled
    }

    pub(super) fn points(&self) -> u64 {
        self.end - self.next + self.in_window
    }

    /// The queued points that are only in memory, and would be lost with the process.
    pub(super) fn unsaved_points(&self) -> u64 {
        self.points().min(self.end - self.log.as_ref().map_or(0, Log::end))
    }

    /// The queue's size: on the disk if it has a disk, and otherwise in memory.
    pub(super) fn bytes(&self) -> u64 {
        self.log.as_ref().map_or(self.slot_bytes, Log::bytes)
    }

    /// The memory that the queue's compressed blocks take.
    pub(super) fn memory_bytes(&self) -> u64 {
        self.slot_bytes - self.unfinished_bytes
    }

    pub(super) fn max_bytes(&self) -> u64 {
        self.limits.max_bytes.max(if self.is_on_disk() { LEAST_DISK_BYTES } else { 0 })
    }

    /// Whether the disk has failed to store or to sync a compressed block.
    pub(super) fn is_stuck(&self) -> bool {
        let is_unsaved = self.slots.front().is_some_and(|slot| slot.block.is_some());
        (self.is_on_disk() && is_unsaved) || self.settled < self.sync_failed_before
    }

    /// Whether the queue takes another batch, given that it may use `spare` bytes of memory.
    pub(super) fn has_room(&self, spare: u64) -> bool {
        if self.limits.on_full == OnFull::DropOldest {
            return true;
        }
        let max_bytes = self.max_bytes();
        let Some(log) = &self.log else { return self.slot_bytes < max_bytes.min(spare) };
        // Leave room on the disk for the whole of the next batch. A batch that did not fit could
        // not be acknowledged until the backend had taken older data.
        let coming = self.slot_bytes + self.largest_batch_bytes.min(max_bytes / 4);
        !self.is_stuck() && (self.points() == 0 || log.bytes() + coming < max_bytes)
    }

    /// The position before which points may be acknowledged to their senders.
    pub(super) fn ack_position(&self) -> u64 {
        // A `drop_oldest` queue never makes a sender wait, not even for a failed disk.
        if self.limits.on_full == OnFull::DropOldest && self.is_stuck() {
            return self.end;
        }
        if !self.limits.fsync {
            return self.slots.front().map_or(self.end, |slot| slot.position);
        }
        if self.settled < self.sync_failed_before {
            self.settled
        } else {
            self.synced.max(self.settled)
        }
    }

    /// Reserves the next position, for a chunk that is not yet compressed.
    pub(super) fn reserve(&mut self, points: u64, plain_bytes: usize) -> u64 {
        let position = self.end;
        let bytes = plain_bytes as u64 + SLOT_BYTES;
        self.slots.push_back(Slot { position, bytes, block: None });
        self.end += points;
        self.slot_bytes += bytes;
        self.unfinished_bytes += bytes;
        position
    }

    /// Fills the reservation at `position`. With no block, the reservation is abandoned, and its
    /// points are later counted as damaged.
    pub(super) fn fill(&mut self, position: u64, block: Option<Block>, spare: u64) {
        let Ok(at) = self.slots.binary_search_by_key(&position, |slot| slot.position) else {
            return;
        };
        self.remove_slot(at);
        if let Some(block) = block {
            let bytes = block.part.size() as u64 + SLOT_BYTES;
            self.slots.insert(at, Slot { position, bytes, block: Some(block) });
            self.slot_bytes += bytes;
        }
        if let Some(log) = &mut self.log {
            log.spare_bytes = spare / 16;
        }
        self.save();
        let most = if self.is_on_disk() { MAX_UNSAVED_BYTES } else { self.max_bytes().min(spare) };
        while self.memory_bytes() > most && self.shed() {
            self.save();
        }
    }

    fn remove_slot(&mut self, at: usize) {
        if let Some(slot) = self.slots.remove(at) {
            self.slot_bytes -= slot.bytes;
            if slot.block.is_none() {
                self.unfinished_bytes -= slot.bytes;
            }
        }
    }

    /// Moves compressed blocks from memory to the disk, in order, until the disk is full or fails.
    pub(super) fn save(&mut self) {
        let max_bytes = self.max_bytes();
        while let Some(log) = &mut self.log
            && let Some(Slot { position, block: Some(block), .. }) = self.slots.front()
        {
            let mut batch_bytes = Log::cost(block);
            if block.time == self.last_batch_time {
                batch_bytes += self.last_batch_bytes;
            }
            self.largest_batch_bytes = self.largest_batch_bytes.max(batch_bytes);
            if log.bytes() + Log::cost(block) > max_bytes {
                if log.oldest_end().is_some() && self.shed() {
                    continue;
                }
                return;
            }
            if let Err(error) = log.append(*position, block, max_bytes) {
                self.events.disk_errors.push(error);
                return;
            }
            self.last_batch_time = block.time;
            self.last_batch_bytes = batch_bytes;
            if !self.limits.fsync {
                self.synced = log.end();
                // Without `fsync` the files are never synced. Take the sync job and drop it anyway,
                // because the files that await a sync are kept open until then.
                drop(log.sync());
            }
            self.remove_slot(0);
        }
    }

    /// Drops the oldest segment or slot of a `drop_oldest` queue, and returns whether it did. The
    /// newest slot always stays.
    fn shed(&mut self) -> bool {
        if self.limits.on_full != OnFull::DropOldest {
            return false;
        }
        let oldest = self.log.as_ref().and_then(Log::oldest_end);
        let finished = self.slots.front().is_some_and(|slot| slot.block.is_some());
        let second = self.slots.get(1).filter(|_| finished).map(|slot| slot.position);
        let Some(to) = oldest.or(second) else { return false };
        self.events.shed += to.saturating_sub(self.next);
        self.is_overtaken |= to >= self.next && self.in_window > 0;
        self.next = self.next.max(to);
        self.settled = self.settled.max(to);
        match &mut self.log {
            Some(log) if oldest.is_some() => {
                if to == log.end() {
                    log.close_segment();
                }
                log.release(to);
            }
            _ => self.remove_slot(0),
        }
        true
    }

    /// The pending sync job, if any, and the position up to which it makes points durable.
    pub(super) fn begin_sync(&mut self) -> Option<(SyncJob, u64)> {
        let log = self.log.as_mut()?;
        Some((log.sync()?, log.end()))
    }

    pub(super) fn end_sync(&mut self, outcome: io::Result<()>, position: u64) {
        match (outcome, &mut self.log) {
            (Err(error), Some(log)) => {
                log.close_segment();
                self.sync_failed_before = log.end();
                self.events.disk_errors.push(error);
            }
            _ => self.synced = self.synced.max(position),
        }
    }

    /// Whether the next send window may already have reached the backend before a restart.
    pub(super) fn is_replay(&self) -> bool {
        self.next < self.replay
    }

    /// Takes the next send window: compressed blocks of at most `max_plain` uncompressed bytes, and
    /// at least one block.
    ///
    /// After a restart, the first window is exactly the one that was in flight, because Prometheus
    /// refuses a request that mixes samples it already has with new ones.
    pub(super) fn take(&mut self, max_plain: usize) -> Vec<Block> {
        let is_replay = self.is_replay();
        let replay = self.replay;
        let mut blocks = Vec::<Block>::new();
        let mut plain = 0;
        loop {
            let wants = |position: u64, plain_size: usize, time: Timestamp| match blocks.first() {
                None => true,
                Some(_) if is_replay => position < replay,
                Some(first) => {
                    plain + plain_size <= max_plain
                        && time.since(first.time) < MAX_WINDOW_SPAN
                        && blocks.len() < MAX_WINDOW_BLOCKS
                }
            };
            let Some((position, block)) = self.read(wants) else { break };
            self.events.damaged += position - self.next;
            self.next = position + block.points;
            self.in_window += block.points;
            plain += block.part.plain_size();
            blocks.push(block);
        }
        self.is_overtaken = false;
        if blocks.is_empty() {
            self.settle();
        } else {
            self.save_cursor();
        }
        blocks
    }

    /// Reads the next block and its position, from the disk or else from memory.
    fn read(&mut self, wants: impl RecordFilter) -> Option<(u64, Block)> {
        let read = |log: &mut Log| log.read(self.next, &wants);
        match self.log.as_mut().map_or(Ok(ReadResult::End), read) {
            Ok(ReadResult::Block(position, block)) => return Some((position, block)),
            Ok(ReadResult::Unwanted) => return None,
            Ok(ReadResult::End) => {}
            Err(error) => {
                self.events.disk_errors.push(error);
                return None;
            }
        }
        let slot = self.slots.get(self.slots.partition_point(|slot| slot.position < self.next));
        let position = slot.map_or(self.end, |slot| slot.position);
        self.events.damaged += position - self.next;
        self.next = position;
        let block = slot?.block.as_ref()?;
        wants(position, block.part.plain_size(), block.time).then(|| (position, block.clone()))
    }

    /// Records that some of the send window's points are delivered or dropped.
    pub(super) fn account(&mut self, points: u64) {
        self.in_window -= points;
    }

    /// Ends the send window, and frees its slots and segments.
    pub(super) fn settle(&mut self) {
        if self.settled == self.next {
            return;
        }
        self.settled = self.next;
        while self.slots.front().is_some_and(|slot| slot.position < self.settled) {
            self.remove_slot(0);
        }
        self.save_cursor();
        if let Some(log) = &mut self.log {
            log.release(self.settled);
        }
        self.save();
    }

    /// Saves the blocks and the cursor for the next process, or removes the files of an empty
    /// queue.
    pub(super) fn close(&mut self) {
        self.save();
        self.save_cursor();
        if self.points() == 0
            && let Some(log) = &mut self.log
        {
            log.clear();
        }
    }

    fn save_cursor(&mut self) {
        if let Some(log) = &mut self.log
            && let Err(error) = log.save_cursor(self.settled, self.next.max(self.replay))
        {
            self.events.disk_errors.push(error);
        }
    }
}
