//! How the store and its tables grow within the memory limit.

/// How much of the memory limit the heap takes. What is left above the last level is for the code,
/// the stacks, the allocator's waste, and the work in progress.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Pressure {
    /// The heap takes under half of the limit.
    None,
    /// The heap takes over half of the limit: queues in memory stop growing.
    Some,
    /// The heap takes over 70% of the limit: the store stops growing too.
    High,
    /// The heap takes over 80% of the limit: requests are refused.
    Full,
}

/// How many items to pass to `reserve_exact` before adding one to a very large table. Reserved memory
/// counts against the limit, so the usual doubling would waste up to half of it.
#[inline]
pub fn growth(len: usize, capacity: usize) -> usize {
    if len < capacity { 0 } else { len / 32 + len.clamp(4, 256) }
}
