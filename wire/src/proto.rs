//! Reads and writes protobuf's wire format, without a schema.

use std::cell::Cell;

use crate::error::{DecodeError, Result};

const VARINT: u8 = 0;
const FIXED64: u8 = 1;
const BYTES: u8 = 2;
const FIXED32: u8 = 5;

/// A field's value. The accessors fail if it has another wire type than the schema says.
#[derive(Clone, Copy)]
pub(crate) enum Field<'a> {
    Varint(u64),
    Fixed64(u64),
    Bytes(&'a [u8]),
    Fixed32,
}

#[cold]
fn bad_protobuf(cause: &str) -> DecodeError {
    DecodeError::malformed(format_args!("bad protobuf: {cause}"))
}

fn mistyped() -> DecodeError {
    bad_protobuf("a field has the wrong wire type")
}

impl<'a> Field<'a> {
    #[inline]
    pub(crate) fn varint(self) -> Result<u64> {
        if let Self::Varint(value) = self { Ok(value) } else { Err(mistyped()) }
    }

    pub(crate) fn sint32(self) -> Result<i32> {
        let zigzag = self.varint()? as u32;
        Ok((zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }

    #[inline]
    pub(crate) fn fixed64(self) -> Result<u64> {
        if let Self::Fixed64(value) = self { Ok(value) } else { Err(mistyped()) }
    }

    #[inline]
    pub(crate) fn double(self) -> Result<f64> {
        self.fixed64().map(f64::from_bits)
    }

    #[inline]
    pub(crate) fn bytes(self) -> Result<&'a [u8]> {
        if let Self::Bytes(bytes) = self { Ok(bytes) } else { Err(mistyped()) }
    }

    pub(crate) fn text(self) -> Result<&'a str> {
        str::from_utf8(self.bytes()?).map_err(|_| DecodeError::malformed("a string is not UTF-8"))
    }

    /// Visits the items of a repeated `fixed64` or `double`, packed or not.
    pub(crate) fn each_fixed64(self, mut visit: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let Self::Bytes(packed) = self else { return visit(self.fixed64()?) };
        let (items, []) = packed.as_chunks() else {
            return Err(bad_protobuf("a list is cut short"));
        };
        items.iter().try_for_each(|&item| visit(u64::from_le_bytes(item)))
    }

    /// Visits the items of a repeated varint, packed or not.
    pub(crate) fn each_varint(self, mut visit: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let Self::Bytes(packed) = self else { return visit(self.varint()?) };
        let mut items = Fields(packed);
        while !items.0.is_empty() {
            visit(items.varint()?)?;
        }
        Ok(())
    }
}

/// A reader of a message's fields. It holds the bytes that are still unread.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// Reads the next field's number and value. Returns `None` at the end of the message.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Result<Option<(u64, Field<'a>)>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let tag = self.varint()?;
        let field = match tag as u8 & 7 {
            _ if tag < 8 => return Err(bad_protobuf("a field has the number 0")),
            BYTES => {
                let length = self.varint()?;
                Field::Bytes(self.take(usize::try_from(length).unwrap_or(usize::MAX))?)
            }
            FIXED64 => {
                let (value, rest) = self.0.split_first_chunk().ok_or_else(cut_short)?;
                self.0 = rest;
                Field::Fixed64(u64::from_le_bytes(*value))
            }
            VARINT => Field::Varint(self.varint()?),
            FIXED32 => self.take(4).map(|_| Field::Fixed32)?,
            _ => return Err(bad_protobuf("a field has an unknown wire type")),
        };
        Ok(Some((tag >> 3, field)))
    }

    #[inline(always)]
    pub(crate) fn varint(&mut self) -> Result<u64> {
        if let [byte @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Ok(u64::from(*byte));
        }
        let mut value = 0;
        for (index, &byte) in self.0.iter().take(10).enumerate() {
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.0 = &self.0[index + 1..];
                return Ok(value);
            }
        }
        Err(cut_short())
    }

    #[inline(always)]
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or_else(cut_short)
    }
}

fn cut_short() -> DecodeError {
    bad_protobuf("a message is cut short")
}

/// Visits the fields of `message` that have the number `wanted`.
#[inline]
pub(crate) fn each_field<'a>(
    message: &'a [u8],
    wanted: u64,
    mut visit: impl FnMut(Field<'a>) -> Result<()>,
) -> Result<()> {
    let mut fields = Fields(message);
    while let Some((number, field)) = fields.next()? {
        if number == wanted {
            visit(field)?;
        }
    }
    Ok(())
}

/// Visits each field of `message` with its number, its value, and its encoded bytes, tag included.
pub(crate) fn each_raw_field<'a>(
    message: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>, &'a [u8]) -> Result<()>,
) -> Result<()> {
    let mut fields = Fields(message);
    loop {
        let rest = fields.0;
        let Some((number, field)) = fields.next()? else { return Ok(()) };
        visit(number, field, &rest[..rest.len() - fields.0.len()])?;
    }
}

