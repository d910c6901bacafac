//! A map from series to small values, with the cost of an array look-up.

use std::num::NonZeroU32;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::series_id::SeriesId;

/// The number of entries that are allocated together.
const PAGE: usize = 128;

type Page<T> = Box<[Option<(NonZeroU32, T)>; PAGE]>;

/// A value for each series, such as a component's plan for it, in an array indexed by the series' id.
/// The array is in pages, so a component that sees few of the store's series pays for few.
///
/// The map does not keep its series in the store. The entry of an evicted series is never found again,
/// and is overwritten by the next series in that slot, so the map is never larger than the store.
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

    /// The entry for `series`, to be changed in place.
    #[inline]
    pub fn get_mut(&mut self, series: SeriesId) -> Option<&mut T> {
        let page = self.pages.get_mut(series.index() / PAGE)?.as_mut()?;
        let (tag, value) = page[series.index() % PAGE].as_mut()?;
        (*tag == series.tag).then_some(value)
    }

    /// Prefetches the entries of `series`, so that their cache misses overlap.
    #[inline]
    pub fn prefetch(&self, series: impl Iterator<Item = SeriesId>) {
        std::hint::black_box(series.filter(|&id| self.get(id).is_some()).count());
    }

    /// Every entry, including those of evicted series. The order is that of the ids, which differs
    /// after a restart.
    pub fn iter(&self) -> impl Iterator<Item = (SeriesId, T)> {
        let pages =
            self.pages.iter().enumerate().filter_map(|(nth, page)| Some((nth, page.as_ref()?)));
        pages.flat_map(|(nth, page)| {
            (nth * PAGE..).zip(page.iter()).filter_map(|(index, entry)| {
                let (tag, value) = (*entry)?;
                Some((SeriesId::new(index, tag), value))
            })
        })
    }

    /// Forgets the entries for which `keep` is false.
    pub fn retain(&mut self, mut keep: impl FnMut(T) -> bool) {
        for page in self.pages.iter_mut().flatten() {
            for entry in page.iter_mut() {
                if entry.is_some_and(|(_, value)| !keep(value)) {
                    *entry = None;
                }
            }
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

impl<T: Copy + Serialize> Serialize for SeriesMap<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

/// Reading leaves out the entries of series that had been evicted.
impl<'de, T: Copy + Deserialize<'de>> Deserialize<'de> for SeriesMap<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Filler(Self::default()))
    }
}

/// Fills a map with its stored entries.
struct Filler<T>(SeriesMap<T>);

impl<'de, T: Copy + Deserialize<'de>> Visitor<'de> for Filler<T> {
    type Value = SeriesMap<T>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a map by series")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self::Value, A::Error> {
        while let Some((series, value)) = entries.next_entry::<SeriesId, T>()? {
            if !series.names_nothing() {
                self.0.insert(series, value);
            }
        }
        Ok(self.0)
    }
}
