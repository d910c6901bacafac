//! Series written straight to snappy. Nine tenths of a request repeat a name or a label set that has
//! just been written, and each of those remembers where. So the plain bytes are never made.
//!
//! Invariant: a mark or a [`Seen`] is believed only within a copy's reach, and each part begins out
//! of reach of the last. So none needs clearing, but marks suit only the [`Packed`] that set them.

use std::cell::Cell;
use std::ops::Range;

use super::out::{Head, Out, Sample, sample_size};
use crate::compress::Part;
use crate::proto::{Fields, varint_size};
use crate::snappy::{Elements, Position};

const TABLE_BITS: u32 = 9;
/// A shorter copy would save nothing.
const MIN_COPY: usize = 5;
/// The bytes of a sample's field that come before its time: three of framing, and the value.
const LEAD: usize = 11;

/// Where the pieces of a label set were last written.
#[derive(Default)]
pub(super) struct Marks {
    pieces: [Cell<Position>; 3],
    /// The size that came before the first there.
    size: Cell<usize>,
    /// The [`LEAD`] that followed the last there, or 0; and the time after that.
    lead: Cell<u128>,
    millis: Cell<u64>,
}

/// A label that has been written.
#[derive(Clone, Default)]
struct Seen {
    at: Position,
    /// In `Packed::labels`.
    bytes: Range<usize>,
}

pub(super) struct Packed {
    elements: Elements,
    /// The last sample's time, and where that field is.
    time: (u64, Position),
    /// The labels of this part's new sets and names, and the last of those with each hash of the
    /// whole label, and of its name. A match is compared, so any hash will do.
    labels: Vec<u8>,
    by_label: Box<[Seen]>,
    by_name: Box<[Seen]>,
}

impl Default for Packed {
    fn default() -> Self {
        let (elements, time, labels) = Default::default();
        let table = || vec![Seen::default(); 1 << TABLE_BITS].into();
        Self { elements, time, labels, by_label: table(), by_name: table() }
    }
}

/// Up to eight bytes as a number.
#[inline]
fn word(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(&word) => u64::from_le_bytes(word),
        None => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

#[inline]
fn place(word: u64) -> usize {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - TABLE_BITS)) as usize
}

#[inline]
fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let words = a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0);
    let whole = 8 * words.take_while(|(a, b)| a == b).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

/// A field's tag and varint as one word, and their size.
#[inline(always)]
fn tagged(tag: u8, value: u64) -> (u128, usize) {
    let (mut word, size) = (u128::from(tag), varint_size(value));
    for index in 0..size {
        let byte = (value >> (7 * index)) as u8 & 0x7f | u8::from(index + 1 < size) << 7;
        word |= u128::from(byte) << (8 + 8 * index);
    }
    (word, 1 + size)
}

/// Writes some label fields as copies and literals, joining those that go on from each other.
struct Runs<'a> {
    elements: &'a mut Elements,
    fields: &'a [u8],
    /// The last copy, which is not yet written: its offset, and its part of `fields`.
    open: (u16, Range<usize>),
}

impl Runs<'_> {
    #[inline]
    fn copy(&mut self, offset: u16, part: Range<usize>) {
        if (self.open.0, self.open.1.end) == (offset, part.start) {
            self.open.1.end = part.end;
        } else {
            self.write_until(part.start);
            self.open = (offset, part);
        }
    }

    #[inline]
    fn write_until(&mut self, end: usize) {
        self.elements.copy(self.open.0, self.open.1.len());
        self.elements.literal(&self.fields[self.open.1.end..end]);
    }
}

impl Packed {
    pub(super) fn finish(&mut self) -> Part {
        self.labels.clear();
        self.labels.shrink_to(crate::CHUNK_BYTES / 16);
        self.elements.finish()
    }

    /// Moves `mark` to here, and returns the offset of where it was.
    #[inline(always)]
    fn visit(&self, mark: &Cell<Position>) -> Option<u16> {
        let here = self.elements.position();
        Elements::offset(mark.replace(here), here)
    }

    #[inline(always)]
    fn put_piece(&mut self, fields: &[u8], mark: &Cell<Position>) {
        match self.visit(mark) {
            _ if fields.is_empty() => {}
            Some(offset) => self.elements.copy(offset, fields.len()),
            None => self.put_labels(fields),
        }
    }

