//! One connection's part of a round: its requests, one at a time, until each has a fate.
//!
//! A request is repeated unchanged, or in halves. It never grows: Prometheus refuses a whole request
//! that mixes samples it already has with new ones.

use std::collections::VecDeque;
use std::time::Duration;

use gpupipe_pipeline::model::Timestamp;
use tokio::time::Instant;

use super::block::{Block, Format};
use super::sender::Common;
use super::{Outcome, QUEUE_FULL, Transport, probe};

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// The longest `Retry-After` that is obeyed.
const MAX_REQUESTED_WAIT: Duration = Duration::from_secs(300);
/// After this many parts of one request have been refused in a row, the rest are not halved any
/// more. That bounds the cost of a backend that refuses everything.
const MAX_FRUITLESS: u32 = 64;
/// The same for a round that is sent again after a restart, much of which the backend may have.
const MAX_FRUITLESS_REPLAY: u32 = 2048;
/// How often a request must fail, with a probe accepted each time, before the fault is its own.
const STRIKES: u32 = 3;
/// A larger request that has stalled is halved, in case its size is the cause.
const MODEST_BYTES: usize = 256 << 10;

/// The blocks of one request.
pub(super) type Piece = Vec<Block>;

pub(super) fn plain_size(piece: &[Block]) -> usize {
    piece.iter().map(|block| block.part.plain_size()).sum()
}

pub(super) fn points(piece: &[Block]) -> u64 {
    piece.iter().map(|block| block.points).sum()
}

/// Replaces the first piece with its halves. Unless `deep`, a block stays whole.
fn halve(pieces: &mut VecDeque<Piece>, deep: bool) -> bool {
    let Some(piece) = pieces.front_mut() else { return false };
    let first = match &piece[..] {
        [] => return false,
        [only] => {
            let Some([first, second]) = deep.then(|| only.halve()).flatten() else { return false };
            *piece = vec![second];
            vec![first]
        }
        _ => piece.drain(..piece.len() / 2).collect(),
    };
    pieces.push_front(first);
    true
}

pub(super) struct Lane<T> {
    transport: T,
    /// Failed attempts in a row, and the time of the first.
    failures: u32,
    stalled: Option<Instant>,
    fruitless: u32,
    strikes: u32,
    /// Until then, a failure is looked into at once, since the last was the data's fault.
    wary: Option<Instant>,
}

impl<T: Transport> Lane<T> {
    pub(super) fn new(transport: T) -> Self {
        Self { transport, failures: 0, stalled: None, fruitless: 0, strikes: 0, wary: None }
    }

    /// Ends when `pieces` is empty, or another sender is to go on with it.
    pub(super) async fn run(
        &mut self,
        pieces: &mut VecDeque<Piece>,
        is_replay: bool,
        common: &Common,
    ) {
        self.fruitless = 0;
        while let Some(piece) = pieces.front_mut().filter(|_| !common.retired.is_cancelled()) {
            if let Some(age) = common.settings.max_age {
                let oldest = Timestamp::now() - age;
                let expired: Vec<_> = piece.extract_if(.., |block| block.time < oldest).collect();
                common.lose("too_old", points(&expired), "they waited for over `max_queue_age`");
            }
            if piece.is_empty() {
                pieces.pop_front();
            } else if plain_size(piece) <= common.max_request_bytes() || !halve(pieces, true) {
                self.attempt(pieces, is_replay, common).await;
            }
        }
    }

    async fn send(&mut self, piece: &[Block], common: &Common) -> Outcome {
        let (compression, parts) = (common.packing.compression, piece.iter().map(|own| &*own.part));
        let body = self.transport.frame(|out| compression.join(parts, out));
        self.transport.send(body.into()).await
    }

