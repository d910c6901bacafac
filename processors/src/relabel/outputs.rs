//! A table of state for each output series, which does not depend on the store.
//!
//! Outputs are known by their fingerprints. So the table keeps no series in the store, misses no
//! collision when the store evicts one, and stays valid when a reload changes the rules.

use gpupipe_model::state::Slab;
use gpupipe_model::store::Store;
use hashbrown::HashTable;
use serde::{Deserialize, Serialize};

/// A table has at most one output for this many bytes of the store's size limit.
const STORE_BYTES_FOR_EACH_OUTPUT: usize = 256;

/// The most outputs that a table may have.
pub(super) fn max_outputs(store: &Store) -> usize {
    store.max_bytes() / STORE_BYTES_FOR_EACH_OUTPUT
}

#[derive(Deserialize, Serialize)]
struct Entry<T> {
    fingerprint: u64,
    /// The number of sweeps since the output's state was last used.
    idle_sweeps: u8,
    state: T,
}

/// The state of each output series, at a position that stays the same until the output expires.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Outputs<T> {
    entries: Slab<Entry<T>>,
    /// The positions in `entries`, by fingerprint.
    #[serde(skip)]
    index: HashTable<u32>,
}

impl<T: Default> Outputs<T> {
    /// Rebuilds the index of a table that has been loaded.
    pub(super) fn reindex(&mut self) {
        let hash = |&position: &u32| self.entries[position as usize].fingerprint;
        self.index = HashTable::with_capacity(self.entries.len());
        for (position, entry) in self.entries.iter() {
            self.index.insert_unique(entry.fingerprint, position as u32, hash);
        }
    }

    pub(super) fn find(&self, fingerprint: u64) -> Option<u32> {
        let is_same = |&position: &u32| self.entries[position as usize].fingerprint == fingerprint;
        self.index.find(fingerprint, is_same).copied()
    }

    /// The position of an output. `None` if the output is new and the table is full.
    pub(super) fn find_or_insert(&mut self, fingerprint: u64, store: &Store) -> Option<u32> {
        let known = self.find(fingerprint);
        if known.is_some() || self.entries.len() >= max_outputs(store) {
            return known;
        }
        let entry = Entry { fingerprint, idle_sweeps: 0, state: T::default() };
        let position = self.entries.insert(entry) as u32;
        let hash = |&position: &u32| self.entries[position as usize].fingerprint;
        self.index.insert_unique(fingerprint, position, hash);
        Some(position)
    }

    #[inline]
    pub(super) fn get(&self, position: u32) -> Option<&T> {
        Some(&self.entries.get(position as usize)?.state)
    }

    /// An output's state, which then counts as in use.
    #[inline]
    pub(super) fn renew(&mut self, position: u32) -> Option<&mut T> {
        let entry = self.entries.get_mut(position as usize)?;
        entry.idle_sweeps = 0;
        Some(&mut entry.state)
    }

    /// Each output's position, fingerprint and state.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, u64, &T)> {
        self.entries.iter().map(|(at, entry)| (at as u32, entry.fingerprint, &entry.state))
    }

    pub(super) fn states_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().map(|(_, entry)| &mut entry.state)
    }

    /// Removes the outputs that have been unused for more than `max_idle_sweeps`. Returns whether
    /// there were any.
    pub(super) fn sweep(&mut self, max_idle_sweeps: u8) -> bool {
        let before = self.entries.len();
        self.entries.retain(|_, entry| {
            entry.idle_sweeps = entry.idle_sweeps.saturating_add(1);
            entry.idle_sweeps <= max_idle_sweeps
        });
        let has_removed = self.entries.len() < before;
        if has_removed {
            self.index.retain(|position| self.entries.contains(*position as usize));
        }
        has_removed
    }

    /// An estimate of the table's memory, without what the states have on the heap.
    pub(super) fn bytes(&self) -> usize {
        self.entries.len() * (size_of::<Entry<T>>() + 2 * size_of::<u32>())
    }
}
