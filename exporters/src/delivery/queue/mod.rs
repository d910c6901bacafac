//! An exporter's queue of blocks, in the order in which they were encoded. The queue is on disk if
//! there is a `state_dir`, and otherwise in memory.
//!
//! Invariants:
//! - A block counts against the queue's size until it is delivered or dropped.
//! - No block overtakes a chunk that is still being compressed.
//! - With a disk, a point is acknowledged once it is written there, or else once it is delivered. A
//!   block that cannot be written waits in memory, and the queue has no room meanwhile.
//! - A logged batch reaches neither the files nor the sender before its reservations are filled.
//! - The files never exceed the queue's size.

mod cursor;
mod durability;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzz;
mod log;
mod metrics;
mod progress;
mod record;
mod recovery;
mod segment;
mod stamps;
mod state;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Add;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(super) use cursor::CURSOR;
use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::{Receipt, Stamp, Undelivered};
use gpupipe_pipeline::disk::{Disk, Folder};
use gpupipe_pipeline::memory::Memory;
use gpupipe_pipeline::metrics::Meter;
pub(super) use metrics::QUEUE_FULL;
use metrics::QueueMetrics;
use parking_lot::Mutex;
use progress::Progress;
use state::State;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::block::{self, Block, Packing};
use super::settings::{Limits, OnFull};

/// How often a disk that has failed is tried again, and deleted files are looked for.
const DISK_RETRY: Duration = Duration::from_secs(1);
/// The longest that a caller waits to hear that a point in a `drop_oldest` queue was delivered.
/// After this time the point is reported as delivered, so that it holds up no other exporter.
const OVERDUE: Duration = Duration::from_secs(5);

/// What is waiting for the next send window.
#[derive(Clone, Copy)]
enum Waiting {
    Nothing,
    /// Blocks that have arrived since the last window was taken, with their uncompressed size.
    Fresh(usize),
    /// A backlog may be waiting: blocks that did not fit in the last send window, or that an
    /// earlier process left.
    Backlog,
}

struct Inner {
    state: State,
    metrics: QueueMetrics,
    waiting: Waiting,
    /// When the last send window was taken.
    taken: Instant,
    /// When the oldest block was queued.
    oldest: Option<Timestamp>,
    /// The number of tasks that run [`Queue::maintain_disk`]. During a reload there can be two.
    tasks: usize,
}

impl Inner {
    fn age(&self) -> Duration {
        self.oldest.map_or(Duration::ZERO, |oldest| Timestamp::now().since(oldest))
    }
}

/// What the sender should do next.
pub(super) enum Next {
    /// Send these blocks, then call [`Queue::settle`]. With `is_replay`, they may already have been
    /// sent before a restart.
    SendWindow { blocks: Vec<Block>, is_replay: bool },
    /// Wait for the queue to change, or until the given time.
    Wait(Option<Instant>),
}

pub(super) struct Queue {
    inner: Mutex<Inner>,
    disk: Arc<dyn Disk>,
    memory: Memory,
    /// Wakes the sender when a reservation is filled or abandoned.
    pub changed: Notify,
    /// Wakes [`Self::maintain_disk`] when there may be something to sync or to write again.
    written: Notify,
    progress: watch::Sender<Progress>,
    /// The position before which every point is delivered or dropped.
    settled: watch::Sender<u64>,
}

impl Queue {
    /// Opens a queue, and recovers the blocks that an earlier process left in `folder`.
    pub(super) fn open(
        limits: Limits,
        disk: Arc<dyn Disk>,
        folder: Option<Arc<dyn Folder>>,
        memory: Memory,
        meter: &Meter,
    ) -> io::Result<Arc<Self>> {
        let state = State::open(limits, folder)?;
        let progress = watch::Sender::new(Progress::of(&state, 0));
        let settled = watch::Sender::new(state.settled());
        let inner = Mutex::new(Inner {
            state,
            metrics: QueueMetrics::new(meter),
            waiting: Waiting::Backlog,
            taken: Instant::now(),
            oldest: None,
            tasks: 0,
        });
        Ok(Arc::new(Self {
            inner,
            disk,
            memory,
            changed: Notify::new(),
            written: Notify::new(),
            progress,
            settled,
        }))
    }

    /// Gives the queue to the exporter that has `meter`, and returns the number of queued points.
    /// From now on they count in that exporter's metrics, even those that are in flight.
    pub(super) fn assign(&self, limits: Limits, meter: &Meter) -> u64 {
        self.change(|inner| {
            inner.state.limits = limits;
            inner.metrics = QueueMetrics::new(meter);
            inner.state.points()
        })
    }

