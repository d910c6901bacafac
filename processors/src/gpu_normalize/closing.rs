//! Decides when a card's scrapes have waited long enough for their lines, and closes them in order.

use std::cmp::Reverse;
use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Timestamp};

use super::card::Card;
use super::clock::Now;
use super::late::{LATE_RETENTION, MAX_LATE_SCRAPES};
use super::late_scrape::LateScrape;
use super::output::Output;
use super::route::Route;
use super::scrape::{LONG_WAIT, SHORT_WAIT};
use super::state::Normalizer;
use crate::sources::reorder_wait;

/// The longest wait for a shard's next attempt. It must end before later processors stop waiting.
const MAX_RETRY_WAIT: Duration = Duration::from_secs(65);

/// Which scrapes are closed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Closing {
    /// Those that are complete, or have waited long enough.
    Due,
    /// Also those that show no sign of missing lines, if no sender has ever split a scrape.
    Suspend,
    All,
}

impl Normalizer {
    /// Closes what the lines of the current call have completed, and ends superseded cards.
    pub(super) fn settle(&mut self, out: &mut Batch, store: &mut Store, now: Now) {
        while !self.touched.is_empty() || !self.superseded.is_empty() {
            let mut next = 0;
            while let Some(&position) = self.touched.get(next) {
                next += 1;
                let Some(card) = self.state.cards.get_mut(position) else { continue };
                card.is_touched = false;
                self.advance(position, Closing::Due, out, store, now);
            }
            self.touched.clear();
            self.end_superseded_cards(out, store, now);
        }
    }

    /// Closes the scrapes whose wait has run out.
    pub(super) fn check_due_cards(&mut self, out: &mut Batch, store: &mut Store, now: Now) {
        while let Some(&Reverse((check_at, position))) = self.checks.peek()
            && check_at <= now.served
        {
            self.checks.pop();
            if let Some(card) = self.state.cards.get_mut(position)
                && card.check_at == Some(check_at)
            {
                card.check_at = None;
                self.advance(position, Closing::Due, out, store, now);
            }
        }
        self.settle(out, store, now);
    }

    pub(super) fn close_all(
        &mut self,
        closing: Closing,
        out: &mut Batch,
        store: &mut Store,
        now: Now,
    ) {
        // The second round is for the samples that the first has moved to other cards.
        for _ in 0..2 {
            for position in self.positions() {
                self.advance(position, closing, out, store, now);
            }
            self.settle(out, store, now);
        }
    }

    /// Whether a card's open scrape holds back the later ones. That is so if it lacks lines. In a
    /// backlog that is split it is so after any change, since a shard may have only new lines.
    #[inline]
    pub(super) fn holds_back(&self, card: &Card, now: Now) -> bool {
        let may_lag = self.state.has_seen_split_scrapes && now.is_old(card.scrape.time);
        card.open_since.is_some()
            && !card.scrape.is_complete()
            && (card.scrape.lacks_lines() || may_lag || self.retry_wait(card, now).is_some())
    }

    /// How long a card's open scrape waits for another of its sender's shards to try again. `None` unless
    /// the scrape came later than a shard usually does, and lacks a reading that the previous one had.
    fn retry_wait(&self, card: &Card, now: Now) -> Option<Duration> {
        let waited = now.served.since(card.open_since?);
        let delay = now.wall.since(card.scrape.time).saturating_sub(waited);
        let is_missing = |output: &Output| {
            output.last_value_time == card.scrape.previous_time
                && output.field.is_some_and(|field| !field.row().health)
        };
        let is_awaited = self.state.has_seen_split_scrapes
            && delay > LONG_WAIT
            && card.scrape.has_previous()
            && !card.scrape.is_complete()
            && card.outputs.iter().any(is_missing);
        is_awaited.then(|| reorder_wait(delay).min(MAX_RETRY_WAIT))
    }

    /// How long a scrape waits for more lines. `is_behind` says that it is old, or that later scrapes
    /// have lines already.
    fn wait(&self, is_behind: bool) -> Duration {
        let may_lag = is_behind && self.state.has_seen_split_scrapes;
        if self.state.has_seen_late_lines || may_lag { LONG_WAIT } else { SHORT_WAIT }
    }

