use std::num::NonZeroU32;

use super::SeriesId;

/// A component's plan for each series, in an array indexed by the series' id.
///
/// It does not hold its series: once one is swept, its entry is never found again, and is
/// overwritten by the next series in that slot. It is therefore never larger than the store.
pub struct SeriesMap<T> {
    slots: Vec<Option<(NonZeroU32, T)>>,
}

impl<T> Default for SeriesMap<T> {
    fn default() -> Self {
        Self { slots: Vec::new() }
    }
}

impl<T: Copy> SeriesMap<T> {
    /// The entry for `series`.
    #[inline]
    pub fn get(&self, series: SeriesId) -> Option<T> {
        let (generation, value) = (*self.slots.get(series.index())?)?;
        (generation == series.generation).then_some(value)
    }

    /// Sets the entry for `series`.
    pub fn insert(&mut self, series: SeriesId, value: T) {
        if self.slots.len() <= series.index() {
            self.slots.resize(series.index() + 1, None);
        }
        self.slots[series.index()] = Some((series.generation, value));
    }

    /// Forgets `series`.
    pub fn remove(&mut self, series: SeriesId) {
        if self.get(series).is_some() {
            self.slots[series.index()] = None;
        }
    }
}
