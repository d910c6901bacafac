//! Writes snappy elements for a caller that already knows where its output repeats, so that no
//! search for matches is needed. All other snappy is read and written by the `snap` crate.
//!
//! A block is its uncompressed size as a varint, and then elements. An element's low two bits tell
//! its kind:
//!
//! ```text
//! 0  literal  length - 1 in the upper six bits; 60 to 63 there mean that 1 to 4 bytes of it follow
//! 1  copy     length - 4 in three bits, then the offset's top three; one more byte of offset
//! 2  copy     length - 1 in six bits; two bytes of offset
//! 3  copy     length - 1 in six bits; four bytes of offset
//! ```

use crate::compress::Part;

/// The most bytes that one copy element can repeat.
const MAX_COPY: usize = 64;
/// The longest snappy literal whose length fits in its first byte.
const SHORT_LITERAL: usize = 60;

/// The furthest that a copy reaches back. Compressors go no further, so some readers might not
/// either.
const MAX_OFFSET: u64 = u16::MAX as u64;

/// An offset in the uncompressed bytes of all the parts that one [`Elements`] writes. The default
/// position is too far back for any copy to reach.
#[derive(Clone, Copy, Default)]
pub(crate) struct Position(u64);

impl Position {
    #[inline]
    pub(crate) fn after(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// A writer of snappy elements, which makes one [`Part`] after another.
pub(crate) struct Elements {
    bytes: Vec<u8>,
    /// The position of the current part's first uncompressed byte.
    start: u64,
    /// The position of the next uncompressed byte.
    end: u64,
}

impl Default for Elements {
    fn default() -> Self {
        Self { bytes: Vec::new(), start: MAX_OFFSET + 1, end: MAX_OFFSET + 1 }
    }
}

impl Elements {
    #[inline]
    pub(crate) fn plain_size(&self) -> usize {
        (self.end - self.start) as usize
    }

    /// The position of the next uncompressed byte.
    #[inline]
    pub(crate) fn position(&self) -> Position {
        Position(self.end)
    }

    /// How far `to` is after `from`, if a copy can reach that far.
    #[inline]
    pub(crate) fn offset(from: Position, to: Position) -> Option<u16> {
        u16::try_from(to.0 - from.0).ok()
    }

    /// Writes copy elements that repeat `length` bytes from `offset` bytes back.
    #[inline(always)]
    pub(crate) fn copy(&mut self, offset: u16, mut length: usize) {
        let [low, high] = offset.to_le_bytes();
        self.end += length as u64;
        while length > MAX_COPY {
            self.bytes.extend_from_slice(&[(MAX_COPY as u8 - 1) << 2 | 2, low, high]);
            length -= MAX_COPY;
        }
        match length as u8 {
            0 => {}
            length @ 4..12 if high < 8 => {
                self.bytes.extend_from_slice(&[high << 5 | (length - 4) << 2 | 1, low]);
            }
            length => self.bytes.extend_from_slice(&[(length - 1) << 2 | 2, low, high]),
        }
    }

    /// Writes `bytes` as literal elements.
    #[inline]
    pub(crate) fn literal(&mut self, bytes: &[u8]) {
        for piece in bytes.chunks(256) {
            let length_minus_one = (piece.len() - 1) as u8;
            if piece.len() > SHORT_LITERAL {
                self.bytes.extend_from_slice(&[(SHORT_LITERAL as u8) << 2, length_minus_one]);
            } else {
                self.bytes.push(length_minus_one << 2);
            }
            self.bytes.extend_from_slice(piece);
        }
        self.end += bytes.len() as u64;
    }

    /// Writes the lowest `length` bytes of `word` as a literal. `length` must be 1 to 15.
    #[inline(always)]
    pub(crate) fn word(&mut self, word: u128, length: usize) {
        let end = self.bytes.len() + 1 + length;
        self.bytes.extend_from_slice(&(word << 8 | (length as u128 - 1) << 2).to_le_bytes());
        self.bytes.truncate(end);
        self.end += length as u64;
    }

    /// Ends the current part and returns it. Later copies cannot reach back into it.
    pub(crate) fn finish(&mut self) -> Part {
        let part = Part::stored(self.bytes.clone(), self.plain_size(), 0);
        self.bytes.clear();
        self.bytes.shrink_to(crate::limits::CHUNK_BYTES / 4);
        self.start = self.end + MAX_OFFSET + 1;
        self.end = self.start;
        part
    }
}
