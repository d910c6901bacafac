//! Aligned sleeps, so that the process's periodic tasks wake at the same moments. Waking is most of
//! the CPU cost of an idle agent.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The instant with which the process's periodic tasks align.
pub(crate) fn epoch() -> Instant {
    *EPOCH
}

/// Sleeps until the next multiple of `period` since a process-wide epoch: for one period at most.
pub async fn next_aligned(period: Duration) {
    next_aligned_with(epoch(), period).await;
}

/// Sleeps until the next multiple of `period` since `epoch`.
pub(crate) async fn next_aligned_with(epoch: Instant, period: Duration) {
    let now = Instant::now();
    let past = (now - epoch).as_nanos().checked_rem(period.as_nanos()).unwrap_or_default();
    sleep_until(now + (period - Duration::from_nanos(past as u64))).await;
}
