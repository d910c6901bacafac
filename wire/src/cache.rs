//! What encoders have worked out for a handle, within a bound.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use gpupipe_pipeline::store::Store;

const IDLE_SWEEPS: u8 = 5;
const ENTRY_OVERHEAD: usize = 64;

struct Cached<V> {
    value: V,
    bytes: u32,
    idle: u8,
}

/// A map that forgets. Keys are handles, which are never reused, so an entry cannot go wrong.
pub struct Cache<K, V> {
    entries: ahash::HashMap<K, Cached<V>>,
    bytes: usize,
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self { entries: Default::default(), bytes: 0 }
    }
}

impl<K: Hash + Eq, V> Cache<K, V> {
    /// The value for `key`. On a miss, `make` gives it and its size on the heap. The cache starts
    /// afresh once it is a quarter of the store's limit.
    #[inline]
    pub fn get(&mut self, key: K, store: &Store, make: impl FnOnce() -> (V, usize)) -> &mut V {
        if self.bytes > store.max_bytes() / 4 {
            self.entries.clear();
            self.bytes = 0;
        }
        let cached = match self.entries.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (value, heap) = make();
                let bytes = (heap + size_of::<V>() + ENTRY_OVERHEAD) as u32;
                self.bytes += bytes as usize;
                entry.insert(Cached { value, bytes, idle: 0 })
            }
        };
        cached.idle = 0;
        &mut cached.value
    }

    /// Forgets what has not been asked for in several sweeps.
    pub fn sweep(&mut self) {
        self.entries.retain(|_, cached| {
            cached.idle += 1;
            cached.idle <= IDLE_SWEEPS
        });
        self.bytes = self.entries.values().map(|cached| cached.bytes as usize).sum();
    }
}
