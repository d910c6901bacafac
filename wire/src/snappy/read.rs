//! Metrics compress to mostly long copies, which this makes in one move of a fixed size. What it
//! writes beyond an element's end is overwritten by the next.

use super::{MAX_COPY, SHORT_LITERAL};

const SMALL: usize = 16;

/// `None` unless `elements` are valid, and fill `out` exactly.
pub(crate) fn decompress(mut elements: &[u8], out: &mut [u8]) -> Option<()> {
    let mut at = 0;
    while !elements.is_empty() {
        let (used, made) = match quick(elements, out, at) {
            Some(sizes) => sizes,
            None => exact(elements, out, at)?,
        };
        (elements, at) = (elements.get(used..)?, at + made);
    }
    (at == out.len()).then_some(())
}

/// As [`exact`], for a usual element with room to spare on both sides. Otherwise it does nothing.
#[inline(always)]
fn quick(elements: &[u8], out: &mut [u8], at: usize) -> Option<(usize, usize)> {
    let [tag, rest @ ..] = elements.first_chunk::<{ SMALL + 1 }>()?;
    let (out, high) = (out.get_mut(..at + MAX_COPY)?, usize::from(tag >> 2));
    match tag & 3 {
        0 if high < SMALL => {
            out[at..at + SMALL].copy_from_slice(rest);
            Some((high + 2, high + 1))
        }
        1 => {
            let (length, offset) = ((high & 7) + 4, (high >> 3) << 8 | usize::from(rest[0]));
            let from = at.checked_sub(offset).filter(|_| offset >= length)?;
            out.copy_within(from..from + SMALL, at);
            Some((2, length))
        }
        2 => {
            let offset = usize::from(u16::from_le_bytes([rest[0], rest[1]]));
            let from = at.checked_sub(offset).filter(|_| offset > high)?;
            out.copy_within(from..from + MAX_COPY, at);
            Some((3, high + 1))
        }
        _ => None,
    }
}

/// Writes the first element at `at`. Returns its size, and that of what it gave.
#[inline(never)]
fn exact(elements: &[u8], out: &mut [u8], at: usize) -> Option<(usize, usize)> {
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
            return Some((1 + size + length, length));
        }
        1 => (2, (high & 7) + 4, (high >> 3) << 8 | number(1)?),
        2 => (3, high + 1, number(2)?),
        _ => (5, high + 1, number(4)?),
    };
    let from = at.checked_sub(offset).filter(|_| offset > 0)?;
    let span = out.get_mut(from..at + length)?;
    // It may overlap itself, which repeats a pattern.
    (0..length).for_each(|index| span[offset + index] = span[index]);
    Some((used, length))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::proto::Put;

    /// Any element, with its plain size. Many of the copies reach back too far.
    fn element() -> impl Strategy<Value = (Vec<u8>, usize)> {
        let literal =
            (prop::collection::vec(any::<u8>(), 1..90), 0..5usize).prop_map(|(bytes, size)| {
                let (less, size) =
                    (bytes.len() - 1, size.max(usize::from(bytes.len() > SHORT_LITERAL)));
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

    fn agrees(elements: &[u8], size: usize) -> bool {
        // The twin refuses a valid literal whose length is written out within four bytes of the end.
        let (elements, size) = (&[elements, &[3 << 2, 0, 0, 0, 0]].concat(), size + 4);
        let (mut block, mut out) = (Vec::new(), vec![0xee; size]);
        block.put_raw_varint(size as u64);
        block.extend_from_slice(elements);
        let twin = snap::raw::Decoder::new().decompress_vec(&block).ok();
        decompress(elements, &mut out).map(|()| out) == twin
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]

        #[test]
        fn it_takes_and_refuses_what_its_twin_does(
            first in prop::collection::vec(any::<u8>(), 1..100),
            elements in prop::collection::vec(element(), 0..30),
            damage: (prop::sample::Index, u8),
        ) {
            let size = first.len() + elements.iter().map(|own| own.1).sum::<usize>();
            let mut bytes = [&[60 << 2, first.len() as u8 - 1], &first[..]].concat();
            bytes.extend(elements.into_iter().flat_map(|own| own.0));
            prop_assert!([size - 1, size, size + 1].into_iter().all(|size| agrees(&bytes, size)));
            let at = damage.0.index(bytes.len());
            prop_assert!(agrees(&bytes[..at], size));
            bytes[at] = damage.1;
            prop_assert!(agrees(&bytes, size));
        }
    }
}
