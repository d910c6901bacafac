//! What encoders have worked out for a handle, within a bound.

use std::hash::Hash;

use gpupipe_model::store::Store;
use hashbrown::HashTable;

const IDLE_SWEEPS: u8 = 5;
const ENTRY_OVERHEAD: usize = 64;

struct Cached<K, V> {
    key: K,
    value: V,
    bytes: u32,
    idle: u8,
}

/// A map that forgets. Keys are handles, which are never reused, so an entry cannot go wrong.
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
    /// The value for `key`. On a miss, `make` gives it and its size on the heap. The cache starts
    /// afresh once it is a quarter of the store's limit.
    #[inline(always)]
    pub fn get(&mut self, key: K, store: &Store, make: impl FnOnce() -> (V, usize)) -> &mut V {
        if self.bytes > store.max_bytes() / 4 {
            self.entries.clear();
            self.bytes = 0;
        }
        let Self { entries, hasher, bytes } = self;
        let hash = hasher.hash_one(&key);
        let cached = match entries.find_entry(hash, |own| own.key == key) {
            Ok(entry) => entry.into_mut(),
            Err(absent) => {
                let (value, heap) = make();
                let size = (heap + size_of::<V>() + ENTRY_OVERHEAD) as u32;
                let new = Cached { key, value, bytes: size, idle: 0 };
                *bytes += size as usize;
                absent
                    .into_table()
                    .insert_unique(hash, new, |own| hasher.hash_one(&own.key))
                    .into_mut()
            }
        };
        cached.idle = 0;
        &mut cached.value
    }

    /// Forgets what has not been asked for in several sweeps.
    pub fn sweep(&mut self) {
        self.entries.retain(|cached| {
            cached.idle += 1;
            cached.idle <= IDLE_SWEEPS
        });
        self.bytes = self.entries.iter().map(|cached| cached.bytes as usize).sum();
    }
}
