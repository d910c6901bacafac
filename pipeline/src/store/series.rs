//! The table of series: three part indexes each, under a dense id.

use std::num::NonZeroU32;

use hashbrown::HashTable;

use super::SeriesKey;

/// A slot and its index entry, with an allowance for the plans that components keep per series.
const BYTES_PER_SERIES: usize = 96;

/// An interned series.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SeriesId {
    index: u32,
    pub(super) generation: NonZeroU32,
}

impl SeriesId {
    /// Stands in a decoder's batch until the store is at hand. It names no series.
    pub const PENDING: Self = Self { index: u32::MAX, generation: NonZeroU32::MAX };

    #[inline]
    pub(super) fn index(self) -> usize {
        self.index as usize
    }
}

/// How a series has been used, which decides when it is evicted.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    /// Periodic sweeps since its last point.
    pub idle: u8,
    /// It has had more than one point.
    pub repeated: bool,
    active: bool,
    live: bool,
}

struct Slot {
    parts: [u32; 3],
    generation: NonZeroU32,
    usage: Usage,
}

#[derive(Default)]
pub(super) struct SeriesTable {
    slots: Vec<Slot>,
    /// Sorted so that the lowest index is taken first, which keeps neighbours together.
    free: Vec<u32>,
    by_parts: HashTable<u32>,
    hasher: ahash::RandomState,
    last_found: u32,
    active: usize,
}

#[inline]
fn parts_of(key: SeriesKey) -> [u32; 3] {
    [key.metric.index, key.origin.index, key.attrs.index]
}

#[inline]
fn hash(hasher: &ahash::RandomState, [metric, origin, attrs]: [u32; 3]) -> u64 {
    hasher.hash_one((u64::from(metric) << 32 | u64::from(origin), attrs))
}

impl SeriesTable {
    #[inline]
    pub(super) fn find(&mut self, key: SeriesKey) -> Option<SeriesId> {
        let parts = parts_of(key);
        // Senders repeat their series in the same order, so the next slot is usually the one. That
        // saves the two cache misses of a hash look-up.
        let next = self.last_found.wrapping_add(1);
        let index = match self.slots.get(next as usize) {
            Some(slot) if slot.parts == parts && slot.usage.live => next,
            _ => {
                let same = |&index: &u32| self.slots[index as usize].parts == parts;
                *self.by_parts.find(hash(&self.hasher, parts), same)?
            }
        };
        self.last_found = index;
        let slot = &mut self.slots[index as usize];
        (slot.usage.idle, slot.usage.repeated) = (0, true);
        Some(SeriesId { index, generation: slot.generation })
    }

    pub(super) fn insert(&mut self, key: SeriesKey) -> SeriesId {
        let Self { slots, free, by_parts, hasher, .. } = self;
        let (parts, usage) = (parts_of(key), Usage { live: true, ..Usage::default() });
        let index = free.pop().unwrap_or_else(|| {
            slots.push(Slot { parts, generation: NonZeroU32::MIN, usage });
            slots.len() as u32 - 1
        });
        let slot = &mut slots[index as usize];
        (slot.parts, slot.usage) = (parts, usage);
        let id = SeriesId { index, generation: slot.generation };
        let rehash = |&at: &u32| hash(hasher, slots[at as usize].parts);
        by_parts.insert_unique(hash(hasher, parts), index, rehash);
        id
    }

    #[inline]
    pub(super) fn is_live(&self, id: SeriesId) -> bool {
        self.slots.get(id.index()).is_some_and(|slot| slot.generation == id.generation)
    }

    #[inline]
    pub(super) fn renew(&mut self, id: SeriesId) -> bool {
        let live = self.is_live(id);
        if live {
            let usage = &mut self.slots[id.index()].usage;
            (usage.idle, usage.repeated) = (0, true);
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
        let usage = &mut self.slots[id.index()].usage;
        self.active = self.active + usize::from(active) - usize::from(usage.active);
        (usage.active, usage.idle) = (active, 0);
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = SeriesId> {
        let live = (0..).zip(&self.slots).filter(|(_, slot)| slot.usage.live);
        live.map(|(index, slot)| SeriesId { index, generation: slot.generation })
    }

    pub(super) fn live_parts(&self) -> impl Iterator<Item = [u32; 3]> {
        self.slots.iter().filter(|slot| slot.usage.live).map(|slot| slot.parts)
    }

    /// Counts one more idle sweep for each series; past `idle_sweeps` it is no longer active.
    pub(super) fn age(&mut self, idle_sweeps: u8) {
        for Slot { usage, .. } in &mut self.slots {
            usage.idle = usage.idle.saturating_add(1);
            if usage.idle > idle_sweeps {
                self.active -= usize::from(std::mem::take(&mut usage.active));
            }
        }
    }

    pub(super) fn evict(&mut self, held: &[bool], unwanted: impl Fn(Usage) -> bool) {
        let before = self.free.len();
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if !slot.usage.live || held[index] || !unwanted(slot.usage) {
                continue;
            }
            let found = self
                .by_parts
                .find_entry(hash(&self.hasher, slot.parts), |&at| at as usize == index);
            if let Ok(entry) = found {
                entry.remove();
            }
            self.active -= usize::from(slot.usage.active);
            slot.usage = Usage::default();
            slot.generation = slot.generation.checked_add(1).unwrap_or(NonZeroU32::MIN);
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
        self.by_parts.len()
    }

    pub(super) fn active(&self) -> usize {
        self.active
    }

    pub(super) fn bytes(&self) -> usize {
        self.len() * BYTES_PER_SERIES
    }
}
