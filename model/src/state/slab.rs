//! A vector whose entries keep their positions, and whose free positions are stored with it.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// Values at positions that stay the same until they are removed.
///
/// Unlike the `slab` crate's, a restored slab hands out the same positions as the saved one would
/// have. Its values are therefore visited, and their floats added up, in the same order.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Slab<T> {
    entries: Vec<Option<T>>,
    /// The empty positions. The last is filled next.
    free: Vec<u32>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Slab<T> {
    /// Creates an empty slab.
    pub const fn new() -> Self {
        Self { entries: Vec::new(), free: Vec::new() }
    }

    /// The number of values.
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of values that fit without allocating.
    pub fn capacity(&self) -> usize {
        self.entries.capacity()
    }

    /// Makes room for `more` values, and no others.
    pub fn reserve_exact(&mut self, more: usize) {
        self.entries.reserve_exact(more.saturating_sub(self.free.len()));
    }

    /// The position that the next inserted value will have.
    pub fn vacant_key(&self) -> usize {
        self.free.last().map_or(self.entries.len(), |&position| position as usize)
    }

    /// Adds a value, and returns its position.
    pub fn insert(&mut self, value: T) -> usize {
        let position = self.vacant_key();
        match self.free.pop() {
            Some(_) => self.entries[position] = Some(value),
            None => self.entries.push(Some(value)),
        }
        position
    }

    /// Removes and returns the value at `position`, if there is one.
    pub fn remove(&mut self, position: usize) -> Option<T> {
        let value = self.entries.get_mut(position)?.take()?;
        self.free.push(position as u32);
        Some(value)
    }

    /// Removes the values for which `keep`, given the position and the value, is false.
    pub fn retain(&mut self, mut keep: impl FnMut(usize, &mut T) -> bool) {
        for (position, entry) in self.entries.iter_mut().enumerate() {
            if entry.take_if(|value| !keep(position, value)).is_some() {
                self.free.push(position as u32);
            }
        }
    }

    /// Whether there is a value at `position`.
    #[inline]
    pub fn contains(&self, position: usize) -> bool {
        self.get(position).is_some()
    }

    /// The value at `position`.
    #[inline]
    pub fn get(&self, position: usize) -> Option<&T> {
        self.entries.get(position)?.as_ref()
    }

    /// The value at `position`, to be changed in place.
    #[inline]
    pub fn get_mut(&mut self, position: usize) -> Option<&mut T> {
        self.entries.get_mut(position)?.as_mut()
    }

    /// Each position that has a value, in order, with its value.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.entries.iter().enumerate().filter_map(|(at, entry)| Some((at, entry.as_ref()?)))
    }

    /// Each position that has a value, in order, with its value to be changed in place.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut T)> {
        self.entries.iter_mut().enumerate().filter_map(|(at, entry)| Some((at, entry.as_mut()?)))
    }
}

#[allow(clippy::expect_used, reason = "like a vector's, the index must be valid")]
impl<T> Index<usize> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, position: usize) -> &T {
        self.get(position).expect("a slab's position was used after its removal")
    }
}

#[allow(clippy::expect_used, reason = "like a vector's, the index must be valid")]
impl<T> IndexMut<usize> for Slab<T> {
    #[inline]
    fn index_mut(&mut self, position: usize) -> &mut T {
        self.get_mut(position).expect("a slab's position was used after its removal")
    }
}
