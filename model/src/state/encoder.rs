//! The serde serializer of stored state. [`tags`] has the format.
//!
//! A general format does not serve here: ids must be translated between stores, and a field's name
//! must cost one byte, since a gateway saves millions of small structs while its pipelines wait.

use serde::ser::{self, Serialize};

use super::bytes::{StateError, put_bytes, put_varint};
use super::tags;

/// The size of the cache of names that have been written.
const CACHED_NAMES: usize = 1024;

/// The slots of one of the store's tables that the written values name, as a bit set.
#[derive(Default)]
pub(super) struct Slots(Vec<u64>);

impl Slots {
    /// Adds a slot, and returns whether it is new.
    #[inline]
    pub(super) fn insert(&mut self, slot: u32) -> bool {
        let word = slot as usize / 64;
        if self.0.len() <= word {
            self.0.resize(word + 1, 0);
        }
        let bit = 1 << (slot % 64);
        let is_new = self.0[word] & bit == 0;
        self.0[word] |= bit;
        is_new
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = u32> {
        (0..self.0.len() as u32 * 64)
            .filter(|slot| self.0[*slot as usize / 64] >> (slot % 64) & 1 == 1)
    }
}

/// The series and the parts of series that the written values name.
#[derive(Default)]
pub(super) struct Named {
    pub series: Slots,
    pub metrics: Slots,
    pub origins: Slots,
    pub attrs: Slots,
}

/// Takes the pieces of a large output as they are made.
pub type Sink = Box<dyn FnMut(Vec<u8>)>;

/// The size at which a piece of the output goes to the sink.
const PIECE_BYTES: usize = 1 << 20;

/// Hands the output on in pieces, if there is a sink.
#[derive(Default)]
pub(super) struct Pieces {
    pub sink: Option<Sink>,
    /// The bytes that have gone to the sink.
    pub handed_on: u64,
}

impl Pieces {
    #[inline]
    pub(super) fn hand_on_if_full(&mut self, out: &mut Vec<u8>) {
        if out.len() >= PIECE_BYTES
            && let Some(sink) = &mut self.sink
        {
            self.handed_on += out.len() as u64;
            sink(std::mem::replace(out, Vec::with_capacity(PIECE_BYTES + PIECE_BYTES / 16)));
        }
    }
}

pub(super) struct Encoder {
    out: Vec<u8>,
    pub pieces: Pieces,
    named: Named,
    /// The names written so far, in order.
    names: Vec<&'static str>,
    /// Guesses of a name's position in `names`, by the name's address. Empty until there is a name.
    cache: Vec<u16>,
    /// The tag of the id whose bits are the next number.
    pending_id: Option<u8>,
    /// The last integer that was written with [`tags::FIXED`]. 0 at the start of an outermost value.
    pub last_fixed: u64,
}

/// Appends one value to `out`, with no dictionary.
pub(super) fn append<T: Serialize + ?Sized>(value: &T, out: &mut Vec<u8>) -> Done {
    let mut encoder = Encoder::new(std::mem::take(out));
    let outcome = value.serialize(&mut encoder);
    *out = encoder.out;
    outcome
}

impl Encoder {
    pub(super) fn new(out: Vec<u8>) -> Self {
        Self {
            out,
            pieces: Pieces::default(),
            named: Named::default(),
            names: Vec::new(),
            cache: Vec::new(),
            pending_id: None,
            last_fixed: 0,
        }
    }

    pub(super) fn into_parts(self) -> (Vec<u8>, Named, Pieces) {
        (self.out, self.named, self.pieces)
    }

    #[inline]
    fn tag(&mut self, tag: u8) -> Done {
        self.out.push(tag);
        Ok(())
    }

    #[inline]
    fn tagged(&mut self, tag: u8, bytes: &[u8]) -> Done {
        self.out.push(tag);
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    #[inline]
    fn name(&mut self, name: &'static str) {
        let bucket = (name.as_ptr().addr() ^ name.len() << 5) % CACHED_NAMES;
        let guess = self.cache.get(bucket).map_or(0, |&position| usize::from(position));
        match self.names.get(guess) {
            Some(&known) if std::ptr::eq(known, name) => {
                put_varint(&mut self.out, guess as u64 + 1)
            }
            _ => self.uncached_name(name, bucket),
        }
    }

    #[cold]
    fn uncached_name(&mut self, name: &'static str, bucket: usize) {
        let known = self.names.iter().position(|&known| std::ptr::eq(known, name));
        let position = known.unwrap_or(self.names.len());
        put_varint(&mut self.out, position as u64 + 1);
        if known.is_none() {
            put_bytes(&mut self.out, name.as_bytes());
            self.names.push(name);
        }
        self.cache.resize(CACHED_NAMES, 0);
        self.cache[bucket] = position as u16;
    }

    #[inline]
    fn variant(&mut self, name: &'static str) {
        self.out.push(tags::VARIANT);
        self.name(name);
    }

    /// Writes an id, whose `bits` are its generation above its slot.
    #[inline]
    fn id(&mut self, tag: u8, bits: u64) {
        let slot = bits as u32;
        let slots = match tag {
            tags::SERIES => &mut self.named.series,
            tags::METRIC => &mut self.named.metrics,
            tags::ORIGIN => &mut self.named.origins,
            _ => &mut self.named.attrs,
        };
        // The last slot is that of `SeriesId::PENDING`, which names nothing.
        if slot != u32::MAX {
            slots.insert(slot);
        }
        self.out.push(tag);
        put_varint(&mut self.out, slot.into());
        put_varint(&mut self.out, bits >> 32);
    }
}

type Done = Result<(), StateError>;

/// Implements serde's methods for narrow numbers by those for wide ones.
macro_rules! widen {
    ($($method:ident($narrow:ty) => $wide:ident),*) => {$(
        #[inline]
        fn $method(self, value: $narrow) -> Done {
            self.$wide(value.into())
        }
    )*};
}

impl ser::Serializer for &mut Encoder {
    type Ok = ();
    type Error = StateError;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    widen!(
        serialize_i8(i8) => serialize_i64, serialize_i16(i16) => serialize_i64,
        serialize_i32(i32) => serialize_i64, serialize_u8(u8) => serialize_u64,
        serialize_u16(u16) => serialize_u64, serialize_u32(u32) => serialize_u64
    );

    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline]
    fn serialize_bool(self, value: bool) -> Done {
        self.tag(if value { tags::TRUE } else { tags::FALSE })
    }

