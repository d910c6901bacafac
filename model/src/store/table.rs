//! An interner for one part of a series, with a cache from wire bytes to handles.

use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::Index;

use hashbrown::HashTable;
use serde::de::Visitor;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Roughly the bytes that the allocator and the hash index add to each entry.
const OVERHEAD: usize = 48;

/// A value that a [`Table`] can intern.
pub trait Entry: Eq + Hash + Default {
    /// The name under which serde passes a [`Handle`] of this type, by which stored state recognises
    /// one.
    const ID_NAME: &'static str;

    /// The bytes that the value takes on the heap.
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
    pub(crate) fn bits(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.index)
    }

    #[inline]
    pub(crate) fn slot(self) -> u32 {
        self.index
    }

    /// The handle that stands for a stored handle whose entry had been evicted. No slot lasts long
    /// enough to reach its generation.
    pub(crate) fn evicted(index: u32, generation: u32) -> Self {
        Self { index, generation: generation | 1 << 31, entry: PhantomData }
    }
}

// The standard traits are implemented by hand for `Handle<T>`, because deriving them would require
// `T` to have them too.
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

impl<T: Entry> Serialize for Handle<T> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_struct(T::ID_NAME, &self.bits())
    }
}

impl<'de, T: Entry> Deserialize<'de> for Handle<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Bits;
        impl<'de> Visitor<'de> for Bits {
            type Value = u64;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a handle")
            }

            fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<u64, D::Error> {
                u64::deserialize(inner)
            }
        }
        let bits = deserializer.deserialize_newtype_struct(T::ID_NAME, Bits)?;
        Ok(Self { index: bits as u32, generation: (bits >> 32) as u32, entry: PhantomData })
    }
}

/// Names the wire format of some cached bytes. The same bytes may mean something else in another format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Syntax(pub u8);

struct Slot<T> {
    value: T,
    /// The value's hash, kept so that growing the index need not read every value.
    hash: u64,
    generation: u32,
    revision: u32,
    /// The number of sweeps since a series used the value; `None` when the slot is free.
    idle: Option<u8>,
}

/// The wire bytes of an interned value, cached so that they need not be parsed again.
struct WireBytes<T> {
    bytes: Box<[u8]>,
    handle: Handle<T>,
    syntax: Syntax,
    idle: u8,
}

impl<T> WireBytes<T> {
    fn estimated_bytes(&self) -> usize {
        size_of::<Self>() + OVERHEAD + self.bytes.len()
    }
}

/// Interned values of one type.
#[derive(Default)]
pub struct Table<T> {
    slots: Vec<Slot<T>>,
    free: Vec<u32>,
    by_value: HashTable<u32>,
    /// The cache of wire bytes. Every handle in it is live.
    by_wire_bytes: HashTable<WireBytes<T>>,
    hasher: ahash::RandomState,
    bytes: usize,
    revisions: u64,
}

/// The estimated memory of a table entry that holds `value`.
fn estimated_bytes<T: Entry>(value: &T) -> usize {
    size_of::<Slot<T>>() + OVERHEAD + value.heap_bytes()
}

