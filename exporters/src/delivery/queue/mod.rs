//! An exporter's blocks, in the order in which they were encoded: under `state_dir` if there is
//! one, and otherwise in memory.
//!
//! Invariants:
//! - A block counts against the size until its fate is known.
//! - Nothing overtakes a chunk that is still being compressed.
//! - With a disk, a point is acknowledged once it is written there, or else delivered. A block that
//!   the disk does not take waits in memory, and the queue has no room meanwhile.
//! - The files never pass the size.

mod folder;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzz;
mod log;
mod record;
mod state;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Add;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(super) use folder::{Directory, Folder};
use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::Receipt;
use gpupipe_pipeline::memory::Memory;
use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_pipeline::throttle::Throttle;
use parking_lot::Mutex;
pub(super) use state::Limits;
use state::{Events, State};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::OnFull;
use super::block::Block;
use crate::losses::Losses;

/// How often a disk that has failed is tried again.
const DISK_RETRY: Duration = Duration::from_secs(1);
const OVERDUE: Duration = Duration::from_secs(5);

/// Where a queue's news goes.
struct QueueMetrics {
    sent: Counter,
    losses: Losses,
    disk_errors: Counter,
    log: Throttle,
    name: String,
}

impl QueueMetrics {
    fn new(meter: &Meter) -> Self {
        let help = "Reads, writes and syncs of a queue's files that failed.";
        let disk_errors = meter.counter("gpupipe_queue_disk_errors_total", help, &[]);
        let (losses, name) = (Losses::new(meter), meter.name().into());
        Self { sent: meter.sent(), losses, disk_errors, log: Throttle::default(), name }
    }

    fn enter(&self, Events { shed, damaged, disk_errors }: Events) {
        self.losses.add("queue_full", shed, super::QUEUE_FULL);
        self.losses.add("damaged", damaged, "their part of the queue is damaged or missing");
        self.disk_errors.add(disk_errors.len() as u64);
        if let Some(error) = disk_errors.first().filter(|_| self.log.allows()) {
            tracing::error!(
                "exporter `{}`: its queue's disk fails ({error}). Until that is mended, senders \
                 wait for the backend. Check `state_dir`",
                self.name
            );
        }
    }
}

/// What there is for the next round.
#[derive(Clone, Copy)]
enum Waiting {
    Nothing,
    /// Blocks that have come since the last round, of this plain size.
    Fresh(usize),
    /// Blocks that the last round, or an earlier process, may have left.
    Backlog,
}

struct Inner {
    state: State,
    metrics: QueueMetrics,
    waiting: Waiting,
    /// When the last round was taken.
    taken: Instant,
    /// When the oldest block was queued.
    oldest: Option<Timestamp>,
}

impl Inner {
    fn age(&self) -> Duration {
        self.oldest.map_or(Duration::ZERO, |oldest| Timestamp::now().since(oldest))
    }
}

/// What the sender should do next.
pub(super) enum Next {
    /// Send these, and then settle. They may have been sent before a restart.
    SendWindow { blocks: Vec<Block>, is_replay: bool },
    /// Wait for a change, or until this time.
    Wait(Option<Instant>),
}

pub(super) struct Queue {
    inner: Mutex<Inner>,
    memory: Memory,
    /// Notified when a place is filled or given up.
    pub changed: Notify,
    /// The same, for the task that syncs.
    written: Notify,
    ack_position: watch::Sender<u64>,
    settled: watch::Sender<u64>,
}

impl Queue {
    /// Takes up what an earlier process left in `folder`.
    pub(super) fn open(
        limits: Limits,
        folder: Option<Arc<dyn Folder>>,
        memory: Memory,
        meter: &Meter,
    ) -> io::Result<Arc<Self>> {
        let state = State::open(limits, folder)?;
        let [ack_position, settled] =
            [state.ack_position(), state.settled()].map(watch::Sender::new);
        let inner = Mutex::new(Inner {
            state,
            metrics: QueueMetrics::new(meter),
            waiting: Waiting::Backlog,
            taken: Instant::now(),
            oldest: None,
        });
        Ok(Arc::new(Self {
            inner,
            memory,
            changed: Notify::new(),
            written: Notify::new(),
            ack_position,
            settled,
        }))
    }

