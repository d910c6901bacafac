//! The limits on the size of a request or a scraped page.
use gpupipe_model::Batch;

use crate::error::DecodeError;

/// The most points that one request may have.
const MAX_POINTS: usize = 2_000_000;

/// The bytes of `memory_limit` that are needed for each point of a request, which limits how many
/// points a request may have. A decoded point takes about half this many bytes.
const BYTES_PER_POINT: usize = 512;

/// The most labels in one label set. Each value nested in an OTLP attribute counts as a label.
const MAX_LABELS: usize = 4096;

/// The size limit of a request with every sample's labels written out. Senders can state shared
/// labels once, but encoders write them for every sample.
const MAX_EXPANDED_BYTES: usize = 256 << 20;

/// The most buckets or quantiles in one point. The OpenTelemetry SDKs keep 160 by default.
pub(crate) const MAX_BUCKETS: usize = 65_536;

/// Counts a request's points and expanded size while it is decoded, and enforces the limits on
/// both.
pub(crate) struct Cost {
    points: usize,
    /// The size so far, with every sample's labels written out.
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
    /// The limits for a request that is decoded into `batch`. A low `memory_limit` lowers them.
    pub(crate) fn of(batch: &Batch) -> Self {
        let memory = batch.memory_limit().unwrap_or(usize::MAX);
        Self {
            max_points: MAX_POINTS.min(memory / BYTES_PER_POINT),
            max_expanded: MAX_EXPANDED_BYTES.min(memory / 4),
            ..Self::default()
        }
    }

    /// Counts a point or exemplar that takes about `bytes` with its labels written out.
    #[inline]
    pub(crate) fn add(&mut self, bytes: usize) -> Result<(), DecodeError> {
        self.points += 1;
        self.expand(bytes)
    }

    /// Adds `bytes` to the request's expanded size, without counting a point.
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

/// Refuses a label set, or a list inside an attribute, that has grown past [`MAX_LABELS`].
#[inline]
pub(crate) fn check_label_count(labels: usize) -> Result<(), DecodeError> {
    if labels > MAX_LABELS {
        return Err(DecodeError::TooLarge(format!("a series has over {MAX_LABELS} labels")));
    }
    Ok(())
}

/// Appends to a point's list of buckets, or refuses the request if the list has [`MAX_BUCKETS`].
pub(crate) fn push_bucket<T>(list: &mut Vec<T>, item: T) -> Result<(), DecodeError> {
    if list.len() >= MAX_BUCKETS {
        return Err(DecodeError::TooLarge(format!("a point has over {MAX_BUCKETS} buckets")));
    }
    list.push(item);
    Ok(())
}

/// The size at which an encoder starts a new chunk.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;
