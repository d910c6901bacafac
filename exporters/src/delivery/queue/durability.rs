//! Syncs and mends a queue's files, and tells senders when their points are safe.

use std::sync::Arc;

use gpupipe_pipeline::component::Receipt;
use gpupipe_pipeline::disk;
use tokio::time::Instant;

use super::{DISK_RETRY, Queue};

/// Counts a running [`Queue::maintain_disk`] until it is dropped.
struct Attending(Arc<Queue>);

impl Drop for Attending {
    fn drop(&mut self) {
        self.0.change(|inner| inner.tasks -= 1);
    }
}

impl Queue {
    /// A future that gives true once every point queued so far would survive a crash. Returns `None`
    /// for a queue with no disk.
    ///
    /// While the exporter's task is not running, the future syncs by itself, and gives false for
    /// points that only a delivery could make safe.
    pub(in crate::delivery) fn receipt(self: &Arc<Self>) -> Option<Receipt> {
        let inner = self.inner.lock();
        if !inner.state.is_on_disk() {
            return None;
        }
        let end = inner.state.end();
        let queue = self.clone();
        let mut changes = self.progress.subscribe();
        Some(Box::pin(async move {
            let mut has_retried = false;
            loop {
                let progress = *changes.borrow_and_update();
                if progress.withdrawn.is_some_and(|withdrawn| withdrawn < end) {
                    return false;
                }
                if progress.acknowledged >= end {
                    return true;
                }
                if !progress.is_unattended {
                    changes.changed().await.ok();
                } else if !queue.sync().await && queue.is_stuck_unattended() {
                    if std::mem::replace(&mut has_retried, true) {
                        return changes.borrow().acknowledged >= end;
                    }
                    queue.mend().await;
                }
            }
        }))
    }

    fn is_stuck_unattended(&self) -> bool {
        let inner = self.inner.lock();
        let state = &inner.state;
        inner.tasks == 0 && state.is_stuck() && !state.is_syncing() && !state.has_unsynced()
    }

    /// Syncs all writes so far. Returns false if there are none, or a sync is under way already.
    async fn sync(self: &Arc<Self>) -> bool {
        let Some((sync, position)) = self.change(|inner| inner.state.begin_sync()) else {
            return false;
        };
        let queue = self.clone();
        // The blocking task records the result of the sync itself, because a reload may cancel the
        // future that waits for it.
        let work = move || {
            let outcome = sync();
            queue.change(|inner| inner.state.end_sync(outcome, position));
            queue.written.notify_one();
        };
        disk::run(&*self.disk, work).await.ok();
        true
    }

    async fn mend(self: &Arc<Self>) {
        let queue = self.clone();
        disk::run(&*self.disk, move || queue.change(|inner| inner.state.mend())).await.ok();
    }

    /// Runs for ever: syncs new writes, many at a time, retries the writes that the disk failed, and
    /// writes deleted files again.
    pub(in crate::delivery) async fn maintain_disk(self: Arc<Self>) {
        self.change(|inner| inner.tasks += 1);
        let _attending = Attending(self.clone());
        let mut next_check = Instant::now() + DISK_RETRY;
        loop {
            if Instant::now() >= next_check {
                next_check = Instant::now() + DISK_RETRY;
                if self.inner.lock().state.needs_checks() {
                    self.mend().await;
                }
            }
            if self.sync().await {
                continue;
            }
            if self.inner.lock().state.needs_checks() {
                tokio::time::timeout_at(next_check, self.written.notified()).await.ok();
            } else {
                self.written.notified().await;
            }
        }
    }
}
