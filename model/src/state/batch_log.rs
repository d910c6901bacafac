//! Stores a sequence of batches compactly, for a log that is read from its start.
//!
//! A stored batch is a [dictionary](super::dictionary) of the series that no earlier batch had, a
//! byte for [`Batch::is_whole`], the number of points, and the points. A point is a byte of flags,
//! then those of its series' slot, time and start that differ from the point before, and its value.
//! So a sample of a page takes five or nine bytes.

use super::bytes::{Input, StateError, put_varint};
use super::dictionary::{self, DictionaryWriter};
use super::points::OwnedPoint;
use super::translation::Translation;
use super::{decoder, encoder};
use crate::store::{SeriesId, SeriesMap, Store};
use crate::{Batch, Number, Point, Timestamp, Value};

/// The flag of a point whose series is not in the slot after that of the point before.
const HAS_SLOT: u8 = 1 << 3;
const HAS_TIME: u8 = 1 << 4;
const HAS_START: u8 = 1 << 5;
/// The bits of a point's flags that hold one of the kinds of value below.
const KIND: u8 = 0b111;
const FLOAT: u8 = 0;
const DOUBLE: u8 = 1;
const INT: u8 = 2;
const STALE: u8 = 3;
/// Any other point. It is stored whole, like state.
const OTHER: u8 = 4;

/// What the next point is expected to have in common with the point before.
#[derive(Default)]
struct Expected {
    slot: u32,
    time: Timestamp,
    start: Timestamp,
}

/// Writes the batches of one log.
#[derive(Default)]
pub struct BatchWriter {
    dictionary: DictionaryWriter,
    defined: SeriesMap<()>,
    /// The value of [`Table::revisions`](crate::store::Table::revisions) at the last batch.
    revisions: u64,
    /// The revision of each metric that the reader knows, by slot.
    metric_revisions: Vec<u32>,
}

impl BatchWriter {
    /// Appends `batch` to `out`.
    pub fn write(
        &mut self,
        batch: &Batch,
        store: &Store,
        out: &mut Vec<u8>,
    ) -> Result<(), StateError> {
        self.define_changed_metrics(store, out)?;
        for &series in batch.series() {
            if self.defined.get(series).is_none() {
                self.defined.insert(series, ());
                self.dictionary.define_series(series, store, out)?;
            }
        }
        DictionaryWriter::end(out);
        out.push(batch.is_whole().into());
        put_varint(out, batch.len() as u64);
        out.reserve(batch.len() * 10);
        let mut expected = Expected::default();
        for point in batch.iter() {
            write_point(&point, &mut expected, out)?;
        }
        Ok(())
    }

    /// Appends to `out` which of the written series a sweep has just evicted. Must be called after
    /// every sweep of the store.
    pub fn write_evictions(&mut self, store: &Store, out: &mut Vec<u8>) {
        let evicted = self.defined.iter().filter(|&(series, ())| !store.contains(series));
        for (series, ()) in evicted.collect::<Vec<_>>() {
            self.defined.remove(series);
            DictionaryWriter::forget(series, out);
        }
        DictionaryWriter::end(out);
        // The reader's own sweep may evict any part that none of its series uses.
        self.dictionary = DictionaryWriter::default();
    }

    fn define_changed_metrics(
        &mut self,
        store: &Store,
        out: &mut Vec<u8>,
    ) -> Result<(), StateError> {
        if self.revisions == store.metrics.revisions() {
            return Ok(());
        }
        self.revisions = store.metrics.revisions();
        self.metric_revisions.resize(store.metrics.slots(), 0);
        for (slot, known) in (0..).zip(&mut self.metric_revisions) {
            if let Some(metric) = store.metrics.handle_in(slot)
                && store.metrics.revision(metric) != *known
            {
                *known = store.metrics.revision(metric);
                DictionaryWriter::redefine_metric(metric, store, out)?;
            }
        }
        Ok(())
    }
}

