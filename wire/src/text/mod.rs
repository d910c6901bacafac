//! The Prometheus text format and OpenMetrics.
//!
//! Reading is lenient: a malformed line is skipped, and the rest of the page is kept. Writing is
//! strict text 0.0.4.

mod line;
mod page;
mod saved;
mod skipped;
mod target;
#[cfg(test)]
mod tests;
pub mod write;

pub use page::{Format, Page, decode, decode_for};
pub use saved::{Lines, read_saved};
pub use target::TargetLabels;

pub(crate) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Decodes hexadecimal text.
pub(crate) fn from_hex(text: &str) -> Option<Vec<u8>> {
    let (pairs, []) = text.as_bytes().as_chunks::<2>() else { return None };
    let digit = |byte| char::from(byte).to_digit(16);
    pairs.iter().map(|&[high, low]| Some((digit(high)? << 4 | digit(low)?) as u8)).collect()
}
