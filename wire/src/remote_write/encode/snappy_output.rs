//! Writes series directly as snappy, without ever building the uncompressed request.
//!
//! Nine tenths of a request repeat a name or a label set that has just been written. Each of those
//! remembers its last position, so it can be written as a snappy copy with no search.
//!
//! Invariant: a remembered position is used only if a copy can reach it, and each part begins out
//! of reach of the part before. So positions never need clearing, but they are valid only for the
//! [`SnappyOutput`] that set them.

use std::cell::Cell;
use std::ops::Range;

use super::fragment::LastWrite;
use super::output::{Output, Sample, SeriesLabels};
use crate::compress::Part;
use crate::proto::{Fields, varint_size};
use crate::snappy::{Elements, Position};

/// Each hash table of labels has 2 to the power of this many slots.
const TABLE_BITS: u32 = 9;
/// The shortest copy worth writing. A shorter one would save nothing over a literal.
const MIN_COPY: usize = 5;
/// The bytes of a sample's field that come before its time: three of framing, and the value.
const SAMPLE_PREFIX: usize = 11;

/// A label that has been written, and its position in the output.
#[derive(Clone, Default)]
struct WrittenLabel {
    at: Position,
    /// Where the encoded label is in `SnappyOutput::labels`.
    bytes: Range<usize>,
}

/// An output that compresses series with snappy as they are written.
pub(super) struct SnappyOutput {
    elements: Elements,
    /// The last sample's time.
    last_millis: u64,
    /// The position of the last sample's time field.
    last_time_at: Position,
    /// The bytes of each label that was written singly in the current compressed part. A match in
    /// the hash tables is verified against these bytes.
    labels: Vec<u8>,
    /// The last label written for each hash of a whole label. A match is verified by comparing its
    /// bytes, so a weak hash will do.
    by_label: Box<[WrittenLabel]>,
    /// The last label written for each hash of a label's name.
    by_name: Box<[WrittenLabel]>,
}

impl Default for SnappyOutput {
    fn default() -> Self {
        let table = || vec![WrittenLabel::default(); 1 << TABLE_BITS].into();
        Self {
            elements: Elements::default(),
            last_millis: 0,
            last_time_at: Position::default(),
            labels: Vec::new(),
            by_label: table(),
            by_name: table(),
        }
    }
}

/// Reads the first eight bytes, or all if there are fewer, as a little-endian number.
#[inline]
fn word(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(&word) => u64::from_le_bytes(word),
        None => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// Hashes `word` to a slot in a table of labels.
#[inline]
fn slot(word: u64) -> usize {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - TABLE_BITS)) as usize
}

#[inline]
fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let words = a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0);
    let whole = 8 * words.take_while(|(a, b)| a == b).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

/// Encodes a tag and a varint into one little-endian word. Returns the word and its size in bytes.
#[inline(always)]
fn tagged(tag: u8, value: u64) -> (u128, usize) {
    let mut word = u128::from(tag);
    let size = varint_size(value);
    for index in 0..size {
        let byte = (value >> (7 * index)) as u8 & 0x7f | u8::from(index + 1 < size) << 7;
        word |= u128::from(byte) << (8 + 8 * index);
    }
    (word, 1 + size)
}

/// Writes label fields as copies and literals, and joins adjacent copies into one.
struct CopyJoiner<'a> {
    elements: &'a mut Elements,
    fields: &'a [u8],
    /// How far back the pending snappy copy reaches. That copy is not yet written, since the next
    /// one may extend it.
    pending_offset: u16,
    /// The range of the label bytes in `fields` that the pending snappy copy covers.
    pending: Range<usize>,
}

impl CopyJoiner<'_> {
    #[inline]
    fn copy(&mut self, offset: u16, part: Range<usize>) {
        if self.pending_offset == offset && self.pending.end == part.start {
            self.pending.end = part.end;
        } else {
            self.write_until(part.start);
            self.pending_offset = offset;
            self.pending = part;
        }
    }

    /// Writes the pending copy, and then the fields up to `end` as a literal.
    #[inline]
    fn write_until(&mut self, end: usize) {
        self.elements.copy(self.pending_offset, self.pending.len());
        self.elements.literal(&self.fields[self.pending.end..end]);
    }
}

impl SnappyOutput {
    pub(super) fn finish(&mut self) -> Part {
        self.labels.clear();
        self.labels.shrink_to(crate::limits::CHUNK_BYTES / 16);
        self.elements.finish()
    }

    /// Sets `last_position` to the current position. Returns the distance to its old position, if a
    /// copy can reach that far.
    #[inline(always)]
    fn update_position(&self, last_position: &Cell<Position>) -> Option<u16> {
        let here = self.elements.position();
        Elements::offset(last_position.replace(here), here)
    }

    /// Writes encoded labels. They become one snappy copy if their previous occurrence, at
    /// `last_position`, is near enough to refer back to.
    #[inline(always)]
    fn put_piece(&mut self, fields: &[u8], last_position: &Cell<Position>) {
        match self.update_position(last_position) {
            _ if fields.is_empty() => {}
            Some(offset) => self.elements.copy(offset, fields.len()),
            None => self.put_labels(fields),
        }
    }