    /// Makes it the queue of the exporter that has `meter`. Returns its points, whose fates go in
    /// that one's account even if they are being sent.
    pub(super) fn assign(&self, limits: Limits, meter: &Meter) -> u64 {
        self.change(|inner| {
            (inner.state.limits, inner.metrics) = (limits, QueueMetrics::new(meter));
            inner.state.points()
        })
    }

    /// Shows an exporter's `queues` as one: all of their points, and the fullest and oldest.
    pub(super) fn watch<'a>(queues: impl IntoIterator<Item = &'a Arc<Self>>, meter: &Meter) {
        let queues: Arc<[_]> = queues.into_iter().map(Arc::downgrade).collect();
        let watch = |name, help, join: fn(f64, f64) -> f64, read: fn(&Inner) -> f64| {
            let queues = queues.clone();
            meter.probe(name, help, move || {
                let live = queues.iter().filter_map(Weak::upgrade);
                live.map(|queue| read(&queue.inner.lock())).fold(0.0, join)
            });
        };
        watch("gpupipe_queue_points", "Points waiting to be delivered.", f64::add, |own| {
            own.state.points() as f64
        });
        watch("gpupipe_queue_bytes", "Size of the queue.", f64::max, |own| {
            own.state.bytes() as f64
        });
        watch(
            "gpupipe_queue_age_seconds",
            "How long the oldest point has waited.",
            f64::max,
            |own| own.age().as_secs_f64(),
        );
        watch("gpupipe_queue_max_bytes", "Size at which the queue is full.", f64::max, |own| {
            own.state.max_bytes() as f64
        });
    }

    fn change<R>(&self, change: impl FnOnce(&mut Inner) -> R) -> R {
        let mut inner = self.inner.lock();
        let result = change(&mut inner);
        let Inner { state, metrics, .. } = &mut *inner;
        metrics.enter(std::mem::take(&mut state.events));
        for (sender, position) in
            [(&self.ack_position, state.ack_position()), (&self.settled, state.settled())]
        {
            sender.send_if_modified(|known| std::mem::replace(known, position) != position);
        }
        result
    }

    /// What it may hold in memory.
    fn spare(&self, state: &State) -> u64 {
        self.memory.share(state.memory_bytes() as usize) as u64
    }

    /// The plain size of a round, which is in memory up to three times: whole, dealt and joined.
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

    /// How long its oldest point has waited.
    pub(super) fn age(&self) -> Duration {
        self.inner.lock().age()
    }

    /// Whether the round is older than all that it has room for.
    pub(super) fn is_overtaken(&self) -> bool {
        self.inner.lock().state.is_overtaken
    }

    /// Takes the next place in line, for a chunk that is not yet compressed.
    pub(super) fn reserve(self: &Arc<Self>, points: u64, plain_bytes: usize) -> Reservation {
        let position = self.inner.lock().state.reserve(points, plain_bytes);
        Reservation { queue: self.clone(), position, block: None }
    }

    /// Completes once all that has a place would outlast a crash. `None` if it has no disk.
    pub(super) fn receipt(&self) -> Option<Receipt> {
        let inner = self.inner.lock();
        let end = inner.state.is_on_disk().then(|| inner.state.end())?;
        Some(wait_for_position(&self.ack_position, end))
    }

    /// Completes once all that has a place has a fate; or if it may drop its oldest, once that is
    /// overdue, since such a queue must hold up no other.
    pub(super) fn delivery(&self) -> Receipt {
        let inner = self.inner.lock();
        let settled = wait_for_position(&self.settled, inner.state.end());
        if inner.state.limits.on_full == OnFull::Block {
            return settled;
        }
        let deadline = Instant::now() + OVERDUE.saturating_sub(inner.age());
        Box::pin(async move { tokio::time::timeout_at(deadline, settled).await.unwrap_or(true) })
    }

    /// A round of up to `max_plain` bytes, once there are `enough` or the last was `linger` ago.
    pub(super) fn next(&self, enough: usize, max_plain: usize, linger: Duration) -> Next {
        self.change(|Inner { state, waiting, taken, oldest, .. }| {
            let is_pressed = state.is_stuck() || state.bytes() >= state.max_bytes() / 2;
            match *waiting {
                Waiting::Nothing => return Next::Wait(None),
                Waiting::Fresh(plain)
                    if plain < enough && !is_pressed && taken.elapsed() < linger =>
                {
                    return Next::Wait(Some(*taken + linger));
                }
                _ => *taken = Instant::now(),
            }
            let (is_replay, blocks) = (state.is_replay(), state.take(max_plain));
            let is_all = state.points() == blocks.iter().map(|block| block.points).sum::<u64>();
            *waiting = if is_all { Waiting::Nothing } else { Waiting::Backlog };
            *oldest = blocks.first().map(|first| first.time).or(oldest.filter(|_| !is_all));
            match blocks.is_empty() {
                true => Next::Wait((!is_all).then(|| Instant::now() + DISK_RETRY)),
                false => Next::SendWindow { blocks, is_replay },
            }
        })
    }

    /// Notes that some of the round's points have arrived.
    pub(super) fn count_delivered(&self, points: u64) {
        let mut inner = self.inner.lock();
        inner.metrics.sent.add(points);
        inner.state.account(points);
    }

    /// Notes that some of them never will.
    pub(super) fn count_dropped(&self, reason: &str, points: u64, cause: &str) {
        let mut inner = self.inner.lock();
        inner.metrics.losses.add(reason, points, cause);
        inner.state.account(points);
    }

    /// Ends the round.
    pub(super) fn settle(&self) {
        self.change(|inner| {
            inner.state.settle();
            inner.oldest = inner.oldest.filter(|_| inner.state.points() > 0);
        });
        self.written.notify_one();
    }

    /// Syncs what has been written, many requests at a time, and tries a failed disk again.
    pub(super) async fn maintain_disk(self: Arc<Self>) {
        loop {
            if let Some((sync, position)) = self.change(|inner| inner.state.begin_sync()) {
                let queue = self.clone();
                // It reports by itself, since a reload may drop this future meanwhile.
                let work = move || {
                    let outcome = sync();
                    queue.change(|inner| inner.state.end_sync(outcome, position));
                };
                tokio::task::spawn_blocking(work).await.ok();
            } else if self.inner.lock().state.is_stuck() {
                tokio::time::sleep(DISK_RETRY).await;
                self.change(|inner| inner.state.save());
            } else {
                self.written.notified().await;
            }
        }
    }

    /// Stores where it stands. Returns its points, and how many of them go with the process.
    pub(super) fn close(&self) -> (u64, u64) {
        self.change(|Inner { state, .. }| {
            state.close();
            (state.points(), state.unsaved_points())
        })
    }
}

