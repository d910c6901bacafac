//! Merges the series that the rules make identical. One that is alone passes untouched.
//!
//! A merge gives a point for each round, which is over when every series has had a point, when one
//! has a second, or after [`WAIT`].

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::counter::CounterState;
use gpupipe_model::store::{SeriesId, SeriesMap, Store};
use gpupipe_model::time::{LOOKBACK, MAX_AHEAD, MILLISECOND};
use gpupipe_model::{Batch, Point, Timestamp};

use super::collisions::{Collisions, Route, Sort};
use crate::nature::{Blend, Method, Nature};
use crate::sample_time::sort_rows;

/// Longer than a sender takes to bring all of one scrape.
const WAIT: Duration = Duration::from_secs(5);

/// The only input of an output, and its last point. The value is NaN once it has ended.
#[derive(Clone, Copy)]
struct Sole {
    input: SeriesId,
    time: Timestamp,
    value: f64,
    /// The last batch that it was in.
    batch: u32,
}

struct Party {
    counter: CounterState,
    /// It has had a point in this round.
    is_fresh: bool,
}

struct Merge {
    /// What its points go out as.
    series: SeriesId,
    parties: HashMap<SeriesId, Party>,
    fresh: usize,
    /// For a counter's sum: its value, which goes up by the parties' rises.
    total: f64,
    /// The times of the last point that went out, and of the newest that came.
    sent: Timestamp,
    newest: Timestamp,
    /// When the round began by our clock, and whether a series has joined in it.
    round: Option<(Timestamp, bool)>,
    seen: Timestamp,
}

impl Merge {
    fn close(&mut self, method: Method, store: &Store, out: &mut Batch) {
        if self.round.take().is_none() {
            return;
        }
        let mut blend = Blend::default();
        self.parties.retain(|_, party| self.newest.since(party.counter.time()) < LOOKBACK);
        for party in self.parties.values_mut() {
            party.is_fresh = false;
            blend.add(method, party.counter.value);
        }
        // The first of them went out alone, if the others came in a later request.
        (self.fresh, self.sent) = (0, self.newest.max(self.sent + MILLISECOND));
        let adds_rises =
            method == Method::Sum && Nature::of(store.view(self.series).metric).rises();
        self.total = if adds_rises { self.total } else { blend.result(method).unwrap_or_default() };
        out.push(match blend.result(method) {
            _ if self.parties.is_empty() => Point::stale(self.series, self.sent),
            Some(_) => Point::sample(self.series, self.sent, self.total),
            None => Point::sample(self.series, self.sent, f64::NAN),
        });
    }

    fn take(
        &mut self,
        input: SeriesId,
        point: &Point<'_>,
        method: Method,
        store: &Store,
        out: &mut Batch,
        now: Timestamp,
    ) {
        let known = self.parties.get(&input).map(|party| (party.counter.time(), party.is_fresh));
        if known.map_or(point.is_stale(), |(time, _)| point.time <= time) {
            return;
        } else if known.is_some_and(|(_, is_fresh)| is_fresh) {
            self.close(method, store, out);
        }
        (self.newest, self.seen) = (self.newest.max(point.time), now);
        self.round.get_or_insert((now, false)).1 |= known.is_none();
        if point.is_stale() {
            return drop(self.parties.remove(&input));
        }
        let party = self
            .parties
            .entry(input)
            .or_insert(Party { counter: CounterState::default(), is_fresh: false });
        self.fresh += usize::from(!std::mem::replace(&mut party.is_fresh, true));
        match party.counter.increase(point, Timestamp(u64::MAX)) {
            // Once a point has gone out, a newcomer's whole value would show as a rise.
            Ok(_) if known.is_none() && self.sent.0 == 0 => self.total += party.counter.value,
            Ok(rise) => self.total += rise.number,
            Err(_) => party.counter.note(point.time, f64::NAN),
        }
    }
}

pub(super) struct Merges {
    pub method: Method,
    /// Both by output.
    soles: SeriesMap<Sole>,
    merges: HashMap<SeriesId, Merge>,
    /// Counts, and wraps.
    batches: u32,
}

impl Merges {
    pub(super) fn new(method: Method) -> Self {
        Self { method, soles: SeriesMap::default(), merges: HashMap::default(), batches: 0 }
    }

