//! Bounds the status page's memory, since senders choose how many labels there are and how long.

use gpupipe_model::time::EXPIRY;

use crate::clock::Seconds;

const MAX_LABEL_BYTES: usize = 256;

/// Cuts a label's value to the length that the page stores.
pub(crate) fn clip(value: &str) -> &str {
    &value[..value.floor_char_boundary(MAX_LABEL_BYTES)]
}

/// A point was left off the page, because storing its data would exceed a limit.
#[derive(Debug)]
pub(crate) struct NoRoom;

/// An estimate of the memory that the cards, or the usage totals, have taken. The estimate only
/// grows until a sweep counts the memory again.
#[derive(Default)]
pub(crate) struct MemoryUse {
    /// The estimate, in bytes.
    pub bytes: usize,
    last_refusal: Option<Seconds>,
}

impl MemoryUse {
    /// Checks that `bytes` more would fit within `limit`, and notes the time if they would not.
    pub(crate) fn check(&mut self, bytes: usize, limit: usize, now: Seconds) -> Result<(), NoRoom> {
        if self.bytes + bytes > limit {
            self.last_refusal = Some(now);
            return Err(NoRoom);
        }
        Ok(())
    }

    /// Adds `bytes` to the estimate, if they fit within `limit`.
    pub(crate) fn take(&mut self, bytes: usize, limit: usize, now: Seconds) -> Result<(), NoRoom> {
        self.check(bytes, limit, now)?;
        self.bytes += bytes;
        Ok(())
    }

    /// Whether memory was refused so recently that data may still be missing from the page.
    pub(crate) fn has_refused_lately(&self, now: Seconds) -> bool {
        self.last_refusal.is_some_and(|time| u64::from(now.saturating_sub(time)) < EXPIRY.as_secs())
    }
}
