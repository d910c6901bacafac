//! Matches the sources' claims to cards, and computes each holder's share of each card.
//!
//! Nothing is guessed. A claim that matches no device, or several, is unresolved, and the free
//! devices that the claim could refer to get an unknown owner.

use std::collections::{BTreeMap, BTreeSet};

use gpupipe_gpu::holder::Sharing;

use super::claim::{Claim, Holder, MAX_CLAIMS, Statement, Unresolved};
use super::id::{CardId, DeviceId, PartId};
use crate::devices::{Instance, Layout, Part, PciAddress};

/// A whole card or one partition, by position in the list of cards and in the card's partitions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Device {
    card: usize,
    /// The partition's position among the card's partitions, or 0 if the card is not partitioned.
    part: usize,
}

/// One holder's share of a card or of a MIG instance.
#[derive(Debug, PartialEq)]
pub(super) struct Allocation {
    /// The card's position in the list of cards.
    pub card: usize,
    pub instance: Option<Instance>,
    pub holder: Holder,
    pub sharing: Sharing,
    /// The holder's share of the whole card's compute, from 0 to 1.
    pub share: f64,
}

/// A claim that could not be matched to a device.
pub(super) struct UnresolvedClaim {
    /// Which source made the claim, as a position in the list of sources given to `resolve`.
    pub source: usize,
    pub claim: Claim,
    pub reason: Unresolved,
}

pub(super) struct Resolution {
    pub allocations: Vec<Allocation>,
    pub unresolved: Vec<UnresolvedClaim>,
}

/// The reason why a device id did not match, and the devices that the id could refer to.
struct NoMatch {
    reason: Unresolved,
    candidates: Vec<Device>,
}

/// The devices of the cards at `positions`.
fn devices_of(cards: &[Layout], positions: impl IntoIterator<Item = usize>) -> Vec<Device> {
    let mut devices = Vec::new();
    for card in positions {
        let parts = cards[card].parts.len().max(1);
        devices.extend((0..parts).map(|part| Device { card, part }));
    }
    devices
}

fn all_devices(cards: &[Layout]) -> Vec<Device> {
    devices_of(cards, 0..cards.len())
}

/// Whether `address` names `card`. Another PCI function of the card's device also names the card,
/// unless that function is itself in `cards`.
fn is_at(address: PciAddress, card: &Layout, cards: &[Layout]) -> bool {
    if cards.iter().any(|card| card.address == Some(address)) {
        return card.address == Some(address);
    }
    card.address.is_some_and(|known| known.is_same_device(address))
}

/// The positions of the cards that an id names.
fn find_cards(id: &CardId, cards: &[Layout]) -> Result<Vec<usize>, NoMatch> {
    let matching = |fits: &dyn Fn(&Layout) -> bool| -> Vec<usize> {
        (0..cards.len()).filter(|&card| fits(&cards[card])).collect()
    };
    let no_match = |reason, positions: Vec<usize>| {
        Err(NoMatch { reason, candidates: devices_of(cards, positions) })
    };
    let found = matching(&|card| match id {
        CardId::Uuid(uuid) => {
            card.uuid.eq_ignore_ascii_case(uuid) || card.driver_uuid.eq_ignore_ascii_case(uuid)
        }
        CardId::Minor(minor) => card.minor == Some(*minor),
        CardId::Index(index) => card.index == Some(*index),
        CardId::Address(address) => is_at(*address, card, cards),
        CardId::Only | CardId::Every => !card.is_amd,
        CardId::Any => true,
    });
    match (id, found.len()) {
        (CardId::Minor(_), 0) => {
            no_match(Unresolved::NotFound, matching(&|card| !card.is_amd && card.minor.is_none()))
        }
        (CardId::Uuid(_), 0) => {
            let lacks_uuid = |card: &Layout| !card.is_amd && card.driver_uuid.is_empty();
            no_match(Unresolved::NotFound, matching(&lacks_uuid))
        }
        (_, 0) => no_match(Unresolved::NotFound, found),
        (CardId::Every | CardId::Any, _) | (_, 1) => Ok(found),
        _ => no_match(Unresolved::Ambiguous, found),
    }
}

/// Whether an id names this partition. `part` is `None` for a card that is not partitioned.
fn is_part(id: &PartId, part: Option<&Part>) -> bool {
    let instance = part.and_then(|part| part.instance.as_ref());
    match id {
        PartId::Whole => true,
        PartId::Named(name) => part.is_some_and(|part| part.names.contains(name)),
        PartId::NamedIfSplit(name) => part.is_none_or(|part| part.names.contains(name)),
        PartId::Instance(gpu_instance, compute) => {
            let known = part.and_then(|part| part.compute_instance);
            instance.is_some_and(|instance| instance.id == *gpu_instance)
                && (compute.is_none() || known.is_none() || *compute == known)
        }
        PartId::Profile(profile) => instance.is_some_and(|known| *known.profile == **profile),
    }
}