    /// Makes a merge for each output that has a second input.
    fn find(&mut self, batch: &Batch, routes: &[Route], store: &mut Store, now: Timestamp) {
        self.batches = self.batches.wrapping_add(1);
        for (point, route) in batch.iter().zip(routes).filter(|(_, own)| own.sort == Sort::Merged) {
            let (input, batch) = (route.input, self.batches);
            let first = Sole { input, batch, time: Timestamp(0), value: f64::NAN };
            let sole = match self.soles.get(route.output) {
                None if self.merges.contains_key(&route.output) => continue,
                sole => sole.unwrap_or(first),
            };
            // One that the store has forgotten may be the very series that has come.
            let is_live = sole.input != input
                && !sole.value.is_nan()
                && point.time.since(sole.time) < LOOKBACK
                && store.renew(sole.input);
            if sole.input == input {
                self.soles.insert(route.output, Sole { batch, ..sole });
            } else if !is_live && sole.batch != batch && point.time.millis() > sole.time.millis() {
                self.soles.insert(route.output, Sole { time: sole.time, ..first });
            } else if store.has_room() {
                let is_fresh = is_live && sole.time >= point.time;
                let party = Party { counter: CounterState::at(sole.time, sole.value), is_fresh };
                let merge = Merge {
                    series: point.series,
                    parties: is_live.then_some((sole.input, party)).into_iter().collect(),
                    fresh: is_fresh.into(),
                    total: if is_live { sole.value } else { 0.0 },
                    sent: sole.time,
                    newest: sole.time,
                    round: None,
                    seen: now,
                };
                self.merges.insert(route.output, merge);
                self.soles.remove(route.output);
            }
        }
    }

    pub(super) fn resolve(
        &mut self,
        batch: &Batch,
        routes: &[Route],
        collisions: &mut Collisions,
        store: &mut Store,
        now: Timestamp,
    ) {
        self.find(batch, routes, store, now);
        let mut rows = Vec::new();
        for (row, route) in routes.iter().enumerate().filter(|(_, own)| own.sort == Sort::Merged) {
            let point = batch.get(row);
            let is_ahead = point.time > now + MAX_AHEAD;
            let refusal = match self.soles.get(route.output) {
                Some(sole) if sole.input == route.input => {
                    if point.time >= sole.time && !is_ahead {
                        let value = point.number().unwrap_or(f64::NAN);
                        self.soles.insert(route.output, Sole { time: point.time, value, ..sole });
                    }
                    continue;
                }
                Some(_) => Some(&collisions.no_room),
                None => is_ahead.then_some(&collisions.refused),
            };
            match refusal {
                Some(count) => count.add(1),
                None => rows.push(row),
            }
            collisions.remove(row);
        }
        sort_rows(&mut rows, batch);
        let before = collisions.added.len();
        for &row in &rows {
            let (point, route) = (batch.get(row), routes[row]);
            let Some(merge) = self.merges.get_mut(&route.output) else { continue };
            if !merge.parties.contains_key(&route.input) && !point.is_stale() {
                if !store.has_room() {
                    collisions.no_room.add(1);
                    continue;
                } else if !merge.parties.is_empty() {
                    collisions.note(route, store);
                }
            }
            merge.take(route.input, &point, self.method, store, &mut collisions.added, now);
            collisions.merged.add(1);
        }
        for row in rows {
            let Some(merge) = self.merges.get_mut(&routes[row].output) else { continue };
            // Where one has joined, more may be on their way.
            let may_grow = merge.round.is_some_and(|(_, has_grown)| has_grown) && !batch.is_whole();
            if merge.fresh >= merge.parties.len() && !may_grow {
                merge.close(self.method, store, &mut collisions.added);
            }
        }
        collisions.produced.add((collisions.added.len() - before) as u64);
    }

    /// Closes the rounds that have waited long enough, or if `is_last`, all.
    pub(super) fn tick(&mut self, is_last: bool, out: &mut Batch, store: &Store, now: Timestamp) {
        self.merges.retain(|&output, merge| {
            if merge.round.is_some_and(|(since, _)| is_last || now.since(since) >= WAIT) {
                merge.close(self.method, store, out);
            }
            let stays = merge.round.is_some()
                || !merge.parties.is_empty() && now.since(merge.seen) < LOOKBACK;
            if !stays {
                let sole =
                    Sole { input: SeriesId::PENDING, batch: 0, time: merge.sent, value: f64::NAN };
                self.soles.insert(output, sole);
            }
            stays
        });
    }

    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for (&output, merge) in &self.merges {
            merge.parties.keys().copied().chain([output, merge.series]).for_each(&mut *keep);
        }
    }
}
