//! Finds cards that were told apart because their UUID seemed shared, and that are one card after all.
//!
//! Two exporters of one kind that name a machine differently make its UUIDs look shared for as long
//! as both run. Once one has stopped, the other must not stay apart from the card's other sources.

use gpupipe_model::state::{OrderedMap, Slab};
use gpupipe_model::time::MAX_SCRAPE_GAP;

use super::entry::{Entry, Sighting};

/// The most table entries with one UUID that can be merged back into one card. With more entries
/// than this, the UUID is taken to be really shared by several cards.
const MAX_ENTRIES: usize = 8;

/// Table entries that have the same UUID and have turned out to be one card, and so are to be
/// merged.
pub(super) struct Reunion {
    pub uuid: String,
    /// The position in the table of the entry that is kept after the merge.
    pub survivor: usize,
    pub others: Vec<usize>,
}

/// Finds the table entries to merge: those that have the same UUID, where several are still
/// reported but no two by the same kind of exporter.
pub(super) fn find_reunions<T>(entries: &Slab<Entry<T>>) -> Vec<Reunion> {
    let mut by_uuid = OrderedMap::<&str, Vec<usize>>::default();
    for (position, entry) in entries.iter() {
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
        // If one kind of exporter still reports two entries with this UUID, they are different
        // cards and must not be merged.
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
