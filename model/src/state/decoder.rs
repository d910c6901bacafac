//! The serde deserializer of stored state. [`tags`] has the format.

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, IgnoredAny, Visitor};

use super::bytes::{Input, StateError};
use super::tags;
use super::translation::Translation;

/// How deeply values may nest, so that damaged bytes cannot overflow the stack.
const MAX_DEPTH: u32 = 400;

pub(super) struct Decoder<'a, 'de> {
    input: &'a mut Input<'de>,
    /// The names read so far, in order.
    names: &'a mut Vec<&'de str>,
    translation: &'a Translation,
    depth: u32,
    /// The last integer that was read with [`tags::FIXED`].
    last_fixed: u64,
}

/// Reads one value that was written on its own.
pub(super) fn read<'de, T: Deserialize<'de>>(
    input: &mut Input<'de>,
    translation: &Translation,
) -> Result<T, StateError> {
    T::deserialize(&mut Decoder::new(input, &mut Vec::new(), translation))
}

impl<'a, 'de> Decoder<'a, 'de> {
    pub(super) fn new(
        input: &'a mut Input<'de>,
        names: &'a mut Vec<&'de str>,
        translation: &'a Translation,
    ) -> Self {
        Self { input, names, translation, depth: 0, last_fixed: 0 }
    }

    /// Reads the name of a field or a variant.
    #[inline]
    fn name(&mut self) -> Result<BorrowedStrDeserializer<'de, StateError>, StateError> {
        let position = (self.input.varint()? as usize).wrapping_sub(1);
        if position == self.names.len() {
            self.names.push(self.input.text()?);
        }
        match self.names.get(position) {
            Some(name) => Ok(BorrowedStrDeserializer::new(name)),
            None => Err(StateError::Damaged),
        }
    }

    /// Reads a value that contains others with `visit`, and then the byte that ends it, if any.
    #[inline]
    fn nested<T>(
        &mut self,
        end: Option<u8>,
        visit: impl FnOnce(&mut Self) -> Result<T, StateError>,
    ) -> Result<T, StateError> {
        if self.depth == MAX_DEPTH {
            return Err(StateError::Damaged);
        }
        self.depth += 1;
        let value = visit(self)?;
        self.depth -= 1;
        if let Some(end) = end
            && self.input.byte()? != end
        {
            return Err(StateError::Damaged);
        }
        Ok(value)
    }

    /// Reads the rest of a number or an id, whose tag has been read. Anything else is `None`.
    #[inline]
    fn unsigned(&mut self, tag: u8) -> Result<Option<u64>, StateError> {
        Ok(Some(match tag {
            ..tags::SMALL_LIMIT => tag.into(),
            tags::VARINT => self.input.varint()?,
            tags::FIXED => {
                self.last_fixed = self.input.fixed()?;
                self.last_fixed
            }
            tags::SAME_FIXED => self.last_fixed,
            tags::SERIES..=tags::ATTRS => {
                let slot = self.input.varint_u32()?;
                let generation = self.input.varint_u32()?;
                self.translation.id_bits(tag, slot, generation)
            }
            _ => return Ok(None),
        }))
    }
}

impl<'de> Deserializer<'de> for &mut Decoder<'_, 'de> {
    type Error = StateError;

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, StateError> {
        let tag = self.input.byte()?;
        if let Some(number) = self.unsigned(tag)? {
            return visitor.visit_u64(number);
        }
        match tag {
            tags::NEGATIVE => visitor.visit_i64(!self.input.varint()? as i64),
            tags::ZERO => visitor.visit_f64(0.0),
            tags::FLOAT => visitor.visit_f32(f32::from_le_bytes(self.input.array()?)),
            tags::DOUBLE => visitor.visit_f64(f64::from_le_bytes(self.input.array()?)),
            tags::FALSE | tags::TRUE => visitor.visit_bool(tag == tags::TRUE),
            tags::UNIT => visitor.visit_unit(),
            tags::NONE => visitor.visit_none(),
            tags::SOME => self.nested(None, |inner| visitor.visit_some(inner)),
            tags::TEXT => visitor.visit_borrowed_str(self.input.text()?),
            tags::BYTES => visitor.visit_borrowed_bytes(self.input.bytes()?),
            tags::SEQUENCE => self.nested(Some(tags::END), |inner| visitor.visit_seq(inner)),
            tags::MAP => self.nested(Some(tags::END), |inner| visitor.visit_map(inner)),
            tags::STRUCT => self.nested(Some(0), |inner| visitor.visit_map(Fields(inner))),
            tags::VARIANT => self.nested(None, |inner| visitor.visit_enum(inner)),
            _ => Err(StateError::Damaged),
        }
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, StateError> {
        // A plain number must never become an id, since it would name an arbitrary series.
        if let Some(tag) = tags::of_id(name)
            && self.input.peek()? != tag
        {
            return Err(StateError::Damaged);
        }
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl<'de> de::SeqAccess<'de> for &mut Decoder<'_, 'de> {
    type Error = StateError;

    #[inline]
    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, StateError> {
        if self.input.peek()? == tags::END {
            return Ok(None);
        }
        seed.deserialize(&mut **self).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for &mut Decoder<'_, 'de> {
    type Error = StateError;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, StateError> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(
        &mut self,
        seed: V,
    ) -> Result<V::Value, StateError> {
        seed.deserialize(&mut **self)
    }
}

/// The fields of a struct.
struct Fields<'b, 'a, 'de>(&'b mut Decoder<'a, 'de>);

impl<'de> de::MapAccess<'de> for Fields<'_, '_, 'de> {
    type Error = StateError;

    #[inline]
    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, StateError> {
        if self.0.input.peek()? == 0 {
            return Ok(None);
        }
        seed.deserialize(self.0.name()?).map(Some)
    }

    #[inline]
    fn next_value_seed<V: DeserializeSeed<'de>>(
        &mut self,
        seed: V,
    ) -> Result<V::Value, StateError> {
        seed.deserialize(&mut *self.0)
    }
}

impl<'de> de::EnumAccess<'de> for &mut Decoder<'_, 'de> {
    type Error = StateError;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(
        self,
        seed: V,
    ) -> Result<(V::Value, Self), StateError> {
        Ok((seed.deserialize(self.name()?)?, self))
    }
}

impl<'de> de::VariantAccess<'de> for &mut Decoder<'_, 'de> {
    type Error = StateError;

    fn unit_variant(self) -> Result<(), StateError> {
        IgnoredAny::deserialize(self).map(drop)
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(
        self,
        seed: T,
    ) -> Result<T::Value, StateError> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, StateError> {
        self.deserialize_any(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, StateError> {
        self.deserialize_any(visitor)
    }
}
