//! A queue's contents, and every decision about them.
//!
//! This code reads no clock. It reads and writes files directly, and leaves syncing to its caller.
//!
//! Each point has a *position*: the number of points queued before it. In order of position come
//! the settled (delivered or dropped) points, the sender's window, the records on the disk, and the
//! slots in memory. A position that is in none of these was lost to damage, so that count is exact.

mod storage;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::Stamp;
use gpupipe_pipeline::disk::Folder;

use super::log::{Log, ReadResult, RecordFilter};
use super::recovery::Recovered;
use super::stamps::Stamps;
use crate::delivery::block::{Block, Packing};
use crate::delivery::settings::{Limits, OnFull};

/// The memory that a slot takes in addition to its block's bytes.
const SLOT_BYTES: u64 = 160;
/// The smallest queue on a disk. With less, rounding to disk blocks would leave no room for
/// records.
const LEAST_DISK_BYTES: u64 = 64 << 10;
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
    /// The stamp of the logged batch that ends with this slot.
    stamp: Option<Stamp>,
}

/// The drops and disk errors that have yet to be counted and logged.
#[derive(Default)]
pub(super) struct Events {
    /// Points that `drop_oldest` discarded.
    pub shed: u64,
    /// Points that were damaged or missing.
    pub damaged: u64,
    pub disk_errors: Vec<io::Error>,
    /// Whether deleted files were written again.
    pub mended: bool,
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
    /// The position before which the records are known to be in the folder, and under `fsync` to be
    /// synced.
    stored: u64,
    /// The position before which the records have been synced, perhaps to a deleted file.
    synced: u64,
    is_syncing: bool,
    /// Whether files have been deleted, and could not be written again.
    is_deleted: bool,
    /// The position at which the queue's files ended when a sync last failed. Points before it may
    /// never have reached the disk, even if a later sync succeeds.
    sync_failed_before: u64,
    end: u64,
    /// The position of the first chunk that was [withdrawn](Self::withdraw).
    withdrawn: Option<u64>,
    pub stamps: Stamps,
    /// The packing of the newest block that an earlier process left.
    pub stored_packing: Option<Packing>,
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
        let (log, recovered) = folder.map(Log::open).transpose()?.unzip();
        let Recovered { cursor, packing, sync_error } = recovered.unwrap_or_default();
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
            stored: cursor.end,
            synced: cursor.end,
            is_syncing: false,
            is_deleted: false,
            sync_failed_before: if sync_error.is_some() && limits.fsync { cursor.end } else { 0 },
            end: cursor.end,
            withdrawn: None,
            stamps: Stamps::new(cursor.durable),
            stored_packing: packing,
            largest_batch_bytes: 0,
            last_batch_time: Timestamp::default(),
            last_batch_bytes: 0,
            is_overtaken: false,
            events: Events { disk_errors: Vec::from_iter(sync_error), ..Events::default() },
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
        let log = self.log.as_ref().filter(|_| !self.is_deleted);
        self.points().min(self.end - log.map_or(0, Log::end))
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
        (self.is_on_disk() && is_unsaved)
            || self.settled < self.sync_failed_before
            || self.is_deleted
    }

    /// Whether [`mend`](Self::mend) should be called from time to time.
    pub(super) fn needs_checks(&self) -> bool {
        let Some(log) = &self.log else { return false };
        self.points() > 0 || self.is_stuck() || log.has_unremoved()
    }

    pub(super) fn is_syncing(&self) -> bool {
        self.is_syncing
    }

    pub(super) fn has_unsynced(&self) -> bool {
        self.log.as_ref().is_some_and(Log::has_unsynced)
    }

    pub(super) fn withdrawn(&self) -> Option<u64> {
        self.withdrawn
    }

    /// Whether the sender has nothing left that it could send.
    pub(super) fn is_drained(&self) -> bool {
        self.in_window == 0 && self.next >= self.withdrawn.unwrap_or(self.end)
    }

    /// Whether the queue takes another batch, given that it may use `spare` bytes of memory.
    pub(super) fn has_room(&self, spare: u64) -> bool {
        if self.withdrawn.is_some() {
            return false;
        }
        let max_bytes = self.max_bytes();
        if self.limits.on_full == OnFull::DropOldest {
            return !self.is_held_up() || self.memory_bytes() <= max_bytes.min(spare);
        }
        let Some(log) = &self.log else { return self.slot_bytes < max_bytes.min(spare) };
        // Leave room on the disk for the whole of the next batch. A batch that did not fit could
        // not be acknowledged until the backend had taken older data.
        let coming = self.slot_bytes + self.largest_batch_bytes.min(max_bytes / 4);
        !self.is_stuck() && (self.points() == 0 || log.bytes() + coming < max_bytes)
    }

    /// Whether the oldest slot is not yet filled, so that no later one can be written or dropped.
    fn is_held_up(&self) -> bool {
        self.slots.front().is_some_and(|slot| slot.block.is_none())
    }

    /// The position before which points may be acknowledged to their senders.
    pub(super) fn ack_position(&self) -> u64 {
        // A `drop_oldest` queue never makes a sender wait, not even for a failed disk.
        if self.limits.on_full == OnFull::DropOldest && self.is_stuck() {
            return self.end;
        }
        self.safe_position()
    }

    /// The position before which every point is stored, delivered or dropped.
    fn safe_position(&self) -> u64 {
        if self.settled < self.sync_failed_before {
            return self.settled;
        }
        let safe = self.stored.max(self.settled);
        if safe < self.log.as_ref().map_or(0, Log::end) {
            return safe;
        }
        self.slots.front().map_or(self.end, |slot| slot.position)
    }

    /// Reserves the next position, for a chunk that is not yet compressed.
    pub(super) fn reserve(&mut self, points: u64, plain_bytes: usize) -> u64 {
        let position = self.end;
        let bytes = plain_bytes as u64 + SLOT_BYTES;
        self.slots.push_back(Slot { position, bytes, block: None, stamp: None });
        self.end += points;
        self.slot_bytes += bytes;
        self.unfinished_bytes += bytes;
        position
    }

    /// Marks the newest reservation as the last of the logged batch that has `stamp`.
    pub(super) fn stamp(&mut self, stamp: Stamp) {
        if let Some(slot) = self.slots.back_mut() {
            slot.stamp = Some(stamp);
            self.stamps.push(self.end, stamp);
        }
    }

    /// Records that the reservation at `position` will never be filled, because its input could not
    /// be logged. Nothing from there on is written or sent, and the queue has no more room.
    pub(super) fn withdraw(&mut self, position: u64) {
        self.withdrawn = Some(self.withdrawn.map_or(position, |first| first.min(position)));
    }

    /// Fills the reservation at `position`. With no block, the reservation is abandoned, and its
    /// points are later counted as damaged.
    pub(super) fn fill(&mut self, position: u64, block: Option<Block>, spare: u64) {
        let Ok(at) = self.slots.binary_search_by_key(&position, |slot| slot.position) else {
            return;
        };
        let stamp = self.slots[at].stamp;
        self.remove_slot(at);
        if let Some(block) = block {
            let bytes = block.part.size() as u64 + SLOT_BYTES;
            self.slots.insert(at, Slot { position, bytes, block: Some(block), stamp });
            self.slot_bytes += bytes;
        }
        if let Some(log) = &mut self.log {
            log.spare_bytes = spare / 16;
        }
        self.save();
        let most = self.max_bytes().min(spare);
        while self.memory_bytes() > most && !self.is_held_up() && self.shed() {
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
                self.release();
            }
            _ => self.remove_slot(0),
        }
        true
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
        self.release();
        self.save();
    }
}
