//! Measures the memory that `memory_limit` is held against.
//!
//! The resident size alone would not do. It includes what a GPU driver takes, which no pushing back
//! lowers, so requests might be refused for ever. So allocations are counted, and what is resident
//! beyond them adds only a bounded part.

use std::alloc::System;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cap::Cap;
use gpupipe_pipeline::ticker;

const PERIOD: Duration = Duration::from_millis(250);
const LOOK_EVERY: Duration = Duration::from_secs(30);
const MAX_HOLES: usize = 4 << 20;

/// It only counts.
#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);
static WASTE: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn used() -> usize {
    HEAP.allocated() + WASTE.load(Relaxed)
}

/// What is resident and not allocated, leaving out files.
fn waste() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("RssAnon:")?.1.split_whitespace().next()?;
    Some((kibibytes.parse::<usize>().ok()? << 10).saturating_sub(HEAP.allocated()))
}

/// Gives free pages back to the kernel.
#[allow(unsafe_code, reason = "glibc keeps freed memory, and has only this call to release it")]
fn trim() {
    #[cfg(target_env = "gnu")]
    {
        // SAFETY: this is its signature in glibc, and it may be called at any time with any number.
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

/// Keeps [`used`] up to date. It costs next to nothing while the process is far from `limit`.
pub(crate) async fn watch(limit: usize) {
    let (mut looked, mut least) = (Instant::now(), 0);
    loop {
        ticker::next_aligned(if HEAP.allocated() < limit / 8 { 4 * PERIOD } else { PERIOD }).await;
        let heap = HEAP.allocated();
        // Holes between long-lived allocations can outgrow a heap of any size.
        if looked.elapsed() >= LOOK_EVERY {
            looked = Instant::now();
            let found = waste().unwrap_or_default();
            least = found.min(least);
            if found > least + MAX_HOLES + heap / 8 {
                trim();
                least = waste().unwrap_or_default();
            }
        }
        let mut found = (heap > limit / 4).then(waste).flatten().unwrap_or_default();
        if found > limit / 16 && heap + found > limit / 10 * 6 {
            trim();
            found = waste().unwrap_or_default();
        }
        WASTE.store(found.min(limit / 8), Relaxed);
    }
}
