//! Stores the names and labels behind the ids in some state or in a log of batches.
//!
//! A dictionary is a list of entries up to an [`END`]. Each entry is a tag and a slot of the writer's
//! store, and but for [`FORGET`] the slot's generation and what it holds. A series holds the slots of
//! its metric, origin and attributes, which are defined before it.

use serde::Serialize;

use super::bytes::{Input, StateError, put_varint};
use super::decoder;
use super::encoder::{self, Named, Pieces, Slots};
use super::tags::{ATTRS, END, METRIC, ORIGIN, SERIES};
use super::translation::Translation;
use crate::store::{Entry, Handle, MetricId, SeriesId, SeriesKey, Store, Table};

/// The tag of an entry that says that the writer has evicted a series.
const FORGET: u8 = 0;

/// Writes the entries of a dictionary, and remembers which parts of series it has defined.
#[derive(Default)]
pub(super) struct DictionaryWriter {
    metrics: Slots,
    origins: Slots,
    attrs: Slots,
}

fn put_id(tag: u8, bits: u64, out: &mut Vec<u8>) {
    out.push(tag);
    put_varint(out, bits & u64::from(u32::MAX));
    put_varint(out, bits >> 32);
}

/// Defines an entry of `table`, unless it is among the slots that are `defined`.
fn define_part<T: Entry + Serialize>(
    tag: u8,
    handle: Handle<T>,
    table: &Table<T>,
    defined: &mut Slots,
    out: &mut Vec<u8>,
) -> Result<(), StateError> {
    if !defined.insert(handle.slot()) {
        return Ok(());
    }
    put_id(tag, handle.bits(), out);
    encoder::append(&table[handle], out)
}

impl DictionaryWriter {
    /// Writes a whole dictionary of the `named` slots that are in use.
    pub(super) fn define_named(
        mut self,
        named: &Named,
        store: &Store,
        pieces: &mut Pieces,
        out: &mut Vec<u8>,
    ) -> Result<(), StateError> {
        for series in named.series.iter().filter_map(|slot| store.series_in(slot)) {
            self.define_series(series, store, out)?;
            pieces.hand_on_if_full(out);
        }
        for handle in named.metrics.iter().filter_map(|slot| store.metrics.handle_in(slot)) {
            define_part(METRIC, handle, &store.metrics, &mut self.metrics, out)?;
        }
        for handle in named.origins.iter().filter_map(|slot| store.origins.handle_in(slot)) {
            define_part(ORIGIN, handle, &store.origins, &mut self.origins, out)?;
        }
        for handle in named.attrs.iter().filter_map(|slot| store.attrs.handle_in(slot)) {
            define_part(ATTRS, handle, &store.attrs, &mut self.attrs, out)?;
            pieces.hand_on_if_full(out);
        }
        Self::end(out);
        Ok(())
    }

    /// Defines a live series, after those of its parts that are not defined yet.
    pub(super) fn define_series(
        &mut self,
        series: SeriesId,
        store: &Store,
        out: &mut Vec<u8>,
    ) -> Result<(), StateError> {
        let SeriesKey { metric, origin, attrs } = store.key(series);
        define_part(METRIC, metric, &store.metrics, &mut self.metrics, out)?;
        define_part(ORIGIN, origin, &store.origins, &mut self.origins, out)?;
        define_part(ATTRS, attrs, &store.attrs, &mut self.attrs, out)?;
        put_id(SERIES, series.bits(), out);
        for slot in [metric.slot(), origin.slot(), attrs.slot()] {
            put_varint(out, slot.into());
        }
        Ok(())
    }

    /// Defines a metric again, because its type or its help text has changed.
    pub(super) fn redefine_metric(
        metric: MetricId,
        store: &Store,
        out: &mut Vec<u8>,
    ) -> Result<(), StateError> {
        define_part(METRIC, metric, &store.metrics, &mut Slots::default(), out)
    }

    /// Tells the reader that an evicted series will not be named again.
    pub(super) fn forget(series: SeriesId, out: &mut Vec<u8>) {
        out.push(FORGET);
        put_varint(out, series.index() as u64);
    }

    pub(super) fn end(out: &mut Vec<u8>) {
        out.push(END);
    }
}

/// Reads a dictionary, interns its entries, and adds their new ids to `translation`.
pub(super) fn read(
    input: &mut Input<'_>,
    translation: &mut Translation,
    store: &mut Store,
) -> Result<(), StateError> {
    loop {
        let tag = input.byte()?;
        if tag == END {
            return Ok(());
        }
        let slot = input.varint_u32()?;
        if tag == FORGET {
            translation.series.remove(slot);
            continue;
        }
        let generation = input.varint_u32()?;
        match tag {
            METRIC => {
                let metric = store.describe(decoder::read(input, translation)?);
                translation.metrics.insert(slot, generation, metric)?;
            }
            ORIGIN => {
                let origin = store.origins.intern(decoder::read(input, translation)?);
                translation.origins.insert(slot, generation, origin)?;
            }
            ATTRS => {
                let attrs = store.attrs.intern(decoder::read(input, translation)?);
                translation.attrs.insert(slot, generation, attrs)?;
            }
            SERIES => {
                let metric = translation.metrics.current(input.varint_u32()?)?;
                let origin = translation.origins.current(input.varint_u32()?)?;
                let attrs = translation.attrs.current(input.varint_u32()?)?;
                let are_live = store.metrics.contains(metric)
                    && store.origins.contains(origin)
                    && store.attrs.contains(attrs);
                if !are_live {
                    return Err(StateError::Damaged);
                }
                let series = store.series(SeriesKey { metric, origin, attrs });
                translation.series.insert(slot, generation, series)?;
            }
            _ => return Err(StateError::Damaged),
        }
    }
}
