//! One connection's part of a round: its requests, one at a time, until each has a fate.
//!
//! A request is repeated unchanged, or in halves. It never grows: Prometheus refuses a whole request
//! that mixes samples it already has with new ones.

use std::collections::VecDeque;
use std::time::Duration;

use gpupipe_model::Timestamp;
use tokio::time::Instant;

use super::block::Block;
use super::pacing::Backoff;
use super::probe::{self, ProbeResults};
use super::sender::SenderContext;
use super::{Outcome, QUEUE_FULL, Transport};

/// After this many parts of one request have been refused in a row, no block is halved any more.
/// That bounds the cost of a backend that refuses everything.
const MAX_REFUSALS: u32 = 64;
/// The same for a round that is sent again after a restart, much of which the backend may have.
const MAX_REPLAY_REFUSALS: u32 = 2048;
/// A larger request that has stalled is halved, in case its size is the cause.
const SPLIT_STALLED_ABOVE_BYTES: usize = 256 << 10;
/// Only a backend that says so is taken to need smaller requests than this.
const MIN_GUESSED_BYTES: usize = 16 << 10;

/// The blocks of one request.
pub(super) type Request = Vec<Block>;

pub(super) fn plain_size(request: &[Block]) -> usize {
    request.iter().map(|block| block.part.plain_size()).sum()
}

pub(super) fn points(request: &[Block]) -> u64 {
    request.iter().map(|block| block.points).sum()
}

/// Replaces the first piece with its halves. Unless `deep`, a block stays whole.
fn halve(requests: &mut VecDeque<Request>, deep: bool) -> bool {
    let Some(request) = requests.front_mut() else { return false };
    let first = match &request[..] {
        [] => return false,
        [only] => {
            let Some([first, second]) = deep.then(|| only.halve()).flatten() else { return false };
            *request = vec![second];
            vec![first]
        }
        _ => request.drain(..request.len() / 2).collect(),
    };
    requests.push_front(first);
    true
}

/// A run of failures, which ends when a request has a fate.
#[derive(Default)]
struct FailureStreak {
    failures: u32,
    since: Option<Instant>,
    probe_results: ProbeResults,
    /// The request cannot be halved, and has been called too large.
    is_oversized: bool,
}

pub(super) struct Lane<T> {
    transport: T,
    streak: FailureStreak,
    /// Parts of this round that have been refused since one was accepted.
    refusals: u32,
    /// Until then, a failure is looked into at once, since the last was the data's fault.
    probe_until: Option<Instant>,
    /// Data has been dropped as faulty, with no sign of an outage since.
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

