//! Simulated time, which goes on across the runtimes of a gateway's processes.

use std::time::Duration;

use gpupipe_model::Timestamp;
use tokio::time::Instant;

/// Milliseconds since a run began.
pub(super) type Millis = i64;

pub(super) const SECOND: Millis = 1000;
pub(super) const MINUTE: Millis = 60 * SECOND;
/// When every run begins, in milliseconds since 1970. It is a whole hour.
pub(super) const START: i64 = 1_800_000_000_000;

/// The clock of one paused runtime.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    pub began: Instant,
    began_at: Millis,
}

impl Clock {
    /// Starts a clock that reads `now`. Call it inside the runtime.
    pub(super) fn starting_at(now: Millis) -> Self {
        Self { began: Instant::now(), began_at: now }
    }

    pub(super) fn now(self) -> Millis {
        self.began_at + self.began.elapsed().as_millis() as Millis
    }

    pub(super) fn timestamp(self) -> Timestamp {
        Timestamp::from_millis(START + self.now()).unwrap()
    }

    pub(super) async fn sleep_until(self, time: Millis) {
        sleep(time - self.now()).await;
    }
}

/// Sleeps for `duration`, if that is positive.
pub(super) async fn sleep(duration: Millis) {
    if duration > 0 {
        tokio::time::sleep(Duration::from_millis(duration as u64)).await;
    }
}
