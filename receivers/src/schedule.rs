//! The beat of a receiver that polls.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::Stop;
use tokio::time::{Instant, Interval, MissedTickBehavior};

/// It never gives the same time twice.
pub struct Schedule {
    interval: Interval,
    last: Timestamp,
    stop: Stop,
}

impl Schedule {
    /// Beats after `offset`, and every `period` from then on. A beat missed by a slow round is
    /// skipped, not made up for.
    pub fn new(period: Duration, offset: Duration, stop: Stop) -> Self {
        let mut interval = tokio::time::interval_at(Instant::now() + offset, period);
        interval.set_missed_tick_behavior(MissedTickBehavior::Skip);
        Self { interval, last: Timestamp(0), stop }
    }

    /// The time to stamp the next round with, or `None` once stopped.
    pub async fn next(&mut self) -> Option<Timestamp> {
        loop {
            self.stop.run_until_cancelled(self.interval.tick()).await?;
            // Two rounds in one millisecond would give one timestamp two values.
            let now = Timestamp::now();
            if std::mem::replace(&mut self.last, now) != now {
                return Some(now);
            }
        }
    }
}
