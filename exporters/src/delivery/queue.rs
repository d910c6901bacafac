//! Compressed chunks, in the order in which they were encoded.
//!
//! Invariants:
//! - A chunk stays here, and counts against the size, until its fate is known.
//! - The request is the first `request` chunks. It never grows between attempts: Prometheus
//!   refuses a whole request that mixes samples it already has with new ones.
//! - Nothing overtakes a chunk that is still being compressed.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_pipeline::ledger::Meter;
use gpupipe_wire::compress::Part;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::OnFull;
use crate::losses::Losses;

/// What a chunk costs beside its bytes.
const SLOT_BYTES: usize = 128;

struct Slot {
    ticket: u64,
    points: u64,
    /// Its uncompressed size, until `part` is there.
    bytes: usize,
    queued: Instant,
    part: Option<Arc<Part>>,
}

#[derive(Default)]
struct State {
    slots: VecDeque<Slot>,
    next_ticket: u64,
    bytes: usize,
    /// The part of `bytes` that will shrink once it is compressed.
    unfinished_bytes: usize,
    points: u64,
    request: usize,
    /// The request is on the wire, so it cannot be dropped.
    in_flight: bool,
}

impl State {
    fn remove(&mut self, index: usize) -> u64 {
        let Some(slot) = self.slots.remove(index) else { return 0 };
        self.request -= usize::from(index < self.request);
        self.bytes -= slot.bytes;
        self.unfinished_bytes -= if slot.part.is_none() { slot.bytes } else { 0 };
        self.points -= slot.points;
        slot.points
    }

    /// How many finished chunks at the front fit `max_plain` bytes (one always does), and whether
    /// more are ready behind them.
    fn ready(&self, max_plain: usize) -> (usize, bool) {
        let mut plain = 0;
        for (index, slot) in self.slots.iter().enumerate() {
            let Some(part) = &slot.part else { return (index, false) };
            plain += part.plain_size();
            if plain > max_plain && index > 0 {
                return (index, true);
            }
        }
        (self.slots.len(), false)
    }
}

/// What the sender should do next.
pub(super) enum Next {
    /// Send these, and then say what became of them.
    Send(Vec<Arc<Part>>),
    /// Wait until this time for the request to fill up.
    Linger(Instant),
    /// Wait for a chunk.
    Wait,
}

pub(super) struct Queue {
    state: Mutex<State>,
    /// Notified when a chunk is finished or withdrawn.
    pub changed: Notify,
    max_bytes: usize,
    on_full: OnFull,
    losses: Losses,
}

impl Queue {
    pub(super) fn new(max_bytes: usize, on_full: OnFull, meter: &Meter) -> Arc<Self> {
        let (state, changed) = Default::default();
        let queue =
            Arc::new(Self { state, changed, max_bytes, on_full, losses: Losses::new(meter) });
        let watch = |name, help, read: fn(&State) -> f64| {
            let queue = Arc::downgrade(&queue);
            meter.probe(name, help, move || queue.upgrade().map_or(0.0, |q| read(&q.state.lock())));
        };
        watch("gpupipe_queue_points", "Points waiting to be delivered.", |s| s.points as f64);
        watch("gpupipe_queue_bytes", "Size of the queue.", |s| s.bytes as f64);
        watch("gpupipe_queue_age_seconds", "How long the oldest point has waited.", |state| {
            state.slots.front().map_or(0.0, |slot| slot.queued.elapsed().as_secs_f64())
        });
        let help = "Size at which the queue is full.";
        meter.probe("gpupipe_queue_max_bytes", help, move || max_bytes as f64);
        queue
    }

    pub(super) fn has_room(&self) -> bool {
        self.on_full == OnFull::DropOldest || self.state.lock().bytes < self.max_bytes
    }

    pub(super) fn points(&self) -> u64 {
        self.state.lock().points
    }

