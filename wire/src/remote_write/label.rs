//! Reads the `Label` messages of remote write 1.0.
use gpupipe_model::{NAME_LABEL, ScratchWriter};

use crate::error::Result;
use crate::limits::check_label_count;
use crate::proto::Fields;

/// The tag of a label in a series: field 1, length-delimited.
pub(super) const LABEL_TAG: u8 = 0x0a;
/// The bytes with which every known sender begins the `__name__` label.
pub(super) const NAME_PREFIX: &[u8] = b"\x0a\x08__name__";

/// Copies consecutive label fields to `scratch`, without checking UTF-8.
///
/// This is a fast path. It returns `None` unless each label is under 128 bytes, is a name followed
/// by a value, and needs no validation or removal.
#[inline]
pub(super) fn copy_plain_labels(pieces: [&[u8]; 2], scratch: &mut ScratchWriter<'_>) -> Option<()> {
    let mut count = 0;
    for mut fields in pieces {
        while !fields.is_empty() {
            let (label, rest) = short_field(fields, LABEL_TAG)?;
            let (key, value) = short_field(label, 0x0a)?;
            let (value @ [_, ..], []) = short_field(value, 0x12)? else { return None };
            if key.is_empty() || key == NAME_LABEL.as_bytes() {
                return None;
            }
            scratch.push(key, value);
            fields = rest;
            count += 1;
            check_label_count(count).ok()?;
        }
    }
    Some(())
}

/// Splits off the first field, if it has this `tag` and is under 128 bytes. Returns the field's
/// content and the bytes after it.
#[inline(always)]
pub(super) fn short_field(bytes: &[u8], tag: u8) -> Option<(&[u8], &[u8])> {
    let [first, length @ ..0x80, rest @ ..] = bytes else { return None };
    rest.split_at_checked(usize::from(*length)).filter(|_| *first == tag)
}

/// Whether an encoded label is the `__name__` label.
#[inline]
pub(super) fn is_name(label: &[u8]) -> bool {
    match label.first() {
        Some(&tag) if tag == NAME_PREFIX[0] => label.starts_with(NAME_PREFIX),
        _ => read_label(label).is_ok_and(|(name, _)| name == NAME_LABEL),
    }
}

/// Reads a label's name and value.
pub(super) fn read_label(bytes: &[u8]) -> Result<(&str, &str)> {
    let mut name = "";
    let mut value = "";
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => name = field.text()?,
            2 => value = field.text()?,
            _ => {}
        }
    }
    Ok((name, value))
}
