//! All that `gpu_dialect` saves, and its expiry.

use gpupipe_gpu::cards::{CardRef, CardTable};
use gpupipe_model::state::OrderedMap;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::{EXPIRY, SWEEP_INTERVAL, ServiceClock};
use gpupipe_model::{Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::card::{Card, find_card, time_of_value};
use super::plan::Plans;

/// The card of a `gpu_info` or `gpu_allocation_ratio` series.
#[derive(Deserialize, Serialize)]
struct Placement {
    card: CardRef,
    /// The service time of the series' last sample.
    updated: Timestamp,
}

/// The cards, and what is known about each input series.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct State {
    pub cards: CardTable<Card>,
    pub plans: Plans,
    placements: OrderedMap<SeriesId, Placement>,
    pub clock: ServiceClock,
    /// The service time at which expired plans and cards were last removed.
    last_sweep: Timestamp,
}

impl State {
    /// The card of a point of `gpu_info` or `gpu_allocation_ratio`, which then counts as updated.
    pub(super) fn card_of(
        &mut self,
        point: Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Option<&mut Card> {
        let updated = self.clock.at(now);
        let card = match self.placements.get_mut(&point.series) {
            Some(known) if self.cards.is_current(known.card) => {
                known.updated = updated;
                known.card
            }
            _ => {
                let found = find_card(&mut self.cards, point, store)?;
                if !found.is_provisional && store.has_room() {
                    self.placements.insert(point.series, Placement { card: found.card, updated });
                }
                found.card
            }
        };
        let card = self.cards.sampled(card, time_of_value(point))?;
        card.updated = updated;
        Some(card)
    }

    /// Removes what has expired, if a sweep is due.
    pub(super) fn sweep(&mut self, now: Timestamp) {
        let served = self.clock.at(now);
        if served.since(self.last_sweep) < SWEEP_INTERVAL {
            return;
        }
        self.last_sweep = served;
        self.placements.retain(|_, placement| served.since(placement.updated) < EXPIRY);
        self.cards.retain(|card| served.since(card.updated) < EXPIRY);
        self.plans.retain(|_, plan| {
            if let Some(card) = plan.card.and_then(|card| self.cards.get_mut(card)) {
                card.slowest = Some(card.slowest.map_or(plan.newest, |time| time.min(plan.newest)));
            }
            served.since(plan.updated) < EXPIRY
        });
        for card in self.cards.values_mut() {
            // A series that is behind in a backlog still needs the holders of its time.
            card.holders.prune(card.slowest.take().unwrap_or(card.newest));
            for events in &mut card.events {
                events.counts.retain_sources(card.newest, |series| self.plans.contains(series));
            }
        }
    }

    /// Calls `keep` with each series in use, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.plans.holds(keep);
        for &series in self.placements.keys() {
            keep(series);
        }
        for card in self.cards.values() {
            if let Some(series) = card.details_from {
                keep(series);
            }
            for events in &card.events {
                events.holds(keep);
            }
            card.holders.holds(keep);
        }
    }
}
