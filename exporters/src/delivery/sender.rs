//! Empties a queue into a transport.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_pipeline::component::Stop;
use gpupipe_pipeline::ledger::{Count, Meter};
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_wire::compress::{Compression, Part};

use super::queue::{Next, Queue};
use super::{Outcome, Transport};
use crate::losses::Losses;

/// Before compression. gRPC servers refuse more than 4 MiB unless told otherwise.
const MAX_REQUEST_BYTES: usize = 3 << 20;
/// How long a chunk waits for others to share its request.
const LINGER: Duration = Duration::from_millis(200);
const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// The longest `Retry-After` that is obeyed.
const MAX_REQUESTED_WAIT: Duration = Duration::from_secs(300);
/// After this many parts of one request have been rejected in a row, the rest are not halved any
/// more. That bounds the cost of a backend that rejects everything.
const MAX_FRUITLESS: u32 = 64;

pub(super) struct Sender<T> {
    queue: Arc<Queue>,
    transport: T,
    compression: Compression,
    stop: Stop,
    /// Lowered for good when the backend finds a request too large.
    max_request_bytes: usize,
    /// Failed attempts in a row.
    failures: u32,
    /// The lengths of the parts of a rejected request that are still to be tried, the next last.
    halves: Vec<usize>,
    fruitless: u32,
    name: String,
    sent: Count,
    retries: Count,
    losses: Losses,
    retry_log: Throttle,
    /// A failure was logged, so the recovery will be.
    complained: bool,
}

impl<T: Transport> Sender<T> {
    pub(super) fn new(
        queue: Arc<Queue>,
        transport: T,
        compression: Compression,
        meter: &Meter,
        stop: Stop,
    ) -> Self {
        let help = "Attempts that failed and will be repeated.";
        Self {
            queue,
            transport,
            compression,
            stop,
            max_request_bytes: MAX_REQUEST_BYTES,
            failures: 0,
            halves: Vec::new(),
            fruitless: 0,
            name: meter.name().into(),
            sent: meter.sent(),
            retries: meter.count("gpupipe_send_retries_total", help, &[]),
            losses: Losses::new(meter),
            retry_log: Throttle::default(),
            complained: false,
        }
    }

    /// Ends once it has been stopped and the queue is empty.
    pub(super) async fn run(mut self) {
        loop {
            let stopping = self.stop.is_cancelled();
            let linger = if stopping { Duration::ZERO } else { LINGER };
            let changed = self.queue.changed.notified();
            match self.queue.next(self.max_request_bytes, linger) {
                Next::Send(parts) => {
                    drop(changed);
                    self.attempt(parts).await;
                }
                Next::Linger(due) => {
                    self.stop.run_until_cancelled(tokio::time::timeout_at(due, changed)).await;
                }
                Next::Wait if !stopping => drop(self.stop.run_until_cancelled(changed).await),
                Next::Wait if self.queue.points() > 0 => changed.await,
                Next::Wait => return,
            }
        }
    }

    async fn attempt(&mut self, parts: Vec<Arc<Part>>) {
        let (chunks, plain) = (parts.len(), parts.iter().map(|p| p.plain_size()).sum::<usize>());
        let body =
            self.transport.frame(|out| self.compression.join(parts.iter().map(|p| &**p), out));
        drop(parts);
        let outcome = self.transport.send(body.into()).await;
        self.fruitless += u32::from(matches!(outcome, Outcome::Rejected(_)));
        match outcome {
            Outcome::Accepted { rejected, message } => {
                self.fruitless = 0;
                let points = self.queue.settle();
                self.sent.add(points.saturating_sub(rejected));
                self.losses.add("rejected", rejected.min(points), &message);
                if std::mem::take(&mut self.complained) {
                    tracing::info!("exporter `{}`: delivering again", self.name);
                }
            }
            Outcome::Retry { after, cause } => {
                self.queue.keep();
                return self.back_off(after, &cause).await;
            }
            Outcome::TooLarge(_) if chunks > 1 => {
                self.max_request_bytes = plain / 2;
                self.halves.clear();
                self.queue.disband();
            }
            // Prometheus refuses a whole request for one bad sample. That must not cost the
            // senders whose chunks were joined with it their acknowledged points.
            Outcome::Rejected(_) if chunks > 1 && self.fruitless < MAX_FRUITLESS => {
                self.halves.extend([chunks - chunks / 2, chunks / 2]);
            }
            Outcome::TooLarge(cause) => self.losses.add("too_large", self.queue.settle(), &cause),
            Outcome::Rejected(cause) => self.losses.add("rejected", self.queue.settle(), &cause),
        }
        self.failures = 0;
        match self.halves.pop() {
            Some(chunks) => self.queue.narrow(chunks),
            None => self.fruitless = 0,
        }
    }

    async fn back_off(&mut self, requested: Option<Duration>, cause: &str) {
        self.retries.add(1);
        if self.retry_log.allows() {
            self.complained = true;
            let (name, points) = (&self.name, self.queue.points());
            tracing::warn!("exporter `{name}`: {cause}; keeping {points} points and retrying");
        }
        let backoff = (FIRST_BACKOFF * (1 << self.failures.min(16))).min(MAX_BACKOFF);
        self.failures = self.failures.saturating_add(1);
        // Jitter, so that a fleet of agents doesn't return all at once.
        let backoff = backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
        let least = requested.unwrap_or_default().min(MAX_REQUESTED_WAIT).max(FIRST_BACKOFF / 2);
        tokio::time::sleep(least).await;
        // Shutting down has a deadline, so it doesn't wait out a long backoff.
        self.stop.run_until_cancelled(tokio::time::sleep(backoff.saturating_sub(least))).await;
    }
}
