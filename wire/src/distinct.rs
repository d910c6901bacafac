//! Numbers the names and label sets of one request, so that each is looked up in the store once.
//!
//! A request has few of them, in an order that repeats. So what followed the last one before is a
//! good guess at the next, and one comparison then stands for walking and hashing its bytes. A wrong
//! guess costs only that comparison.

use std::hash::Hash;

use hashbrown::HashTable;

pub(crate) struct Distinct<T> {
    /// Each with the number of what last followed it.
    items: Vec<(T, u32)>,
    by_item: HashTable<u32>,
    hasher: ahash::RandomState,
    last: u32,
}

impl<T> Default for Distinct<T> {
    fn default() -> Self {
        let (items, by_item, hasher, last) = Default::default();
        Self { items, by_item, hasher, last }
    }
}

impl<T: Copy + Eq + Hash> Distinct<T> {
    pub(crate) fn len(&self) -> usize {
        self.items.len()
    }

    #[inline]
    pub(crate) fn get(&self, number: u32) -> T {
        self.items[number as usize].0
    }

    /// What is likely to come next.
    #[inline]
    pub(crate) fn guess(&self) -> Option<T> {
        self.items.get(self.last as usize).map(|&(_, next)| self.get(next))
    }

    /// Notes that the guess has come, and returns its number.
    #[inline]
    pub(crate) fn confirm(&mut self) -> u32 {
        self.last = self.items[self.last as usize].1;
        self.last
    }

    /// Notes that `item` has come, and returns its number.
    #[inline]
    pub(crate) fn number(&mut self, item: T) -> u32 {
        if self.guess() == Some(item) { self.confirm() } else { self.look_up(item) }
    }

    fn look_up(&mut self, item: T) -> u32 {
        let Self { items, by_item, hasher, .. } = self;
        let (same, new) = (|&at: &u32| items[at as usize].0 == item, items.len() as u32);
        let rehash = |&at: &u32| hasher.hash_one(items[at as usize].0);
        let number = *by_item.entry(hasher.hash_one(item), same, rehash).or_insert(new).get();
        if number == new {
            self.push(item);
        }
        self.items[self.last as usize].1 = number;
        self.last = number;
        number
    }

    /// Gives a new number to an item that is not worth finding again.
    #[inline]
    pub(crate) fn push(&mut self, item: T) -> u32 {
        let number = self.items.len() as u32;
        self.items.push((item, number));
        number
    }
}
