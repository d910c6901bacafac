//! Timestamps, and the spans of time on which all components must agree.

use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// How long Prometheus shows a series that has had no new sample and no stale marker.
pub const LOOKBACK: Duration = Duration::from_secs(300);

/// The longest interval between a processor's outputs that leaves no gap in queries. It is less
/// than [`LOOKBACK`] because each output arrives a little late.
pub const MAX_OUTPUT_INTERVAL: Duration = Duration::from_secs(240);

/// How long a GPU reading stays valid without a newer one. Two minutes is the longest scrape interval
/// in use.
pub const MAX_SCRAPE_GAP: Duration = Duration::from_secs(150);

/// How far a sample may be ahead of gpupipe's clock. One further ahead is taken to come from a
/// wrong clock, since believing it would put all later samples in the past.
pub const MAX_AHEAD: Duration = Duration::from_secs(600);

/// How long the state of a series or a card is kept after its last point.
pub const EXPIRY: Duration = Duration::from_secs(900);

/// How often expired state is looked for.
pub const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// The smallest step between two points of a series that every protocol can carry.
pub const MILLISECOND: Duration = Duration::from_millis(1);

const NANOS_PER_MILLI: u64 = 1_000_000;

/// Nanoseconds since 1970, as in OTLP. Arithmetic saturates, because senders choose the values.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize,
)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// The present, cut to a millisecond so that every protocol carries the same instant.
    pub fn now() -> Self {
        let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (Self(0) + elapsed).whole_millis()
    }

    /// The time rounded down to a millisecond, which is all that Prometheus can carry.
    #[inline]
    pub fn whole_millis(self) -> Self {
        Self(self.millis() * NANOS_PER_MILLI)
    }

    /// Converts milliseconds since 1970, as Prometheus gives them. `None` before 1970 or after 2554.
    #[inline]
    pub fn from_millis(millis: i64) -> Option<Self> {
        u64::try_from(millis).ok()?.checked_mul(NANOS_PER_MILLI).map(Self)
    }

    /// The milliseconds since 1970, rounded down.
    #[inline]
    pub fn millis(self) -> u64 {
        self.0 / NANOS_PER_MILLI
    }

    /// The time since `earlier`, or zero if that is later.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[inline]
fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

/// The time during which a pipeline has been taking input: gpupipe's clock, less the time in which it
/// was down or refusing. Measure with it how long something has been waited for, or been silent.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct ServiceClock {
    paused: Duration,
}

impl ServiceClock {
    /// Leaves `duration` out of the time.
    pub fn pause(&mut self, duration: Duration) {
        self.paused = self.paused.saturating_add(duration);
    }

    /// The service time when gpupipe's clock reads `now`. Compare it only with other service times.
    #[inline]
    pub fn at(&self, now: Timestamp) -> Timestamp {
        now - self.paused
    }
}
