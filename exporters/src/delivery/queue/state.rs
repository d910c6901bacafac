//! A queue's contents, and every decision about them. It reads no clock. It reads and writes its
//! files in place, and leaves syncing to its caller.
//!
//! Each point has a position: the number of points queued before it. In that order come the
//! settled points, the round that the sender has taken, the records on the disk, and the slots in
//! memory. A position that is found nowhere has been lost to damage, so the count of those is exact.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::Timestamp;

use super::folder::Folder;
use super::log::{Log, ReadResult, RecordFilter, SyncJob};
use crate::delivery::OnFull;
use crate::delivery::block::Block;

/// What a slot costs beside its bytes.
const SLOT_BYTES: u64 = 160;
/// With less, the files' blocks would leave no room for records.
const LEAST_DISK_BYTES: u64 = 64 << 10;
/// What a queue that drops its oldest keeps in memory while its disk takes nothing.
const MAX_UNSAVED_BYTES: u64 = 8 << 20;
/// Prometheus refuses samples an hour older than its newest, so lanes must not drift that far apart.
const MAX_WINDOW_SPAN: Duration = Duration::from_secs(600);
/// Bounds the memory of a round of tiny blocks.
const MAX_WINDOW_BLOCKS: usize = 8192;

#[derive(Clone, Copy, Debug)]
pub(in crate::delivery) struct Limits {
    pub max_bytes: u64,
    pub on_full: OnFull,
    pub fsync: bool,
}

struct Slot {
    position: u64,
    /// Its uncompressed size, until `block` is there.
    bytes: u64,
    block: Option<Block>,
}

/// What has happened that the ledger or the log must hear of.
#[derive(Default)]
pub(super) struct Events {
    pub shed: u64,
    pub damaged: u64,
    pub disk_errors: Vec<io::Error>,
}

pub(super) struct State {
    pub limits: Limits,
    log: Option<Log>,
    slots: VecDeque<Slot>,
    slot_bytes: u64,
    /// The part of that which will shrink once it is compressed.
    unfinished_bytes: u64,
    settled: u64,
    /// The next round begins here.
    next: u64,
    /// The end of the round that an earlier process was sending.
    replay: u64,
    /// Points of the present round whose fate is open.
    in_window: u64,
    synced: u64,
    /// A sync has failed, and a later one says nothing of the points before this.
    sync_failed_before: u64,
    end: u64,
    /// The most that one batch has added to the files.
    largest: u64,
    /// The time that the records of the last batch share, and what they have added.
    last_batch: (Timestamp, u64),
    /// All of the round has been shed, though the sender has it still.
    pub is_overtaken: bool,
    pub events: Events,
}

impl State {
    /// With no folder, everything stays in memory.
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
            largest: 0,
            last_batch: Default::default(),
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

    /// Those that would not outlast the process.
    pub(super) fn unsaved_points(&self) -> u64 {
        self.points().min(self.end - self.log.as_ref().map_or(0, Log::end))
    }

    /// On the disk if it has one, or else in memory.
    pub(super) fn bytes(&self) -> u64 {
        self.log.as_ref().map_or(self.slot_bytes, Log::bytes)
    }

    /// What its finished blocks take in memory.
    pub(super) fn memory_bytes(&self) -> u64 {
        self.slot_bytes - self.unfinished_bytes
    }

    pub(super) fn max_bytes(&self) -> u64 {
        self.limits.max_bytes.max(if self.is_on_disk() { LEAST_DISK_BYTES } else { 0 })
    }

    /// Whether the disk has failed to take a finished block, or to sync one.
    pub(super) fn is_stuck(&self) -> bool {
        let is_unsaved = self.slots.front().is_some_and(|slot| slot.block.is_some());
        self.is_on_disk() && is_unsaved || self.settled < self.sync_failed_before
    }

    /// `spare` is what memory it may use.
    pub(super) fn has_room(&self, spare: u64) -> bool {
        let max_bytes = self.max_bytes();
        match &self.log {
            _ if self.limits.on_full == OnFull::DropOldest => true,
            // The next batch should fit too, or its sender would have to wait for the backend.
            Some(log) => {
                let coming = self.slot_bytes + self.largest.min(max_bytes / 4);
                !self.is_stuck() && (self.points() == 0 || log.bytes() + coming < max_bytes)
            }
            None => self.slot_bytes < max_bytes.min(spare),
        }
    }

    /// The points before this position may be acknowledged.
    pub(super) fn ack_position(&self) -> u64 {
        // A queue that may drop its oldest promises nothing that would make a sender wait.
        let excused = self.limits.on_full == OnFull::DropOldest && self.is_stuck();
        let saved = self.slots.front().map_or(self.end, |slot| slot.position);
        match self.limits.fsync {
            _ if excused => self.end,
            true if self.settled < self.sync_failed_before => self.settled,
            true => self.synced.max(self.settled),
            false => saved,
        }
    }

