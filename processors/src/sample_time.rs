//! Ordering points by their own timestamps, and the interval between them.

use std::time::Duration;

use gpupipe_model::Batch;

/// Sorts row numbers of `batch` by the times of their points. A batch is not always in time order: a
/// sender with a backlog gives all of one series and then all of the next.
pub(crate) fn sort_rows(rows: &mut [usize], batch: &Batch) {
    if !rows.is_sorted_by_key(|&row| batch.get(row).time) {
        rows.sort_by_cached_key(|&row| batch.get(row).time);
    }
}

/// The usual time between a series' samples, once another has come `elapsed` after the last. One gap
/// or one early sample changes it little, and it is at least a second.
#[inline]
pub(crate) fn next_interval(usual: Option<Duration>, elapsed: Duration) -> Duration {
    let limited = |usual: Duration| elapsed.clamp(usual - usual / 4, usual.saturating_mul(2));
    usual.map_or(elapsed, limited).max(Duration::from_secs(1))
}
