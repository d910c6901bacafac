//! Transcodes an OTLP request from protobuf to JSON.

use std::io::{self, Write};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

use super::schema::{REQUEST, Schema, Type};
use crate::limits::push_bucket;
use crate::proto::{Field, Fields};

/// Converts a request from [`OtlpEncoder`] to one line of OTLP/JSON, newline included. It relies on
/// that encoder to keep the items of a repeated field together.
///
/// [`OtlpEncoder`]: crate::otlp::OtlpEncoder
pub fn from_protobuf(request: &[u8]) -> io::Result<Vec<u8>> {
    let mut out = Vec::with_capacity(2 * request.len());
    write_message(&mut out, REQUEST, request).map_err(io::Error::other)?;
    out.push(b'\n');
    Ok(out)
}

type WriteResult = Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// Writes a comma, unless the next value is the first of its object, array or member.
fn separate(out: &mut Vec<u8>) {
    if !matches!(out.last(), Some(b'{' | b'[' | b':')) {
        out.push(b',');
    }
}

fn write_message(out: &mut Vec<u8>, schema: &Schema, bytes: &[u8]) -> WriteResult {
    out.push(b'{');
    let mut open_list = None;
    let mut fields = Fields(bytes);
    while let Some((number, wire)) = fields.next()? {
        let Some(field) = schema.iter().find(|field| number == u64::from(field.number)) else {
            continue;
        };
        if open_list != Some(number) {
            if open_list.is_some() {
                out.push(b']');
            }
            separate(out);
            write!(out, "\"{}\":", field.name)?;
            open_list = None;
            if field.repeated {
                open_list = Some(number);
                out.push(b'[');
            }
        }
        let mut items = Vec::new();
        match (field.kind, field.repeated) {
            (Type::Fixed64 | Type::Double, true) => {
                wire.each_fixed64(|item| push_bucket(&mut items, Field::Fixed64(item)))?;
            }
            (Type::Uint64, true) => {
                wire.each_varint(|item| push_bucket(&mut items, Field::Varint(item)))?
            }
            _ => write_value(out, field.kind, wire)?,
        }
        for item in items {
            write_value(out, field.kind, item)?;
        }
    }
    if open_list.is_some() {
        out.push(b']');
    }
    out.push(b'}');
    Ok(())
}

fn write_value(out: &mut Vec<u8>, kind: Type, wire: Field<'_>) -> WriteResult {
    separate(out);
    match kind {
        Type::Message(schema) => write_message(out, schema(), wire.bytes()?)?,
        Type::Text => serde_json::to_writer(out, wire.text()?)?,
        Type::Bytes => write!(out, "\"{}\"", STANDARD.encode(wire.bytes()?))?,
        Type::Id => {
            out.push(b'"');
            for byte in wire.bytes()? {
                write!(out, "{byte:02x}")?;
            }
            out.push(b'"');
        }
        Type::Bool => write!(out, "{}", wire.varint()? != 0)?,
        Type::Temporality => write!(out, "{}", wire.varint()? as i32)?,
        Type::Uint32 => write!(out, "{}", wire.varint()?)?,
        Type::Sint32 => write!(out, "{}", wire.sint32()?)?,
        Type::Uint64 => write!(out, "\"{}\"", wire.varint()?)?,
        Type::Int64 => write!(out, "\"{}\"", wire.varint()? as i64)?,
        Type::Fixed64 => write!(out, "\"{}\"", wire.fixed64()?)?,
        Type::Sfixed64 => write!(out, "\"{}\"", wire.fixed64()? as i64)?,
        Type::Double => match wire.double()? {
            f64::INFINITY => out.extend(b"\"Infinity\""),
            f64::NEG_INFINITY => out.extend(b"\"-Infinity\""),
            number if number.is_nan() => out.extend(b"\"NaN\""),
            number => serde_json::to_writer(out, &number)?,
        },
    }
    Ok(())
}