/// The devices that an id names.
fn find_devices(id: &DeviceId, cards: &[Layout]) -> Result<Vec<Device>, NoMatch> {
    let devices = devices_of(cards, find_cards(&id.card, cards)?);
    let matching = |fits: &dyn Fn(Option<&Part>) -> bool| -> Vec<Device> {
        let all = devices.iter().copied();
        all.filter(|device| fits(cards[device.card].parts.get(device.part))).collect()
    };
    let found = matching(&|part| is_part(&id.part, part));
    match (&id.part, found.len()) {
        (PartId::Named(_) | PartId::NamedIfSplit(_), 0) => {
            let candidates = matching(&|part| part.is_some_and(|part| part.names.is_empty()));
            Err(NoMatch { reason: Unresolved::NotFound, candidates })
        }
        (_, 0) => {
            // No partition matched, but the id could still refer to a card with no known MIG
            // instances, since this user may lack permission to see that card's instances.
            let candidates = matching(&|part| part.is_none_or(|part| part.instance.is_none()));
            Err(NoMatch { reason: Unresolved::NotFound, candidates })
        }
        (PartId::Named(_) | PartId::Profile(_), 2..) => {
            Err(NoMatch { reason: Unresolved::Ambiguous, candidates: found })
        }
        _ => Ok(found),
    }
}

/// The holders that all sources report for one device. No holders means that the owner is unknown.
#[derive(Default)]
struct Holders<'a> {
    by_source: BTreeMap<usize, BTreeSet<&'a Holder>>,
    /// How the device is shared, if it is.
    sharing: Option<Sharing>,
}

impl Holders<'_> {
    /// Combines each source's holders with every other source's, so that a job inside a pod is one
    /// holder with the labels of both. If two sources set the same label, the earlier source wins.
    fn combined(&self) -> Vec<Holder> {
        let mut combined = vec![Holder::new()];
        for holders in self.by_source.values() {
            let mut next = Vec::new();
            for earlier in &combined {
                for &holder in holders.iter().take(MAX_CLAIMS - next.len()) {
                    let mut labels = holder.clone();
                    labels.extend(earlier.clone());
                    next.push(labels);
                }
            }
            combined = next;
        }
        combined.sort();
        combined.dedup();
        combined
    }
}

/// Matches the claims of all sources to devices. `statements` has each source's latest report, or
/// `None` if the source does not know the owners. In that case, every device without a holder has
/// an unknown owner.
pub(super) fn resolve(statements: &[Option<&Statement>], cards: &[Layout]) -> Resolution {
    let mut held = BTreeMap::<Device, Holders<'_>>::new();
    let mut unresolved = Vec::new();
    let mut uncertain = Vec::new();
    for (source, statement) in statements.iter().enumerate() {
        let Some(statement) = statement else {
            uncertain.extend(all_devices(cards));
            continue;
        };
        for claim in &statement.claims {
            let found = match &claim.device {
                Ok(id) => find_devices(id, cards),
                Err(reason) => Err(NoMatch { reason: *reason, candidates: all_devices(cards) }),
            };
            match found {
                Ok(devices) => {
                    for device in devices {
                        let holders = held.entry(device).or_default();
                        let of_source = holders.by_source.entry(source).or_default();
                        of_source.insert(&claim.holder);
                        if claim.is_shared || of_source.len() > 1 {
                            holders.sharing = holders.sharing.max(Some(statement.shared_by));
                        }
                    }
                }
                Err(_) if !claim.is_gpu => {}
                Err(NoMatch { reason, candidates }) => {
                    let reason = claim.root_cause.unwrap_or(reason);
                    unresolved.push(UnresolvedClaim { source, claim: claim.clone(), reason });
                    uncertain.extend(candidates);
                }
            }
        }
    }
    for device in uncertain {
        held.entry(device).or_default();
    }
    Resolution { allocations: allocate(&held, cards), unresolved }
}

/// Divides each device equally among its holders. Several partitions can have the same device
/// labels, and a holder then gets one allocation for all those partitions.
fn allocate(held: &BTreeMap<Device, Holders<'_>>, cards: &[Layout]) -> Vec<Allocation> {
    let mut merged = BTreeMap::new();
    for (&Device { card, part }, holders) in held {
        let parts = &cards[card].parts;
        // The partitions' shares exceed 1 only on a model that has more MIG slices than gpupipe
        // knows of. The shares are then scaled down.
        let total = parts.iter().map(|part| part.share).sum::<f64>();
        let total = if total > 1.001 { total } else { 1.0 };
        let partition = parts.get(part).filter(|part| parts.len() > 1 || part.instance.is_some());
        let instance = partition.and_then(|part| part.instance.as_ref());
        let sharing = match holders.sharing {
            _ if holders.by_source.is_empty() => Sharing::Unknown,
            Some(sharing) => sharing,
            None if partition.is_some() => Sharing::Mig,
            None => Sharing::Exclusive,
        };
        let holders = holders.combined();
        let share = partition.map_or(1.0, |part| part.share / total) / holders.len() as f64;
        for holder in holders {
            let key = (card, instance.map(|instance| instance.id), holder.clone());
            let new =
                || Allocation { card, instance: instance.cloned(), holder, sharing, share: 0.0 };
            let allocation = merged.entry(key).or_insert_with(new);
            allocation.share = (allocation.share + share).min(1.0);
            allocation.sharing = allocation.sharing.max(sharing);
        }
    }
    merged.into_values().collect()
}
