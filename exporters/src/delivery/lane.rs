//! A lane: sends its share of a send window, one request at a time, until each request is delivered
//! or dropped.
//!
//! A failed request is retried unchanged, or in halves. It is never joined with newer data, because
//! Prometheus refuses a whole request that mixes samples it already has with new ones.

use std::collections::VecDeque;
use std::time::Duration;

use gpupipe_model::Timestamp;
use tokio::time::Instant;

use super::block::{Block, plain_size, points};
use super::context::SenderContext;
use super::outcome::Outcome;
use super::pacing::Backoff;
use super::probe::{self, ProbeResults};
use super::queue::QUEUE_FULL;
use super::transport::Transport;

/// A lane stops splitting blocks once the backend has refused this many parts of one request in a
/// row. That bounds the number of requests sent to a backend that refuses everything.
const MAX_REFUSALS: u32 = 64;
/// The limit on refusals in a row for a window that is resent after a restart. It is higher because
/// the backend may already have much of that window.
const MAX_REPLAY_REFUSALS: u32 = 2048;
/// A request above this size that keeps failing is halved, in case its size is the cause.
const SPLIT_STALLED_ABOVE_BYTES: usize = 256 << 10;
/// The request size is lowered below this only if the backend says that a request is too large.
const MIN_GUESSED_BYTES: usize = 16 << 10;

/// The blocks that are sent together as one request.
pub(super) type Request = Vec<Block>;

/// Replaces the first request with its two halves, and returns whether it could. A request of one
/// block is halved only with `split_blocks`.
fn halve(requests: &mut VecDeque<Request>, split_blocks: bool) -> bool {
    let Some(request) = requests.front_mut() else { return false };
    let first = match &request[..] {
        [] => return false,
        [_] if !split_blocks => return false,
        [only] => {
            let Some([first, second]) = only.halve() else { return false };
            *request = vec![second];
            vec![first]
        }
        _ => request.drain(..request.len() / 2).collect(),
    };
    requests.push_front(first);
    true
}

/// Halves the first request, and lowers the size of later requests to match, though not below
/// `min_bytes`. Returns false if the request cannot be halved.
fn shrink(requests: &mut VecDeque<Request>, min_bytes: usize, context: &SenderContext) -> bool {
    let plain = plain_size(&requests[0]);
    if !halve(requests, true) {
        return false;
    }
    context.size.lock().note_too_large(plain.max(2 * min_bytes));
    true
}

/// Consecutive failures of a lane. The streak ends when a request is delivered or dropped.
#[derive(Default)]
struct FailureStreak {
    failures: u32,
    since: Option<Instant>,
    probe_results: ProbeResults,
    /// The backend has called the request too large, and it cannot be halved.
    is_oversized: bool,
}

pub(super) struct Lane<T> {
    transport: T,
    streak: FailureStreak,
    /// The requests of this window that have been refused since the last accepted request.
    refusals: u32,
    /// Until this time, a failed request is followed at once by probes (test requests that any
    /// working backend accepts), without waiting for `give_up_after`. It is set when a probe works,
    /// which suggests that the data caused the last failure.
    probe_until: Option<Instant>,
    /// Whether the lane has dropped data that the backend kept failing on, and has seen no sign of
    /// an outage since.
    has_dropped: bool,
}

impl<T: Transport> Lane<T> {
    pub(super) fn new(transport: T) -> Self {
        Self {
            transport,
            streak: FailureStreak::default(),
            refusals: 0,
            probe_until: None,
            has_dropped: false,
        }
    }

    /// Sends `requests` until none is left, or until another sender takes over the queue.
    pub(super) async fn run(
        &mut self,
        requests: &mut VecDeque<Request>,
        is_replay: bool,
        context: &SenderContext,
    ) {
        self.refusals = 0;
        while !context.retired.is_cancelled()
            && let Some(request) = requests.front_mut()
        {
            if let Some(age) = context.config.settings.max_age {
                let oldest = Timestamp::now() - age;
                let expired: Vec<_> = request.extract_if(.., |block| block.time < oldest).collect();
                let cause = "they waited for over `max_queue_age`";
                context.queue.count_dropped("too_old", points(&expired), cause);
            }
            if request.is_empty() {
                requests.pop_front();
            } else if plain_size(request) <= context.max_request_bytes() || !halve(requests, true) {
                self.attempt(requests, is_replay, context).await;
            }
        }
    }

    /// Joins `blocks` into one body, and sends it once.
    async fn send(&mut self, blocks: &[Block], context: &SenderContext) -> Outcome {
        let parts = blocks.iter().map(|block| &*block.part);
        let body = self.transport.frame(|out| context.config.packing.compression.join(parts, out));
        let span = context.meter.span();
        let points = points(blocks);
        tracing::debug!(parent: span, points, blocks = blocks.len(), bytes = body.len(), "sending");
        let started = Instant::now();
        let outcome = self.transport.send(body.into()).await;
        let duration = started.elapsed();
        tracing::debug!(parent: span, points, outcome = outcome.name(), ?duration, "send finished");
        outcome
    }

