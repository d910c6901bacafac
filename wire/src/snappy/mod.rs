//! Snappy's block format, for the two paths where the `snap` crate costs too much: reading, and
//! writing remote write 1.0. The tests compare both with that crate.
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

mod read;
mod write;

pub(crate) use read::decompress;
pub(crate) use write::{Elements, Position};

/// The most bytes that one copy element can repeat.
const MAX_COPY: usize = 64;
/// The longest snappy literal whose length fits in its first byte.
const SHORT_LITERAL: usize = 60;
