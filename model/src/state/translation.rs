//! Maps the ids of the process that wrote some state to those of the process that reads it.

use super::bytes::StateError;
use super::tags;
use crate::store::{AttrsId, Entry, Handle, MetricId, OriginId, SeriesId};

/// The highest slot that is believed. A store with more would take over 20 GB.
const MAX_SLOT: u32 = 1 << 28;

/// For each slot of one of the writer's tables: the slot's generation, and the reader's id.
pub(super) struct SlotMap<T>(Vec<Option<(u32, T)>>);

impl<T> Default for SlotMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy> SlotMap<T> {
    pub(super) fn insert(&mut self, slot: u32, generation: u32, id: T) -> Result<(), StateError> {
        if slot > MAX_SLOT {
            return Err(StateError::Damaged);
        }
        let slot = slot as usize;
        if self.0.len() <= slot {
            self.0.resize(slot + 1, None);
        }
        self.0[slot] = Some((generation, id));
        Ok(())
    }

    pub(super) fn remove(&mut self, slot: u32) {
        if let Some(entry) = self.0.get_mut(slot as usize) {
            *entry = None;
        }
    }

    /// The id of what the slot holds, which must have been defined.
    #[inline]
    pub(super) fn current(&self, slot: u32) -> Result<T, StateError> {
        match self.0.get(slot as usize) {
            Some(&Some((_, id))) => Ok(id),
            _ => Err(StateError::Damaged),
        }
    }

    /// The id of what the slot held in `generation`, unless that had been evicted.
    #[inline]
    fn get(&self, slot: u32, generation: u32) -> Option<T> {
        let (known, id) = (*self.0.get(slot as usize)?)?;
        (known == generation).then_some(id)
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = T> {
        self.0.iter().flatten().map(|&(_, id)| id)
    }
}

impl<T: Entry> SlotMap<Handle<T>> {
    fn handle_bits(&self, slot: u32, generation: u32) -> u64 {
        self.get(slot, generation).unwrap_or_else(|| Handle::evicted(slot, generation)).bits()
    }
}

#[derive(Default)]
pub(super) struct Translation {
    pub series: SlotMap<SeriesId>,
    pub metrics: SlotMap<MetricId>,
    pub origins: SlotMap<OriginId>,
    pub attrs: SlotMap<AttrsId>,
}

impl Translation {
    /// The bits of the reader's id for a stored id of the kind `tag`.
    #[inline]
    pub(super) fn id_bits(&self, tag: u8, slot: u32, generation: u32) -> u64 {
        match tag {
            tags::SERIES => {
                let known = self.series.get(slot, generation);
                known.unwrap_or_else(|| SeriesId::evicted(slot, generation)).bits()
            }
            tags::METRIC => self.metrics.handle_bits(slot, generation),
            tags::ORIGIN => self.origins.handle_bits(slot, generation),
            _ => self.attrs.handle_bits(slot, generation),
        }
    }
}