#[inline]
fn write_point(
    point: &Point<'_>,
    expected: &mut Expected,
    out: &mut Vec<u8>,
) -> Result<(), StateError> {
    let is_plain = point.flags == 0 && point.exemplars.is_empty();
    let (kind, bits) = match point.value {
        Value::Number(Number::Double(value)) if is_plain && f64::from(value as f32) == value => {
            (FLOAT, (value as f32).to_bits().into())
        }
        Value::Number(Number::Double(value)) if is_plain => (DOUBLE, value.to_bits()),
        Value::Number(Number::Int(value)) if is_plain => (INT, value as u64),
        _ if *point == Point::stale(point.series, point.time) => (STALE, 0),
        _ => {
            out.push(OTHER);
            return encoder::append(point, out);
        }
    };
    let slot = point.series.index() as u32;
    let mut flags = kind;
    let flags_at = out.len();
    out.push(0);
    if slot != expected.slot {
        flags |= HAS_SLOT;
        out.extend(slot.to_le_bytes());
    }
    if point.time != expected.time {
        flags |= HAS_TIME;
        out.extend(point.time.0.to_le_bytes());
    }
    if point.start != expected.start {
        flags |= HAS_START;
        out.extend(point.start.0.to_le_bytes());
    }
    out[flags_at] = flags;
    match kind {
        FLOAT => out.extend((bits as u32).to_le_bytes()),
        STALE => {}
        _ => out.extend(u64::to_le_bytes(bits)),
    }
    *expected = Expected { slot: slot.wrapping_add(1), time: point.time, start: point.start };
    Ok(())
}

/// Reads the batches of one log, in the order in which they were written.
#[derive(Default)]
pub struct BatchReader(Translation);

impl BatchReader {
    /// Replaces the contents of `batch` with what [`BatchWriter::write`] stored in `bytes`.
    pub fn read(
        &mut self,
        bytes: &[u8],
        batch: &mut Batch,
        store: &mut Store,
    ) -> Result<(), StateError> {
        let input = &mut Input(bytes);
        dictionary::read(input, &mut self.0, store)?;
        batch.clear();
        batch.set_whole(input.byte()? != 0);
        let mut expected = Expected::default();
        for _ in 0..input.varint()? {
            self.read_point(input, &mut expected, batch)?;
        }
        if batch.series().iter().all(|&series| store.renew(series)) {
            Ok(())
        } else {
            Err(StateError::Damaged)
        }
    }

    /// Reads what [`BatchWriter::write_evictions`] stored, and stops holding those series.
    pub fn read_evictions(&mut self, bytes: &[u8], store: &mut Store) -> Result<(), StateError> {
        dictionary::read(&mut Input(bytes), &mut self.0, store)
    }

    /// Calls `keep` with each series that a later batch may name, so that no sweep evicts it.
    pub fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.0.series.ids().for_each(keep);
    }

    #[inline]
    fn read_point(
        &self,
        input: &mut Input<'_>,
        expected: &mut Expected,
        batch: &mut Batch,
    ) -> Result<(), StateError> {
        let flags = input.byte()?;
        if flags == OTHER {
            batch.push(decoder::read::<OwnedPoint>(input, &self.0)?.view());
            return Ok(());
        }
        if flags & HAS_SLOT != 0 {
            expected.slot = u32::from_le_bytes(input.array()?);
        }
        if flags & HAS_TIME != 0 {
            expected.time = Timestamp(input.fixed()?);
        }
        if flags & HAS_START != 0 {
            expected.start = Timestamp(input.fixed()?);
        }
        let Expected { slot, time, start } = *expected;
        let series = self.0.series.current(slot)?;
        expected.slot += 1;
        let number = match flags & KIND {
            FLOAT => Number::Double(f32::from_le_bytes(input.array()?).into()),
            DOUBLE => Number::Double(f64::from_bits(input.fixed()?)),
            INT => Number::Int(input.fixed()? as i64),
            STALE => {
                batch.push(Point::stale(series, time));
                return Ok(());
            }
            _ => return Err(StateError::Damaged),
        };
        let value = Value::Number(number);
        batch.push(Point { series, time, start, flags: 0, value, exemplars: &[] });
        Ok(())
    }
}
