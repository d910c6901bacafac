//! The table of series. Each slot holds the indexes of a series' metric, origin and attributes.

use std::num::NonZeroU32;

use hashbrown::HashTable;

use super::key::SeriesKey;
use super::pressure::growth;
use crate::series_id::{LIVE, PLAIN_PROMETHEUS, SeriesId};

/// The estimated memory of a series: its slot, its index entry, and an allowance for the plans that
/// components keep per series.
const BYTES_PER_SERIES: usize = 80;
/// The number of shards of the hash index. Growing one shard neither holds up the engine nor doubles
/// the whole index.
const SHARDS: usize = 64;
/// How many consecutive metrics of one label set share a cache line of the hash index.
const NEIGHBOURS: u32 = 8;

/// The bits of a slot's state that count how often the slot has been reused. That happens once in a
/// sweep at most, so the generation lasts for eight million sweeps.
const GENERATION: u32 = (1 << 23) - 1;
/// The bits of a slot's state that a [`SeriesId`] carries.
const TAG: u32 = GENERATION | PLAIN_PROMETHEUS | LIVE;
/// The bit of a slot's state that is set once the series has had a second point.
const REPEATED: u32 = 1 << 25;
/// The bit of a slot's state that is set while the series counts as exported.
const ACTIVE: u32 = 1 << 26;
/// The lowest of the state bits that count the periodic sweeps since the series' last point.
const IDLE_SHIFT: u32 = 27;
const IDLE: u32 = u32::MAX << IDLE_SHIFT;

/// How a series has been used, which decides when it is evicted.
pub(super) struct Usage {
    /// The number of periodic sweeps since the series' last point.
    pub idle: u8,
    /// Whether the series has had more than one point.
    pub repeated: bool,
}

struct Slot {
    /// The indexes of the series' metric, origin and attributes in their tables.
    parts: [u32; 3],
    state: u32,
}

impl Slot {
    /// The id of the series in the slot. `None` if the slot is free.
    #[inline]
    fn id(&self, index: usize) -> Option<SeriesId> {
        let tag = NonZeroU32::new(self.state & TAG).filter(|_| self.state & LIVE != 0)?;
        Some(SeriesId::new(index, tag))
    }

    fn usage(&self) -> Usage {
        Usage { idle: (self.state >> IDLE_SHIFT) as u8, repeated: self.state & REPEATED != 0 }
    }

    #[inline]
    fn renew(&mut self) {
        self.state = self.state & !IDLE | REPEATED;
    }
}

/// Every interned series, with a hash index from a series' parts to its slot.
pub(super) struct SeriesTable {
    slots: Vec<Slot>,
    /// The free slots, sorted so that the lowest is taken first. That keeps series that arrive
    /// together in neighbouring slots.
    free: Vec<u32>,
    by_parts: [HashTable<u32>; SHARDS],
    hasher: ahash::RandomState,
    last_found: u32,
    active: usize,
}

impl Default for SeriesTable {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            free: Vec::new(),
            by_parts: std::array::from_fn(|_| HashTable::new()),
            hasher: ahash::RandomState::default(),
            last_found: 0,
            active: 0,
        }
    }
}

#[inline]
fn parts_of(key: SeriesKey) -> [u32; 3] {
    [key.metric.index, key.origin.index, key.attrs.index]
}

/// Hashes a series' parts so that [`NEIGHBOURS`] consecutive metrics of one label set land in
/// adjacent buckets. A metric's position in its group is added to the hash twice: to the lowest
/// bits, by which the hash table picks a bucket, and to the highest seven, by which it tells
/// entries apart.
#[inline]
fn hash(hasher: &ahash::RandomState, [metric, origin, attrs]: [u32; 3]) -> u64 {
    let shared = hasher.hash_one((u64::from(metric / NEIGHBOURS) << 32 | u64::from(origin), attrs));
    shared.wrapping_add(u64::from(metric % NEIGHBOURS) * (1 << 57 | 1))
}

/// The shard of the hash index in which a hash belongs.
#[inline]
fn shard_of(hash: u64) -> usize {
    (hash >> 48) as usize % SHARDS
}

impl SeriesTable {
    /// The id of a known series, which is marked as in use.
    #[inline]
    pub(super) fn find(&mut self, key: SeriesKey) -> Option<SeriesId> {
        let parts = parts_of(key);
        // Senders repeat their series in the same order, so the slot after the last one found is
        // tried first. That usually saves the cache misses of a hash look-up.
        let next = self.last_found.wrapping_add(1);
        let index = match self.slots.get(next as usize) {
            Some(slot) if slot.parts == parts && slot.state & LIVE != 0 => next,
            _ => self.look_up(parts)?,
        };
        self.last_found = index;
        let slot = &mut self.slots[index as usize];
        slot.renew();
        slot.id(index as usize)
    }

    fn look_up(&self, parts: [u32; 3]) -> Option<u32> {
        let hash = hash(&self.hasher, parts);
        let same = |&index: &u32| self.slots[index as usize].parts == parts;
        self.by_parts[shard_of(hash)].find(hash, same).copied()
    }