    /// Takes the next place in line, for a chunk that is not yet compressed.
    pub(super) fn reserve(&mut self, points: u64, plain_bytes: usize) -> u64 {
        let (position, bytes) = (self.end, plain_bytes as u64 + SLOT_BYTES);
        self.slots.push_back(Slot { position, bytes, block: None });
        self.end += points;
        self.slot_bytes += bytes;
        self.unfinished_bytes += bytes;
        position
    }

    /// With no block, the place is given up, and its points will be missed.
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
        self.log.iter_mut().for_each(|log| log.spare_bytes = spare / 16);
        self.save();
        let most = if self.is_on_disk() { MAX_UNSAVED_BYTES } else { self.max_bytes().min(spare) };
        while self.memory_bytes() > most && self.shed() {
            self.save();
        }
    }

    fn remove_slot(&mut self, at: usize) {
        if let Some(slot) = self.slots.remove(at) {
            self.slot_bytes -= slot.bytes;
            self.unfinished_bytes -= if slot.block.is_none() { slot.bytes } else { 0 };
        }
    }

    /// Moves finished blocks to the disk, in order, as far as it takes them.
    pub(super) fn save(&mut self) {
        let max_bytes = self.max_bytes();
        while let Some(log) = &mut self.log
            && let Some(Slot { position, block: Some(block), .. }) = self.slots.front()
        {
            let before = if self.last_batch.0 == block.time { self.last_batch.1 } else { 0 };
            let batch = (block.time, before + Log::cost(block));
            self.largest = self.largest.max(batch.1);
            if log.bytes() + Log::cost(block) > max_bytes {
                if log.oldest_end().is_some() && self.shed() {
                    continue;
                }
                return;
            }
            if let Err(error) = log.append(*position, block, max_bytes) {
                return self.events.disk_errors.push(error);
            }
            self.last_batch = batch;
            if !self.limits.fsync {
                self.synced = log.end();
                log.sync();
            }
            self.remove_slot(0);
        }
    }

    /// Drops the oldest segment or slot, if the queue may. The newest slot always stays.
    fn shed(&mut self) -> bool {
        let oldest = self.log.as_ref().and_then(Log::oldest_end);
        let finished = self.slots.front().is_some_and(|slot| slot.block.is_some());
        let second = self.slots.get(1).filter(|_| finished).map(|slot| slot.position);
        let (Some(to), OnFull::DropOldest) = (oldest.or(second), self.limits.on_full) else {
            return false;
        };
        self.events.shed += to.saturating_sub(self.next);
        self.is_overtaken |= to >= self.next && self.in_window > 0;
        (self.next, self.settled) = (self.next.max(to), self.settled.max(to));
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

    /// The sync that is due, and the position up to which it makes points safe.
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

    /// Whether the next round is one that may have reached the backend before a restart.
    pub(super) fn is_replay(&self) -> bool {
        self.next < self.replay
    }

    /// The next round: finished blocks of `max_plain` bytes at most, or else one. After a restart it
    /// is the round that was being sent, since Prometheus refuses old and new samples together.
    pub(super) fn take(&mut self, max_plain: usize) -> Vec<Block> {
        let (is_replay, replay) = (self.is_replay(), self.replay);
        let (mut blocks, mut plain) = (Vec::<Block>::new(), 0);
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
            self.settle()
        } else {
            self.save_cursor()
        }
        blocks
    }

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
        self.events.damaged += position - std::mem::replace(&mut self.next, position);
        let block = slot?.block.as_ref()?;
        wants(position, block.part.plain_size(), block.time).then(|| (position, block.clone()))
    }

    /// Notes that the fate of some of the round's points is known.
    pub(super) fn account(&mut self, points: u64) {
        self.in_window -= points;
    }

    /// Ends the round, and frees what it took.
    pub(super) fn settle(&mut self) {
        if std::mem::replace(&mut self.settled, self.next) == self.next {
            return;
        }
        while self.slots.front().is_some_and(|slot| slot.position < self.settled) {
            self.remove_slot(0);
        }
        self.save_cursor();
        self.log.iter_mut().for_each(|log| log.release(self.settled));
        self.save();
    }

    /// Stores where it stands, for the next process.
    pub(super) fn close(&mut self) {
        self.save();
        self.save_cursor();
        let is_empty = self.points() == 0;
        self.log.iter_mut().filter(|_| is_empty).for_each(Log::clear);
    }

    fn save_cursor(&mut self) {
        let marked =
            self.log.as_mut().map(|log| log.save_cursor(self.settled, self.next.max(self.replay)));
        self.events.disk_errors.extend(marked.and_then(Result::err));
    }
}
