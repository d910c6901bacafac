//! A bounded cache for values derived from the store's entries, such as their encoded form.

use std::hash::Hash;

use gpupipe_model::store::Store;
use hashbrown::HashTable;

/// The number of sweeps that an unused entry survives.
const IDLE_SWEEPS: u8 = 5;
/// An estimate of the bytes that an entry takes beyond its value.
const ENTRY_OVERHEAD: usize = 64;

struct Cached<K, V> {
    key: K,
    value: V,
    bytes: u32,
    /// The number of sweeps of the cache since the entry was last used.
    idle: u8,
}

/// A map that evicts unused entries. Keys are store handles, which are never reused, so an entry
/// never needs invalidating.
pub struct Cache<K, V> {
    entries: HashTable<Cached<K, V>>,
    hasher: ahash::RandomState,
    bytes: usize,
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self { entries: HashTable::new(), hasher: Default::default(), bytes: 0 }
    }
}

impl<K: Hash + Eq, V> Cache<K, V> {
    /// Returns the value for `key`. On a miss, `make` gives the value and its size on the heap.
    ///
    /// The cache is emptied once it has grown to a quarter of the store's limit.
    #[inline(always)]
    pub fn get(&mut self, key: K, store: &Store, make: impl FnOnce() -> (V, usize)) -> &mut V {
        if self.bytes > store.max_bytes() / 4 {
            self.entries.clear();
            self.bytes = 0;
        }
        let Self { entries, hasher, bytes } = self;
        let hash = hasher.hash_one(&key);
        let cached = match entries.find_entry(hash, |entry| entry.key == key) {
            Ok(entry) => entry.into_mut(),
            Err(absent) => {
                let (value, heap) = make();
                let size = (heap + size_of::<V>() + ENTRY_OVERHEAD) as u32;
                let new = Cached { key, value, bytes: size, idle: 0 };
                *bytes += size as usize;
                absent
                    .into_table()
                    .insert_unique(hash, new, |entry| hasher.hash_one(&entry.key))
                    .into_mut()
            }
        };
        cached.idle = 0;
        &mut cached.value
    }

    /// Evicts the entries that have not been used for several sweeps.
    pub fn sweep(&mut self) {
        self.entries.retain(|cached| {
            cached.idle += 1;
            cached.idle <= IDLE_SWEEPS
        });
        self.bytes = self.entries.iter().map(|cached| cached.bytes as usize).sum();
    }
}
