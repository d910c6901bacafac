//! From what holders are said to have, to each one's share of each card. Nothing here is guessed:
//! a claim that fits no device, or several, is unresolved, and the free devices that it could be
//! about have an unknown owner.

use std::collections::{BTreeMap, BTreeSet};

use gpupipe_gpu::holder::Sharing;

use super::{CardId, Claim, DeviceId, Holder, PartId, Statement, Unresolved};
use crate::devices::{Instance, Layout, Part};

/// Positions of a card and of one of its parts. A card that is whole has the one part 0.
type Place = (usize, usize);

#[derive(Debug, PartialEq)]
pub(super) struct Allocation {
    pub card: usize,
    pub instance: Option<Instance>,
    pub holder: Holder,
    pub sharing: Sharing,
    pub share: f64,
}

#[derive(Default)]
pub(super) struct Outcome<'a> {
    pub allocations: Vec<Allocation>,
    /// With the position of the statement.
    pub unresolved: Vec<(usize, &'a Claim, Unresolved)>,
}

/// Why a claim is unresolved, and where its device could be.
struct Miss(Unresolved, Vec<Place>);

fn places(cards: &[Layout], card: usize) -> impl Iterator<Item = Place> + use<> {
    (0..cards[card].parts.len().max(1)).map(move |part| (card, part))
}

fn everywhere(cards: &[Layout]) -> Vec<Place> {
    (0..cards.len()).flat_map(|card| places(cards, card)).collect()
}

fn find_cards(id: &CardId, cards: &[Layout]) -> Result<Vec<usize>, Miss> {
    let which = |fits: &dyn Fn(&Layout) -> bool| -> Vec<usize> {
        (0..cards.len()).filter(|&card| fits(&cards[card])).collect()
    };
    let miss = |why, could_be: Vec<usize>| {
        Err(Miss(why, could_be.into_iter().flat_map(|card| places(cards, card)).collect()))
    };
    let found = which(&|card| match id {
        CardId::Uuid(uuid) => card.uuid.eq_ignore_ascii_case(uuid),
        CardId::Minor(minor) => card.minor == Some(*minor),
        CardId::Index(index) => card.index == Some(*index),
        CardId::Address(address) => card.address == Some(*address),
        CardId::Only | CardId::Every => !card.is_amd,
        CardId::Any => true,
    });
    match (id, found.len()) {
        (CardId::Minor(_), 0) => {
            miss(Unresolved::NotFound, which(&|card| !card.is_amd && card.minor.is_none()))
        }
        (_, 0) => miss(Unresolved::NotFound, found),
        (CardId::Every | CardId::Any, _) | (_, 1) => Ok(found),
        _ => miss(Unresolved::Ambiguous, found),
    }
}

fn find(id: &DeviceId, cards: &[Layout]) -> Result<Vec<Place>, Miss> {
    let among = find_cards(&id.card, cards)?;
    let which = |fits: &dyn Fn(Option<&Part>) -> bool| -> Vec<Place> {
        let all = among.iter().flat_map(|&card| places(cards, card));
        all.filter(|&(card, part)| fits(cards[card].parts.get(part))).collect()
    };
    let found = which(&|part| {
        let instance = part.and_then(|part| part.instance.as_ref());
        match &id.part {
            PartId::Whole => true,
            PartId::Named(name) => part.is_some_and(|part| part.names.contains(name)),
            PartId::NamedIfSplit(name) => part.is_none_or(|part| part.names.contains(name)),
            PartId::Instance(own, compute) => {
                let known = part.and_then(|part| part.compute_instance);
                instance.is_some_and(|instance| instance.id == *own)
                    && compute.zip(known).is_none_or(|(own, known)| own == known)
            }
            PartId::Profile(own) => instance.is_some_and(|instance| *instance.profile == **own),
        }
    });
    match (&id.part, found.len()) {
        (PartId::Named(_) | PartId::NamedIfSplit(_), 0) => {
            let unnamed = which(&|part| part.is_some_and(|part| part.names.is_empty()));
            Err(Miss(Unresolved::NotFound, unnamed))
        }
        // Instances that this user may not see look like none.
        (_, 0) => Err(Miss(
            Unresolved::NotFound,
            which(&|part| part.is_none_or(|part| part.instance.is_none())),
        )),
        (PartId::Profile(_), 2..) => Err(Miss(Unresolved::Ambiguous, found)),
        _ => Ok(found),
    }
}

