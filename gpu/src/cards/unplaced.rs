//! Reports GPU series whose labels do not say which card they are about.

use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_pipeline::throttle::Throttle;
use serde::{Deserialize, Serialize};
use tracing::Span;

/// Why a GPU series cannot be placed on a card.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error, Deserialize, Serialize)]
pub enum Unplaced {
    /// No label tells a machine's cards apart.
    #[error("it has no usable UUID, GPU index or PCI address; keep the `UUID` or `gpu` label")]
    NoCardLabel,
    /// No label tells machines apart.
    #[error(
        "it has a GPU index, but neither a usable UUID nor a machine's name; keep the `UUID`, \
         `node`, `Hostname` or `instance` label"
    )]
    NoNodeLabel,
}

/// Counts and logs the points that a processor cannot place on a card.
#[derive(Default)]
pub struct UnplacedCounter {
    no_card_label: Counter,
    no_node_label: Counter,
    span: Option<Span>,
    throttle: Throttle,
}

impl UnplacedCounter {
    /// Registers the counters of the processor that has this `meter`.
    pub fn new(meter: &Meter) -> Self {
        let help = "Points of GPU series whose labels do not say which card they are about.";
        let counter = |reason| {
            meter.counter("gpupipe_gpu_unplaced_points_total", help, &[("reason", reason)])
        };
        Self {
            no_card_label: counter("no_card_label"),
            no_node_label: counter("no_node_label"),
            span: Some(meter.span().clone()),
            throttle: Throttle::default(),
        }
    }

    /// Counts one point of the metric `name`, and warns at most once a minute.
    #[cold]
    pub fn add(&self, reason: Unplaced, name: &str) {
        match reason {
            Unplaced::NoCardLabel => self.no_card_label.add(1),
            Unplaced::NoNodeLabel => self.no_node_label.add(1),
        }
        if self.throttle.allows() {
            tracing::warn!(
                parent: self.span.as_ref().and_then(Span::id),
                metric = name,
                "a GPU series cannot be placed on a card, so no usage is counted for it: {reason}"
            );
        }
    }
}
