//! How the store and its tables grow within the memory limit.

/// How full the heap is. What is left above the last level is for the code, the stacks, the
/// allocator's waste, and the work in progress.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Pressure {
    /// Under half of the limit.
    None,
    /// Queues in memory have stopped growing.
    Some,
    /// Over 70%: the store stops growing too.
    High,
    /// Over 80%: requests are refused.
    Full,
}

/// How many items to reserve exactly before one is added to a table that can fill the memory. What is
/// reserved counts against the limit, so doubling would waste up to half of that.
#[inline]
pub fn growth(len: usize, capacity: usize) -> usize {
    if len < capacity { 0 } else { len / 32 + len.clamp(4, 256) }
}
