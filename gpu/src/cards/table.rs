//! A table with one entry for each physical card.
//!
//! - Series with the same UUID are one card, whatever their other labels.
//! - A series with no usable UUID is about the card at its location: cluster, machine and index.
//! - A UUID that one kind of exporter reports at two locations at once is shared by several cards.
//!   While that lasts, the cards with that UUID are told apart by location.
//!
//! A UUID also changes location when a card is moved, or when an exporter that gives its pod's name
//! as the machine's is restarted. That differs from sharing only in whether the old location goes
//! on reporting, so for a minute a new location's match is provisional.

use std::sync::Arc;

use ahash::HashMap;
use gpupipe_model::Timestamp;
use gpupipe_model::state::Slab;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::entry::{Entry, Relation, Sighting};
use super::key::{CardKey, Location};
use super::shared::{self, Reunion};

/// The most locations that are remembered for one card. Past this limit, the location that has been
/// silent longest is forgotten.
const MAX_SIGHTINGS: usize = 8;

/// A handle to a card, which a component keeps for each series so that a sample needs no look-up by
/// name. It stops working when the card is removed or [invalidated](CardTable::invalidate).
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct CardRef {
    position: u32,
    generation: u32,
    /// Which of the card's recorded locations the series reports, as an index into
    /// `Entry::sightings`.
    sighting: u8,
}

/// The card that the table found for a series' labels, and whether that answer is final.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Match {
    /// The handle to the matching card.
    pub card: CardRef,
    /// The series may yet turn out to be about another card with the same UUID. The handle must
    /// then not be kept: look the series up again with its next sample.
    pub is_provisional: bool,
}

/// The estimated memory for recording one location of a card. The location is stored twice: with
/// the card, and in an index.
fn sighting_bytes(location: &Location) -> usize {
    let label_bytes = location.cluster.len() + location.machine.len() + location.index.len();
    size_of::<Sighting>() + size_of::<(Location, usize)>() + 2 * label_bytes
}

/// A component's state for each card. Components do not share a table, because they sit at
/// different points of a pipeline and follow different clocks.
///
/// A saved table keeps its order, and its handles go on working. The table reads only the times of
/// samples and expires nothing itself, so an outage does not change it.
#[derive(Deserialize, Serialize)]
pub struct CardTable<T> {
    entries: Slab<Entry<T>>,
    by_id: HashMap<Arc<str>, usize>,
    /// The card that was last seen at each location.
    by_location: HashMap<Location, usize>,
    /// The newest generation number given to a card. A handle works only while its generation
    /// equals its card's.
    generation: u32,
}

impl<T> Default for CardTable<T> {
    fn default() -> Self {
        Self {
            entries: Slab::new(),
            by_id: HashMap::default(),
            by_location: HashMap::default(),
            generation: 0,
        }
    }
}

impl<T> CardTable<T> {
    /// Finds the card of a series that has a value at `time`, which is 0 for a stale marker. A new
    /// card's state comes from `new`, which is given the card's id, and returns `None` if there is
    /// no room for it.
    #[cold]
    pub fn find_or_insert(
        &mut self,
        key: &CardKey<'_>,
        time: Timestamp,
        new: impl FnOnce(&str) -> Option<T>,
    ) -> Option<Match> {
        let mut is_provisional = false;
        let found = match (key.uuid, &key.location) {
            (Some(uuid), Some(location)) => {
                self.find_by_both(key, uuid, location, time, &mut is_provisional)
            }
            (Some(uuid), None) => self.find_by_id(uuid.into()),
            (None, Some(location)) => match self.find_by_location(location) {
                Some(position) => Ok(position),
                None => self.find_by_id(location.id()),
            },
            (None, None) => return None,
        };
        let position = match found {
            Ok(position) => position,
            Err(id) => {
                let value = new(&id)?;
                // The new card may have replaced another at the same location. The old card's
                // handles are invalidated, so that series with no UUID are looked up again and find
                // the new card.
                let location = key.location.as_ref();
                if let Some(&previous) = location.and_then(|at| self.by_location.get(at)) {
                    self.renew_generation(previous);
                }
                self.insert_entry(&id, key.uuid.is_some(), value)
            }
        };
        let sighting = self.record_sighting(position, key, time, is_provisional);
        let generation = self.entries[position].generation;
        let card = CardRef { position: position as u32, generation, sighting };
        Some(Match { card, is_provisional })
    }

