use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_wire::Rejections;

/// Puts the points that an exporter gives up on in the ledger, and now and then in the log.
pub(crate) struct Losses {
    meter: Meter,
    log: Throttle,
}

impl Losses {
    pub(crate) fn new(meter: &Meter) -> Self {
        Self { meter: meter.clone(), log: Throttle::default() }
    }

    pub(crate) fn add(&self, reason: &str, points: u64, cause: &str) {
        if points > 0 {
            self.meter.dropped(reason).add(points);
            if self.log.allows() {
                let name = self.meter.name();
                tracing::warn!("exporter `{name}`: dropped {points} points: {cause}");
            }
        }
    }

    pub(crate) fn add_all(&self, rejections: &Rejections) {
        for &(reason, points) in rejections.counts() {
            self.add(reason, points, rejections.example());
        }
    }
}
