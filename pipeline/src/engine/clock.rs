//! A pipeline's clock, which pauses during backpressure.

use std::time::Duration;

use gpupipe_model::Timestamp;

/// The furthest that a pipeline's clock can fall behind real time. This bounds the number of
/// aggregation windows that stay open after an outage.
const MAX_LAG: Duration = Duration::from_secs(3600);

/// The time that a pipeline's processors are given. It decides when aggregation windows close, and
/// when a silent series loses its place in a budget.
///
/// The clock pauses while a full queue turns senders away, and then runs at twice the speed until
/// it has caught up. So the samples that the senders buffered meanwhile do not count as late.
#[derive(Clone, Default)]
pub(super) struct Clock {
    last: Option<Timestamp>,
    lag: Duration,
}

impl Clock {
    /// Advances the clock and returns the pipeline's time, or `None` while a queue is full.
    pub(super) fn read(&mut self, now: Timestamp, has_room: bool) -> Option<Timestamp> {
        let elapsed = now.since(self.last.unwrap_or(now));
        self.last = Some(now);
        if !has_room {
            self.lag = (self.lag + elapsed).min(MAX_LAG);
            return None;
        }
        self.lag = self.lag.saturating_sub(elapsed);
        Some(now - self.lag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_pauses_for_a_full_queue_and_then_catches_up() {
        let mut clock = Clock::default();
        let second = 1_000_000_000;
        let mut read = |n: u64| clock.read(Timestamp(n * second), !(2..=4).contains(&n));
        let seconds: Vec<_> = (1..=8).map(|n| read(n).map_or(0, |time| time.0 / second)).collect();
        assert_eq!(seconds, [1, 0, 0, 0, 3, 5, 7, 8]);
    }
}
