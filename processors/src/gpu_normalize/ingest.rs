//! Gives the points of exporters' lines to their cards, and closes each scrape that is complete.

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Point, Timestamp};

use super::card::Positions;
use super::mapping::Secondary;
use super::output::{Candidate, Outcome};
use super::route::{LineRoute, Route};
use super::state::Normalizer;

impl Normalizer {
    /// Puts a point in the backlog if its card has had no scrape yet, and was first seen in old
    /// data. Returns whether the backlog took the point.
    pub(super) fn defer_to_backlog(
        &mut self,
        route: LineRoute,
        point: Point<'_>,
        now: Timestamp,
    ) -> bool {
        let card = &self.cards[route.card as usize];
        card.scrape.time == Timestamp(0) && self.backlog.try_add(card.up_series, point, now)
    }

    /// Converts the points of the backlog that have waited long enough, and more of them for as
    /// long as the backlog is larger than `max_bytes`.
    pub(super) fn replay_backlog(
        &mut self,
        max_bytes: usize,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        while let Some(points) = self.backlog.pop_due(now, max_bytes) {
            self.has_seen_late_lines |= self.backlog.has_seen_late_lines;
            for point in points {
                if let Route::Line(route) = self.route(point, store, now) {
                    self.ingest(route, point, out, store, now);
                } else {
                    out.push(point);
                }
            }
            self.close_complete_scrapes(false, out, store, now);
        }
    }

    /// Converts one point of a line and gives it to the line's card. Returns `None` if the point's
    /// value is a driver's placeholder, or is impossible.
    pub(super) fn ingest(
        &mut self,
        route: LineRoute,
        point: Point<'_>,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) -> Option<Outcome> {
        let position = route.card as usize;
        let time = point.time;
        if time > self.cards[position].scrape.time {
            if self.cards[position].open_since.is_some() {
                self.close_scrape(position, out, store, now);
            }
            self.cards[position].scrape.begin_next(time);
        }
        let card = &mut self.cards[position];
        self.has_seen_late_lines |= card.scrape.timed_out || time < card.scrape.time;
        if !card.is_touched {
            card.is_touched = true;
            self.touched.push(position);
        }
        card.open_since.get_or_insert(now);
        card.updated = now;

        let raw = point.number();
        let field = card.outputs[usize::from(route.positions.output)].field;
        let value = raw.and_then(|raw| route.unit.convert(raw, field, card.vendor));
        if let Some(source) = route.xid_source {
            // The code 0 means "no XID". That gives no output point, but the XID counters need it.
            let reading = value.filter(|value| value.is_finite()).or(raw.filter(|&raw| raw == 0.0));
            card.xids.observe(source, time, reading);
        }
        card.record_line(route.positions, time, route.last_time, raw.is_some());
        self.routes.insert(point.series, Route::Line(LineRoute { last_time: time, ..route }));

        let candidate = Candidate {
            line: point.series,
            time,
            start: point.start,
            value,
            preference: route.preference,
            has_holder: route.positions.holder.is_some(),
        };
        if let Some((output, kind)) = route.secondary {
            let value = value.and_then(|value| kind.convert(value));
            let candidate = Candidate { value, preference: 0, ..candidate };
            match kind {
                Secondary::Temperature => {
                    card.add_candidate(Positions { output, ..route.positions }, candidate, out);
                }
                Secondary::DieActivity => card.add_to_mean(output, candidate, out),
            }
        }
        let outcome = card.add_candidate(route.positions, candidate, out);
        let is_blank = raw.is_some() && value.is_none();
        if is_blank { None } else { Some(outcome) }
    }

    /// Closes the scrapes that the current batch has completed, and queues the other cards of the
    /// batch to wait for more lines. `is_whole` says that the batch holds only entire pages.
    pub(super) fn close_complete_scrapes(
        &mut self,
        is_whole: bool,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        let mut touched = std::mem::take(&mut self.touched);
        for position in touched.drain(..) {
            let card = &mut self.cards[position];
            card.is_touched = false;
            if is_whole || card.scrape.is_complete() {
                self.close_scrape(position, out, store, now);
            } else if card.open_since == Some(now) {
                self.waiting.push_back((position, now));
            }
        }
        self.touched = touched;
    }

    /// Emits a card's pending points and derived series, then checks its page for lost cards.
    pub(super) fn close_scrape(
        &mut self,
        position: usize,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        let card = &mut self.cards[position];
        card.close_scrape(self.has_seen_late_lines, out);
        let Some(page_key) = card.page else { return };
        let page = self.pages.get_mut(&page_key);
        let is_native = page.as_ref().is_some_and(|page| page.is_native);
        card.emit_derived(is_native, out, store);
        if let Some(page) = page {
            page.detect_lost_cards(position, &mut self.cards, now, out, store);
        }
    }
}
