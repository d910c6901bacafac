//! Finds cards that were told apart because their UUID seemed shared, and that are one card after all.
//!
//! Two exporters of one kind that name a machine differently make its UUIDs look shared for as long
//! as both run. Once one has stopped, the other must not stay apart from the card's other sources.

use ahash::HashMap;
use gpupipe_model::time::MAX_SCRAPE_GAP;
use slab::Slab;

use super::entry::{Entry, Sighting};

/// The most entries that can be one card. A UUID with more entries is surely shared.
const MAX_ENTRIES: usize = 8;

/// The entries of one UUID, which no longer contradict each other.
pub(super) struct Reunion {
    pub uuid: String,
    /// The position of the entry that goes on as the card.
    pub survivor: usize,
    pub others: Vec<usize>,
}

/// Lists each UUID with several live entries, of which no two are in conflict any more.
pub(super) fn find_reunions<T>(entries: &Slab<Entry<T>>) -> Vec<Reunion> {
    let mut by_uuid = HashMap::<&str, Vec<usize>>::default();
    for (position, entry) in entries {
        match entry.id.split_once('@') {
            Some((uuid, _)) if entry.has_uuid => by_uuid.entry(uuid).or_default().push(position),
            None if entry.is_uuid_shared => by_uuid.entry(&entry.id).or_default().push(position),
            _ => {}
        }
    }
    let mut reunions = Vec::new();
    for (uuid, positions) in by_uuid {
        if positions.len() > MAX_ENTRIES {
            continue;
        }
        let mut live: Vec<(usize, &Sighting)> = Vec::new();
        for &position in &positions {
            live.extend(entries[position].sightings.iter().map(|sighting| (position, sighting)));
        }
        let Some(newest) = live.iter().map(|(_, sighting)| sighting.last).max() else { continue };
        live.retain(|(_, sighting)| newest.since(sighting.last) <= MAX_SCRAPE_GAP);
        let Some(&(survivor, _)) = live.first() else { continue };
        let is_split = live.iter().any(|&(position, _)| position != survivor);
        // Entries that one kind of reporter shows at the same time are different cards.
        let has_conflict = live.iter().any(|(position, sighting)| {
            live.iter().any(|(other_position, other)| {
                position != other_position && sighting.reporter.kind == other.reporter.kind
            })
        });
        if is_split && !has_conflict {
            let others = positions.into_iter().filter(|&position| position != survivor).collect();
            reunions.push(Reunion { uuid: uuid.into(), survivor, others });
        }
    }
    reunions
}