    async fn attempt(&mut self, pieces: &mut VecDeque<Piece>, is_replay: bool, common: &Common) {
        let (plain, points) = (plain_size(&pieces[0]), points(&pieces[0]));
        let most = if is_replay { MAX_FRUITLESS_REPLAY } else { MAX_FRUITLESS };
        match self.send(&pieces[0], common).await {
            Outcome::Accepted { rejected, message } => {
                self.fruitless = 0;
                common.deliver(points.saturating_sub(rejected));
                common.lose("rejected", rejected.min(points), &message);
            }
            Outcome::Retry { after, cause } => {
                return self.back_off(pieces, after, &cause, common).await;
            }
            Outcome::Failed(cause) if self.is_own_fault(&pieces[0], common).await => {
                let patience = common.settings.give_up_after;
                self.fruitless += 1;
                // Looking for single samples is slow, so a queue that has fallen behind does not.
                let deep = Timestamp::now().since(pieces[0][0].time) < 2 * patience;
                if self.fruitless < most && halve(pieces, deep) {
                    return;
                }
                self.strikes += 1;
                if self.strikes < STRIKES {
                    return;
                }
                let cause = format!("the backend takes other data, but fails on them: {cause}");
                common.lose("undeliverable", points, &cause);
            }
            Outcome::Failed(cause) => return self.back_off(pieces, None, &cause, common).await,
            Outcome::TooLarge(_) if halve(pieces, true) => return common.limit_requests(plain / 2),
            Outcome::TooLarge(cause) => {
                // It alone was the cause, so the others need not go in such small requests.
                common.limit_requests(usize::MAX);
                common.lose("too_large", points, &cause);
            }
            // Prometheus refuses a whole request for one bad sample. That must not cost the senders
            // whose blocks were joined with it their acknowledged points.
            Outcome::Rejected(cause) => {
                self.fruitless += 1;
                if self.fruitless < most && halve(pieces, is_replay) {
                    return;
                }
                common.lose("rejected", points, &cause);
            }
        }
        pieces.pop_front();
        (self.failures, self.strikes, self.stalled) = (0, 0, None);
    }

    fn is_searching(&self) -> bool {
        self.wary.is_some_and(|until| Instant::now() < until)
    }

    fn has_stalled(&self, common: &Common) -> bool {
        self.stalled.is_some_and(|since| since.elapsed() >= common.settings.give_up_after)
    }

    /// Whether the backend, having failed on `piece` for long enough, takes a probe.
    async fn is_own_fault(&mut self, piece: &[Block], common: &Common) -> bool {
        let is_due = self.is_searching() || self.has_stalled(common);
        let Some(first) =
            piece.first().filter(|own| is_due && own.packing.format == Format::RemoteWrite)
        else {
            return false;
        };
        let Ok(probe) = probe::block(first, common.encoder()) else { return false };
        let is_taken = matches!(self.send(&[probe], common).await, Outcome::Accepted { .. });
        if is_taken {
            self.wary = Some(Instant::now() + common.settings.give_up_after);
        }
        is_taken
    }

    async fn back_off(
        &mut self,
        pieces: &mut VecDeque<Piece>,
        requested: Option<Duration>,
        cause: &str,
        common: &Common,
    ) {
        common.complain(cause);
        // This is an outage, and what was learnt before it no longer holds.
        (self.strikes, self.wary) = (0, None);
        self.stalled.get_or_insert_with(Instant::now);
        if self.has_stalled(common) && plain_size(&pieces[0]) > MODEST_BYTES {
            halve(pieces, true);
        }
        let backoff = (FIRST_BACKOFF * (1 << self.failures.min(16))).min(MAX_BACKOFF);
        self.failures = self.failures.saturating_add(1);
        // Jitter, so that a fleet of agents doesn't return all at once.
        let jitter = backoff.mul_f64(fastrand::f64() / 2.0);
        let least = match requested {
            Some(wait) => wait.min(MAX_REQUESTED_WAIT) + jitter.min(wait / 10),
            None => Duration::ZERO,
        };
        let least = least.max(FIRST_BACKOFF / 2);
        let wait = async {
            tokio::time::sleep(least).await;
            // Shutting down has a deadline, so it doesn't wait out a long backoff.
            let rest = tokio::time::sleep((backoff - jitter).saturating_sub(least));
            common.stop.run_until_cancelled(rest).await;
        };
        common.retired.run_until_cancelled(wait).await;
        if common.queue.is_overtaken() {
            let points = pieces.drain(..).map(|piece| points(&piece)).sum();
            common.lose("queue_full", points, QUEUE_FULL);
        }
    }
}
