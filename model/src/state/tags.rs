//! The byte that begins each stored value, and says what follows.
//!
//! A *name*, of a field or a variant, is stored as a varint: its number, counted from 1 in order of
//! first use. At its first use the number is followed by the name's text.

/// A byte below this is itself the value, an unsigned integer.
pub(super) const SMALL_LIMIT: u8 = 0xe0;
/// An unsigned integer, as a varint.
pub(super) const VARINT: u8 = 0xe0;
/// An unsigned integer, in eight little-endian bytes.
pub(super) const FIXED: u8 = 0xe1;
/// A negative integer, as a varint of its complement.
pub(super) const NEGATIVE: u8 = 0xe2;
/// A double with no bit set.
pub(super) const ZERO: u8 = 0xe3;
/// A float, or a double that a float holds exactly.
pub(super) const FLOAT: u8 = 0xe4;
pub(super) const DOUBLE: u8 = 0xe5;
pub(super) const FALSE: u8 = 0xe6;
pub(super) const TRUE: u8 = 0xe7;
pub(super) const UNIT: u8 = 0xe8;
pub(super) const NONE: u8 = 0xe9;
pub(super) const SOME: u8 = 0xea;
/// A length, and that many bytes of UTF-8.
pub(super) const TEXT: u8 = 0xeb;
pub(super) const BYTES: u8 = 0xec;
/// Values, up to an [`END`].
pub(super) const SEQUENCE: u8 = 0xed;
/// Keys and values in turn, up to an [`END`].
pub(super) const MAP: u8 = 0xee;
/// Names and values in turn, up to a 0.
pub(super) const STRUCT: u8 = 0xef;
/// A name, and one value.
pub(super) const VARIANT: u8 = 0xf0;
pub(super) const END: u8 = 0xf1;
/// The ids of a series and of its parts. Each is the slot and the generation that it had in the
/// writer's store, as two varints.
pub(super) const SERIES: u8 = 0xf2;
pub(super) const METRIC: u8 = 0xf3;
pub(super) const ORIGIN: u8 = 0xf4;
pub(super) const ATTRS: u8 = 0xf5;
/// The same integer as the last [`FIXED`] of the outermost value. Most are timestamps, which repeat.
pub(super) const SAME_FIXED: u8 = 0xf6;

/// The tag of the id that serde gives as a newtype called `name`.
#[inline]
pub(super) fn of_id(name: &str) -> Option<u8> {
    use crate::store::Entry;
    match name {
        crate::series_id::ID_NAME => Some(SERIES),
        crate::Metric::ID_NAME => Some(METRIC),
        crate::Origin::ID_NAME => Some(ORIGIN),
        crate::Labels::ID_NAME => Some(ATTRS),
        _ => None,
    }
}
