//! The two ways in which input is refused, whole or point by point, and the limits on a request.

use std::fmt::Display;

use gpupipe_model::Batch;

/// The largest request or page, before and after decompression.
pub const MAX_BODY_BYTES: usize = 64 << 20;
const MAX_POINTS: usize = 2_000_000;
/// A request may have one point for this many bytes of `memory_limit`. It takes about half as many.
const BYTES_PER_POINT: usize = 512;
/// In one set. Each value nested in an OTLP attribute counts as one.
const MAX_LABELS: usize = 4096;
/// Senders state shared labels once, but encoders write them for every sample.
const MAX_EXPANDED_BYTES: usize = 256 << 20;
/// In one histogram or summary. The SDKs keep 160 by default.
pub(crate) const MAX_BUCKETS: usize = 65_536;

/// Why a whole request is refused.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DecodeError {
    /// It cannot be read.
    #[error("{0}")]
    Malformed(String),
    /// It is over a limit, which the text names.
    #[error("{0}")]
    TooLarge(String),
}

impl DecodeError {
    #[cold]
    pub fn malformed(cause: impl Display) -> Self {
        Self::Malformed(cause.to_string())
    }

    pub fn body_too_large() -> Self {
        Self::TooLarge(format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20))
    }
}

/// Keeps count of what a request will cost once it is decoded.
pub(crate) struct Cost {
    points: usize,
    expanded: usize,
    max_points: usize,
    max_expanded: usize,
}

impl Default for Cost {
    fn default() -> Self {
        Self { points: 0, expanded: 0, max_points: MAX_POINTS, max_expanded: MAX_EXPANDED_BYTES }
    }
}

impl Cost {
    /// For a request that goes into `batch`. The limits are lower in a process with little memory.
    pub(crate) fn of(batch: &Batch) -> Self {
        let memory = batch.memory_limit().unwrap_or(usize::MAX);
        Self {
            max_points: MAX_POINTS.min(memory / BYTES_PER_POINT),
            max_expanded: MAX_EXPANDED_BYTES.min(memory / 4),
            ..Self::default()
        }
    }

    /// Adds a point or exemplar that takes about `bytes` with its labels written out.
    #[inline]
    pub(crate) fn add(&mut self, bytes: usize) -> Result<(), DecodeError> {
        self.points += 1;
        self.expand(bytes)
    }

    /// Adds to the size of what has been counted.
    #[inline]
    pub(crate) fn expand(&mut self, bytes: usize) -> Result<(), DecodeError> {
        self.expanded = self.expanded.saturating_add(bytes);
        if self.points > self.max_points || self.expanded > self.max_expanded {
            return Err(self.exceeded());
        }
        Ok(())
    }

    #[cold]
    fn exceeded(&self) -> DecodeError {
        let is_lowered = self.max_expanded < MAX_EXPANDED_BYTES;
        DecodeError::TooLarge(format!(
            "the request is over the limit of {} points, or of {} MiB with the labels of every \
             sample written out{}",
            self.max_points,
            self.max_expanded >> 20,
            if is_lowered { "; a higher `memory_limit` raises both" } else { "" }
        ))
    }
}

/// Points that were left out while the rest went on, by the ledger's reason.
#[derive(Debug, Default)]
pub struct Rejections {
    counts: Vec<(&'static str, u64)>,
    example: String,
}

impl Rejections {
    /// Counts `points`. The first `detail` is kept, for the log and the sender.
    #[cold]
    pub fn add(&mut self, reason: &'static str, points: u64, detail: impl Display) {
        if self.counts.is_empty() {
            self.example = detail.to_string().chars().take(300).collect();
        }
        match self.counts.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, count)) => *count += points,
            None => self.counts.push((reason, points)),
        }
    }

    /// Counts points of new series, for which there is no memory.
    pub fn add_store_full(&mut self, points: u64) {
        self.add("store_full", points, "there is no room for new series; raise `memory_limit`");
    }

    /// Each reason and its count.
    pub fn counts(&self) -> &[(&'static str, u64)] {
        &self.counts
    }

    /// The sum of the counts.
    pub fn total(&self) -> u64 {
        self.counts.iter().map(|(_, count)| count).sum()
    }

    /// What was wrong with the first.
    pub fn example(&self) -> &str {
        &self.example
    }
}

/// Refuses a label set, or a list inside an attribute, that has grown past [`MAX_LABELS`].
#[inline]
pub(crate) fn check_label_count(labels: usize) -> Result<(), DecodeError> {
    if labels > MAX_LABELS {
        return Err(DecodeError::TooLarge(format!("a series has over {MAX_LABELS} labels")));
    }
    Ok(())
}

/// Adds to a list of a point's buckets, unless that has grown past [`MAX_BUCKETS`].
pub(crate) fn push_bucket<T>(list: &mut Vec<T>, item: T) -> Result<(), DecodeError> {
    if list.len() >= MAX_BUCKETS {
        return Err(DecodeError::TooLarge(format!("a point has over {MAX_BUCKETS} buckets")));
    }
    list.push(item);
    Ok(())
}