    /// Sends the first request once. Depending on the outcome, the request is then removed, halved
    /// or left for a retry.
    async fn attempt(
        &mut self,
        requests: &mut VecDeque<Request>,
        is_replay: bool,
        context: &SenderContext,
    ) {
        let plain = plain_size(&requests[0]);
        let points = points(&requests[0]);
        let SenderContext { queue, size, .. } = context;
        let max_refusals = if is_replay { MAX_REPLAY_REFUSALS } else { MAX_REFUSALS };
        match self.send(&requests[0], context).await {
            Outcome::Accepted { rejected, message } => {
                self.refusals = 0;
                if self.streak.is_oversized {
                    size.lock().reset();
                } else {
                    size.lock().note_accepted();
                }
                context.count_delivered(points.saturating_sub(rejected));
                queue.count_dropped("rejected", rejected.min(points), &message);
            }
            Outcome::Retry { after, cause } => {
                return self.back_off(requests, after, &cause, context).await;
            }
            Outcome::TooLarge(_) if shrink(requests, 0, context) => return,
            Outcome::Failed(_)
                if plain > MIN_GUESSED_BYTES
                    && context.is_trial(plain)
                    && shrink(requests, MIN_GUESSED_BYTES, context) =>
            {
                return;
            }
            Outcome::Failed(cause) if !self.is_suspicious(context) => {
                return self.back_off(requests, None, &cause, context).await;
            }
            ref outcome @ (Outcome::Failed(ref cause) | Outcome::TooLarge(ref cause)) => {
                let is_too_large = matches!(outcome, Outcome::TooLarge(_));
                self.streak.is_oversized |= is_too_large;
                if !self.send_probes(&requests[0], context).await {
                    return self.back_off(requests, None, cause, context).await;
                }
                if self.streak.probe_results.has_working_probe()
                    && self.refusals < max_refusals
                    && shrink(requests, MIN_GUESSED_BYTES, context)
                {
                    self.refusals += 1;
                    self.streak.probe_results = ProbeResults::default();
                    return;
                }
                if !self.streak.probe_results.is_conclusive() {
                    // Pause before the next attempt, to give a busy backend time to recover. Skip
                    // the pause if the lane has just dropped faulty data: more faulty samples are
                    // then likely, and pausing for each would hold up the queue.
                    let pause = if self.has_dropped { Duration::ZERO } else { probe::PAUSE };
                    return tokio::time::sleep(pause).await;
                }
                self.refusals += 1;
                self.has_dropped = true;
                size.lock().reset();
                let cause = format!("the backend takes other data, but not these: {cause}");
                let reason = if is_too_large { "too_large" } else { "undeliverable" };
                queue.count_dropped(reason, points, &cause);
            }
            // Prometheus refuses a whole request for one bad sample. The request is halved down to
            // single blocks, so that the good blocks joined with a bad one still arrive, however
            // many are bad. That takes fewer than two requests for each block.
            Outcome::Rejected(cause) => {
                self.refusals += 1;
                if halve(requests, is_replay && self.refusals < max_refusals) {
                    return;
                }
                queue.count_dropped("rejected", points, &cause);
            }
        }
        requests.pop_front();
        self.streak = FailureStreak::default();
    }

    /// Whether the request has been failing for `give_up_after`.
    fn has_stalled(&self, context: &SenderContext) -> bool {
        self.streak
            .since
            .is_some_and(|since| since.elapsed() >= context.config.settings.give_up_after)
    }

    /// Whether to suspect the data, and not an outage, of causing a failure.
    fn is_suspicious(&self, context: &SenderContext) -> bool {
        self.has_stalled(context) || self.probe_until.is_some_and(|until| Instant::now() < until)
    }

    /// Tests whether the backend works after `request` has failed, by sending probes, which are
    /// requests that any working backend accepts. Returns false if a probe fails too.
    async fn send_probes(&mut self, request: &[Block], context: &SenderContext) -> bool {
        for _ in 0..self.streak.probe_results.note_failure() {
            let Ok(probe) = probe::block(&request[0], (context.config.encoder)()) else {
                return false;
            };
            tracing::debug!(parent: context.meter.span(), "probing whether the backend works");
            // A backend that rejects the probe has read it, which also shows that the backend
            // works.
            match self.send(&[probe], context).await {
                Outcome::Accepted { .. } | Outcome::Rejected(_) => {
                    self.streak.probe_results.note_probe()
                }
                _ => return false,
            }
            self.probe_until = Some(Instant::now() + context.config.settings.give_up_after);
        }
        true
    }

    /// Waits before the next retry, for at least as long as the backend has `requested`.
    async fn back_off(
        &mut self,
        requests: &mut VecDeque<Request>,
        requested: Option<Duration>,
        cause: &str,
        context: &SenderContext,
    ) {
        context.count_retry(cause);
        // The failure looks like an outage of the backend, so forget the earlier test requests
        // (probes) that suggested that the data was at fault.
        self.streak.probe_results = ProbeResults::default();
        self.probe_until = None;
        self.has_dropped = false;
        self.streak.since.get_or_insert_with(Instant::now);
        let plain = plain_size(&requests[0]);
        let is_suspect = self.has_stalled(context) || context.is_trial(plain);
        if is_suspect && plain > SPLIT_STALLED_ABOVE_BYTES && halve(requests, true) {
            context.size.lock().note_too_large(plain);
        }
        let Backoff { least, rest } = Backoff::new(self.streak.failures, requested);
        self.streak.failures = self.streak.failures.saturating_add(1);
        tracing::debug!(
            parent: context.meter.span(),
            failures = self.streak.failures,
            delay = ?(least + rest),
            cause,
            "retrying after a delay"
        );
        let wait = async {
            tokio::time::sleep(least).await;
            // Shutdown has a deadline, so it does not wait for the rest of a long backoff.
            context.stop.run_until_cancelled(tokio::time::sleep(rest)).await;
        };
        context.retired.run_until_cancelled(wait).await;
        if context.queue.is_overtaken() {
            let points = requests.drain(..).map(|request| points(&request)).sum();
            context.queue.count_dropped("queue_full", points, QUEUE_FULL);
        }
    }
}
