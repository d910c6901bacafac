//! Enforces `memory_limit`, by measuring the heap and admitting less input as the heap fills.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpupipe_model::store::Pressure;

/// The lowest limit that is enforced on the heap. A lower `memory_limit` still sizes the series
/// store, but would not fit the program and one ordinary request.
const MIN_LIMIT: usize = 64 << 20;

struct Inner {
    limit: usize,
    used: fn() -> usize,
    in_flight: AtomicUsize,
}

/// The process's memory limit, and how much of it is in use.
#[derive(Clone)]
pub struct Memory(Arc<Inner>);

impl Memory {
    /// Creates the tracker for a limit in bytes. The function `used` returns the bytes on the heap.
    pub fn new(limit: usize, used: fn() -> usize) -> Self {
        Self(Arc::new(Inner { limit, used, in_flight: AtomicUsize::new(0) }))
    }

    /// The limit in bytes that the process keeps to.
    pub fn limit(&self) -> usize {
        self.0.limit.max(MIN_LIMIT)
    }

    /// The bytes that the series store may use.
    pub(crate) fn store_bytes(&self) -> usize {
        self.0.limit / 2
    }

    /// The bytes on the heap.
    pub fn used(&self) -> usize {
        (self.0.used)()
    }

    /// How full the heap is.
    pub(crate) fn pressure(&self) -> Pressure {
        self.pressure_at(self.used())
    }

    /// How full the heap is without the requests in flight, which will soon be freed.
    pub(crate) fn pressure_without_requests(&self) -> Pressure {
        self.pressure_at(self.used_without_requests())
    }

    fn used_without_requests(&self) -> usize {
        self.used().saturating_sub(self.0.in_flight.load(Relaxed))
    }

    /// The most bytes that a queue may hold, given that it holds `held` bytes now. A queue may grow
    /// until the heap is at half of the limit, and may always have a sixteenth of the limit.
    pub fn share(&self, held: usize) -> usize {
        (self.limit() / 2 + held)
            .saturating_sub(self.used_without_requests())
            .max(self.limit() / 16)
    }

    fn pressure_at(&self, used: usize) -> Pressure {
        match used / (self.limit() / 10) {
            ..5 => Pressure::None,
            5 | 6 => Pressure::Some,
            7 => Pressure::High,
            _ => Pressure::Full,
        }
    }

    /// Starts to count the memory of one request.
    pub fn charge(&self) -> Charge {
        Charge { memory: self.clone(), bytes: 0 }
    }
}

/// The memory that is counted against one request. Dropping the charge releases that memory.
pub struct Charge {
    memory: Memory,
    bytes: usize,
}

impl Charge {
    /// Adds `bytes` to the request's charge, and returns whether the request may allocate them.
    ///
    /// All requests together get a quarter of the limit. Small requests get a little more, so that
    /// a few large uploads that stall cannot keep them out.
    pub fn add(&mut self, bytes: usize) -> bool {
        let memory = &self.memory;
        let charged_before = self.bytes;
        self.bytes += bytes;
        let in_flight = memory.0.in_flight.fetch_add(bytes, Relaxed) + bytes;

        // The only request in flight is admitted whatever its size, or it could never get through.
        let is_alone = in_flight == self.bytes;
        let is_small = self.bytes <= memory.limit() / 256;
        let reserve = if is_small { memory.limit() / 16 } else { 0 };
        if !is_alone && in_flight > memory.limit() / 4 + reserve {
            return false;
        }
        let growth = if is_alone { 0 } else { bytes };
        memory.pressure_at((memory.used() + growth).saturating_sub(charged_before)) < Pressure::Full
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.memory.0.in_flight.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn requests_share_a_quarter_and_give_it_back() {
        let memory = Memory::new(128 * MIB, || 0);
        let mut first = memory.charge();
        assert!(first.add(30 * MIB) && !memory.charge().add(3 * MIB) && memory.charge().add(MIB));
        assert!(first.add(2 * MIB) && !memory.charge().add(MIB) && memory.charge().add(MIB / 2));
        drop(first);
        assert!(memory.charge().add(40 * MIB));
    }

    #[test]
    fn a_queue_shrinks_only_by_the_excess_over_half_of_the_limit() {
        let memory = Memory::new(128 * MIB, || 65 * MIB);
        assert_eq!([60, 0].map(|held| memory.share(held * MIB) / MIB), [59, 8]);
    }

    #[test]
    fn a_full_heap_takes_no_request() {
        assert!(Memory::new(100 * MIB, || 79 * MIB).charge().add(1));
        assert!(!Memory::new(100 * MIB, || 80 * MIB).charge().add(1));
    }
}
