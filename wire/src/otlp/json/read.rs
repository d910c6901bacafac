//! Transcodes OTLP/JSON to protobuf. No tree is built, so memory use follows the size of the
//! output.
//!
//! Like the OpenTelemetry Collector, it also accepts snake_case keys, enum names and quoted
//! numbers.

use std::fmt;

use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use serde::de::{self, DeserializeSeed, IgnoredAny, Unexpected, Visitor};

use super::schema::{Field, REQUEST, Schema, Type};
use crate::DecodeError;
use crate::proto::Put;

/// Converts a request in OTLP/JSON to protobuf.
pub fn to_protobuf(json: &[u8]) -> Result<Vec<u8>, DecodeError> {
    let mut out = Vec::new();
    let json = json.strip_prefix(crate::text::BYTE_ORDER_MARK).unwrap_or(json);
    let mut parser = serde_json::Deserializer::from_slice(json);
    de::Deserializer::deserialize_map(&mut parser, Object { schema: REQUEST, out: &mut out })
        .and_then(|()| parser.end())
        .map_err(|error| DecodeError::malformed(format_args!("bad OTLP/JSON: {error}")))?;
    Ok(out)
}

/// Writes a JSON object's members as the fields of a protobuf message.
struct Object<'a> {
    schema: &'static Schema,
    out: &'a mut Vec<u8>,
}

impl<'de> Visitor<'de> for Object<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(field) = members.next_key_seed(Key(self.schema))? {
            match field {
                Some(field) => {
                    members.next_value_seed(Member {
                        field,
                        expects_array: field.repeated,
                        out: self.out,
                    })?;
                }
                None => {
                    members.next_value::<IgnoredAny>()?;
                }
            }
        }
        Ok(())
    }
}

/// Finds the protobuf field that a JSON key names.
struct Key(&'static Schema);

impl<'de> DeserializeSeed<'de> for Key {
    type Value = Option<&'static Field>;

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_str(self)
    }
}

impl Visitor<'_> for Key {
    type Value = Option<&'static Field>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<Self::Value, E> {
        let snake = |field: &&Field| {
            let letters = key.bytes().filter(|&byte| byte != b'_');
            letters.eq(field.name.bytes().map(|byte| byte.to_ascii_lowercase()))
        };
        Ok(self.0.iter().find(|field| field.name == key).or_else(|| self.0.iter().find(snake)))
    }
}

/// Writes a JSON member's value, or one item of its array, as a protobuf field.
struct Member<'a> {
    field: &'static Field,
    /// Whether the JSON value must be an array.
    expects_array: bool,
    out: &'a mut Vec<u8>,
}

impl Member<'_> {
    /// The field's type, or `None` if an array is expected here.
    fn kind(&self) -> Option<Type> {
        if self.expects_array { None } else { Some(self.field.kind) }
    }

    /// Writes an integer. Returns `None` if the field cannot hold it.
    fn integer(&mut self, value: i128) -> Option<()> {
        let number = self.field.number;
        let kind = self.kind()?;
        let out = &mut *self.out;
        match kind {
            Type::Uint32 => out.put_varint(number, u32::try_from(value).ok()?.into()),
            Type::Temporality => out.put_varint(number, i32::try_from(value).ok()? as u64),
            Type::Sint32 => out.put_sint32(number, value.try_into().ok()?),
            Type::Uint64 => out.put_varint(number, value.try_into().ok()?),
            Type::Int64 => out.put_varint(number, i64::try_from(value).ok()? as u64),
            Type::Fixed64 => out.put_fixed64(number, value.try_into().ok()?),
            Type::Sfixed64 => out.put_fixed64(number, i64::try_from(value).ok()? as u64),
            Type::Double => out.put_double(number, value as f64),
            _ => return None,
        }
        Some(())
    }

    fn float(&mut self, value: f64) -> Option<()> {
        match self.kind()? {
            Type::Double => self.out.put_double(self.field.number, value),
            _ if value.fract() == 0.0 => self.integer(value as i128)?,
            _ => return None,
        }
        Some(())
    }

    fn string(&mut self, text: &str) -> Option<()> {
        let number = self.field.number;
        match (self.kind()?, text) {
            (Type::Text, _) => self.out.put_bytes(number, text.as_bytes()),
            (Type::Id, _) => self.out.put_bytes(number, &crate::text::from_hex(text)?),
            (Type::Bytes, _) => {
                let text = text.trim_end_matches('=');
                let bytes = STANDARD_NO_PAD.decode(text).or_else(|_| URL_SAFE_NO_PAD.decode(text));
                self.out.put_bytes(number, &bytes.ok()?);
            }
            (Type::Temporality, "AGGREGATION_TEMPORALITY_UNSPECIFIED") => self.integer(0)?,
            (Type::Temporality, "AGGREGATION_TEMPORALITY_DELTA") => self.integer(1)?,
            (Type::Temporality, "AGGREGATION_TEMPORALITY_CUMULATIVE") => self.integer(2)?,
            (Type::Double, _) => self.float(text.parse().ok()?)?,
            _ => self.integer(text.parse().ok()?)?,
        }
        Some(())
    }

    /// Turns a value that could not be written into serde's error, which names what was `found`.
    fn or_invalid<E: de::Error>(
        &self,
        written: Option<()>,
        found: Unexpected<'_>,
    ) -> Result<(), E> {
        written.ok_or_else(|| E::invalid_value(found, self))
    }
}

impl<'de> DeserializeSeed<'de> for Member<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Member<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} `{}`",
            if self.expects_array { "an array for" } else { "a valid" },
            self.field.name
        )
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        if !matches!(self.kind(), Some(Type::Bool)) {
            return Err(E::invalid_value(Unexpected::Bool(value), &self));
        }
        self.out.put_varint(self.field.number, value.into());
        Ok(())
    }

    fn visit_i64<E: de::Error>(mut self, value: i64) -> Result<(), E> {
        let written = self.integer(value.into());
        self.or_invalid(written, Unexpected::Signed(value))
    }

    fn visit_u64<E: de::Error>(mut self, value: u64) -> Result<(), E> {
        let written = self.integer(value.into());
        self.or_invalid(written, Unexpected::Unsigned(value))
    }

    fn visit_f64<E: de::Error>(mut self, value: f64) -> Result<(), E> {
        let written = self.float(value);
        self.or_invalid(written, Unexpected::Float(value))
    }

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<(), E> {
        let written = self.string(text);
        self.or_invalid(written, Unexpected::Other("string"))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if !self.expects_array {
            return Err(de::Error::invalid_value(Unexpected::Seq, &self));
        }
        let field = self.field;
        while items
            .next_element_seed(Member { field, expects_array: false, out: self.out })?
            .is_some()
        {}
        Ok(())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, members: A) -> Result<(), A::Error> {
        let Some(Type::Message(schema)) = self.kind() else {
            return Err(de::Error::invalid_value(Unexpected::Map, &self));
        };
        let fill = |out: &mut Vec<u8>| Object { schema: schema(), out }.visit_map(members);
        self.out.put_nested(self.field.number, fill)
    }
}