fn wait_for_position(position: &watch::Sender<u64>, end: u64) -> Receipt {
    let mut position = position.subscribe();
    Box::pin(async move { position.wait_for(|&reached| reached >= end).await.is_ok() })
}

/// A chunk's place in line. If it is dropped unfilled, the chunk is given up and counted, so that
/// it cannot hold up those behind it.
pub(super) struct Reservation {
    queue: Arc<Queue>,
    position: u64,
    block: Option<Block>,
}

impl Reservation {
    pub(super) fn fill(mut self, block: io::Result<Block>) {
        self.block = block.inspect_err(|error| tracing::error!("cannot encode: {error}")).ok();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (queue, block) = (&*self.queue, self.block.take());
        let needs_disk_work = queue.change(|Inner { state, waiting, oldest, .. }| {
            let more = block.as_ref().map_or(0, |block| block.part.plain_size());
            match waiting {
                Waiting::Nothing => *waiting = Waiting::Fresh(more),
                Waiting::Fresh(plain) => *plain += more,
                Waiting::Backlog => {}
            }
            *oldest = oldest.or(block.as_ref().map(|block| block.time));
            let spare = queue.spare(state);
            state.fill(self.position, block, spare);
            state.limits.fsync || state.is_stuck()
        });
        queue.changed.notify_one();
        if needs_disk_work {
            queue.written.notify_one();
        }
    }
}
