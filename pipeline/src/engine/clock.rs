use std::time::Duration;

use gpupipe_model::Timestamp;

/// Bounds the windows that stay open after an outage.
const MAX_LAG: Duration = Duration::from_secs(3600);

/// The time by which a pipeline's windows close and its slots expire.
///
/// It stands still while a full queue turns senders away, and then runs at twice the speed until
/// it is right again. So the samples that the senders kept meanwhile are not late.
#[derive(Clone, Default)]
pub(super) struct Clock {
    last: Option<Timestamp>,
    lag: Duration,
}

impl Clock {
    /// `None` while there is no `room`.
    pub(super) fn read(&mut self, now: Timestamp, room: bool) -> Option<Timestamp> {
        let elapsed = now.since(self.last.replace(now).unwrap_or(now));
        self.lag =
            if room { self.lag.saturating_sub(elapsed) } else { (self.lag + elapsed).min(MAX_LAG) };
        room.then_some(now - self.lag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_waits_for_a_full_queue_and_then_catches_up() {
        let (mut clock, second) = (Clock::default(), 1_000_000_000);
        let mut read = |n: u64| clock.read(Timestamp(n * second), !(2..=4).contains(&n));
        let seconds: Vec<_> = (1..=8).map(|n| read(n).map_or(0, |time| time.0 / second)).collect();
        assert_eq!(seconds, [1, 0, 0, 0, 3, 5, 7, 8]);
    }
}