    /// Writes labels that have not been written together lately. Most have been written separately,
    /// so each is looked up on its own, first whole and then by its name.
    #[inline(never)]
    fn put_labels(&mut self, fields: &[u8]) {
        let Self { elements, labels, by_label, by_name, .. } = self;
        let first = elements.position();
        let mut rest = Fields(fields);
        let mut start = 0;
        let mut joiner = CopyJoiner { elements, fields, pending_offset: 0, pending: 0..0 };
        while let Ok(Some(_)) = rest.next() {
            let end = fields.len() - rest.0.len();
            let label = &fields[start..end];
            let here = first.after(start);
            let ends = word(&label[label.len().saturating_sub(8)..]);
            let middle = word(&label[label.len() / 2..]);
            let same_label =
                &mut by_label[slot(word(label) ^ ends.rotate_left(21) ^ middle.rotate_left(43))];
            // Hash the name without the label's tag and length, since the length depends on the
            // value.
            let name = word(&label[2..]) << (64 - 8 * (2 + usize::from(label[3])).min(8));
            let same_name = &mut by_name[slot(name)];
            let in_reach = |written: &WrittenLabel| {
                Some((Elements::offset(written.at, here)?, &labels[written.bytes.clone()]))
            };
            if let Some((offset, _)) = in_reach(same_label).filter(|(_, bytes)| *bytes == label) {
                joiner.copy(offset, start..end);
            } else {
                if let Some((offset, bytes)) = in_reach(same_name) {
                    let skip = if bytes[..2] == label[..2] { 0 } else { 2 };
                    let length = common_prefix(&bytes[skip..], &label[skip..]);
                    if length >= MIN_COPY {
                        joiner.copy(offset, start + skip..start + skip + length);
                    }
                }
                same_label.bytes = labels.len()..labels.len() + label.len();
                labels.extend_from_slice(label);
            }
            same_label.at = here;
            *same_name = same_label.clone();
            start = end;
        }
        joiner.write_until(fields.len());
    }

    /// Writes the labels `after` the name, and then the sample.
    ///
    /// The copy of the labels extends over as much of the sample as equals the last sample with
    /// these labels. Round numbers begin with zero bytes, so that is often half of the value.
    #[inline(always)]
    fn put_sample(&mut self, after: &[u8], last_write: &LastWrite, sample: Sample) {
        let Sample { millis, value } = sample;
        let size = sample.size();
        let sample_prefix = 0x09_00_12 | (size as u128) << 8 | u128::from(value.to_bits()) << 24;
        let differences = last_write.sample_prefix.replace(sample_prefix) ^ sample_prefix;
        let last_millis = last_write.millis.replace(millis);
        let mut shared = 0;
        match self.update_position(&last_write.pieces[2]) {
            Some(offset) if differences == 0 && last_millis == millis => {
                return self.elements.copy(offset, after.len() + 2 + size);
            }
            Some(offset) => {
                shared = (differences.trailing_zeros() as usize / 8).min(SAMPLE_PREFIX - 1);
                self.elements.copy(offset, after.len() + shared);
            }
            None => self.put_labels(after),
        }
        self.elements.word(sample_prefix >> (8 * shared), SAMPLE_PREFIX - shared);
        self.put_time(millis);
    }

    #[inline(always)]
    fn put_time(&mut self, millis: u64) {
        let here = self.elements.position();
        let last = std::mem::replace(&mut self.last_millis, millis);
        let at = std::mem::replace(&mut self.last_time_at, here);
        match Elements::offset(at, here) {
            Some(offset) if last == millis => self.elements.copy(offset, 1 + varint_size(millis)),
            _ => {
                let (word, size) = tagged(0x10, millis);
                self.elements.word(word, size);
            }
        }
    }
}

impl Output for SnappyOutput {
    #[inline]
    fn plain_size(&self) -> usize {
        self.elements.plain_size()
    }

    fn put(&mut self, fields: &[u8]) {
        self.elements.literal(fields);
    }

    #[inline(always)]
    fn put_series(
        &mut self,
        series_labels: SeriesLabels<'_>,
        sample: Option<Sample>,
        trailing_fields: &[u8],
    ) {
        let size = series_labels.size()
            + sample.map_or(0, |sample| 2 + sample.size())
            + trailing_fields.len();
        let (header, length) = match size as u128 {
            size @ 0x80..0x4000 => (0x80_0a | (size & 0x7f) << 8 | (size >> 7) << 16, 3),
            _ => tagged(0x0a, size as u64),
        };
        let [before, between, after] = series_labels.labels.pieces();
        let last_write = series_labels.labels.last_write;
        let has_same_size = last_write.size.replace(size) == size;
        let here = self.elements.position().after(length);
        match Elements::offset(last_write.pieces[0].replace(here), here) {
            Some(offset) if has_same_size => self.elements.copy(offset, length + before.len()),
            Some(offset) => {
                self.elements.word(header, length);
                self.elements.copy(offset, before.len());
            }
            None => {
                self.elements.word(header, length);
                self.put_labels(before);
            }
        }
        self.put_piece(series_labels.name, series_labels.name_position);
        if !between.is_empty() {
            self.put_piece(between, &last_write.pieces[1]);
        }
        if !series_labels.bound.is_empty() {
            self.put_labels(series_labels.bound);
        }
        match sample {
            Some(sample) => self.put_sample(after, last_write, sample),
            None => {
                last_write.sample_prefix.set(0);
                self.put_piece(after, &last_write.pieces[2]);
            }
        }
        if !trailing_fields.is_empty() {
            self.elements.literal(trailing_fields);
        }
    }
}