    /// Takes the next place in line, for a chunk that is not yet compressed.
    pub(super) fn reserve(self: &Arc<Self>, points: u64, plain_bytes: usize) -> Place {
        let mut state = self.state.lock();
        let (ticket, bytes) = (state.next_ticket, plain_bytes + SLOT_BYTES);
        state.slots.push_back(Slot { ticket, points, bytes, queued: Instant::now(), part: None });
        state.next_ticket += 1;
        state.bytes += bytes;
        state.unfinished_bytes += bytes;
        state.points += points;
        Place { queue: self.clone(), ticket, part: Err(io::ErrorKind::Interrupted.into()) }
    }

    /// The request to try again, or else a new one once it is full or has waited for `linger`.
    pub(super) fn next(&self, max_plain: usize, linger: Duration) -> Next {
        let mut state = self.state.lock();
        if state.request == 0 {
            let (chunks, more) = state.ready(max_plain);
            let Some(first) = state.slots.front().filter(|_| chunks > 0) else { return Next::Wait };
            let due = first.queued + linger;
            if !more && state.bytes < self.max_bytes / 2 && Instant::now() < due {
                return Next::Linger(due);
            }
            state.request = chunks;
        }
        state.in_flight = true;
        Next::Send(
            state.slots.range(..state.request).filter_map(|slot| slot.part.clone()).collect(),
        )
    }

    /// Keeps the request for another attempt.
    pub(super) fn keep(&self) {
        self.state.lock().in_flight = false;
    }

    /// Puts the request's chunks back in line, to be joined anew.
    pub(super) fn disband(&self) {
        let mut state = self.state.lock();
        (state.request, state.in_flight) = (0, false);
    }

    /// Makes the first `chunks` the request, if that many are left.
    pub(super) fn narrow(&self, chunks: usize) {
        let mut state = self.state.lock();
        (state.request, state.in_flight) = (chunks.min(state.ready(usize::MAX).0), false);
    }

    /// Removes the request, and returns its number of points.
    pub(super) fn settle(&self) -> u64 {
        let mut state = self.state.lock();
        state.in_flight = false;
        (0..state.request).map(|_| state.remove(0)).sum()
    }

    /// Drops the oldest chunks until the finished ones fit. The newest always stays.
    fn shed(&self, state: &mut State) -> u64 {
        let oldest = if state.in_flight { state.request } else { 0 };
        let mut points = 0;
        while state.bytes - state.unfinished_bytes > self.max_bytes
            && oldest + 1 < state.slots.len()
        {
            points += state.remove(oldest);
        }
        points
    }
}

/// A chunk's place in line. If it is dropped unfilled, the chunk is withdrawn and counted, so that
/// it cannot hold up those behind it.
pub(super) struct Place {
    queue: Arc<Queue>,
    ticket: u64,
    part: io::Result<Part>,
}

impl Place {
    pub(super) fn fill(mut self, part: io::Result<Part>) {
        self.part = part;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let queue = &*self.queue;
        let mut state = queue.state.lock();
        let Ok(index) = state.slots.binary_search_by_key(&self.ticket, |slot| slot.ticket) else {
            return;
        };
        match std::mem::replace(&mut self.part, Err(io::ErrorKind::Other.into())) {
            Ok(part) => {
                let bytes = part.size() + SLOT_BYTES;
                state.unfinished_bytes -= state.slots[index].bytes;
                state.bytes = state.bytes + bytes - state.slots[index].bytes;
                (state.slots[index].bytes, state.slots[index].part) = (bytes, Some(Arc::new(part)));
                if queue.on_full == OnFull::DropOldest {
                    let cause =
                        "the queue is full; raise `max_queue_size` to ride out longer outages";
                    queue.losses.add("queue_full", queue.shed(&mut state), cause);
                }
            }
            Err(error) => queue.losses.add("encoding", state.remove(index), &error.to_string()),
        }
        queue.changed.notify_one();
    }
}
