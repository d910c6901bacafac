//! Waking is most of what an idle agent costs, so the process's chores share their moments.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Sleeps until the next multiple of `period`, which is no further away than that.
pub async fn next_aligned(period: Duration) {
    let (epoch, now) = (*EPOCH, Instant::now());
    let past = (now - epoch).as_nanos().checked_rem(period.as_nanos()).unwrap_or_default();
    sleep_until(now + (period - Duration::from_nanos(past as u64))).await;
}
