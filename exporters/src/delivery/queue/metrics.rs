//! Counts and logs what happens to a queue's points and to its disk.

use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_pipeline::throttle::Throttle;
use tracing::Span;

use super::state::Events;
use crate::losses::Losses;

/// The logged cause of points that are dropped as `queue_full`.
pub(in crate::delivery) const QUEUE_FULL: &str =
    "the queue is full; raise `max_queue_size` to ride out longer outages";

/// The counters and the log span of the exporter that owns a queue.
pub(super) struct QueueMetrics {
    pub sent: Counter,
    pub losses: Losses,
    pub span: Span,
    disk_errors: Counter,
    log: Throttle,
}

impl QueueMetrics {
    pub(super) fn new(meter: &Meter) -> Self {
        let help = "Reads, writes and syncs of a queue's files that failed.";
        let disk_errors = meter.counter("gpupipe_queue_disk_errors_total", help, &[]);
        Self {
            sent: meter.sent(),
            losses: Losses::new(meter),
            span: meter.span().clone(),
            disk_errors,
            log: Throttle::default(),
        }
    }

    pub(super) fn record(&self, Events { shed, damaged, disk_errors, mended }: Events) {
        if mended {
            tracing::warn!(parent: &self.span, "its queue's files were deleted, and are written again");
        }
        self.losses.add("queue_full", shed, QUEUE_FULL);
        self.losses.add("damaged", damaged, "their part of the queue is damaged or missing");
        self.disk_errors.add(disk_errors.len() as u64);
        if let Some(error) = disk_errors.first()
            && self.log.allows()
        {
            tracing::error!(
                parent: &self.span,
                "its queue's disk fails ({error}). Until that is mended, senders wait for the \
                 backend. Check `state_dir`"
            );
        }
    }
}
