//! Moves a queue's blocks to the disk, and tracks how far they are synced and still there.

use std::io;

use super::{Slot, State};
use crate::delivery::queue::log::{Log, SyncJob};
use crate::delivery::queue::record::{Cursor, Record};

impl State {
    /// Moves compressed blocks from memory to the disk, in order, until the disk is full or fails.
    pub(in crate::delivery::queue) fn save(&mut self) {
        self.append_blocks();
        if !self.limits.fsync
            && !self.is_syncing
            && let Some(log) = &mut self.log
        {
            // Without `fsync` the files are never synced. Take the sync job and drop it anyway,
            // because the files that await a sync are kept open until then.
            drop(log.sync());
            let end = log.end();
            self.confirm(end);
        }
    }

    fn append_blocks(&mut self) {
        let max_bytes = self.max_bytes();
        let safe = self.safe_position();
        while let Some(log) = &mut self.log
            && let Some(&Slot { position, block: Some(ref block), stamp, .. }) = self.slots.front()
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
            let acknowledged = if self.limits.fsync { safe } else { position + block.points };
            let record = Record { position, block, acknowledged, stamp };
            if let Err(error) = log.append(record, max_bytes) {
                self.events.disk_errors.push(error);
                return;
            }
            self.last_batch_time = block.time;
            self.last_batch_bytes = batch_bytes;
            self.remove_slot(0);
        }
    }

    /// Counts the records before `position` as stored, unless their files have been deleted and
    /// cannot be written again.
    fn confirm(&mut self, position: u64) {
        let Some(log) = &mut self.log else { return };
        if position <= self.stored {
            return;
        }
        match log.check(position) {
            Ok(mended) => {
                self.events.mended |= mended;
                self.stored = position;
            }
            Err(error) => self.fail_to_mend(error),
        }
    }

    /// Writes again the files that have been deleted, and the blocks that the disk has refused.
    pub(in crate::delivery::queue) fn mend(&mut self) {
        let Some(log) = &mut self.log else { return };
        match log.mend() {
            Ok(mended) => {
                self.events.mended |= mended;
                if std::mem::take(&mut self.is_deleted) {
                    self.confirm(self.synced);
                }
            }
            Err(error) => self.fail_to_mend(error),
        }
        self.save();
    }

    /// Refuses more points until the deleted files are written again, or delivered.
    fn fail_to_mend(&mut self, error: io::Error) {
        self.is_deleted = true;
        self.events.disk_errors.push(error);
        if let Some(log) = &mut self.log {
            log.close_segment();
            log.release(self.settled, false);
        }
    }

    /// The pending sync job, if any, and the position up to which it makes points durable.
    pub(in crate::delivery::queue) fn begin_sync(&mut self) -> Option<(SyncJob, u64)> {
        let log = self.log.as_mut().filter(|_| !self.is_syncing)?;
        let job = log.sync()?;
        self.is_syncing = true;
        Some((job, log.end()))
    }

    pub(in crate::delivery::queue) fn end_sync(&mut self, outcome: io::Result<()>, position: u64) {
        self.is_syncing = false;
        match (outcome, &mut self.log) {
            (Err(error), Some(log)) => {
                log.close_segment();
                self.sync_failed_before = log.end();
                self.events.disk_errors.push(error);
            }
            _ => {
                self.synced = position;
                self.confirm(position);
                self.save_cursor();
            }
        }
        // A reload may have turned `fsync` off meanwhile.
        if !self.limits.fsync {
            self.save();
        }
    }

    /// Saves the cursor, and removes the segments that are settled.
    pub(super) fn release(&mut self) {
        self.save_cursor();
        if let Some(log) = &mut self.log {
            log.release(self.settled, self.limits.fsync);
        }
    }

    /// Saves the blocks and the cursor for the next process. An empty queue's files are removed,
    /// except for a cursor that holds a stamp.
    pub(in crate::delivery::queue) fn close(&mut self) {
        if self.points() > 0 {
            self.mend();
        }
        if let Some((sync, position)) = self.begin_sync() {
            self.end_sync(sync(), position);
        }
        self.save_cursor();
        let has_stamp = self.stamps.advance(self.settled).stamp.is_some();
        if self.points() == 0
            && let Some(log) = &mut self.log
        {
            log.clear(has_stamp);
        }
    }

    pub(super) fn save_cursor(&mut self) {
        let safe = self.safe_position();
        let durable = self.stamps.advance(if self.limits.fsync { safe } else { self.settled });
        let Some(log) = &mut self.log else { return };
        let taken = self.next.max(self.replay);
        let cursor = Cursor { settled: self.settled, taken, end: safe.min(log.end()), durable };
        if let Err(error) = log.save_cursor(cursor) {
            self.events.disk_errors.push(error);
        }
    }
}
