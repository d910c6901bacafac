//! The state that all lanes of one sender share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpupipe_pipeline::component::Stop;
use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_pipeline::throttle::Throttle;
use parking_lot::Mutex;

use super::pacing::RequestSize;
use super::queue::Queue;
use super::settings::DeliveryConfig;

/// The largest request, before compression. gRPC servers refuse more than 4 MiB by default.
const MAX_REQUEST_BYTES: usize = 3 << 20;

/// The queue, settings, stop signals and counters that a sender's lanes share.
pub(super) struct SenderContext {
    pub queue: Arc<Queue>,
    pub config: DeliveryConfig,
    /// Cancelled at shutdown: the sender delivers what is queued, and then ends.
    pub stop: Stop,
    /// Cancelled when another sender takes over the queue: this sender ends after the attempts in
    /// progress.
    pub retired: Stop,
    pub size: Mutex<RequestSize>,
    pub meter: Meter,
    retries: Counter,
    retry_log: Throttle,
    /// Whether a failed request has been logged. If so, the next successful request is logged too.
    has_logged_failure: AtomicBool,
}

impl SenderContext {
    pub(super) fn new(
        queue: Arc<Queue>,
        config: DeliveryConfig,
        meter: &Meter,
        stop: Stop,
        retired: Stop,
    ) -> Self {
        let help = "Attempts that failed and will be repeated.";
        let ceiling = MAX_REQUEST_BYTES.min(queue.max_window_bytes() / config.settings.concurrency);
        Self {
            queue,
            config,
            stop,
            retired,
            size: Mutex::new(RequestSize::new(ceiling)),
            meter: meter.clone(),
            retries: meter.counter("gpupipe_send_retries_total", help, &[]),
            retry_log: Throttle::default(),
            has_logged_failure: AtomicBool::new(false),
        }
    }

    pub(super) fn max_request_bytes(&self) -> usize {
        self.size.lock().bytes()
    }

    pub(super) fn is_trial(&self, plain: usize) -> bool {
        self.size.lock().is_trial(plain)
    }

    pub(super) fn count_delivered(&self, points: u64) {
        self.queue.count_delivered(points);
        if self.has_logged_failure.swap(false, Relaxed) {
            tracing::info!(parent: self.meter.span(), "delivering again");
        }
    }

    /// Counts a failed attempt that will be retried, and logs at most one a minute.
    pub(super) fn count_retry(&self, cause: &str) {
        self.retries.add(1);
        if self.retry_log.allows() {
            self.has_logged_failure.store(true, Relaxed);
            let points = self.queue.points();
            tracing::warn!(
                parent: self.meter.span(),
                "{cause}; keeping {points} points and retrying"
            );
        }
    }
}
