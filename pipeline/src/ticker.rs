//! Aligned sleeps, so that the process's periodic tasks wake at the same moments. Waking is most of
//! the CPU cost of an idle agent.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Sleeps until the next multiple of `period` since a process-wide epoch: for one period at most.
pub async fn next_aligned(period: Duration) {
    let epoch = *EPOCH;
    let now = Instant::now();
    let past = (now - epoch).as_nanos().checked_rem(period.as_nanos()).unwrap_or_default();
    sleep_until(now + (period - Duration::from_nanos(past as u64))).await;
}
