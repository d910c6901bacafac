//! dcgm-exporter can add a pod's own labels to its lines, under any name. Taken for a scraper's,
//! they would make each pod's lines a card of their own, and a shared card would count twice.
//!
//! A scraper's labels do not change with the holder, so one that does is the holder's. That is
//! learnt for each card alone: no tenant's choice of labels reaches another card's series.

use std::collections::BTreeSet;

use gpupipe_model::Labels;
use gpupipe_model::store::{SeriesId, Store};
use smallvec::SmallVec;

use super::card::Card;
use super::line::Line;

/// Those of one card. Past it, a pod's lines stay a card of their own.
const MAX_LABELS: usize = 256;

/// The cards that are one GPU of one target, under different labels.
#[derive(Default)]
pub(super) struct Family {
    pub cards: SmallVec<[usize; 1]>,
    /// The config's owner labels and those learnt, once there are any.
    pub owner_labels: Option<BTreeSet<String>>,
}

/// The labels of a line with this `holder` that are some holder's, by comparison with the `known`
/// cards of its family.
fn differences<'a>(
    line: &Line,
    holder: Option<&Labels>,
    known: impl Iterator<Item = &'a Card> + Clone,
    store: &Store,
) -> BTreeSet<String> {
    let context = |card: &Card| -> Labels {
        let all = store.view(card.anchor).attrs.pairs();
        Labels::from_pairs(all.filter(|(key, _)| line.device.get(key).is_none()))
    };
    let has_holder = |card: &Card| card.holders.iter().any(|own| Some(&own.owner.labels) == holder);
    let mut found = BTreeSet::new();
    // With the same holder, it is a second scraper's line, or the scraper's labels have changed.
    if known.clone().any(|card| context(card) == line.context || has_holder(card)) {
        return found;
    }
    for card in known {
        let sides = [(&line.context, holder.is_some()), (&context(card), card.is_held())];
        for [(one, is_held), (other, is_other_held)] in [sides, [sides[1], sides[0]]] {
            // One that a free GPU's line has is the scraper's, though a pod may override it.
            let is_own = |&(key, value): &(&str, &str)| match other.get(key) {
                Some(theirs) => is_held && is_other_held && theirs != value,
                None => is_held,
            };
            found.extend(one.pairs().filter(is_own).map(|(key, _)| key.to_owned()));
        }
    }
    found
}

impl Family {
    /// `None` if it has learnt nothing from this line. Otherwise, the anchors of the cards that
    /// have such a label, and so must end.
    pub(super) fn learn(
        &mut self,
        line: &Line,
        holder: Option<&Labels>,
        configured: &BTreeSet<String>,
        cards: &slab::Slab<Card>,
        store: &Store,
    ) -> Option<Vec<SeriesId>> {
        let own = self.cards.iter().map(|&position| &cards[position]);
        let new = differences(line, holder, own.clone().filter(|card| card.page.is_some()), store);
        new.first()?;
        let labels = self.owner_labels.get_or_insert_with(|| configured.clone());
        labels.extend(new.into_iter().take(MAX_LABELS.saturating_sub(labels.len())));
        let is_split = |card: &&Card| {
            store.view(card.anchor).attrs.pairs().any(|(key, _)| labels.contains(key))
        };
        Some(own.filter(is_split).map(|card| card.anchor).collect())
    }
}
