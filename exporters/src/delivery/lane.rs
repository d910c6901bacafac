//! One connection's part of a round: its requests, one at a time, until each has a fate.
//!
//! A request is repeated unchanged, or in halves. It never grows: Prometheus refuses a whole request
//! that mixes samples it already has with new ones.

use std::collections::VecDeque;
use std::time::Duration;

use gpupipe_model::Timestamp;
use tokio::time::Instant;

use super::block::Block;
use super::pace::Backoff;
use super::probe::{self, Evidence};
use super::sender::Common;
use super::{Outcome, QUEUE_FULL, Transport};

/// After this many parts of one request have been refused in a row, no block is halved any more.
/// That bounds the cost of a backend that refuses everything.
const MAX_FRUITLESS: u32 = 64;
/// The same for a round that is sent again after a restart, much of which the backend may have.
const MAX_FRUITLESS_REPLAY: u32 = 2048;
/// A larger request that has stalled is halved, in case its size is the cause.
const MODEST_BYTES: usize = 256 << 10;
/// Only a backend that says so is taken to need smaller requests than this.
const SMALL_BYTES: usize = 16 << 10;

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

/// A run of failures, which ends when a request has a fate.
#[derive(Default)]
struct Stall {
    failures: u32,
    since: Option<Instant>,
    evidence: Evidence,
    /// The request cannot be halved, and has been called too large.
    is_oversized: bool,
}

pub(super) struct Lane<T> {
    transport: T,
    stall: Stall,
    /// Parts of this round that have been refused since one was accepted.
    fruitless: u32,
    /// Until then, a failure is looked into at once, since the last was the data's fault.
    wary: Option<Instant>,
    /// Data has been dropped as faulty, with no sign of an outage since.
    has_dropped: bool,
}