    #[inline]
    fn serialize_i64(self, value: i64) -> Done {
        if value >= 0 {
            return self.serialize_u64(value as u64);
        }
        self.out.push(tags::NEGATIVE);
        put_varint(&mut self.out, !value as u64);
        Ok(())
    }

    #[inline]
    fn serialize_u64(self, value: u64) -> Done {
        if let Some(tag) = self.pending_id.take() {
            self.id(tag, value);
        } else if value < tags::SMALL_LIMIT.into() {
            self.out.push(value as u8);
        } else if value < 1 << 42 {
            self.out.push(tags::VARINT);
            put_varint(&mut self.out, value);
        } else if value == self.last_fixed {
            self.out.push(tags::SAME_FIXED);
        } else {
            self.last_fixed = value;
            self.tagged(tags::FIXED, &value.to_le_bytes())?;
        }
        Ok(())
    }

    #[inline]
    fn serialize_f32(self, value: f32) -> Done {
        self.tagged(tags::FLOAT, &value.to_le_bytes())
    }

    #[inline]
    fn serialize_f64(self, value: f64) -> Done {
        if value.to_bits() == 0 {
            self.tag(tags::ZERO)
        } else if f64::from(value as f32) == value {
            self.serialize_f32(value as f32)
        } else {
            self.tagged(tags::DOUBLE, &value.to_le_bytes())
        }
    }

    fn serialize_char(self, value: char) -> Done {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Done {
        self.out.push(tags::TEXT);
        put_bytes(&mut self.out, value.as_bytes());
        Ok(())
    }

    fn serialize_bytes(self, value: &[u8]) -> Done {
        self.out.push(tags::BYTES);
        put_bytes(&mut self.out, value);
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Done {
        self.tag(tags::NONE)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        self.out.push(tags::SOME);
        value.serialize(self)
    }

    #[inline]
    fn serialize_unit(self) -> Done {
        self.tag(tags::UNIT)
    }

    fn serialize_unit_struct(self, _: &'static str) -> Done {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Done {
        self.variant(variant);
        self.serialize_unit()
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Done {
        self.pending_id = tags::of_id(name);
        value.serialize(self)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Done {
        self.variant(variant);
        value.serialize(self)
    }

    #[inline]
    fn serialize_seq(self, _: Option<usize>) -> Result<Self, StateError> {
        self.out.push(tags::SEQUENCE);
        Ok(self)
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<Self, StateError> {
        self.serialize_seq(None)
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &'static str, _: usize) -> Result<Self, StateError> {
        self.serialize_seq(None)
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Self, StateError> {
        self.variant(variant);
        self.serialize_seq(None)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self, StateError> {
        self.out.push(tags::MAP);
        Ok(self)
    }

    #[inline]
    fn serialize_struct(self, _: &'static str, _: usize) -> Result<Self, StateError> {
        self.out.push(tags::STRUCT);
        Ok(self)
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        fields: usize,
    ) -> Result<Self, StateError> {
        self.variant(variant);
        self.serialize_struct(name, fields)
    }
}

/// Implements serde's traits for the elements of sequences, tuples and maps.
macro_rules! elements {
    ($($kind:ident: $($method:ident),*;)*) => {$(
        impl ser::$kind for &mut Encoder {
            type Ok = ();
            type Error = StateError;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
                self.pieces.hand_on_if_full(&mut self.out);
                value.serialize(&mut **self)
            })*

            #[inline]
            fn end(self) -> Done {
                self.tag(tags::END)
            }
        }
    )*};
}

elements! {
    SerializeSeq: serialize_element;
    SerializeTuple: serialize_element;
    SerializeTupleStruct: serialize_field;
    SerializeTupleVariant: serialize_field;
    SerializeMap: serialize_key, serialize_value;
}

/// Implements serde's traits for named fields.
macro_rules! fields {
    ($($kind:ident),*) => {$(
        impl ser::$kind for &mut Encoder {
            type Ok = ();
            type Error = StateError;

            #[inline]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Done {
                self.name(name);
                value.serialize(&mut **self)
            }

            #[inline]
            fn end(self) -> Done {
                self.tag(0)
            }
        }
    )*};
}

fields!(SerializeStruct, SerializeStructVariant);