    /// The position of the card with this id. If there is no such card, the error returns the id.
    fn find_by_id(&self, id: String) -> Result<usize, String> {
        self.by_id.get(id.as_str()).copied().ok_or(id)
    }

    /// The position of the card at `location`, whether or not its machine was named with a domain.
    fn find_by_location(&self, location: &Location) -> Option<usize> {
        if let Some(&position) = self.by_location.get(location) {
            return Some(position);
        }
        let position = *self.by_location.get(&location.without_domain()?)?;
        let mut sightings = self.entries[position].sightings.iter();
        // The machine was found by its name without the domain, so check the full name too:
        // `a.rack1` and `a.rack2` are different machines.
        sightings.all(|sighting| sighting.location.is_on_machine_of(location)).then_some(position)
    }

    /// The position of the card with this UUID and location, or else the id for a new card.
    fn find_by_both(
        &mut self,
        key: &CardKey<'_>,
        uuid: &str,
        location: &Location,
        time: Timestamp,
        is_provisional: &mut bool,
    ) -> Result<usize, String> {
        let located_id = match self.find_by_id(format!("{uuid}@{}", location.id())) {
            Ok(position) => return Ok(position),
            Err(id) => id,
        };
        let Some(&position) = self.by_id.get(uuid) else {
            return self.adopt(uuid, location).ok_or_else(|| uuid.into());
        };
        let entry = &self.entries[position];
        if entry.is_uuid_shared {
            let is_here = entry.sightings.iter().any(|sighting| sighting.location == *location);
            return if is_here { Ok(position) } else { Err(located_id) };
        }
        match entry.relation(key, location, time) {
            Relation::SameCard => {}
            Relation::Undecided => *is_provisional = true,
            // The card has moved, so its old location is forgotten. If that location reports again
            // after all, its series are looked up anew, and the UUID is then found to be shared.
            Relation::Moved(old) => self.retain_sightings(position, |nth| nth != old),
            Relation::OtherCard(conflicting) => {
                tracing::warn!(
                    uuid,
                    machine = &*location.machine,
                    gpu = &*location.index,
                    "a UUID is reported at two places at once, so each is counted as its own card"
                );
                self.entries[position].is_uuid_shared = true;
                self.retain_sightings(position, |nth| nth == conflicting);
                return Err(located_id);
            }
        }
        Ok(position)
    }

    /// Gives `uuid` to the card at `location`, if that has been known only by its location.
    fn adopt(&mut self, uuid: &str, location: &Location) -> Option<usize> {
        let known = self.find_by_location(location);
        let position = known.or_else(|| self.by_id.get(location.id().as_str()).copied())?;
        if self.entries[position].has_uuid {
            return None;
        }
        self.rename(position, uuid);
        Some(position)
    }

    /// Forgets some of a card's locations, and makes its series be looked up again.
    fn retain_sightings(&mut self, position: usize, keep: impl Fn(usize) -> bool) {
        let old = std::mem::take(&mut self.entries[position].sightings);
        let mut kept = SmallVec::<[Sighting; 1]>::new();
        let mut forgotten = Vec::new();
        for (nth, sighting) in old.into_iter().enumerate() {
            if keep(nth) { kept.push(sighting) } else { forgotten.push(sighting.location) }
        }
        for location in forgotten {
            let is_still_there = kept.iter().any(|sighting| sighting.location == location);
            if !is_still_there && self.by_location.get(&location) == Some(&position) {
                self.by_location.remove(&location);
            }
        }
        self.entries[position].sightings = kept;
        self.renew_generation(position);
    }

    /// Records that the card was reported at the key's location. Returns the index of that record
    /// in the card's list of locations, or an index past the end if the key has no location.
    fn record_sighting(
        &mut self,
        position: usize,
        key: &CardKey<'_>,
        time: Timestamp,
        is_provisional: bool,
    ) -> u8 {
        let Some(location) = &key.location else { return u8::MAX };
        if !is_provisional {
            self.claim_location(position, location, time);
        }
        let sightings = &self.entries[position].sightings;
        let known = sightings.iter().position(|sighting| {
            sighting.location == *location && sighting.reporter.kind == key.reporter.kind
        });
        if known.is_none() && sightings.len() == MAX_SIGHTINGS {
            let oldest = (0..MAX_SIGHTINGS).min_by_key(|&nth| sightings[nth].last);
            self.retain_sightings(position, |nth| Some(nth) != oldest);
        }
        let sightings = &mut self.entries[position].sightings;
        let nth = known.unwrap_or_else(|| {
            sightings.push(Sighting {
                location: location.clone(),
                reporter: key.reporter,
                first: time,
                last: time,
                is_provisional,
            });
            sightings.len() - 1
        });
        let sighting = &mut sightings[nth];
        if sighting.first == Timestamp(0) {
            sighting.first = time;
        }
        sighting.reporter = key.reporter;
        sighting.last = sighting.last.max(time);
        sighting.is_provisional = is_provisional;
        nth as u8
    }