impl<T: Transport> Lane<T> {
    pub(super) fn new(transport: T) -> Self {
        Self { transport, stall: Stall::default(), fruitless: 0, wary: None, has_dropped: false }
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
            if let Some(age) = common.form.settings.max_age {
                let oldest = Timestamp::now() - age;
                let expired: Vec<_> = piece.extract_if(.., |block| block.time < oldest).collect();
                let cause = "they waited for over `max_queue_age`";
                common.queue.lose("too_old", points(&expired), cause);
            }
            if piece.is_empty() {
                pieces.pop_front();
            } else if plain_size(piece) <= common.max_request_bytes() || !halve(pieces, true) {
                self.attempt(pieces, is_replay, common).await;
            }
        }
    }

    async fn send(&mut self, piece: &[Block], common: &Common) -> Outcome {
        let parts = piece.iter().map(|own| &*own.part);
        let body = self.transport.frame(|out| common.form.packing.compression.join(parts, out));
        self.transport.send(body.into()).await
    }

    async fn attempt(&mut self, pieces: &mut VecDeque<Piece>, is_replay: bool, common: &Common) {
        let (plain, points) = (plain_size(&pieces[0]), points(&pieces[0]));
        let (queue, size) = (&common.queue, &common.size);
        let most = if is_replay { MAX_FRUITLESS_REPLAY } else { MAX_FRUITLESS };
        let shrink = |pieces: &mut VecDeque<Piece>, least: usize| {
            halve(pieces, true).then(|| size.lock().note_too_large(plain.max(2 * least))).is_some()
        };
        match self.send(&pieces[0], common).await {
            Outcome::Accepted { rejected, message } => {
                self.fruitless = 0;
                match self.stall.is_oversized {
                    true => size.lock().forget(),
                    false => size.lock().note_accepted(),
                }
                common.deliver(points.saturating_sub(rejected));
                queue.lose("rejected", rejected.min(points), &message);
            }
            Outcome::Retry { after, cause } => {
                return self.back_off(pieces, after, &cause, common).await;
            }
            Outcome::TooLarge(_) if shrink(pieces, 0) => return,
            Outcome::Failed(_)
                if plain > SMALL_BYTES && common.is_trial(plain) && shrink(pieces, SMALL_BYTES) =>
            {
                return;
            }
            Outcome::Failed(cause) if !self.is_suspicious(common) => {
                return self.back_off(pieces, None, &cause, common).await;
            }
            ref outcome @ (Outcome::Failed(ref cause) | Outcome::TooLarge(ref cause)) => {
                let is_size = matches!(outcome, Outcome::TooLarge(_));
                self.stall.is_oversized |= is_size;
                if !self.examine(&pieces[0], common).await {
                    return self.back_off(pieces, None, cause, common).await;
                }
                let evidence = &mut self.stall.evidence;
                if evidence.is_any() && self.fruitless < most && shrink(pieces, SMALL_BYTES) {
                    (self.fruitless, *evidence) = (self.fruitless + 1, Evidence::default());
                    return;
                } else if !evidence.is_proof() {
                    // Time for a backend that is only busy. Faulty data seldom comes alone,
                    // though, and the rest must not wait on each sample of it.
                    let pause = if self.has_dropped { Duration::ZERO } else { probe::PAUSE };
                    return tokio::time::sleep(pause).await;
                }
                (self.fruitless, self.has_dropped) = (self.fruitless + 1, true);
                size.lock().forget();
                let cause = format!("the backend takes other data, but not these: {cause}");
                queue.lose(if is_size { "too_large" } else { "undeliverable" }, points, &cause);
            }
            // Prometheus refuses a whole request for one bad sample. That must not cost the senders
            // whose blocks were joined with it their acknowledged points, however many blocks before
            // them are repeats. That takes under two requests for each block.
            Outcome::Rejected(cause) => {
                self.fruitless += 1;
                if halve(pieces, is_replay && self.fruitless < most) {
                    return;
                }
                queue.lose("rejected", points, &cause);
            }
        }
        pieces.pop_front();
        self.stall = Stall::default();
    }

    fn has_stalled(&self, common: &Common) -> bool {
        self.stall.since.is_some_and(|since| since.elapsed() >= common.form.settings.give_up_after)
    }

    fn is_suspicious(&self, common: &Common) -> bool {
        self.has_stalled(common) || self.wary.is_some_and(|until| Instant::now() < until)
    }

    /// Follows a failure of `piece` with probes. False if one of those fails too.
    async fn examine(&mut self, piece: &[Block], common: &Common) -> bool {
        for _ in 0..self.stall.evidence.note_failure() {
            let Ok(probe) = probe::block(&piece[0], (common.form.encoder)()) else { return false };
            // A backend that finds fault with the probe has read it, so it works.
            match self.send(&[probe], common).await {
                Outcome::Accepted { .. } | Outcome::Rejected(_) => self.stall.evidence.note_probe(),
                _ => return false,
            }
            self.wary = Some(Instant::now() + common.form.settings.give_up_after);
        }
        true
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
        (self.stall.evidence, self.wary, self.has_dropped) = (Evidence::default(), None, false);
        self.stall.since.get_or_insert_with(Instant::now);
        let plain = plain_size(&pieces[0]);
        let is_suspect = self.has_stalled(common) || common.is_trial(plain);
        if is_suspect && plain > MODEST_BYTES && halve(pieces, true) {
            common.size.lock().note_too_large(plain);
        }
        let Backoff { least, rest } = Backoff::new(self.stall.failures, requested);
        self.stall.failures = self.stall.failures.saturating_add(1);
        let wait = async {
            tokio::time::sleep(least).await;
            // Shutting down has a deadline, so it doesn't wait out a long backoff.
            common.stop.run_until_cancelled(tokio::time::sleep(rest)).await;
        };
        common.retired.run_until_cancelled(wait).await;
        if common.queue.is_overtaken() {
            let points = pieces.drain(..).map(|piece| points(&piece)).sum();
            common.queue.lose("queue_full", points, QUEUE_FULL);
        }
    }
}
