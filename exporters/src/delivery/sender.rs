//! Empties a queue into a backend, a round at a time.
//!
//! A round is the oldest blocks. If they are more than one request, they are dealt out by series
//! to lanes that send at the same time. Each lane has one request in flight, and the next round
//! waits for all of them. So every series stays in order, whatever the number of lanes was or will be.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use gpupipe_pipeline::component::Stop;
use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_pipeline::throttle::Throttle;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::block::Block;
use super::lane::{Lane, Request, plain_size, points};
use super::pacing::RequestSize;
use super::queue::{Next, Queue};
use super::{DeliveryConfig, Transport};

/// Before compression. gRPC servers refuse more than 4 MiB unless told otherwise.
const MAX_REQUEST_BYTES: usize = 3 << 20;
/// The least time between rounds that are not full.
const LINGER: Duration = Duration::from_millis(200);

/// What is left to send of the present round. It passes from one sender to the next at a reload.
#[derive(Default)]
pub(super) struct SendWindow {
    /// No two of them have a series in common.
    lanes: Vec<VecDeque<Request>>,
    is_replay: bool,
}

/// What a sender's lanes have in common.
pub(super) struct SenderContext {
    pub queue: Arc<Queue>,
    pub config: DeliveryConfig,
    /// Deliver what is left, and end.
    pub stop: Stop,
    /// End after the attempts in progress: another sender has the queue now.
    pub retired: Stop,
    pub size: Mutex<RequestSize>,
    name: String,
    retries: Counter,
    retry_log: Throttle,
    /// A failure was logged, so the recovery will be.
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
            name: meter.name().into(),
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
            tracing::info!("exporter `{}`: delivering again", self.name);
        }
    }

    pub(super) fn count_retry(&self, cause: &str) {
        self.retries.add(1);
        if self.retry_log.allows() {
            self.has_logged_failure.store(true, Relaxed);
            let (name, points) = (&self.name, self.queue.points());
            tracing::warn!("exporter `{name}`: {cause}; keeping {points} points and retrying");
        }
    }

    /// Puts the blocks that were queued under another config in this one's form.
    fn adapt(&self, request: Request) -> Request {
        let adapt = |block: Block| {
            if block.packing == self.config.packing {
                return vec![block];
            }
            let (blocks, cause) = match block.repack(self.config.packing, &*self.config.encoder) {
                Ok(blocks) => (blocks, "they were queued for another protocol".into()),
                Err(error) => (Vec::new(), format!("they cannot be encoded anew: {error}")),
            };
            self.queue.count_dropped("unsupported", block.points - points(&blocks), &cause);
            blocks
        };
        request.into_iter().flat_map(adapt).collect()
    }

    /// Dealing costs compressing again, so it is done only to get through a backlog.
    fn partition(&self, blocks: Request, lanes: usize) -> Vec<VecDeque<Request>> {
        let requests = plain_size(&blocks).div_ceil(self.max_request_bytes());
        // A round is taken once it passes one request, so a second is no sign of a backlog.
        let lanes = if 2 * plain_size(&blocks) > 3 * self.max_request_bytes() {
            lanes.min(requests)
        } else {
            1
        };
        let hands =
            |lanes| blocks.iter().map(|own| own.by_series(lanes)).collect::<Option<Vec<_>>>();
        let Some(mut hands) = Some(lanes).filter(|&lanes| lanes > 1).and_then(hands) else {
            return vec![[blocks].into()];
        };
        let lane = |at: usize| [hands.iter_mut().filter_map(|own| own[at].take()).collect()].into();
        (0..lanes).map(lane).collect()
    }
}

/// Ends once it has been stopped and the queue is empty, or it has been retired.
pub(super) async fn run<T: Transport>(
    context: SenderContext,
    transports: Vec<T>,
    window: &mut SendWindow,
) {
    let (queue, mut lanes) =
        (&context.queue, transports.into_iter().map(Lane::new).collect::<Vec<_>>());
    while window.lanes.len() > lanes.len() {
        let last = window.lanes.pop().unwrap_or_default();
        window.lanes[0].extend(last);
    }
    window
        .lanes
        .iter_mut()
        .flatten()
        .for_each(|request| *request = context.adapt(std::mem::take(request)));
    loop {
        let work = lanes.iter_mut().zip(&mut window.lanes);
        join_all(work.map(|(lane, requests)| lane.run(requests, window.is_replay, &context))).await;
        if context.retired.is_cancelled() {
            return;
        }
        window.lanes.clear();
        queue.settle();
        let (is_stopping, request) = (context.stop.is_cancelled(), context.max_request_bytes());
        // With several lanes, requests aim lower, since series never divide quite evenly.
        let most = if lanes.len() > 1 { request / 8 * 7 * lanes.len() } else { request };
        let changed = queue.changed.notified();
        match queue.next(request, most, if is_stopping { Duration::ZERO } else { LINGER }) {
            Next::SendWindow { blocks, is_replay } => {
                *window = SendWindow {
                    lanes: context.partition(context.adapt(blocks), lanes.len()),
                    is_replay,
                };
                // Rounds that are dropped unsent never wait, and must not keep the thread.
                tokio::task::yield_now().await;
            }
            Next::Wait(_) if is_stopping && queue.points() == 0 => return,
            Next::Wait(until) => tokio::select! {
                () = changed => {}
                () = tokio::time::sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
                () = context.stop.cancelled(), if !is_stopping => {}
                () = context.retired.cancelled() => {}
            },
        }
    }
}