    /// Makes the card at `position` the card that series with no UUID at `location` are about.
    fn claim_location(&mut self, position: usize, location: &Location, time: Timestamp) {
        if let Some(&other) = self.by_location.get(location)
            && other != position
        {
            if !self.entries[other].has_uuid {
                // The entry that was at this location has no UUID, so it was this same card. Its
                // handles are invalidated, so that its series are looked up again and find this
                // card.
                self.renew_generation(other);
            } else if time == Timestamp(0) {
                // A time of 0 means a stale marker. It may be from a card that has been replaced,
                // so the location stays with the card that is there now.
                return;
            }
        }
        self.by_location.insert(location.clone(), position);
        if let Some(short) = location.without_domain() {
            self.by_location.entry(short).or_insert(position);
        }
    }

    fn insert_entry(&mut self, id: &str, has_uuid: bool, value: T) -> usize {
        let id: Arc<str> = id.into();
        let position = self.entries.insert(Entry {
            id: id.clone(),
            has_uuid,
            is_uuid_shared: false,
            generation: 0,
            sightings: SmallVec::new(),
            value,
        });
        self.by_id.insert(id, position);
        self.renew_generation(position);
        position
    }

    /// Invalidates every existing handle to the card at `position`.
    fn renew_generation(&mut self, position: usize) {
        self.generation = self.generation.wrapping_add(1);
        self.entries[position].generation = self.generation;
    }

    /// Adds a card from a checkpoint, under the id that [`iter`](Self::iter) gave. If the id is
    /// taken, nothing changes.
    pub fn restore(&mut self, id: &str, has_uuid: bool, value: T) {
        if !self.by_id.contains_key(id) {
            self.insert_entry(id, has_uuid, value);
        }
    }

    /// Whether a handle to a card still works.
    #[inline]
    pub fn is_current(&self, card: CardRef) -> bool {
        let entry = self.entries.get(card.position as usize);
        entry.is_some_and(|entry| entry.generation == card.generation)
    }

    /// A card's state. `None` if the handle no longer works.
    #[inline]
    pub fn get_mut(&mut self, card: CardRef) -> Option<&mut T> {
        let entry = self.entries.get_mut(card.position as usize)?;
        if entry.generation != card.generation {
            return None;
        }
        Some(&mut entry.value)
    }

    /// Returns a card's state, and records that one of its series has a value at `time`. The table
    /// needs these times to tell a shared UUID from a UUID that has moved. Pass 0 for a stale
    /// marker.
    #[inline]
    pub fn sampled(&mut self, card: CardRef, time: Timestamp) -> Option<&mut T> {
        let entry = self.entries.get_mut(card.position as usize)?;
        if entry.generation != card.generation {
            return None;
        }
        if let Some(sighting) = entry.sightings.get_mut(usize::from(card.sighting)) {
            sighting.last = sighting.last.max(time);
        }
        Some(&mut entry.value)
    }

    /// The state of the card with this id.
    pub fn get_by_id(&self, id: &str) -> Option<&T> {
        Some(&self.entries[*self.by_id.get(id)?].value)
    }

    /// Whether a card with this key is in the table. Unlike
    /// [`find_or_insert`](Self::find_or_insert), this records nothing.
    pub fn contains(&self, key: &CardKey<'_>) -> bool {
        key.uuid.is_some_and(|uuid| self.by_id.contains_key(uuid))
            || key.location.as_ref().is_some_and(|location| self.by_location.contains_key(location))
    }

