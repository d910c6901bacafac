//! Compresses a part again when the direct snappy output did badly on it.
//!
//! That output finds only repeated labels. Histograms, exemplars and labels that are alike in other
//! ways can come out at several times the size that a real compressor gives. So a sample of the
//! parts is compressed again with the `snap` crate, and while that pays, so are all similar parts.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::compress::Part;

/// The number of classes into which compressed parts are sorted by their bytes per point. Two parts
/// count as similar if they fall in the same class both before and after compression.
const SIZE_CLASSES: usize = 16;
/// After one part is found to need no second compression, this many similar parts are sent without
/// being checked.
const SKIPPED_CHECKS: u8 = 31;

/// Decides which parts to compress again. Any thread may use it, outside the engine's lock.
///
/// It holds the number of checks still to skip, by uncompressed and compressed size class.
#[derive(Default)]
pub struct Recompressor([[AtomicU8; SIZE_CLASSES]; SIZE_CLASSES]);

impl Recompressor {
    /// Returns `part`, which holds `points` points, or a smaller part with the same contents.
    pub fn of(&self, part: Part, points: u64) -> Part {
        let class = |size: usize, width: usize| {
            (size / points.max(1) as usize / width).min(SIZE_CLASSES - 1)
        };
        let checks_to_skip = &self.0[class(part.plain_size(), 32)][class(part.size(), 8)];
        if checks_to_skip.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return part;
        }
        let Some(recompressed) = part.recompress_snappy() else { return part };
        if part.size() <= recompressed.size() / 2 * 3 {
            checks_to_skip.store(SKIPPED_CHECKS, Relaxed);
        }
        std::cmp::min_by_key(part, recompressed, Part::size)
    }
}
