//! Turns a running total that a driver keeps, such as NVLink bytes, into a rate per second.
//!
//! This differs from [`increase`](gpupipe_model::counter::increase) in how it treats a fall.
//! `increase` takes the whole new value as the increase since a reset, which is a safe lower bound
//! to add to a total. A rate needs the time as well, and the time of the reset is unknown. A total
//! that is summed over links also falls when just one link resets, and the other links' lifetime
//! bytes would then show as one huge spike. So a fall gives no rate, and starts a new baseline.

use std::time::{Duration, Instant};

use super::report::Missing;

/// The last value of a running total, and the time at which the value was read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rate {
    last: Option<(Instant, f64)>,
}

impl Rate {
    /// Returns the increase per second since the last call. Returns `None` on the first call, after
    /// the total fell, and after a gap so long that the mean would not be recent.
    pub(crate) fn update(
        &mut self,
        total: Result<f64, Missing>,
        interval: Duration,
    ) -> Option<Result<f64, Missing>> {
        let now = Instant::now();
        let last = self.last.take();
        let total = match total {
            Ok(total) => total,
            Err(why) => return Some(Err(why)),
        };
        self.last = Some((now, total));
        let (then, previous) = last?;
        if total >= previous && now > then && Self::is_recent(now - then, interval) {
            return Some(Ok((total - previous) / (now - then).as_secs_f64()));
        }
        None
    }

    /// Whether a value of this age still counts as current: at most two intervals and a second old.
    pub(crate) fn is_recent(age: Duration, interval: Duration) -> bool {
        age <= 2 * interval + Duration::from_secs(1)
    }
}
