//! An interner for one part of a series, with a cache from wire bytes to handles.

use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::Index;

use hashbrown::HashTable;

/// What the allocator and the hash index add to an entry, roughly.
const OVERHEAD: usize = 48;

/// A value that a [`Table`] can intern.
pub trait Entry: Eq + Hash + Default {
    /// Bytes that it holds on the heap.
    fn heap_bytes(&self) -> usize;
}

/// Names an entry of a [`Table`]. Equal handles mean equal values, at any time.
pub struct Handle<T> {
    pub(super) index: u32,
    generation: u32,
    entry: PhantomData<fn() -> T>,
}

impl<T> Handle<T> {
    #[inline]
    fn bits(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.index)
    }
}

// By hand, because the derives would ask the same of `T`.
impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> PartialEq for Handle<T> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl<T> Eq for Handle<T> {}

impl<T> Hash for Handle<T> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.bits());
    }
}

impl<T> std::fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "#{}.{}", self.index, self.generation)
    }
}

/// Which decoder a spelling belongs to: the same bytes may mean something else to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Syntax(pub u8);

struct Slot<T> {
    value: T,
    /// So that growing the index need not read every value.
    hash: u64,
    generation: u32,
    revision: u32,
    /// Sweeps since a series used it; `None` when the slot is free.
    idle: Option<u8>,
}

struct Spelling<T> {
    bytes: Box<[u8]>,
    handle: Handle<T>,
    syntax: Syntax,
    idle: u8,
}

impl<T> Spelling<T> {
    fn weight(&self) -> usize {
        size_of::<Self>() + OVERHEAD + self.bytes.len()
    }
}

/// Interned values of one type.
#[derive(Default)]
pub struct Table<T> {
    slots: Vec<Slot<T>>,
    free: Vec<u32>,
    by_value: HashTable<u32>,
    /// Invariant: every spelling's handle is live.
    by_spelling: HashTable<Spelling<T>>,
    hasher: ahash::RandomState,
    bytes: usize,
    revisions: u64,
}

fn weight<T: Entry>(value: &T) -> usize {
    size_of::<Slot<T>>() + OVERHEAD + value.heap_bytes()
}

impl<T: Entry> Table<T> {
    /// The handle of `value`, which is added if it is new.
    pub fn intern(&mut self, value: T) -> Handle<T> {
        let hash = self.hash(&value);
        if let Some(handle) = self.find_by(hash, |known| *known == value) {
            return handle;
        }
        self.bytes += weight(&value);
        let index = self.free.pop().unwrap_or_else(|| {
            let (value, hash, generation, revision, idle) = Default::default();
            self.slots.push(Slot { value, hash, generation, revision, idle });
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        (slot.value, slot.hash, slot.idle) = (value, hash, Some(0));
        self.by_value.insert_unique(hash, index, |&at| self.slots[at as usize].hash);
        self.handle(index)
    }

    /// The handle of the value that `bytes` spell. `parse` runs only the first time that they are
    /// seen, so it must depend on nothing but `syntax` and `bytes`.
    #[inline]
    pub fn spelled<E>(
        &mut self,
        syntax: Syntax,
        bytes: &[u8],
        parse: impl FnOnce() -> Result<T, E>,
    ) -> Result<Handle<T>, E> {
        let hash = self.hasher.hash_one(bytes);
        let same = |known: &Spelling<T>| known.syntax == syntax && *known.bytes == *bytes;
        if let Some(known) = self.by_spelling.find_mut(hash, same) {
            known.idle = 0;
            return Ok(known.handle);
        }
        let handle = self.intern(parse()?);
        let spelling = Spelling { bytes: bytes.into(), handle, syntax, idle: 0 };
        self.bytes += spelling.weight();
        let hasher = &self.hasher;
        self.by_spelling.insert_unique(hash, spelling, |known| hasher.hash_one(&*known.bytes));
        Ok(handle)
    }

    /// Rises when the entry is [described](super::Store::describe) anew.
    #[inline]
    pub fn revision(&self, handle: Handle<T>) -> u32 {
        self.slots[handle.index as usize].revision
    }

    /// Rises when any entry is described anew.
    pub fn revisions(&self) -> u64 {
        self.revisions
    }

    /// Whether a remembered handle has outlived the sweeps since.
    pub fn contains(&self, handle: Handle<T>) -> bool {
        self.slots[handle.index as usize].generation == handle.generation
    }

    pub(super) fn find(&mut self, value: &T) -> Option<Handle<T>> {
        self.find_by(self.hash(value), |known| known == value)
    }

    #[inline]
    pub(super) fn hash(&self, value: impl Hash) -> u64 {
        self.hasher.hash_one(value)
    }

    /// The index of the first entry that a look-up would compare.
    #[inline]
    pub(super) fn likely(&self, hash: u64) -> Option<u32> {
        self.by_value.find(hash, |_| true).copied()
    }

    #[inline]
    pub(super) fn at(&self, index: u32) -> &T {
        &self.slots[index as usize].value
    }

    #[inline]
    pub(super) fn find_by(&mut self, hash: u64, is_it: impl Fn(&T) -> bool) -> Option<Handle<T>> {
        let index = *self.by_value.find(hash, |&index| is_it(self.at(index)))?;
        self.slots[index as usize].idle = Some(0);
        Some(self.handle(index))
    }

    /// Swaps an entry for one that is equal to it.
    pub(super) fn replace(&mut self, handle: Handle<T>, value: T) {
        let slot = &mut self.slots[handle.index as usize];
        debug_assert!(slot.value == value);
        self.bytes = self.bytes + weight(&value) - weight(&slot.value);
        (slot.value, slot.revision) = (value, slot.revision.wrapping_add(1));
        self.revisions += 1;
    }

    #[inline]
    pub(super) fn handle(&self, index: u32) -> Handle<T> {
        Handle { index, generation: self.slots[index as usize].generation, entry: PhantomData }
    }

    pub(super) fn slots(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Frees the entries and spellings that have gone unused for more than `idle_sweeps`.
    pub(super) fn sweep(&mut self, used: &[bool], idle_sweeps: u8) {
        let Self { slots, free, by_value, by_spelling, bytes, .. } = self;
        by_value.retain(|&mut index| {
            let slot = &mut slots[index as usize];
            let idle = if used[index as usize] { 0 } else { slot.idle.unwrap_or(0) + 1 };
            slot.idle = (idle <= idle_sweeps).then_some(idle);
            if slot.idle.is_none() {
                *bytes -= weight(&std::mem::take(&mut slot.value));
                slot.generation = slot.generation.wrapping_add(1);
                free.push(index);
            }
            slot.idle.is_some()
        });
        by_spelling.retain(|spelling| {
            spelling.idle += 1;
            let live = slots[spelling.handle.index as usize].idle.is_some();
            let keep = live && spelling.idle <= idle_sweeps;
            if !keep {
                *bytes -= spelling.weight();
            }
            keep
        });
    }
}

impl<T> Index<Handle<T>> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, handle: Handle<T>) -> &T {
        let slot = &self.slots[handle.index as usize];
        debug_assert_eq!(slot.generation, handle.generation, "a handle outlived its entry");
        &slot.value
    }
}
