//! A second opinion on what was written straight to snappy.
//!
//! That writer knows only of repeated labels. Histograms, exemplars and labels that are alike in
//! other ways can come out at several times the size that a real compressor gives. So some parts are
//! compressed again, and for as long as that pays, so are all that are like them.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::compress::Part;

/// Parts are taken to be alike if a point's size, plain and packed, falls in the same of these steps.
const STEPS: usize = 16;
/// Parts that pass unseen, after one of their kind was small enough.
const TRUSTED: u8 = 31;

/// It is used outside the engine's lock, by any thread.
#[derive(Default)]
pub struct Review([[AtomicU8; STEPS]; STEPS]);

impl Review {
    /// `part`, or the same in fewer bytes.
    pub fn of(&self, part: Part, points: u64) -> Part {
        let step =
            |size: usize, width: usize| (size / points.max(1) as usize / width).min(STEPS - 1);
        let trust = &self.0[step(part.plain_size(), 32)][step(part.size(), 8)];
        if trust.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return part;
        }
        let Some(other) = part.snappy_again() else { return part };
        if part.size() <= other.size() / 2 * 3 {
            trust.store(TRUSTED, Relaxed);
        }
        std::cmp::min_by_key(part, other, Part::size)
    }
}