    /// Registers the gauges of an exporter's `queues`: the sum of their points, and the size and
    /// age of the fullest and the oldest.
    pub(super) fn register_gauges<'a>(
        queues: impl IntoIterator<Item = &'a Arc<Self>>,
        meter: &Meter,
    ) {
        let queues: Arc<[_]> = queues.into_iter().map(Arc::downgrade).collect();
        let gauge = |name, help, join: fn(f64, f64) -> f64, read: fn(&Inner) -> f64| {
            let queues = queues.clone();
            meter.probe(name, help, move || {
                let live = queues.iter().filter_map(Weak::upgrade);
                live.map(|queue| read(&queue.inner.lock())).fold(0.0, join)
            });
        };
        let help = "Points waiting to be delivered.";
        gauge("gpupipe_queue_points", help, f64::add, |inner| inner.state.points() as f64);
        let help = "Size of the queue.";
        gauge("gpupipe_queue_bytes", help, f64::max, |inner| inner.state.bytes() as f64);
        let help = "How long the oldest point has waited.";
        gauge("gpupipe_queue_age_seconds", help, f64::max, |inner| inner.age().as_secs_f64());
        let help = "Size at which the queue is full.";
        gauge("gpupipe_queue_max_bytes", help, f64::max, |inner| inner.state.max_bytes() as f64);
    }

    /// Runs `change` under the lock, then records its drops and errors and publishes the positions.
    fn change<R>(&self, change: impl FnOnce(&mut Inner) -> R) -> R {
        let mut inner = self.inner.lock();
        let result = change(&mut inner);
        let Inner { state, metrics, tasks, .. } = &mut *inner;
        metrics.record(std::mem::take(&mut state.events));
        publish(&self.progress, Progress::of(state, *tasks));
        publish(&self.settled, state.settled());
        result
    }

    /// The bytes that the queue may hold in memory.
    fn spare(&self, state: &State) -> u64 {
        self.memory.share(state.memory_bytes() as usize) as u64
    }

    /// The largest uncompressed send window. A window can be in memory three times: as queued, as
    /// partitioned among the lanes, and as request bodies.
    pub(super) fn max_window_bytes(&self) -> usize {
        self.memory.limit() / 16
    }

    pub(super) fn has_room(&self) -> bool {
        let state = &self.inner.lock().state;
        state.has_room(self.spare(state))
    }

    pub(super) fn points(&self) -> u64 {
        self.inner.lock().state.points()
    }

    /// How long the oldest queued point has waited.
    pub(super) fn age(&self) -> Duration {
        self.inner.lock().age()
    }

    /// Whether `drop_oldest` has discarded the whole send window to make room for newer data.
    pub(super) fn is_overtaken(&self) -> bool {
        self.inner.lock().state.is_overtaken
    }

    /// Reserves the next position in the queue, for a chunk that is not yet compressed.
    pub(super) fn reserve(self: &Arc<Self>, points: u64, plain_bytes: usize) -> Reservation {
        let position = self.inner.lock().state.reserve(points, plain_bytes);
        Reservation { queue: self.clone(), position, block: None, is_logged: false }
    }

    /// Marks the newest reservation as the last of the logged batch that has `stamp`.
    pub(super) fn stamp(&self, stamp: Stamp) {
        self.inner.lock().state.stamp(stamp);
    }

    /// Whether an earlier process has queued all of the logged batch that has `stamp`.
    pub(super) fn was_queued(&self, stamp: Stamp) -> bool {
        self.inner.lock().state.stamps.was_queued(stamp)
    }

    /// The stamp of the last batch that an earlier process has queued whole.
    pub(super) fn last_stamp(&self) -> Option<Stamp> {
        self.inner.lock().state.stamps.recovered
    }

    /// The packing of the newest block that an earlier process left.
    pub(super) fn stored_packing(&self) -> Option<Packing> {
        self.inner.lock().state.stored_packing
    }

    /// Whether the sender has nothing left that it could send.
    pub(super) fn is_drained(&self) -> bool {
        self.inner.lock().state.is_drained()
    }

    /// A future that completes once every point queued so far is delivered or dropped.
    ///
    /// A `drop_oldest` queue must hold up no other exporter, so its future also completes once the
    /// oldest point has waited for [`OVERDUE`].
    pub(super) fn delivery(&self) -> Receipt {
        let inner = self.inner.lock();
        let settled = wait_for_position(&self.settled, inner.state.end());
        if inner.state.limits.on_full == OnFull::Block {
            return settled;
        }
        let deadline = Instant::now() + OVERDUE.saturating_sub(inner.age());
        Box::pin(async move { tokio::time::timeout_at(deadline, settled).await.unwrap_or(true) })
    }

    /// Takes the next send window, of up to `max_plain` uncompressed bytes. New blocks are held
    /// back until there are `enough` bytes, or until `linger` has passed since the last window.
    pub(super) fn next(&self, enough: usize, max_plain: usize, linger: Duration) -> Next {
        self.change(|Inner { state, waiting, taken, oldest, .. }| {
            let is_urgent = state.is_stuck() || state.bytes() >= state.max_bytes() / 2;
            match *waiting {
                Waiting::Nothing => return Next::Wait(None),
                Waiting::Fresh(plain)
                    if plain < enough && !is_urgent && taken.elapsed() < linger =>
                {
                    return Next::Wait(Some(*taken + linger));
                }
                _ => *taken = Instant::now(),
            }
            let is_replay = state.is_replay();
            let blocks = state.take(max_plain);
            let took_all = state.points() == block::points(&blocks);
            *waiting = if took_all { Waiting::Nothing } else { Waiting::Backlog };
            if let Some(first) = blocks.first() {
                *oldest = Some(first.time);
                return Next::SendWindow { blocks, is_replay };
            }
            if took_all {
                *oldest = None;
                return Next::Wait(None);
            }
            Next::Wait(Some(Instant::now() + DISK_RETRY))
        })
    }

    /// Counts some of the send window's points as delivered.
    pub(super) fn count_delivered(&self, points: u64) {
        let mut inner = self.inner.lock();
        inner.metrics.sent.add(points);
        inner.state.account(points);
    }

    /// Counts some of the send window's points as dropped for `reason`. `cause` is for the log.
    pub(super) fn count_dropped(&self, reason: &str, points: u64, cause: &str) {
        let mut inner = self.inner.lock();
        inner.metrics.losses.add(reason, points, cause);
        inner.state.account(points);
    }

    /// Ends the send window, and frees its blocks.
    pub(super) fn settle(&self) {
        self.change(|inner| {
            inner.state.settle();
            if inner.state.points() == 0 {
                inner.oldest = None;
            }
        });
        self.written.notify_one();
    }

    /// Saves the queue for the next process. Returns how many points are queued, and how many of
    /// those are lost because they are only in memory.
    pub(super) fn close(&self) -> Undelivered {
        self.change(|Inner { state, .. }| {
            state.close();
            Undelivered { points: state.points(), lost: state.unsaved_points() }
        })
    }
}