    /// Whether the table already holds this key's card and location, so that a look-up of the key
    /// stores no further labels.
    pub fn has_seen(&self, key: &CardKey<'_>) -> bool {
        let Some(location) = &key.location else { return self.contains(key) };
        let position = match key.uuid {
            Some(uuid) => {
                let located_id = format!("{uuid}@{}", location.id());
                self.by_id.get(located_id.as_str()).or_else(|| self.by_id.get(uuid))
            }
            None => self.by_location.get(location),
        };
        position.is_some_and(|&position| {
            self.entries[position].sightings.iter().any(|sighting| {
                sighting.location == *location && sighting.reporter.kind == key.reporter.kind
            })
        })
    }

    /// An estimate of the most that a look-up of `key` can add to [`heap_bytes`](Self::heap_bytes).
    pub fn max_bytes_for(key: &CardKey<'_>) -> usize {
        let uuid_bytes = key.uuid.map_or(0, str::len);
        match &key.location {
            Some(location) => {
                Self::entry_bytes(uuid_bytes + location.id().len()) + sighting_bytes(location)
            }
            None => Self::entry_bytes(uuid_bytes),
        }
    }

    /// An estimate of the table's memory, with its copies of labels. It leaves out whatever the
    /// cards' states have on the heap.
    pub fn heap_bytes(&self) -> usize {
        let mut bytes = 0;
        for (_, entry) in self.entries.iter() {
            bytes += Self::entry_bytes(entry.id.len());
            for sighting in &entry.sightings {
                bytes += sighting_bytes(&sighting.location);
            }
        }
        bytes
    }

    /// The memory of one card's entry and id. Fixed sizes count double, for spare capacity.
    fn entry_bytes(id_bytes: usize) -> usize {
        2 * (size_of::<Entry<T>>() + size_of::<(Arc<str>, usize)>()) + id_bytes
    }

    /// Invalidates the handles to each card for which `is_changed` returns true, so that the card's
    /// series are looked up again. Use this after moving anything in a card's state whose position
    /// is cached for a series.
    pub fn invalidate(&mut self, mut is_changed: impl FnMut(&mut T) -> bool) {
        for (_, entry) in self.entries.iter_mut() {
            if is_changed(&mut entry.value) {
                self.generation = self.generation.wrapping_add(1);
                entry.generation = self.generation;
            }
        }
    }

    /// Removes one card.
    pub fn remove(&mut self, card: CardRef) {
        let position = card.position as usize;
        if self.is_current(card)
            && let Some(entry) = self.entries.remove(position)
        {
            self.by_id.remove(&entry.id);
            self.by_location.retain(|_, &mut known| known != position);
        }
    }

    /// Removes the cards for which `keep` returns false. Also joins the entries of a UUID that has
    /// turned out not to be shared.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) {
        let before = self.entries.len();
        self.entries.retain(|_, entry| keep(&mut entry.value));
        if self.entries.len() < before {
            self.by_id.retain(|_, position| self.entries.contains(*position));
            self.by_location.retain(|_, position| self.entries.contains(*position));
        }
        for reunion in shared::find_reunions(&self.entries) {
            self.reunite(reunion);
        }
    }

    /// Merges entries that have turned out to be one card, so that all series with their UUID find
    /// the one entry that is kept. The other entries get ids that no series can match, and so
    /// expire.
    fn reunite(&mut self, Reunion { uuid, survivor, others }: Reunion) {
        self.by_location.retain(|_, position| !others.contains(position));
        for position in others {
            self.renew_generation(position);
            let id = format!("{uuid}#{}", self.generation);
            self.entries[position].sightings.clear();
            self.rename(position, &id);
        }
        self.rename(survivor, &uuid);
    }

    /// Gives the card at `position` a new id, made from a UUID that is its alone.
    fn rename(&mut self, position: usize, id: &str) {
        let entry = &mut self.entries[position];
        if self.by_id.get(&entry.id) == Some(&position) {
            self.by_id.remove(&entry.id);
        }
        entry.id = id.into();
        entry.has_uuid = true;
        entry.is_uuid_shared = false;
        self.by_id.insert(entry.id.clone(), position);
    }

    /// Each card's id, whether that is made from a real UUID, and the card's state. Ids are unique.
    pub fn iter(&self) -> impl Iterator<Item = (&str, bool, &T)> {
        self.entries.iter().map(|(_, entry)| (&*entry.id, entry.has_uuid, &entry.value))
    }

    /// Each card's state.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().map(|(_, entry)| &entry.value)
    }

    /// Each card's state, to be changed.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().map(|(_, entry)| &mut entry.value)
    }

    /// The number of cards.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there is no card.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}
