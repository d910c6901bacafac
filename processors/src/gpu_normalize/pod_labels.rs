//! Learns which unknown labels on a card's lines are pod labels, and so belong to a holder.
//!
//! dcgm-exporter can add a pod's Kubernetes labels to its lines, under any name. If those were taken
//! for a scraper's labels, each pod's lines would be a separate card, and a shared card would count
//! twice.
//!
//! A scraper's labels do not change with the holder, so a label that does change is the holder's.
//! That is learnt for each GPU alone, so no tenant's choice of labels affects another GPU's series.

use std::borrow::Cow;
use std::collections::BTreeSet;

use gpupipe_model::state::Slab;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Labels, Timestamp};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::card::Card;
use super::line::Line;
use super::xids::Xids;

/// The most learnt labels for one GPU. The lines of a pod with further labels stay a separate card.
const MAX_LABELS: usize = 256;

/// The cards that are the same GPU of the same scrape target, under different labels.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct CardVariants {
    /// The positions, in the processor's list of cards, of the cards that are this GPU.
    pub cards: SmallVec<[usize; 1]>,
    /// The labels that have been found to belong to the GPU's holders.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub learnt_labels: BTreeSet<String>,
    /// The XID counts of a card that has just ended, with which the GPU's next card goes on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inherited_xids: Option<Box<Xids>>,
}

impl CardVariants {
    /// The holder labels for this GPU: the `configured` labels and the learnt labels.
    pub(super) fn owner_labels<'a>(
        &self,
        configured: &'a BTreeSet<String>,
    ) -> Cow<'a, BTreeSet<String>> {
        if self.learnt_labels.is_empty() {
            Cow::Borrowed(configured)
        } else {
            Cow::Owned(configured | &self.learnt_labels)
        }
    }

    /// Keeps the XID counts of a card that ends, without the series that have the card's labels.
    pub(super) fn inherit_xids(&mut self, card: &Card) {
        if card.page.is_none() || card.scrape.time == Timestamp(0) && self.inherited_xids.is_some()
        {
            return;
        }
        let mut xids = Box::new(card.xids.clone());
        for counter in xids.counters.values_mut() {
            counter.series = None;
        }
        self.inherited_xids = Some(xids);
    }

    /// Learns holder labels by comparing a line with the GPU's known cards. Returns `None` if the
    /// line shows no new label. Otherwise returns the `gpu_up` series of the cards that have a
    /// holder's label, and so must end.
    pub(super) fn learn(
        &mut self,
        line: &Line,
        holder: Option<&Labels>,
        cards: &Slab<Card>,
        store: &Store,
    ) -> Option<Vec<SeriesId>> {
        let variants = self.cards.iter().map(|&position| &cards[position]);
        let with_page = variants.clone().filter(|card| card.page.is_some() && !card.is_outdated);
        let found = find_holder_labels(line, holder, with_page, store);
        if found.is_empty() {
            return None;
        }
        let labels = &mut self.learnt_labels;
        labels.extend(found.into_iter().take(MAX_LABELS.saturating_sub(labels.len())));
        let has_holder_label = |card: &&Card| {
            store.view(card.up_series).attrs.pairs().any(|(key, _)| labels.contains(key))
        };
        Some(variants.filter(has_holder_label).map(|card| card.up_series).collect())
    }
}

/// The names of the labels that change with the holder, between a line that has this `holder` and
/// the `known` cards of the same GPU.
fn find_holder_labels<'a>(
    line: &Line,
    holder: Option<&Labels>,
    known: impl Iterator<Item = &'a Card> + Clone,
    store: &Store,
) -> BTreeSet<String> {
    let context = |card: &Card| -> Labels {
        let all = store.view(card.up_series).attrs.pairs();
        Labels::from_pairs(all.filter(|(key, _)| line.device.get(key).is_none()))
    };
    let has_same_holder =
        |card: &Card| card.holders.iter().any(|known| Some(&known.owner.labels) == holder);
    let mut found = BTreeSet::new();
    // Nothing is learnt if a known card has the line's labels or the line's holder. Labels that
    // differ for the same holder come from a second scraper, or from a change of the scraper's
    // labels.
    if known.clone().any(|card| context(card) == line.context || has_same_holder(card)) {
        return found;
    }
    for card in known {
        let card_context = context(card);
        if holder.is_some() {
            add_differences(&line.context, &card_context, card.is_held(), &mut found);
        }
        if card.is_held() {
            add_differences(&card_context, &line.context, holder.is_some(), &mut found);
        }
    }
    found
}

/// Adds to `found` the labels of a `held` GPU that its holder must have put there, judging by the
/// `other` labels of the same GPU.
fn add_differences(
    held: &Labels,
    other: &Labels,
    is_other_held: bool,
    found: &mut BTreeSet<String>,
) {
    for (key, value) in held.pairs() {
        // A label that a free GPU's line has is the scraper's, even if a pod overrides its value.
        if other.get(key).is_none_or(|other_value| is_other_held && other_value != value) {
            found.insert(key.to_owned());
        }
    }
}
