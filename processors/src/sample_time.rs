//! What the processors that follow the samples' own time have in common.

use std::time::Duration;

use gpupipe_pipeline::model::Batch;

/// A sample further ahead of gpupipe's clock than this is not believed: it would put all later ones
/// in the past.
pub(crate) const MAX_AHEAD: Duration = Duration::from_secs(600);

/// The oldest checkpoint whose pending samples can still go out. Prometheus takes no sample much
/// older than this, and would refuse the whole request.
pub(crate) const MAX_AGE: Duration = Duration::from_secs(3000);

/// How long Prometheus takes a series with no new sample and no marker to be live.
pub(crate) const LOOKBACK: Duration = Duration::from_secs(300);

/// The longest time between results that leaves no gap in queries, since each comes a little late.
pub(crate) const MAX_GAPLESS: Duration = Duration::from_secs(240);

/// A series or a card with no point for this long is forgotten. Queries have dropped it by then.
pub(crate) const EXPIRY: Duration = Duration::from_secs(900);
/// How often to look for those.
pub(crate) const SWEEP: Duration = Duration::from_secs(60);

/// The least step between two points of a series that every protocol can carry.
pub(crate) const TICK: Duration = Duration::from_millis(1);

/// Puts rows of `batch` in the order of their times. A sender with a backlog gives all of one
/// series and then all of the next.
pub(crate) fn sort_rows(rows: &mut [usize], batch: &Batch) {
    if !rows.is_sorted_by_key(|&row| batch.get(row).time) {
        rows.sort_by_cached_key(|&row| batch.get(row).time);
    }
}
