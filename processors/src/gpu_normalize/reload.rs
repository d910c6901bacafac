//! Goes on with the state of an earlier processor, after a restart or a reload.

use std::cmp::Reverse;

use gpupipe_model::Timestamp;
use gpupipe_model::store::{SeriesId, Store};

use super::card_line::Conversion;
use super::mapping;
use super::state::Normalizer;

impl Normalizer {
    /// Works out again what a snapshot leaves out.
    pub(super) fn restore(&mut self, store: &Store) {
        for (_, card) in self.state.cards.iter_mut() {
            for output in &mut card.outputs {
                output.restore(card.vendor);
            }
            card.lines.retain_mut(|line| {
                let mapping = mapping::lookup(store.view(line.series));
                mapping.map(|mapping| line.conversion = Conversion::of(&mapping)).is_some()
            });
        }
        self.index_cards(store);
    }

    /// Takes over the state of `old`. The cards whose lines have a label that has become or ceased to
    /// be a holder's forget their lines, which are then planned again.
    pub(super) fn take_over(&mut self, old: &mut Self, store: &Store) {
        self.state = std::mem::take(&mut old.state);
        let changed = &self.owner_labels ^ &old.owner_labels;
        for (_, card) in self.state.cards.iter_mut() {
            let variants = self.state.variants.get(&card.variants_key);
            let is_learnt = |key| variants.is_some_and(|known| known.learnt_labels.contains(key));
            let is_affected = changed.iter().filter(|&key| !is_learnt(key)).any(|key| {
                card.lines.iter().any(|line| !store.view(line.series).label(key).is_empty())
            });
            if is_affected {
                card.is_outdated = true;
                card.lines.clear();
            }
        }
        self.index_cards(store);
    }

    /// Builds the tables through which the cards are found.
    fn index_cards(&mut self, store: &Store) {
        for position in self.positions() {
            let card = &self.state.cards[position];
            self.by_up_series.insert(card.up_series, position);
            self.waiting_samples += card.waiting_samples();
            self.checks.extend(card.check_at.map(|check_at| Reverse((check_at, position))));
            self.route_lines(position, store);
        }
    }

    /// Ends a GPU's outdated cards at `time`, now that one of its lines is known to belong to the
    /// card of `up_series`. That card goes on with their XID counts.
    pub(super) fn supersede_outdated(
        &mut self,
        variants_key: u64,
        up_series: SeriesId,
        time: Timestamp,
    ) {
        let Some(variants) = self.state.variants.get_mut(&variants_key) else { return };
        for position in variants.cards.clone() {
            let card = &mut self.state.cards[position];
            if std::mem::take(&mut card.is_outdated) && card.up_series != up_series {
                variants.inherit_xids(card);
                self.superseded.push((card.up_series, time));
            }
        }
    }
}