    /// Ends when `pieces` is empty, or another sender is to go on with it.
    pub(super) async fn run(
        &mut self,
        requests: &mut VecDeque<Request>,
        is_replay: bool,
        context: &SenderContext,
    ) {
        self.refusals = 0;
        while let Some(request) = requests.front_mut().filter(|_| !context.retired.is_cancelled()) {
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

    async fn send(&mut self, request: &[Block], context: &SenderContext) -> Outcome {
        let parts = request.iter().map(|own| &*own.part);
        let body = self.transport.frame(|out| context.config.packing.compression.join(parts, out));
        self.transport.send(body.into()).await
    }

    async fn attempt(
        &mut self,
        requests: &mut VecDeque<Request>,
        is_replay: bool,
        context: &SenderContext,
    ) {
        let (plain, points) = (plain_size(&requests[0]), points(&requests[0]));
        let (queue, size) = (&context.queue, &context.size);
        let most = if is_replay { MAX_REPLAY_REFUSALS } else { MAX_REFUSALS };
        let shrink = |requests: &mut VecDeque<Request>, least: usize| {
            halve(requests, true)
                .then(|| size.lock().note_too_large(plain.max(2 * least)))
                .is_some()
        };
        match self.send(&requests[0], context).await {
            Outcome::Accepted { rejected, message } => {
                self.refusals = 0;
                match self.streak.is_oversized {
                    true => size.lock().reset(),
                    false => size.lock().note_accepted(),
                }
                context.count_delivered(points.saturating_sub(rejected));
                queue.count_dropped("rejected", rejected.min(points), &message);
            }
            Outcome::Retry { after, cause } => {
                return self.back_off(requests, after, &cause, context).await;
            }
            Outcome::TooLarge(_) if shrink(requests, 0) => return,
            Outcome::Failed(_)
                if plain > MIN_GUESSED_BYTES
                    && context.is_trial(plain)
                    && shrink(requests, MIN_GUESSED_BYTES) =>
            {
                return;
            }
            Outcome::Failed(cause) if !self.is_suspicious(context) => {
                return self.back_off(requests, None, &cause, context).await;
            }
            ref outcome @ (Outcome::Failed(ref cause) | Outcome::TooLarge(ref cause)) => {
                let is_size = matches!(outcome, Outcome::TooLarge(_));
                self.streak.is_oversized |= is_size;
                if !self.examine(&requests[0], context).await {
                    return self.back_off(requests, None, cause, context).await;
                }
                let probe_results = &mut self.streak.probe_results;
                if probe_results.has_working_probe()
                    && self.refusals < most
                    && shrink(requests, MIN_GUESSED_BYTES)
                {
                    (self.refusals, *probe_results) = (self.refusals + 1, ProbeResults::default());
                    return;
                } else if !probe_results.is_conclusive() {
                    // Time for a backend that is only busy. Faulty data seldom comes alone,
                    // though, and the rest must not wait on each sample of it.
                    let pause = if self.has_dropped { Duration::ZERO } else { probe::PAUSE };
                    return tokio::time::sleep(pause).await;
                }
                (self.refusals, self.has_dropped) = (self.refusals + 1, true);
                size.lock().reset();
                let cause = format!("the backend takes other data, but not these: {cause}");
                queue.count_dropped(
                    if is_size { "too_large" } else { "undeliverable" },
                    points,
                    &cause,
                );
            }
            // Prometheus refuses a whole request for one bad sample. That must not cost the senders
            // whose blocks were joined with it their acknowledged points, however many blocks before
            // them are repeats. That takes under two requests for each block.
            Outcome::Rejected(cause) => {
                self.refusals += 1;
                if halve(requests, is_replay && self.refusals < most) {
                    return;
                }
                queue.count_dropped("rejected", points, &cause);
            }
        }
        requests.pop_front();
        self.streak = FailureStreak::default();
    }

    fn has_stalled(&self, context: &SenderContext) -> bool {
        self.streak
            .since
            .is_some_and(|since| since.elapsed() >= context.config.settings.give_up_after)
    }

    fn is_suspicious(&self, context: &SenderContext) -> bool {
        self.has_stalled(context) || self.probe_until.is_some_and(|until| Instant::now() < until)
    }

    /// Follows a failure of `piece` with probes. False if one of those fails too.
    async fn examine(&mut self, request: &[Block], context: &SenderContext) -> bool {
        for _ in 0..self.streak.probe_results.note_failure() {
            let Ok(probe) = probe::block(&request[0], (context.config.encoder)()) else {
                return false;
            };
            // A backend that finds fault with the probe has read it, so it works.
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

    async fn back_off(
        &mut self,
        requests: &mut VecDeque<Request>,
        requested: Option<Duration>,
        cause: &str,
        context: &SenderContext,
    ) {
        context.count_retry(cause);
        // This is an outage, and what was learnt before it no longer holds.
        (self.streak.probe_results, self.probe_until, self.has_dropped) =
            (ProbeResults::default(), None, false);
        self.streak.since.get_or_insert_with(Instant::now);
        let plain = plain_size(&requests[0]);
        let is_suspect = self.has_stalled(context) || context.is_trial(plain);
        if is_suspect && plain > SPLIT_STALLED_ABOVE_BYTES && halve(requests, true) {
            context.size.lock().note_too_large(plain);
        }
        let Backoff { least, rest } = Backoff::new(self.streak.failures, requested);
        self.streak.failures = self.streak.failures.saturating_add(1);
        let wait = async {
            tokio::time::sleep(least).await;
            // Shutting down has a deadline, so it doesn't wait out a long backoff.
            context.stop.run_until_cancelled(tokio::time::sleep(rest)).await;
        };
        context.retired.run_until_cancelled(wait).await;
        if context.queue.is_overtaken() {
            let points = requests.drain(..).map(|request| points(&request)).sum();
            context.queue.count_dropped("queue_full", points, QUEUE_FULL);
        }
    }
}