/// What all statements say about one place. With no holders, it is in doubt.
#[derive(Default)]
struct Held<'a> {
    /// By statement.
    holders: BTreeMap<usize, BTreeSet<&'a Holder>>,
    sharing: Option<Sharing>,
}

impl Held<'_> {
    /// A job inside a pod is one holder with the labels of both. Where they clash, the earlier
    /// statement's stand.
    fn joined(&self) -> Vec<Holder> {
        let mut joined = vec![Holder::new()];
        for layer in self.holders.values() {
            let join = |own: &Holder| -> Vec<Holder> {
                let both =
                    |&other: &&Holder| other.clone().into_iter().chain(own.clone()).collect();
                layer.iter().map(both).collect()
            };
            joined = joined.iter().flat_map(join).take(super::MAX_CLAIMS).collect();
        }
        joined.sort();
        joined.dedup();
        joined
    }
}

/// A statement that is `None` is of a source that does not know.
pub(super) fn resolve<'a>(statements: &[Option<&'a Statement>], cards: &[Layout]) -> Outcome<'a> {
    let (mut outcome, mut held) = (Outcome::default(), BTreeMap::<Place, Held<'_>>::new());
    let mut doubts =
        if statements.iter().any(Option::is_none) { everywhere(cards) } else { vec![] };
    for (source, statement) in statements.iter().enumerate() {
        let Some(statement) = statement else { continue };
        for claim in &statement.claims {
            let found = match &claim.device {
                Ok(id) => find(id, cards),
                Err(why) => Err(Miss(*why, everywhere(cards))),
            };
            match found {
                Ok(found) => found.into_iter().for_each(|place| {
                    let held = held.entry(place).or_default();
                    let holders = held.holders.entry(source).or_default();
                    holders.insert(&claim.holder);
                    if claim.is_shared || holders.len() > 1 {
                        held.sharing = held.sharing.max(Some(statement.shared_by));
                    }
                }),
                Err(_) if !claim.is_gpu => {}
                Err(Miss(why, could_be)) => {
                    outcome.unresolved.push((source, claim, claim.lack.unwrap_or(why)));
                    doubts.extend(could_be);
                }
            }
        }
    }
    for place in doubts {
        held.entry(place).or_default();
    }

    // Several parts can have the same device labels, and a holder has one series for them all.
    let mut merged = BTreeMap::new();
    for (&(card, part), held) in &held {
        let parts = &cards[card].parts;
        // More than 1 only on a model with more slices than is known of it.
        let total = parts.iter().map(|part| part.share).sum::<f64>();
        let total = if total > 1.001 { total } else { 1.0 };
        let (instance, share, alone) = match parts.get(part) {
            Some(part) if parts.len() > 1 || part.instance.is_some() => {
                (part.instance.clone(), part.share / total, Sharing::Mig)
            }
            _ => (None, 1.0, Sharing::Exclusive),
        };
        let sharing =
            if held.holders.is_empty() { Sharing::Unknown } else { held.sharing.unwrap_or(alone) };
        let holders = held.joined();
        let share = share / holders.len() as f64;
        for holder in holders {
            let key = (card, instance.as_ref().map(|instance| instance.id), holder.clone());
            let new =
                || Allocation { card, instance: instance.clone(), holder, sharing, share: 0.0 };
            let own = merged.entry(key).or_insert_with(new);
            (own.share, own.sharing) = ((own.share + share).min(1.0), own.sharing.max(sharing));
        }
    }
    outcome.allocations = merged.into_values().collect();
    outcome
}
