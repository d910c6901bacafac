//! How `memory_limit` is held: by measuring the heap, and taking less as it fills.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpupipe_model::store::Pressure;

/// A smaller limit sizes the store, but is too little for one ordinary request and the code.
const LEAST_LIMIT: usize = 64 << 20;

struct Inner {
    limit: usize,
    used: fn() -> usize,
    in_flight: AtomicUsize,
}

/// The process's memory.
#[derive(Clone)]
pub struct Memory(Arc<Inner>);

impl Memory {
    /// `used` gives the bytes on the heap.
    pub fn new(limit: usize, used: fn() -> usize) -> Self {
        Self(Arc::new(Inner { limit, used, in_flight: AtomicUsize::new(0) }))
    }

    /// What the process keeps to.
    pub fn limit(&self) -> usize {
        self.0.limit.max(LEAST_LIMIT)
    }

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

    /// The same without the requests in flight, which will soon be gone.
    pub(crate) fn lasting_pressure(&self) -> Pressure {
        self.pressure_at(self.lasting())
    }

    fn lasting(&self) -> usize {
        self.used().saturating_sub(self.0.in_flight.load(Relaxed))
    }

    /// What a queue that has `held` bytes may have: all that keeps the heap under half of the
    /// limit, and a sixteenth of the limit in any case.
    pub fn share(&self, held: usize) -> usize {
        (self.limit() / 2 + held).saturating_sub(self.lasting()).max(self.limit() / 16)
    }

    fn pressure_at(&self, used: usize) -> Pressure {
        match used / (self.limit() / 10) {
            ..5 => Pressure::None,
            5 | 6 => Pressure::Some,
            7 => Pressure::High,
            _ => Pressure::Full,
        }
    }

    /// An account for one request.
    pub fn charge(&self) -> Charge {
        Charge { memory: self.clone(), bytes: 0 }
    }
}

/// What one request holds, given back when this is dropped.
pub struct Charge {
    memory: Memory,
    bytes: usize,
}

impl Charge {
    /// Whether it may allocate `bytes` more. All requests together get a quarter of the limit, and
    /// small ones a little more, so that a few large uploads that stall cannot keep them out.
    pub fn add(&mut self, bytes: usize) -> bool {
        let memory = &self.memory;
        self.bytes += bytes;
        let in_flight = memory.0.in_flight.fetch_add(bytes, Relaxed) + bytes;
        // A request that is alone must get through whatever its size, or it never would.
        let coming = if in_flight == self.bytes { 0 } else { bytes };
        let reserve = if self.bytes <= memory.limit() / 256 { memory.limit() / 16 } else { 0 };
        (in_flight == self.bytes || in_flight <= memory.limit() / 4 + reserve)
            && memory.pressure_at((memory.used() + coming).saturating_sub(self.bytes - bytes))
                < Pressure::Full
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
    fn a_queue_gives_up_only_what_the_heap_has_too_much() {
        let memory = Memory::new(128 * MIB, || 65 * MIB);
        assert_eq!([60, 0].map(|held| memory.share(held * MIB) / MIB), [59, 8]);
    }

    #[test]
    fn a_full_heap_takes_no_request() {
        assert!(Memory::new(100 * MIB, || 79 * MIB).charge().add(1));
        assert!(!Memory::new(100 * MIB, || 80 * MIB).charge().add(1));
    }
}