/// The number of bytes that `value` takes as a varint.
#[inline]
pub(crate) fn varint_size(value: u64) -> usize {
    (value | 1).ilog2() as usize / 7 + 1
}

/// Appends protobuf fields to a buffer. Field numbers must be below 16, so that a tag is one byte.
pub(crate) trait Put {
    fn put_raw_varint(&mut self, value: u64);
    fn put_varint(&mut self, number: u8, value: u64);
    fn put_fixed64(&mut self, number: u8, value: u64);
    /// Writes the tag and length of a field whose bytes the caller appends next.
    fn put_header(&mut self, number: u8, length: usize);
    fn put_bytes(&mut self, number: u8, bytes: &[u8]);
    /// Like [`put_nested`](Self::put_nested), for content that is expected to be about `last` bytes
    /// long. Sets `last` to the real length, as the guess for the next call.
    fn put_like<R>(
        &mut self,
        number: u8,
        last: &Cell<usize>,
        fill: impl FnOnce(&mut Self) -> R,
    ) -> R;

    /// Writes a length-delimited field that holds whatever `fill` appends.
    #[inline]
    fn put_nested<R>(&mut self, number: u8, fill: impl FnOnce(&mut Self) -> R) -> R {
        // Guess that the content takes 300 bytes, the usual size of a series or a point with its
        // labels. The guess decides how much room is reserved for the field's length.
        self.put_like(number, &Cell::new(300), fill)
    }

    #[inline]
    fn put_double(&mut self, number: u8, value: f64) {
        self.put_fixed64(number, value.to_bits());
    }

    fn put_sint32(&mut self, number: u8, value: i32) {
        self.put_varint(number, u64::from(((value << 1) ^ (value >> 31)) as u32));
    }

    /// Writes a varint field, unless it is 0, which proto3 leaves out.
    #[inline]
    fn put_nonzero(&mut self, number: u8, value: u64) {
        if value != 0 {
            self.put_varint(number, value);
        }
    }

    /// Writes a string field, unless it is empty, which proto3 leaves out.
    fn put_text(&mut self, number: u8, text: &str) {
        if !text.is_empty() {
            self.put_bytes(number, text.as_bytes());
        }
    }
}

impl Put for Vec<u8> {
    #[inline]
    fn put_raw_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    #[inline]
    fn put_varint(&mut self, number: u8, value: u64) {
        self.push(number << 3 | VARINT);
        self.put_raw_varint(value);
    }

    #[inline]
    fn put_fixed64(&mut self, number: u8, value: u64) {
        self.push(number << 3 | FIXED64);
        self.extend_from_slice(&value.to_le_bytes());
    }

    #[inline]
    fn put_header(&mut self, number: u8, length: usize) {
        self.push(number << 3 | BYTES);
        self.put_raw_varint(length as u64);
    }

    #[inline]
    fn put_bytes(&mut self, number: u8, bytes: &[u8]) {
        self.put_header(number, bytes.len());
        self.extend_from_slice(bytes);
    }

    #[inline]
    fn put_like<R>(
        &mut self,
        number: u8,
        last: &Cell<usize>,
        fill: impl FnOnce(&mut Self) -> R,
    ) -> R {
        // The content's length comes before it, but is not known yet. Reserve as many bytes for it
        // as the previous length took, and move the content if the real length takes more or fewer.
        let header = self.len() + 1;
        let room = varint_size(last.get() as u64).min(3);
        self.extend_from_slice(&[number << 3 | BYTES, 0, 0, 0]);
        let start = header + room;
        self.truncate(start);
        let result = fill(self);
        let length = self.len() - start;
        let size = varint_size(length as u64);
        last.set(length);
        if size != room {
            self.resize(self.len().max(header + size + length), 0);
            self.copy_within(start..start + length, header + size);
            self.truncate(header + size + length);
        }
        for (index, byte) in self[header..header + size].iter_mut().enumerate() {
            *byte = (length >> (7 * index)) as u8 & 0x7f | u8::from(index + 1 < size) << 7;
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nested_field_equals_one_of_known_length() {
        for length in [0, 1, 127, 128, 16_383, 16_384, 2_097_152] {
            let content: Vec<u8> = (0..length).map(|n| n as u8).collect();
            let mut nested = vec![9];
            let mut direct = vec![9];
            nested.put_nested(3, |out| out.extend_from_slice(&content));
            direct.put_bytes(3, &content);
            assert!(nested == direct, "{length}");
            for last in [0, 300, 20_000, 1 << 30] {
                nested.truncate(1);
                nested.put_like(3, &Cell::new(last), |out| out.extend_from_slice(&content));
                assert!(nested == direct, "{length} after {last}");
            }
        }
    }
}
