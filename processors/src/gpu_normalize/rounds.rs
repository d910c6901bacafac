//! Gives lines to their cards, and closes each card's round when it is complete.

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Point, Timestamp};

use super::Normalizer;
use super::card::Target;
use super::figure::{Fate, Offer};
use super::plan::{LineRoute, Route};
use super::vocabulary::Secondary;

impl Normalizer {
    pub(super) fn is_early(&mut self, route: LineRoute, point: Point<'_>, now: Timestamp) -> bool {
        let card = &self.cards[route.card as usize];
        card.round.time == Timestamp(0) && self.backlog.keep(card.anchor, point, now)
    }

    /// Takes the lines of the [`Backlog`] that are due.
    pub(super) fn replay(
        &mut self,
        max_bytes: usize,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        while let Some(lines) = self.backlog.next(now, max_bytes) {
            self.is_patient |= self.backlog.has_lagged;
            for point in lines {
                match self.route(point, store, now) {
                    Route::Line(route) => _ = self.take(route, point, out, store, now),
                    _ => out.push(point),
                }
            }
            self.finish(false, out, store, now);
        }
    }

    /// `None` if the line has a blank.
    pub(super) fn take(
        &mut self,
        route: LineRoute,
        point: Point<'_>,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) -> Option<Fate> {
        let (position, LineRoute { target, unit, preference, .. }) = (route.card as usize, route);
        let (time, start) = (point.time, point.start);
        if time > self.cards[position].round.time {
            if self.cards[position].open_since.is_some() {
                self.close(position, out, store, now);
            }
            self.cards[position].begin(time);
        }
        let card = &mut self.cards[position];
        self.is_patient |= card.round.timed_out || time < card.round.time;
        if !std::mem::replace(&mut card.is_touched, true) {
            self.touched.push(position);
        }
        (card.open_since, card.updated) = (card.open_since.or(Some(now)), now);

        let (raw, field) = (point.number(), card.figures[usize::from(target.figure)].field);
        let value = raw.and_then(|raw| unit.read(raw, field, card.vendor));
        if let Some(witness) = route.xids {
            card.xids.observe(
                witness,
                time,
                value.filter(|own| own.is_finite()).or(raw.filter(|&raw| raw == 0.0)),
            );
        }
        card.attend(target, time, route.last, raw.is_some());
        self.routes.insert(point.series, Route::Line(LineRoute { last: time, ..route }));
        let offer = Offer {
            line: point.series,
            time,
            start,
            value,
            preference,
            is_owned: target.holder.is_some(),
        };
        if let Some((figure, kind)) = route.secondary {
            let value = value.and_then(|value| kind.read(value));
            let offer = Offer { value, preference: 0, ..offer };
            match kind {
                Secondary::Temperature => _ = card.offer(Target { figure, ..target }, offer, out),
                Secondary::DieActivity => card.offer_to_mean(figure, offer, out),
            }
        }
        let fate = card.offer(target, offer, out);
        (value.is_some() || raw.is_none()).then_some(fate)
    }

    /// Closes the rounds that this batch has completed. The others wait.
    pub(super) fn finish(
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
            if is_whole || card.is_complete() {
                self.close(position, out, store, now);
            } else if card.open_since == Some(now) {
                self.waiting.push_back((position, now));
            }
        }
        self.touched = touched;
    }

    pub(super) fn close(
        &mut self,
        position: usize,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        let page = self.cards[position].page.and_then(|page| self.pages.get_mut(&page));
        let is_native = page.as_ref().is_some_and(|page| page.is_native);
        self.cards[position].close(is_native, !self.is_patient, out, store);
        if let Some(page) = page {
            page.review(position, &mut self.cards, now, out, store);
        }
    }
}
