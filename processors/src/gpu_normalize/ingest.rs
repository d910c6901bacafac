//! Decides what happens to each sample of a line: it is converted, waits its turn, or is a repeat.

use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};

use super::card_line::Sample;
use super::clock::Now;
use super::closing::Closing;
use super::line;
use super::output::Outcome;
use super::route::{LineRoute, Route};
use super::state::Normalizer;

/// How long before a corrected timestamp the card's last scrape is placed.
const REWIND_MARGIN: Duration = Duration::from_millis(10);

impl Normalizer {
    /// Takes a sample that has just arrived. [`settle`](Self::settle) must follow.
    #[inline]
    pub(super) fn accept(
        &mut self,
        route: LineRoute,
        sample: Sample,
        out: &mut Batch,
        store: &mut Store,
        now: Now,
    ) -> Outcome {
        let position = route.card as usize;
        let card = &mut self.state.cards[position];
        if !card.is_touched {
            card.is_touched = true;
            self.touched.push(position);
            let last_time = card.lines[usize::from(route.line)].last_time;
            let late = card.late_scrapes.get(&sample.time);
            self.state.has_seen_split_scrapes |= sample.time == card.scrape.time
                && sample.time > last_time
                || card.backlog.is_continued_by(sample)
                || late.is_some_and(|late| {
                    !late.has_derived && !late.samples.contains_key(&sample.series)
                });
        }
        if sample.time < card.scrape.time {
            return self.accept_older(route, sample, out, store, now);
        }
        if sample.time > card.scrape.time {
            if !card.believes(sample.time, now) {
                return Outcome::TooFarAhead;
            }
            let card = &self.state.cards[position];
            let is_new_in_backlog = card.scrape.time == Timestamp(0) && now.is_old(sample.time);
            let must_wait = !now.is_whole && (is_new_in_backlog || self.holds_back(card, now));
            if must_wait || !card.backlog.is_empty() {
                let card = &mut self.state.cards[position];
                card.open_since.get_or_insert(now.served);
                card.backlog.add(sample, now.served);
                self.waiting_samples += 1;
                return Outcome::Deferred;
            }
        }
        self.convert(route, sample, now.served, out, store, now)
    }

    /// Takes a sample that is older than its card's newest scrape.
    #[cold]
    fn accept_older(
        &mut self,
        route: LineRoute,
        sample: Sample,
        out: &mut Batch,
        store: &mut Store,
        now: Now,
    ) -> Outcome {
        let position = route.card as usize;
        let time = sample.time;
        let card = &mut self.state.cards[position];
        let line = &card.lines[usize::from(route.line)];
        if card.shows_correction(line, time, now) {
            self.advance(position, Closing::All, out, store, now);
            let card = &mut self.state.cards[position];
            card.rewind(time - REWIND_MARGIN);
            if let Some(page) = card.page.and_then(|key| self.state.pages.get_mut(&key)) {
                page.rewind(time - REWIND_MARGIN, &mut self.state.cards);
            }
            self.accept_again(sample, out, store, now);
            return Outcome::Deferred;
        }
        if !card.late_scrapes.contains_key(&time)
            && !card.history.is_missing(time, card.scrape.time)
        {
            return self.convert(route, sample, now.served, out, store, now);
        }

        let late = card.late_scrapes.entry(time).or_default();
        if late.is_finished || late.samples.contains_key(&sample.series) {
            return Outcome::Repeated;
        }
        late.arrived = now.served;
        let outputs = line.outputs().map(|output| &card.outputs[output]);
        // A straggler from a shard that lags is still in order for its outputs.
        if late.was_newest
            && line.last_time < time
            && outputs.clone().all(|output| {
                output.newest_time() == time
                    || output.newest_time() < time && !late.emitted.contains(&output.series)
            })
        {
            late.emitted.extend(outputs.map(|output| output.series));
            return self.convert(route, sample, now.served, out, store, now);
        }
        late.samples.insert(sample.series, sample);
        late.has_new_samples = true;
        self.waiting_samples += 1;
        card.updated = now.served;
        let line = &mut card.lines[usize::from(route.line)];
        line.last_time = line.last_time.max(time);
        Outcome::Deferred
    }

    /// Takes a sample that has been counted already, and whose line may have moved to another card.
    pub(super) fn accept_again(
        &mut self,
        sample: Sample,
        out: &mut Batch,
        store: &mut Store,
        now: Now,
    ) {
        if let Route::Line(route) = self.route(sample.point(), store, now) {
            self.accept(route, sample, out, store, now);
        } else {
            out.push(sample.point());
        }
    }

    /// Gives a sample to its card, unless it is a repeat. A sample of a newer scrape closes the
    /// current one. `arrived` is the service time at which the sample arrived.
    #[inline]
    pub(super) fn convert(
        &mut self,
        route: LineRoute,
        sample: Sample,
        arrived: Timestamp,
        out: &mut Batch,
        store: &mut Store,
        now: Now,
    ) -> Outcome {
        let position = route.card as usize;
        let time = sample.time;
        let card = &self.state.cards[position];
        let line = card.lines[usize::from(route.line)];
        let is_new_line = line.last_time == Timestamp(0);
        if time <= if is_new_line { card.forgotten_until } else { line.last_time } {
            return Outcome::Repeated;
        }
        if time > card.scrape.time {
            self.close_scrape(position, out, store, now);
            self.state.cards[position].begin_scrape(time, self.state.has_seen_split_scrapes, now);
        }
        let card = &mut self.state.cards[position];
        self.state.has_seen_late_lines |= card.scrape.timed_out || time < card.scrape.time;
        card.updated = card.updated.max(arrived);
        card.open_since.get_or_insert(card.updated);
        let stored = &mut card.lines[usize::from(route.line)];
        stored.last_time = time;
        stored.has_ended = sample.value.is_none();
        if line.has_new_details && sample.value.is_some() && time == card.scrape.time {
            stored.has_new_details = false;
            card.derived.add_details(&line::details(store.view(line.series), card.vendor));
        }
        card.add_sample(&line, sample, out)
    }
}
