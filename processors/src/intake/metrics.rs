//! The self-metrics of the intake stage.
//!
//! A point that does not go straight through counts as dropped. If it is forwarded later, it then
//! counts as produced.

use gpupipe_pipeline::metrics::{Counter, Gauge, Meter};
use gpupipe_pipeline::throttle::Throttle;

pub(super) struct Metrics {
    pub meter: Meter,
    pub produced: Counter,
    pub copies: Counter,
    pub deferred: Counter,
    pub too_far_ahead: Counter,
    pub store_full: Counter,
    pub failovers: Counter,
    pub untracked: Counter,
    pub merged_series: Gauge,
    pub held_points: Gauge,
    pub clock_log: Throttle,
}

impl Metrics {
    pub(super) fn new(meter: &Meter) -> Self {
        Self {
            meter: meter.clone(),
            produced: meter.produced(),
            copies: meter.dropped("replica"),
            deferred: meter.dropped("deferred"),
            too_far_ahead: meter.dropped("too_far_ahead"),
            store_full: meter.dropped("store_full"),
            failovers: meter.counter(
                "gpupipe_intake_failovers_total",
                "Times that a target's scrapes began to be taken from another HA replica.",
                &[],
            ),
            untracked: meter.counter(
                "gpupipe_intake_untracked_points_total",
                "Points of HA replicas whose series had no room, and were merged by target alone.",
                &[],
            ),
            merged_series: meter.gauge(
                "gpupipe_intake_merged_series",
                "Series that are merged from the copies of HA replicas.",
                &[],
            ),
            held_points: meter.gauge(
                "gpupipe_intake_held_points",
                "Points from the future that wait for their series' next point.",
                &[],
            ),
            clock_log: Throttle::default(),
        }
    }
}
