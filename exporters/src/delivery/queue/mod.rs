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
pub(crate) mod fuzz;
mod log;
mod record;
mod state;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub(super) use folder::{Directory, Folder};
use gpupipe_pipeline::component::Receipt;
use gpupipe_pipeline::ledger::{Count, Meter};
use gpupipe_pipeline::memory::{Memory, Pressure};
use gpupipe_pipeline::model::Timestamp;
use gpupipe_pipeline::throttle::Throttle;
use parking_lot::Mutex;
pub(super) use state::Limits;
use state::{News, State};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::block::Block;
use crate::losses::Losses;

/// How often a disk that has failed is tried again.
const DISK_RETRY: Duration = Duration::from_secs(1);

/// Where a queue's news goes.
struct Books {
    losses: Losses,
    disk_errors: Count,
    log: Throttle,
    name: String,
}

impl Books {
    fn new(meter: &Meter) -> Self {
        let help = "Reads, writes and syncs of a queue's files that failed.";
        let disk_errors = meter.count("gpupipe_queue_disk_errors_total", help, &[]);
        let (losses, name) = (Losses::new(meter), meter.name().into());
        Self { losses, disk_errors, log: Throttle::default(), name }
    }

    fn enter(&self, News { shed, damaged, disk_errors }: News) {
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

struct Inner {
    state: State,
    books: Books,
    /// Since when blocks have waited for the next round, and their plain size. `None` if some were
    /// left over from the last.
    fresh: Option<(Option<Instant>, usize)>,
    /// When the oldest block was queued.
    oldest: Option<Timestamp>,
}

/// What the sender should do next.
pub(super) enum Next {
    /// Send these, and then settle. They may have been sent before a restart.
    Round { blocks: Vec<Block>, is_replay: bool },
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
    safe: watch::Sender<u64>,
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
        let safe = watch::Sender::new(state.safe());
        let inner =
            Mutex::new(Inner { state, books: Books::new(meter), fresh: None, oldest: None });
        Ok(Arc::new(Self { inner, memory, changed: Notify::new(), written: Notify::new(), safe }))
    }

    /// Makes it the queue of the exporter that has `meter`.
    pub(super) fn assign(self: &Arc<Self>, limits: Limits, meter: &Meter) {
        self.change(|inner| (inner.state.limits, inner.books) = (limits, Books::new(meter)));
        let watch = |name, help, read: fn(&Inner) -> f64| {
            let queue = Arc::downgrade(self);
            meter.probe(name, help, move || queue.upgrade().map_or(0.0, |q| read(&q.inner.lock())));
        };
        watch("gpupipe_queue_points", "Points waiting to be delivered.", |own| {
            own.state.points() as f64
        });
        watch("gpupipe_queue_bytes", "Size of the queue.", |own| own.state.bytes() as f64);
        watch("gpupipe_queue_age_seconds", "How long the oldest point has waited.", |own| {
            own.oldest.map_or(0.0, |oldest| Timestamp::now().since(oldest).as_secs_f64())
        });
        watch("gpupipe_queue_max_bytes", "Size at which the queue is full.", |own| {
            own.state.max_bytes() as f64
        });
    }

    fn change<R>(&self, change: impl FnOnce(&mut Inner) -> R) -> R {
        let mut inner = self.inner.lock();
        let result = change(&mut inner);
        let Inner { state, books, .. } = &mut *inner;
        books.enter(std::mem::take(&mut state.news));
        let safe = state.safe();
        self.safe.send_if_modified(|known| std::mem::replace(known, safe) != safe);
        result
    }

    /// What it may hold in memory.
    fn spare(&self) -> u64 {
        match self.memory.lasting_pressure() {
            Pressure::None => u64::MAX,
            _ => self.memory.limit() as u64 / 16,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.inner.lock().state.has_room(self.spare())
    }

    pub(super) fn points(&self) -> u64 {
        self.inner.lock().state.points()
    }

    /// Whether the round is older than all that it has room for.
    pub(super) fn is_overtaken(&self) -> bool {
        self.inner.lock().state.is_overtaken
    }

    /// Takes the next place in line, for a chunk that is not yet compressed.
    pub(super) fn reserve(self: &Arc<Self>, points: u64, plain_bytes: usize) -> Place {
        let position = self.inner.lock().state.reserve(points, plain_bytes);
        Place { queue: self.clone(), position, block: None }
    }

    /// Completes once all that has a place would outlast a crash. `None` if it has no disk.
    pub(super) fn receipt(&self) -> Option<Receipt> {
        let inner = self.inner.lock();
        let end = inner.state.is_on_disk().then(|| inner.state.end())?;
        let mut safe = self.safe.subscribe();
        Some(Box::pin(async move { safe.wait_for(|&safe| safe >= end).await.is_ok() }))
    }

    /// A round of up to `max_plain` bytes, once there are `enough` or some have waited for `linger`.
    pub(super) fn next(&self, (enough, max_plain): (usize, usize), linger: Duration) -> Next {
        self.change(|Inner { state, fresh, oldest, .. }| {
            let is_pressed = state.is_stuck() || state.bytes() >= state.max_bytes() / 2;
            match *fresh {
                Some((None, _)) => return Next::Wait(None),
                Some((Some(since), plain))
                    if plain < enough && !is_pressed && since.elapsed() < linger =>
                {
                    return Next::Wait(Some(since + linger));
                }
                _ => {}
            }
            let (is_replay, blocks) = (state.is_replay(), state.take(max_plain));
            let is_all = state.points() == blocks.iter().map(|block| block.points).sum::<u64>();
            *fresh = is_all.then_some((None, 0));
            *oldest = blocks.first().map(|first| first.time).or(oldest.filter(|_| !is_all));
            match blocks.is_empty() {
                true => Next::Wait((!is_all).then(|| Instant::now() + DISK_RETRY)),
                false => Next::Round { blocks, is_replay },
            }
        })
    }

    /// Notes that the fate of some of the round's points is known.
    pub(super) fn account(&self, points: u64) {
        self.inner.lock().state.account(points);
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
    pub(super) async fn tend(self: Arc<Self>) {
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

/// A chunk's place in line. If it is dropped unfilled, the chunk is given up and counted, so that
/// it cannot hold up those behind it.
pub(super) struct Place {
    queue: Arc<Queue>,
    position: u64,
    block: Option<Block>,
}

impl Place {
    pub(super) fn fill(mut self, block: io::Result<Block>) {
        self.block = block.inspect_err(|error| tracing::error!("cannot encode: {error}")).ok();
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let (queue, block) = (&*self.queue, self.block.take());
        let needs_tending = queue.change(|Inner { state, fresh, oldest, .. }| {
            if let Some((since, plain)) = fresh {
                since.get_or_insert_with(Instant::now);
                *plain += block.as_ref().map_or(0, |block| block.part.plain_size());
            }
            *oldest = oldest.or(block.as_ref().map(|block| block.time));
            state.fill(self.position, block, queue.spare());
            state.limits.fsync || state.is_stuck()
        });
        queue.changed.notify_one();
        if needs_tending {
            queue.written.notify_one();
        }
    }
}
