//! The timer of a receiver that polls.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::Stop;
use tokio::time::{Instant, Interval, MissedTickBehavior};

/// Ticks at a fixed period until stopped, and never gives the same timestamp twice in a row.
pub struct Schedule {
    interval: Interval,
    last: Timestamp,
    stop: Stop,
}

impl Schedule {
    /// Creates a schedule that first ticks after `offset`, and then every `period`. A tick that is
    /// missed because a poll was slow is skipped, not made up for.
    pub fn new(period: Duration, offset: Duration, stop: Stop) -> Self {
        let mut interval = tokio::time::interval_at(Instant::now() + offset, period);
        interval.set_missed_tick_behavior(MissedTickBehavior::Skip);
        Self { interval, last: Timestamp(0), stop }
    }

    /// Waits for the next tick, and returns the timestamp for that poll's points. Returns `None`
    /// once the receiver is stopped.
    pub async fn next(&mut self) -> Option<Timestamp> {
        loop {
            self.stop.run_until_cancelled(self.interval.tick()).await?;
            // Two polls in one millisecond would give a series two values at one timestamp.
            let now = Timestamp::now();
            if now != self.last {
                self.last = now;
                return Some(now);
            }
        }
    }
}
