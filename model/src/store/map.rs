use std::num::NonZeroU32;

use crate::series_id::SeriesId;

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
        let (tag, value) = page[series.index() % PAGE]?;
        (tag == series.tag).then_some(value)
    }

    /// The same, to be changed in place.
    #[inline]
    pub fn get_mut(&mut self, series: SeriesId) -> Option<&mut T> {
        let page = self.pages.get_mut(series.index() / PAGE)?.as_mut()?;
        let (tag, value) = page[series.index() % PAGE].as_mut()?;
        (*tag == series.tag).then_some(value)
    }

    /// Speeds up [`get`](Self::get) for each of `series`, by waiting for all of them at once.
    #[inline]
    pub fn expect(&self, series: impl Iterator<Item = SeriesId>) {
        std::hint::black_box(series.filter(|&own| self.get(own).is_some()).count());
    }

    /// Every entry, those of swept series included.
    pub fn iter(&self) -> impl Iterator<Item = (SeriesId, T)> {
        let pages =
            self.pages.iter().enumerate().filter_map(|(nth, own)| Some((nth, own.as_ref()?)));
        pages.flat_map(|(nth, page)| {
            let entries = (nth * PAGE..).zip(page.iter());
            entries.filter_map(|(at, own)| own.map(|(tag, value)| (SeriesId::new(at, tag), value)))
        })
    }

    /// Forgets the entries for which `keep` is false.
    pub fn retain(&mut self, mut keep: impl FnMut(T) -> bool) {
        for page in self.pages.iter_mut().flatten() {
            page.iter_mut().for_each(|entry| _ = entry.take_if(|(_, value)| !keep(*value)));
        }
    }

    /// Sets the entry for `series`.
    #[inline]
    pub fn insert(&mut self, series: SeriesId, value: T) {
        *self.slot(series) = Some((series.tag, value));
    }

    /// Forgets `series`.
    pub fn remove(&mut self, series: SeriesId) {
        if self.get(series).is_some() {
            *self.slot(series) = None;
        }
    }

    #[inline]
    fn slot(&mut self, series: SeriesId) -> &mut Option<(NonZeroU32, T)> {
        let page = series.index() / PAGE;
        if self.pages.len() <= page {
            self.pages.resize(page + 1, None);
        }
        &mut self.pages[page].get_or_insert_with(|| Box::new([None; PAGE]))[series.index() % PAGE]
    }
}
