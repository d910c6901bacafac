//! Writes components' state and batches of points to bytes that another process can read.
//!
//! State is any value that derives serde's traits. It may name series and their parts by their ids:
//! a [`StateWriter`] stores each series that is named once, and a [`StateReader`] interns it and
//! gives the value the new id. The id of an evicted series is read as an id that is in no store.
//!
//! Fields and enum variants are stored by name. So a later release still reads a stored struct after
//! it has reordered or removed fields, added one with `#[serde(default)]`, or renamed one with
//! `#[serde(alias)]`.
//!
//! A restored component must behave exactly as the saved one would have. Its results may therefore
//! not depend on the order of series ids, nor on that of a `HashMap`. [`OrderedMap`], [`OrderedSet`]
//! and [`Slab`] keep their order, and any hash map will do for look-ups alone.

mod batch_log;
mod bytes;
mod decoder;
mod dictionary;
mod encoder;
mod points;
mod slab;
mod tags;
#[cfg(test)]
mod tests;
mod translation;

pub use batch_log::{BatchReader, BatchWriter};
use bytes::Input;
pub use bytes::StateError;
use decoder::Decoder;
use dictionary::DictionaryWriter;
use encoder::Encoder;
pub use encoder::Sink;
use serde::{Deserialize, Serialize};
pub use slab::Slab;
use translation::Translation;

use crate::store::Store;

/// A hash map that iterates in an order which depends only on its insertions and removals.
pub type OrderedMap<K, V> = indexmap::IndexMap<K, V, ahash::RandomState>;
/// A hash set that iterates in an order which depends only on its insertions and removals.
pub type OrderedSet<T> = indexmap::IndexSet<T, ahash::RandomState>;

/// The first byte of stored state. The values follow, then the dictionary of the series that they
/// name, and last the dictionary's offset in eight little-endian bytes.
const VERSION: u8 = 1;

/// Writes values one after another.
pub struct StateWriter(Encoder);

impl Default for StateWriter {
    fn default() -> Self {
        Self(Encoder::new(vec![VERSION]))
    }
}

impl StateWriter {
    /// Creates a writer that gives its bytes to `sink` in pieces of about a MiB, but for the last.
    pub fn with_sink(sink: Sink) -> Self {
        let mut writer = Self::default();
        writer.0.pieces.sink = Some(sink);
        writer
    }

    /// Adds a value.
    pub fn write<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), StateError> {
        self.0.last_fixed = 0;
        value.serialize(&mut self.0)
    }

    /// Adds the names and labels of the series that the values name, and returns all of the bytes
    /// that no sink has had.
    pub fn finish(self, store: &Store) -> Result<Vec<u8>, StateError> {
        let (mut out, named, mut pieces) = self.0.into_parts();
        let offset = pieces.handed_on + out.len() as u64;
        DictionaryWriter::default().define_named(&named, store, &mut pieces, &mut out)?;
        out.extend(offset.to_le_bytes());
        Ok(out)
    }
}

/// Reads the values of a [`StateWriter`], in the order in which they were written.
pub struct StateReader<'a> {
    input: Input<'a>,
    names: Vec<&'a str>,
    translation: Translation,
}

impl<'a> StateReader<'a> {
    /// Interns the series that the stored values name. `store` must not be swept until the values
    /// have been read, and are held.
    pub fn open(bytes: &'a [u8], store: &mut Store) -> Result<Self, StateError> {
        let (bytes, offset) = bytes.split_last_chunk().ok_or(StateError::Damaged)?;
        let offset = u64::from_le_bytes(*offset) as usize;
        let (values, dictionary) = bytes.split_at_checked(offset).ok_or(StateError::Damaged)?;
        let mut input = Input(values);
        match input.byte()? {
            VERSION => {}
            other => return Err(StateError::Version(other)),
        }
        let mut translation = Translation::default();
        dictionary::read(&mut Input(dictionary), &mut translation, store)?;
        Ok(Self { input, names: Vec::new(), translation })
    }

    /// Reads the next value.
    pub fn read<T: Deserialize<'a>>(&mut self) -> Result<T, StateError> {
        T::deserialize(&mut Decoder::new(&mut self.input, &mut self.names, &self.translation))
    }
}

/// Appends a value that names no series to `out`.
pub fn write_plain<T: Serialize + ?Sized>(value: &T, out: &mut Vec<u8>) -> Result<(), StateError> {
    encoder::append(value, out)
}

/// Reads what [`write_plain`] wrote at the start of `bytes`, and moves `bytes` past it.
pub fn read_plain<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T, StateError> {
    let mut input = Input(bytes);
    let value = decoder::read(&mut input, &Translation::default())?;
    *bytes = input.0;
    Ok(value)
}