impl<T: Entry> Table<T> {
    /// The handle of `value`, which is added if it is new.
    pub fn intern(&mut self, value: T) -> Handle<T> {
        let hash = self.hash(&value);
        if let Some(handle) = self.find_by(hash, |known| *known == value) {
            return handle;
        }
        self.bytes += estimated_bytes(&value);
        let index = self.free.pop().unwrap_or_else(|| {
            let free =
                Slot { value: T::default(), hash: 0, generation: 0, revision: 0, idle: None };
            self.slots.push(free);
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        slot.value = value;
        slot.hash = hash;
        slot.idle = Some(0);
        self.by_value.insert_unique(hash, index, |&at| self.slots[at as usize].hash);
        self.handle(index)
    }

    /// Interns the value that `bytes` encode. `parse` runs only the first time that these bytes are
    /// seen, so its result must depend on nothing but `syntax` and `bytes`.
    #[inline]
    pub fn intern_bytes<E>(
        &mut self,
        syntax: Syntax,
        bytes: &[u8],
        parse: impl FnOnce() -> Result<T, E>,
    ) -> Result<Handle<T>, E> {
        let hash = self.hasher.hash_one(bytes);
        let same = |known: &WireBytes<T>| known.syntax == syntax && *known.bytes == *bytes;
        if let Some(known) = self.by_wire_bytes.find_mut(hash, same) {
            known.idle = 0;
            return Ok(known.handle);
        }
        let handle = self.intern(parse()?);
        let cached = WireBytes { bytes: bytes.into(), handle, syntax, idle: 0 };
        self.bytes += cached.estimated_bytes();
        let hasher = &self.hasher;
        self.by_wire_bytes.insert_unique(hash, cached, |known| hasher.hash_one(&*known.bytes));
        Ok(handle)
    }

    /// How often [`Store::describe`](super::Store::describe) has changed this entry's type or help text.
    #[inline]
    pub fn revision(&self, handle: Handle<T>) -> u32 {
        self.slots[handle.index as usize].revision
    }

    /// How often any entry's type or help text has changed.
    pub fn revisions(&self) -> u64 {
        self.revisions
    }

    /// Whether the entry of a remembered handle is still in the table.
    pub fn contains(&self, handle: Handle<T>) -> bool {
        self.slots
            .get(handle.index as usize)
            .is_some_and(|slot| slot.generation == handle.generation)
    }

    /// The handle of the entry in `slot`, unless the slot is free.
    pub(crate) fn handle_in(&self, slot: u32) -> Option<Handle<T>> {
        self.slots.get(slot as usize)?.idle.map(|_| self.handle(slot))
    }

    pub(super) fn find(&mut self, value: &T) -> Option<Handle<T>> {
        self.find_by(self.hash(value), |known| known == value)
    }

    #[inline]
    pub(super) fn hash(&self, value: impl Hash) -> u64 {
        self.hasher.hash_one(value)
    }

    /// The index of the first entry that a look-up of `hash` would compare, for prefetching.
    #[inline]
    pub(super) fn likely(&self, hash: u64) -> Option<u32> {
        self.by_value.find(hash, |_| true).copied()
    }

    #[inline]
    pub(super) fn at(&self, index: u32) -> &T {
        &self.slots[index as usize].value
    }

    #[inline]
    pub(super) fn find_by(
        &mut self,
        hash: u64,
        is_match: impl Fn(&T) -> bool,
    ) -> Option<Handle<T>> {
        let index = *self.by_value.find(hash, |&index| is_match(self.at(index)))?;
        self.slots[index as usize].idle = Some(0);
        Some(self.handle(index))
    }

    /// Replaces an entry with a value that compares equal, such as a metric with new help text.
    pub(super) fn replace(&mut self, handle: Handle<T>, value: T) {
        let slot = &mut self.slots[handle.index as usize];
        debug_assert!(slot.value == value);
        self.bytes = self.bytes + estimated_bytes(&value) - estimated_bytes(&slot.value);
        slot.value = value;
        slot.revision = slot.revision.wrapping_add(1);
        self.revisions += 1;
    }

    #[inline]
    pub(super) fn handle(&self, index: u32) -> Handle<T> {
        Handle { index, generation: self.slots[index as usize].generation, entry: PhantomData }
    }

    pub(crate) fn slots(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Frees the entries and cached wire bytes that have gone unused for more than `idle_sweeps`.
    pub(super) fn sweep(&mut self, used: &[bool], idle_sweeps: u8) {
        let Self { slots, free, by_value, by_wire_bytes, bytes, .. } = self;
        by_value.retain(|&mut index| {
            let slot = &mut slots[index as usize];
            let idle = if used[index as usize] { 0 } else { slot.idle.unwrap_or(0) + 1 };
            if idle <= idle_sweeps {
                slot.idle = Some(idle);
                return true;
            }
            *bytes -= estimated_bytes(&std::mem::take(&mut slot.value));
            slot.idle = None;
            slot.generation = slot.generation.wrapping_add(1);
            free.push(index);
            false
        });
        by_wire_bytes.retain(|cached| {
            cached.idle += 1;
            let live = slots[cached.handle.index as usize].idle.is_some();
            let keep = live && cached.idle <= idle_sweeps;
            if !keep {
                *bytes -= cached.estimated_bytes();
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