    /// For labels that have not been written together lately. Most have, one by one.
    #[inline(never)]
    fn put_labels(&mut self, fields: &[u8]) {
        let Self { elements, labels, by_label, by_name, .. } = self;
        let (first, mut rest, mut start) = (elements.position(), Fields(fields), 0);
        let mut runs = Runs { elements, fields, open: (0, 0..0) };
        while let Ok(Some(_)) = rest.next() {
            let end = fields.len() - rest.0.len();
            let (label, here) = (&fields[start..end], first.after(start));
            let ends = word(&label[label.len().saturating_sub(8)..]);
            let middle = word(&label[label.len() / 2..]);
            let same =
                &mut by_label[place(word(label) ^ ends.rotate_left(21) ^ middle.rotate_left(43))];
            // Past the label's length, which depends on the value.
            let name = word(&label[2..]) << (64 - 8 * (2 + usize::from(label[3])).min(8));
            let alike = &mut by_name[place(name)];
            let recent =
                |seen: &Seen| Some((Elements::offset(seen.at, here)?, &labels[seen.bytes.clone()]));
            if let Some((offset, _)) = recent(same).filter(|(_, bytes)| *bytes == label) {
                runs.copy(offset, start..end);
            } else {
                if let Some((offset, bytes)) = recent(alike) {
                    let skip = if bytes[..2] == label[..2] { 0 } else { 2 };
                    let length = common_prefix(&bytes[skip..], &label[skip..]);
                    if length >= MIN_COPY {
                        runs.copy(offset, start + skip..start + skip + length);
                    }
                }
                same.bytes = labels.len()..labels.len() + label.len();
                labels.extend_from_slice(label);
            }
            same.at = here;
            (*alike, start) = (same.clone(), end);
        }
        runs.write_until(fields.len());
    }

    /// The copy of the labels `after` the name takes along as much of the sample as is the same.
    /// Round numbers begin with zeros, so that is often half of it.
    #[inline(always)]
    fn put_sample(&mut self, after: &[u8], marks: &Marks, sample @ (millis, value): Sample) {
        let size = sample_size(sample);
        let lead = 0x09_00_12 | (size as u128) << 8 | u128::from(value.to_bits()) << 24;
        let (differences, last_millis) =
            (marks.lead.replace(lead) ^ lead, marks.millis.replace(millis));
        let mut shared = 0;
        match self.visit(&marks.pieces[2]) {
            Some(offset) if differences == 0 && last_millis == millis => {
                return self.elements.copy(offset, after.len() + 2 + size);
            }
            Some(offset) => {
                shared = (differences.trailing_zeros() as usize / 8).min(LEAD - 1);
                self.elements.copy(offset, after.len() + shared);
            }
            None => self.put_labels(after),
        }
        self.elements.word(lead >> (8 * shared), LEAD - shared);
        self.put_time(millis);
    }

    #[inline(always)]
    fn put_time(&mut self, millis: u64) {
        let here = self.elements.position();
        let (last, at) = std::mem::replace(&mut self.time, (millis, here));
        match Elements::offset(at, here) {
            Some(offset) if last == millis => self.elements.copy(offset, 1 + varint_size(millis)),
            _ => {
                let (word, size) = tagged(0x10, millis);
                self.elements.word(word, size);
            }
        }
    }
}

impl Out for Packed {
    #[inline]
    fn plain_size(&self) -> usize {
        self.elements.plain_size()
    }

    fn put(&mut self, fields: &[u8]) {
        self.elements.literal(fields);
    }

    #[inline(always)]
    fn put_series(&mut self, head: Head<'_>, sample: Option<Sample>, more: &[u8]) {
        let size = head.size() + sample.map_or(0, |own| 2 + sample_size(own)) + more.len();
        let (header, length) = match size as u128 {
            size @ 0x80..0x4000 => (0x80_0a | (size & 0x7f) << 8 | (size >> 7) << 16, 3),
            _ => tagged(0x0a, size as u64),
        };
        let ([before, between, after], marks) = (head.labels.pieces(), head.labels.marks);
        let (is_as_long, here) =
            (marks.size.replace(size) == size, self.elements.position().after(length));
        match Elements::offset(marks.pieces[0].replace(here), here) {
            Some(offset) if is_as_long => self.elements.copy(offset, length + before.len()),
            Some(offset) => {
                self.elements.word(header, length);
                self.elements.copy(offset, before.len());
            }
            None => {
                self.elements.word(header, length);
                self.put_labels(before);
            }
        }
        self.put_piece(head.name.0, head.name.1);
        if !between.is_empty() {
            self.put_piece(between, &marks.pieces[1]);
        }
        if !head.bound.is_empty() {
            self.put_labels(head.bound);
        }
        match sample {
            Some(sample) => self.put_sample(after, marks, sample),
            None => {
                marks.lead.set(0);
                self.put_piece(after, &marks.pieces[2]);
            }
        }
        if !more.is_empty() {
            self.elements.literal(more);
        }
    }
}