    /// [Prefetches](super::prefetch) the index entries and slots of the keys that are not in slot order.
    pub(super) fn prefetch(&self, keys: impl Iterator<Item = SeriesKey>) {
        let mut next = self.slots.iter().skip(self.last_found as usize + 1);
        let unexpected =
            keys.map(parts_of).filter(|&parts| next.next().is_none_or(|slot| slot.parts != parts));
        let hashes: Vec<_> = unexpected.map(|parts| hash(&self.hasher, parts)).collect();
        let likely = |&hash: &u64| self.by_parts[shard_of(hash)].find(hash, |_| true).copied();
        let likely: Vec<_> = hashes.iter().filter_map(likely).collect();
        std::hint::black_box(likely.iter().fold(0, |all, &at| all ^ self.slots[at as usize].state));
    }

    /// Makes room in the hash index for `more` series, or for as many as fit in `max_bytes`.
    pub(super) fn reserve(&mut self, more: usize, max_bytes: usize) {
        let Self { slots, by_parts, hasher, .. } = self;
        let more = more.min(max_bytes / BYTES_PER_SERIES);
        for shard in by_parts {
            shard.reserve(more / SHARDS, |&at| hash(hasher, slots[at as usize].parts));
        }
    }

    pub(super) fn insert(&mut self, key: SeriesKey, is_plain_prometheus: bool) -> SeriesId {
        let Self { slots, free, by_parts, hasher, .. } = self;
        let parts = parts_of(key);
        let index = free.pop().unwrap_or_else(|| {
            slots.reserve_exact(growth(slots.len(), slots.capacity()));
            slots.push(Slot { parts, state: 0 });
            slots.len() as u32 - 1
        });
        let slot = &mut slots[index as usize];
        let state = slot.state | LIVE | if is_plain_prometheus { PLAIN_PROMETHEUS } else { 0 };
        *slot = Slot { parts, state };
        let new_hash = hash(hasher, parts);
        let rehash = |&at: &u32| hash(hasher, slots[at as usize].parts);
        by_parts[shard_of(new_hash)].insert_unique(new_hash, index, rehash);
        slots[index as usize].id(index as usize).unwrap_or(SeriesId::PENDING)
    }

    #[inline]
    pub(super) fn is_live(&self, id: SeriesId) -> bool {
        self.slots.get(id.index()).is_some_and(|slot| slot.state & TAG == id.tag.get())
    }

    #[inline]
    pub(super) fn renew(&mut self, id: SeriesId) -> bool {
        let live = self.is_live(id);
        if live {
            self.slots[id.index()].renew();
        }
        live
    }

    #[inline]
    pub(super) fn parts(&self, id: SeriesId) -> [u32; 3] {
        debug_assert!(self.is_live(id), "a series was used after its sweep");
        self.slots[id.index()].parts
    }

    #[inline]
    pub(super) fn set_active(&mut self, id: SeriesId, active: bool) {
        let state = &mut self.slots[id.index()].state;
        self.active = self.active + usize::from(active) - usize::from(*state & ACTIVE != 0);
        *state = *state & !(IDLE | ACTIVE) | if active { ACTIVE } else { 0 };
    }

    pub(super) fn id_in(&self, slot: usize) -> Option<SeriesId> {
        self.slots.get(slot)?.id(slot)
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = SeriesId> {
        self.slots.iter().enumerate().filter_map(|(index, slot)| slot.id(index))
    }

    pub(super) fn live_parts(&self) -> impl Iterator<Item = [u32; 3]> {
        self.slots.iter().filter(|slot| slot.state & LIVE != 0).map(|slot| slot.parts)
    }

    /// Counts one more idle sweep for each series. A series stops being active after `idle_sweeps`.
    pub(super) fn age(&mut self, idle_sweeps: u8) {
        for slot in self.slots.iter_mut().filter(|slot| slot.state & LIVE != 0) {
            slot.state = slot.state.checked_add(1 << IDLE_SHIFT).unwrap_or(slot.state);
            if slot.usage().idle > idle_sweeps && slot.state & ACTIVE != 0 {
                slot.state &= !ACTIVE;
                self.active -= 1;
            }
        }
    }

    /// Frees the slot of each series that is `unwanted` and not `held`.
    pub(super) fn evict(&mut self, held: &[bool], unwanted: impl Fn(Usage) -> bool) {
        let before = self.free.len();
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if slot.state & LIVE == 0 || held[index] || !unwanted(slot.usage()) {
                continue;
            }
            let hash = hash(&self.hasher, slot.parts);
            let found = self.by_parts[shard_of(hash)].find_entry(hash, |&at| at as usize == index);
            if let Ok(entry) = found {
                entry.remove();
            }
            self.active -= usize::from(slot.state & ACTIVE != 0);
            slot.state = (slot.state + 1) & GENERATION;
            self.free.push(index as u32);
        }
        if self.free.len() > before {
            self.free.sort_by(|a, b| b.cmp(a));
        }
    }

    pub(super) fn slots(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub(super) fn active(&self) -> usize {
        self.active
    }

    pub(super) fn bytes(&self) -> usize {
        self.len() * BYTES_PER_SERIES
    }
}
