//! A reusable buffer in which a decoder lays out label sets exactly as [`Labels`] stores them. The
//! store can then find a known set with no allocation, and with no second copy of its wire bytes.

use std::hash::{Hash, Hasher};

use crate::{Labels, Typed};

/// A buffer of label sets that have been decoded and not yet looked up in the store.
#[derive(Default)]
pub struct LabelScratch {
    text: Vec<u8>,
    /// Where each key and each value ends, counted from the start of its set's text.
    ends: Vec<[u32; 2]>,
    /// Where each set ends.
    sets: Vec<Position>,
}

/// A position in the `text` and the `ends` of a [`LabelScratch`].
#[derive(Clone, Copy, Default)]
struct Position {
    text: usize,
    ends: usize,
}

impl LabelScratch {
    /// Removes every set, and keeps the memory.
    pub fn clear(&mut self) {
        self.text.clear();
        self.ends.clear();
        self.sets.clear();
    }

    /// Adds the set that `fill` writes. Returns false, and adds nothing, if `fill` returns `None`.
    #[inline]
    pub fn add(&mut self, fill: impl FnOnce(&mut ScratchWriter<'_>) -> Option<()>) -> bool {
        let start = self.end();
        if fill(&mut ScratchWriter { scratch: self, start: start.text }).is_none() {
            self.text.truncate(start.text);
            self.ends.truncate(start.ends);
            return false;
        }
        self.sets.push(self.end());
        true
    }

    #[inline]
    fn end(&self) -> Position {
        Position { text: self.text.len(), ends: self.ends.len() }
    }

    /// The sets, in the order in which they were added.
    pub(crate) fn iter(&self) -> impl Iterator<Item = ScratchLabels<'_>> {
        let starts = [Position::default()].into_iter().chain(self.sets.iter().copied());
        starts.zip(&self.sets).map(|(start, end)| ScratchLabels {
            text: &self.text[start.text..end.text],
            ends: &self.ends[start.ends..end.ends],
        })
    }
}

/// Writes the labels of one set into a [`LabelScratch`].
pub struct ScratchWriter<'a> {
    scratch: &'a mut LabelScratch,
    /// Where the set's text begins in the buffer.
    start: usize,
}

impl ScratchWriter<'_> {
    /// Appends a label to the set.
    #[inline]
    pub fn push(&mut self, key: &[u8], value: &[u8]) {
        let LabelScratch { text, ends, .. } = self.scratch;
        let key_end = text.len() - self.start + key.len();
        text.extend_from_slice(key);
        text.extend_from_slice(value);
        ends.push([key_end as u32, (key_end + value.len()) as u32]);
    }
}

/// One label set in a [`LabelScratch`]. Its bytes have not been validated.
#[derive(Clone, Copy)]
pub(crate) struct ScratchLabels<'a> {
    text: &'a [u8],
    ends: &'a [[u32; 2]],
}

impl ScratchLabels<'_> {
    /// Whether the set equals `labels`.
    pub(crate) fn is(self, labels: &Labels) -> bool {
        self.text == labels.text.as_bytes()
            && *self.ends == *labels.ends
            && labels.typed().is_empty()
    }

    /// Validates and copies the set. `None` unless the keys are sorted and distinct, and every key
    /// and value is UTF-8.
    pub(crate) fn finish(self) -> Option<Labels> {
        let text = str::from_utf8(self.text).ok()?;
        if !self.ends.as_flattened().iter().all(|&end| text.is_char_boundary(end as usize)) {
            return None;
        }
        let labels = Labels::from_layout(text, self.ends);
        labels.pairs().is_sorted_by(|(a, _), (b, _)| a < b).then_some(labels)
    }
}

/// Gives the same hash as the equal [`Labels`], so that the store can be searched with either.
impl Hash for ScratchLabels<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.text, self.ends.as_flattened(), &[] as &[(usize, Typed)]).hash(state);
    }
}
