//! Counts and logs the points that an exporter drops.

use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_wire::Rejections;

/// Counts an exporter's dropped points by reason, and warns about them at most once a minute.
pub(crate) struct Losses {
    meter: Meter,
    log: Throttle,
}

impl Losses {
    pub(crate) fn new(meter: &Meter) -> Self {
        Self { meter: meter.clone(), log: Throttle::default() }
    }

    pub(crate) fn add(&self, reason: &str, points: u64, cause: &str) {
        if points == 0 {
            return;
        }
        self.meter.dropped(reason).add(points);
        let span = self.meter.span();
        if self.log.allows() {
            tracing::warn!(parent: span, reason, "dropped {points} points: {cause}");
        } else {
            tracing::debug!(parent: span, reason, "dropped {points} points: {cause}");
        }
    }

    pub(crate) fn add_all(&self, rejections: &Rejections) {
        for &(reason, points) in rejections.counts() {
            self.add(reason, points, rejections.example());
        }
    }
}
