use std::num::NonZeroU32;

use super::SeriesId;

const PAGE: usize = 128;

type Page<T> = Box<[Option<(NonZeroU32, T)>; PAGE]>;

/// A component's plan for each series, in an array indexed by the series' id. The array is in pages,
/// so a component that sees few of the store's series pays for few.
///
/// It does not hold its series: once one is swept, its entry is never found again, and is
/// overwritten by the next series in that slot. It is therefore never larger than the store.
pub struct SeriesMap<T> {
    pages: Vec<Option<Page<T>>>,
}

impl<T> Default for SeriesMap<T> {
    fn default() -> Self {
        Self { pages: Vec::new() }
    }
}

impl<T: Copy> SeriesMap<T> {
    /// The entry for `series`.
    #[inline]
    pub fn get(&self, series: SeriesId) -> Option<T> {
        let page = self.pages.get(series.index() / PAGE)?.as_ref()?;
        let (generation, value) = page[series.index() % PAGE]?;
        (generation == series.generation).then_some(value)
    }

    /// Sets the entry for `series`.
    pub fn insert(&mut self, series: SeriesId, value: T) {
        *self.slot(series) = Some((series.generation, value));
    }

    /// Forgets `series`.
    pub fn remove(&mut self, series: SeriesId) {
        if self.get(series).is_some() {
            *self.slot(series) = None;
        }
    }

    fn slot(&mut self, series: SeriesId) -> &mut Option<(NonZeroU32, T)> {
        let page = series.index() / PAGE;
        if self.pages.len() <= page {
            self.pages.resize(page + 1, None);
        }
        &mut self.pages[page].get_or_insert_with(|| Box::new([None; PAGE]))[series.index() % PAGE]
    }
}
