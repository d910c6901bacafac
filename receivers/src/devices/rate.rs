//! A rate from a counter that the driver keeps.

use std::time::{Duration, Instant};

use super::Missing;

#[derive(Clone, Copy, Default)]
pub(crate) struct Rate {
    last: Option<(Instant, f64)>,
}

impl Rate {
    /// The rise a second since the last call. `None` the first time, after the counter went down,
    /// and after a gap so long that the mean would not be recent.
    pub(crate) fn update(
        &mut self,
        total: Result<f64, Missing>,
        interval: Duration,
    ) -> Option<Result<f64, Missing>> {
        let now = Instant::now();
        let last = std::mem::replace(&mut self.last, total.ok().map(|total| (now, total)));
        let Ok(total) = total else { return Some(total) };
        let (then, before) = last?;
        let usable = total >= before && now > then && Self::is_recent(now - then, interval);
        usable.then(|| Ok((total - before) / (now - then).as_secs_f64()))
    }

    /// Whether something this old belongs to the present round.
    pub(crate) fn is_recent(age: Duration, interval: Duration) -> bool {
        age <= 2 * interval + Duration::from_secs(1)
    }
}