    /// Closes a card's scrapes in order, each time going on to the next in its backlog.
    pub(super) fn advance(
        &mut self,
        position: usize,
        closing: Closing,
        out: &mut Batch,
        store: &mut Store,
        now: Now,
    ) {
        loop {
            if let Some(deadline) = self.deadline(position, closing, store, now) {
                if now.served < deadline {
                    self.check_at(position, deadline);
                    break;
                }
                self.state.cards[position].scrape.timed_out = true;
            }
            let card = &mut self.state.cards[position];
            card.scrape.is_whole |= now.is_whole;
            self.close_scrape(position, out, store, now);
            let Some(scrape) = self.state.cards[position].backlog.pop_oldest() else { break };
            self.waiting_samples -= scrape.samples.len();
            for sample in scrape.samples {
                match self.route(sample.point(), store, now) {
                    Route::Line(route) if route.card as usize == position => {
                        self.convert(route, sample, scrape.arrived, out, store, now);
                    }
                    _ => self.accept_again(sample, out, store, now),
                }
            }
        }
        if !self.state.cards[position].late_scrapes.is_empty() {
            self.advance_late_scrapes(position, closing, out, store, now);
        }
    }

    /// The service time until which a card's open scrape waits. `None` if it need not wait.
    fn deadline(
        &self,
        position: usize,
        closing: Closing,
        store: &Store,
        now: Now,
    ) -> Option<Timestamp> {
        let card = &self.state.cards[position];
        let open_since = card.open_since?;
        let is_behind = !card.backlog.is_empty();
        if now.is_whole || closing == Closing::All || is_behind && !self.has_room_to_wait(store) {
            return None;
        }
        let has_more_than_one = is_behind || card.scrape.has_previous();
        if closing == Closing::Suspend
            && !self.state.has_seen_split_scrapes
            && has_more_than_one
            && !card.scrape.lacks_lines()
        {
            return None;
        }
        // A card that is first seen in a backlog has no earlier scrape to show which lines it has.
        if card.scrape.time == Timestamp(0) {
            return Some(open_since + LONG_WAIT);
        }
        if let Some(wait) = self.retry_wait(card, now) {
            return Some((open_since + wait).max(card.updated + LONG_WAIT));
        }
        if is_behind {
            self.holds_back(card, now).then(|| card.updated + self.wait(true))
        } else {
            (!card.scrape.is_complete())
                .then(|| open_since + self.wait(now.is_old(card.scrape.time)))
        }
    }

    /// Has a card checked at the service time `deadline`, unless it is checked sooner.
    fn check_at(&mut self, position: usize, deadline: Timestamp) {
        let card = &mut self.state.cards[position];
        if card.check_at.is_none_or(|check_at| deadline < check_at) {
            card.check_at = Some(deadline);
            self.checks.push(Reverse((deadline, position)));
        }
    }

    /// Emits a card's pending points and derived series, then checks its page for lost cards. Does
    /// nothing if the card has no open scrape.
    pub(super) fn close_scrape(
        &mut self,
        position: usize,
        out: &mut Batch,
        store: &mut Store,
        now: Now,
    ) {
        let card = &mut self.state.cards[position];
        if card.open_since.take().is_none() || card.scrape.time == Timestamp(0) {
            return;
        }
        card.close_scrape(self.state.has_seen_late_lines, out);
        let Some(page_key) = card.page else { return };
        let page = self.state.pages.get_mut(&page_key);
        let is_native = page.as_ref().is_some_and(|page| page.is_native);
        card.emit_derived(is_native, out, store);
        card.record_end_of_gap();
        if let Some(page) = page {
            page.detect_lost_cards(position, &mut self.state.cards, now.served, out, store);
        }
    }

