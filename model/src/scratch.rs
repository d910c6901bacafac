//! Label sets as they were sent, laid out as [`Labels`] are. So a known set is found with no
//! allocation, and with no second copy of its bytes in the store.

use std::hash::{Hash, Hasher};

use crate::{Labels, Typed};

/// Some sets, end to end.
#[derive(Default)]
pub struct LabelScratch {
    text: Vec<u8>,
    /// Counted from the start of each set's text.
    ends: Vec<[u32; 2]>,
    /// Where each set ends in those two.
    sets: Vec<(usize, usize)>,
}

impl LabelScratch {
    /// Removes every set, and keeps the memory.
    pub fn clear(&mut self) {
        self.text.clear();
        self.ends.clear();
        self.sets.clear();
    }

    /// Adds the set that `fill` makes. False, with nothing added, if that gives `None`.
    #[inline]
    pub fn add(&mut self, fill: impl FnOnce(&mut ScratchWriter<'_>) -> Option<()>) -> bool {
        let (text, ends) = (self.text.len(), self.ends.len());
        let is_whole = fill(&mut ScratchWriter { drafts: self, start: text }).is_some();
        if is_whole {
            self.sets.push((self.text.len(), self.ends.len()));
        } else {
            self.text.truncate(text);
            self.ends.truncate(ends);
        }
        is_whole
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = ScratchLabels<'_>> {
        let starts = [(0, 0)].into_iter().chain(self.sets.iter().copied());
        starts.zip(&self.sets).map(|(start, end)| ScratchLabels {
            text: &self.text[start.0..end.0],
            ends: &self.ends[start.1..end.1],
        })
    }
}

/// The set that is being added.
pub struct ScratchWriter<'a> {
    drafts: &'a mut LabelScratch,
    start: usize,
}

impl ScratchWriter<'_> {
    /// Adds a label at its end.
    #[inline]
    pub fn push(&mut self, key: &[u8], value: &[u8]) {
        let LabelScratch { text, ends, .. } = self.drafts;
        let key_end = text.len() - self.start + key.len();
        text.extend_from_slice(key);
        text.extend_from_slice(value);
        ends.push([key_end as u32, (key_end + value.len()) as u32]);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ScratchLabels<'a> {
    text: &'a [u8],
    ends: &'a [[u32; 2]],
}

impl ScratchLabels<'_> {
    pub(crate) fn is(self, labels: &Labels) -> bool {
        self.text == labels.text.as_bytes()
            && *self.ends == *labels.ends
            && labels.typed().is_empty()
    }

    /// `None` unless the keys rise, and all is UTF-8.
    pub(crate) fn finish(self) -> Option<Labels> {
        let text = str::from_utf8(self.text).ok()?;
        self.ends
            .as_flattened()
            .iter()
            .all(|&end| text.is_char_boundary(end as usize))
            .then_some(())?;
        let labels = Labels::laid_out(text, self.ends);
        labels.pairs().is_sorted_by(|(a, _), (b, _)| a < b).then_some(labels)
    }
}

/// As the set that it spells does.
impl Hash for ScratchLabels<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.text, self.ends.as_flattened(), &[] as &[(usize, Typed)]).hash(state);
    }
}
