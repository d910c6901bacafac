//! Numbers the distinct names and label sets of one request, so that each is looked up in the store
//! once.
//!
//! A request has few of them, in an order that repeats. So the item that followed the current one
//! last time is a good guess at the next, and one comparison then replaces parsing and hashing its
//! bytes. A wrong guess costs only that comparison.

use std::hash::Hash;

use hashbrown::HashTable;

struct Entry<T> {
    item: T,
    /// The number of the item that last followed this item.
    next: u32,
}

/// Gives each distinct item a number, counting from 0, and predicts which item comes next.
pub(crate) struct Distinct<T> {
    items: Vec<Entry<T>>,
    by_item: HashTable<u32>,
    hasher: ahash::RandomState,
    /// The number of the most recent item.
    last: u32,
}

impl<T> Default for Distinct<T> {
    fn default() -> Self {
        Self { items: Vec::new(), by_item: HashTable::new(), hasher: Default::default(), last: 0 }
    }
}

impl<T: Copy + Eq + Hash> Distinct<T> {
    pub(crate) fn len(&self) -> usize {
        self.items.len()
    }

    #[inline]
    pub(crate) fn get(&self, number: u32) -> T {
        self.items[number as usize].item
    }

    /// The item that is likely to come next.
    #[inline]
    pub(crate) fn guess(&self) -> Option<T> {
        self.items.get(self.last as usize).map(|last| self.get(last.next))
    }

    /// Records that the guessed item came next, and returns its number.
    #[inline]
    pub(crate) fn confirm(&mut self) -> u32 {
        self.last = self.items[self.last as usize].next;
        self.last
    }

    /// Records that `item` came next, and returns its number.
    #[inline]
    pub(crate) fn number(&mut self, item: T) -> u32 {
        if self.guess() == Some(item) { self.confirm() } else { self.look_up(item) }
    }

    fn look_up(&mut self, item: T) -> u32 {
        let Self { items, by_item, hasher, .. } = self;
        let new = items.len() as u32;
        let same = |&at: &u32| items[at as usize].item == item;
        let rehash = |&at: &u32| hasher.hash_one(items[at as usize].item);
        let number = *by_item.entry(hasher.hash_one(item), same, rehash).or_insert(new).get();
        if number == new {
            self.push(item);
        }
        self.items[self.last as usize].next = number;
        self.last = number;
        number
    }

    /// Gives `item` a new number without indexing it, for items that are not expected to repeat.
    #[inline]
    pub(crate) fn push(&mut self, item: T) -> u32 {
        let number = self.items.len() as u32;
        self.items.push(Entry { item, next: number });
        number
    }
}