    /// Converts those of a card's late scrapes that are ready, and forgets those that have expired.
    fn advance_late_scrapes(
        &mut self,
        position: usize,
        closing: Closing,
        out: &mut Batch,
        store: &mut Store,
        now: Now,
    ) {
        let mut scrapes = std::mem::take(&mut self.state.cards[position].late_scrapes);
        let mut excess = scrapes.len().saturating_sub(MAX_LATE_SCRAPES);
        scrapes.retain(|&time, late| {
            let expires_at = late.arrived + LATE_RETENTION;
            let is_dropped = excess > 0 || closing == Closing::All || now.served >= expires_at;
            excess = excess.saturating_sub(1);
            let is_last_chance = is_dropped || !self.has_room_to_wait(store);
            if late.has_new_samples || is_last_chance && !late.samples.is_empty() {
                let closing = if is_last_chance { Closing::All } else { closing };
                self.convert_late_scrape(position, (time, late), closing, out, store, now);
            }
            if !is_dropped {
                self.check_at(position, expires_at);
            }
            !is_dropped
        });
        self.state.cards[position].late_scrapes = scrapes;
    }

    /// Emits what is known of a late scrape, unless it must wait for more lines.
    fn convert_late_scrape(
        &mut self,
        position: usize,
        (time, late): (Timestamp, &mut LateScrape),
        closing: Closing,
        out: &mut Batch,
        store: &mut Store,
        now: Now,
    ) {
        let mut lines = Vec::with_capacity(late.samples.len());
        // A line that is planned anew can move the others, so all are planned before any is read.
        for sample in late.samples.values() {
            self.route(sample.point(), store, now);
        }
        for &sample in late.samples.values() {
            if let Some(Route::Line(route)) = self.routes.get(sample.series)
                && let Some(&line) = self.state.cards[position].lines.get(usize::from(route.line))
                && line.series == sample.series
            {
                lines.push((line, sample));
            }
        }

        let card = &self.state.cards[position];
        let is_finished =
            now.is_whole || closing == Closing::All || card.matches_newest_scrape(&lines);
        let may_be_split = self.state.has_seen_split_scrapes;
        let is_short = lines.len() < card.scrape.expected_lines();
        let is_due_at_suspend = closing == Closing::Suspend && !may_be_split && !is_short;
        let deadline = late.arrived + self.wait(true);
        if !is_finished && !is_due_at_suspend && now.served < deadline {
            return self.check_at(position, deadline);
        }

        late.has_new_samples = false;
        let copy = card.emit_late_readings(time, late, &lines, out, store);
        let page = card.page.and_then(|key| self.state.pages.get(&key));
        if let Some(page) = page
            && !late.has_derived
            && (is_finished || !may_be_split || !is_short)
        {
            late.has_derived = true;
            self.state.cards[position].emit_late_derived(copy, page.is_native, out, store);
        }
        if is_finished {
            self.waiting_samples -= late.samples.len();
            *late = LateScrape {
                arrived: late.arrived,
                has_derived: true,
                is_finished,
                ..LateScrape::default()
            };
        }
    }

    /// Removes the cards whose GPUs go on under other labels, and marks their series stale. Their
    /// allocations and backlogs go to the new cards.
    pub(super) fn end_superseded_cards(&mut self, out: &mut Batch, store: &mut Store, now: Now) {
        while let Some((up_series, time)) = self.superseded.pop() {
            let Some(&position) = self.by_up_series.get(&up_series) else { continue };
            self.advance_late_scrapes(position, Closing::All, out, store, now);
            let Some(mut card) = self.remove_card(up_series) else { continue };
            let time = time.max(card.scrape.time + MILLISECOND);
            for output in &mut card.outputs {
                output.end(time, out);
            }
            let variants = self.state.variants.get(&card.variants_key);
            let others = variants.into_iter().flat_map(|variants| variants.cards.iter().copied());
            if let Some(next) = others.rev().find(|&other| self.state.cards[other].page.is_some()) {
                card.derived.hand_allocations_to(&mut self.state.cards[next].derived, store);
            }
            card.derived.emit(time, &[], out);
            while let Some(scrape) = card.backlog.pop_oldest() {
                for sample in scrape.samples {
                    self.accept_again(sample, out, store, now);
                }
            }
        }
    }
}
