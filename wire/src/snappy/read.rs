//! The snappy decompressor.
//!
//! Metrics compress to mostly long copies, so each element is written with one move of a fixed
//! size. The bytes written beyond an element's end are overwritten by the next element.

use super::{MAX_COPY, SHORT_LITERAL};

/// The number of bytes that are always copied for a short snappy element, whatever its real length.
const SMALL: usize = 16;

/// The sizes of one decoded element.
struct Decoded {
    /// Compressed bytes consumed.
    read: usize,
    /// Uncompressed bytes produced.
    written: usize,
}

/// Decompresses a block's `elements` into `out`. Returns `None` unless they are valid and fill
/// `out` exactly.
pub(crate) fn decompress(mut elements: &[u8], out: &mut [u8]) -> Option<()> {
    let mut at = 0;
    while !elements.is_empty() {
        let decoded = match decode_fast(elements, out, at) {
            Some(decoded) => decoded,
            None => decode_element(elements, out, at)?,
        };
        elements = elements.get(decoded.read..)?;
        at += decoded.written;
    }
    if at == out.len() { Some(()) } else { None }
}

/// The fast path of [`decode_element`], for a common element with room to spare in both buffers.
/// Returns `None`, having written nothing, for any other element.
#[inline(always)]
fn decode_fast(elements: &[u8], out: &mut [u8], at: usize) -> Option<Decoded> {
    let [tag, rest @ ..] = elements.first_chunk::<{ SMALL + 1 }>()?;
    let out = out.get_mut(..at + MAX_COPY)?;
    let high = usize::from(tag >> 2);
    match tag & 3 {
        0 if high < SMALL => {
            out[at..at + SMALL].copy_from_slice(rest);
            Some(Decoded { read: high + 2, written: high + 1 })
        }
        1 => {
            let length = (high & 7) + 4;
            let offset = (high >> 3) << 8 | usize::from(rest[0]);
            let from = at.checked_sub(offset).filter(|_| offset >= length)?;
            out.copy_within(from..from + SMALL, at);
            Some(Decoded { read: 2, written: length })
        }
        2 => {
            let offset = usize::from(u16::from_le_bytes([rest[0], rest[1]]));
            let from = at.checked_sub(offset).filter(|_| offset > high)?;
            out.copy_within(from..from + MAX_COPY, at);
            Some(Decoded { read: 3, written: high + 1 })
        }
        _ => None,
    }
}

/// Decodes the first of `elements` into `out` at offset `at`. Returns `None` if it is not valid.
#[inline(never)]
fn decode_element(elements: &[u8], out: &mut [u8], at: usize) -> Option<Decoded> {
    let (tag, rest) = elements.split_first()?;
    let high = usize::from(tag >> 2);
    let number = |size: usize| {
        Some(rest.get(..size)?.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    };
    let (used, length, offset) = match tag & 3 {
        0 => {
            let size = (high + 1).saturating_sub(SHORT_LITERAL);
            let length = if size == 0 { high } else { number(size)? }.checked_add(1)?;
            out.get_mut(at..)?.get_mut(..length)?.copy_from_slice(rest[size..].get(..length)?);
            return Some(Decoded { read: 1 + size + length, written: length });
        }
        1 => (2, (high & 7) + 4, (high >> 3) << 8 | number(1)?),
        2 => (3, high + 1, number(2)?),
        _ => (5, high + 1, number(4)?),
    };
    let from = at.checked_sub(offset).filter(|_| offset > 0)?;
    let span = out.get_mut(from..at + length)?;
    // Copy one byte at a time, because a snappy copy may overlap its own output in order to repeat
    // a pattern.
    for index in 0..length {
        span[offset + index] = span[index];
    }
    Some(Decoded { read: used, written: length })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::proto::Put;

    /// Generates a random snappy element, with its uncompressed size. Many of the copy elements are
    /// invalid, because they reach back too far.
    fn element() -> impl Strategy<Value = (Vec<u8>, usize)> {
        let literal =
            (prop::collection::vec(any::<u8>(), 1..90), 0..5usize).prop_map(|(bytes, size)| {
                let less = bytes.len() - 1;
                let size = if bytes.len() > SHORT_LITERAL { size.max(1) } else { size };
                let tag = if size == 0 { less } else { SHORT_LITERAL - 1 + size } as u8;
                ([&[tag << 2], &less.to_le_bytes()[..size], &bytes].concat(), bytes.len())
            });
        let copy = (1..4u8, 0..64u8, 0..100u32).prop_map(|(kind, high, offset)| {
            let (high, more) = if kind == 1 { (high & 7, 4) } else { (high, 1) };
            let offset = &offset.to_le_bytes()[..1 << (kind - 1)];
            ([&[high << 2 | kind], offset].concat(), usize::from(high) + more)
        });
        prop_oneof![literal, copy]
    }

    /// Whether [`decompress`] gives the same result as the `snap` crate.
    fn agrees_with_snap(elements: &[u8], size: usize) -> bool {
        // Pad the input: the `snap` crate refuses a valid literal whose length is written out
        // within four bytes of the end.
        let elements = &[elements, &[3 << 2, 0, 0, 0, 0]].concat();
        let size = size + 4;
        let mut block = Vec::new();
        let mut out = vec![0xee; size];
        block.put_raw_varint(size as u64);
        block.extend_from_slice(elements);
        let expected = snap::raw::Decoder::new().decompress_vec(&block).ok();
        decompress(elements, &mut out).map(|()| out) == expected
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]

        #[test]
        fn accepts_and_refuses_the_same_blocks_as_the_snap_crate(
            first in prop::collection::vec(any::<u8>(), 1..100),
            elements in prop::collection::vec(element(), 0..30),
            damage: (prop::sample::Index, u8),
        ) {
            let size = first.len() + elements.iter().map(|(_, size)| size).sum::<usize>();
            let mut bytes = [&[60 << 2, first.len() as u8 - 1], &first[..]].concat();
            bytes.extend(elements.into_iter().flat_map(|(bytes, _)| bytes));
            for claimed in [size - 1, size, size + 1] {
                prop_assert!(agrees_with_snap(&bytes, claimed));
            }
            let at = damage.0.index(bytes.len());
            prop_assert!(agrees_with_snap(&bytes[..at], size));
            bytes[at] = damage.1;
            prop_assert!(agrees_with_snap(&bytes, size));
        }
    }
}
