//! Measures the memory that counts against `memory_limit`.
//!
//! The resident size alone would not do: it includes a GPU driver's memory, which backpressure cannot
//! lower, so requests might be refused for ever. So allocations are counted, and resident memory
//! beyond the allocations adds at most an eighth of the limit.

use std::alloc::System;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cap::Cap;
use gpupipe_pipeline::ticker;

const PERIOD: Duration = Duration::from_millis(250);
const FRAGMENTATION_CHECK_INTERVAL: Duration = Duration::from_secs(30);
const MAX_FRAGMENTATION: usize = 4 << 20;

/// The system allocator, with a count of the bytes allocated. It never refuses an allocation.
#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);
/// The memory that is resident but not allocated, in bytes, as far as it counts against
/// `memory_limit`.
static OVERHEAD: AtomicUsize = AtomicUsize::new(0);

/// Returns the bytes that count against `memory_limit`.
pub(crate) fn used() -> usize {
    HEAP.allocated() + OVERHEAD.load(Relaxed)
}

/// Measures the bytes that are resident but not allocated, leaving out mapped files.
fn resident_overhead() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("RssAnon:")?.1.split_whitespace().next()?;
    Some((kibibytes.parse::<usize>().ok()? << 10).saturating_sub(HEAP.allocated()))
}

/// Gives free pages back to the kernel.
#[allow(unsafe_code, reason = "glibc keeps freed memory, and has only this call to release it")]
fn trim() {
    #[cfg(target_env = "gnu")]
    {
        // SAFETY: this is `malloc_trim`'s signature in glibc, and it may be called at any time with any number.
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

/// Keeps [`used`] up to date, and gives fragmented memory back to the kernel. The task costs next to
/// nothing while the process is far from `limit`.
pub(crate) async fn watch(limit: usize) {
    let mut last_check = Instant::now();
    let mut lowest_overhead = 0;
    loop {
        ticker::next_aligned(if HEAP.allocated() < limit / 8 { 4 * PERIOD } else { PERIOD }).await;
        let heap = HEAP.allocated();
        // Fragmentation is checked even far from the limit: the holes between long-lived allocations
        // can outgrow a heap of any size.
        if last_check.elapsed() >= FRAGMENTATION_CHECK_INTERVAL {
            last_check = Instant::now();
            let overhead = resident_overhead().unwrap_or_default();
            lowest_overhead = overhead.min(lowest_overhead);
            if overhead > lowest_overhead + MAX_FRAGMENTATION + heap / 8 {
                trim();
                lowest_overhead = resident_overhead().unwrap_or_default();
            }
        }
        let mut overhead =
            if heap > limit / 4 { resident_overhead().unwrap_or_default() } else { 0 };
        if overhead > limit / 16 && heap + overhead > limit / 10 * 6 {
            trim();
            overhead = resident_overhead().unwrap_or_default();
        }
        OVERHEAD.store(overhead.min(limit / 8), Relaxed);
    }
}