fn publish<T: Copy + PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|known| std::mem::replace(known, value) != value);
}

fn wait_for_position(position: &watch::Sender<u64>, end: u64) -> Receipt {
    let mut position = position.subscribe();
    Box::pin(async move { position.wait_for(|&reached| reached >= end).await.is_ok() })
}

/// A chunk's reserved position in the queue. If the reservation is dropped unfilled, the chunk is
/// abandoned and counted, so that it cannot hold up the blocks behind it.
pub(super) struct Reservation {
    queue: Arc<Queue>,
    position: u64,
    block: Option<Block>,
    /// Whether the chunk is waiting for the input log.
    is_logged: bool,
}

impl Reservation {
    /// Marks the chunk as part of a logged batch. To drop the reservation unfilled then means that
    /// the log has failed: neither this chunk nor any later one is written or sent.
    pub(super) fn await_log(&mut self) {
        self.is_logged = true;
    }

    /// Puts the compressed chunk in the queue, or abandons the position if compression failed.
    pub(super) fn fill(mut self, block: io::Result<Block>) {
        self.is_logged = false;
        match block {
            Ok(block) => self.block = Some(block),
            Err(error) => {
                let span = self.queue.inner.lock().metrics.span.clone();
                tracing::error!(parent: &span, "cannot encode: {error}");
            }
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let queue = &*self.queue;
        if self.is_logged {
            queue.change(|inner| inner.state.withdraw(self.position));
            queue.changed.notify_one();
            return;
        }
        let block = self.block.take();
        let size = block.as_ref().map(|block| (block.points, block.part.size()));
        let mut span = None;
        let needs_disk_work = queue.change(|Inner { state, metrics, waiting, oldest, .. }| {
            if tracing::enabled!(tracing::Level::DEBUG) {
                span = Some(metrics.span.clone());
            }
            let more = block.as_ref().map_or(0, |block| block.part.plain_size());
            match waiting {
                Waiting::Nothing => *waiting = Waiting::Fresh(more),
                Waiting::Fresh(plain) => *plain += more,
                Waiting::Backlog => {}
            }
            if let Some(block) = &block {
                oldest.get_or_insert(block.time);
            }
            let spare = queue.spare(state);
            state.fill(self.position, block, spare);
            state.has_unsynced() || state.is_stuck()
        });
        queue.changed.notify_one();
        if needs_disk_work {
            queue.written.notify_one();
        }
        // Logged outside the queue's lock, since a write to standard error can block.
        if let (Some(span), Some((points, bytes))) = (span, size) {
            tracing::debug!(parent: &span, points, bytes, "block queued");
        }
    }
}
