//! Ordering points by their own timestamps.

use gpupipe_model::Batch;

/// Sorts row numbers of `batch` by the times of their points. A batch is not always in time order: a
/// sender with a backlog gives all of one series and then all of the next.
pub(crate) fn sort_rows(rows: &mut [usize], batch: &Batch) {
    if !rows.is_sorted_by_key(|&row| batch.get(row).time) {
        rows.sort_by_cached_key(|&row| batch.get(row).time);
    }
}
