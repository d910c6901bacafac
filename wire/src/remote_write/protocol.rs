//! The constants and rules that the remote write encoder and decoder share.
use std::ops::RangeInclusive;

/// The `proto` parameter in the content type of remote write 2.0.
pub const MESSAGE_V2: &str = "io.prometheus.write.v2.Request";

/// The field that the queued layout adds to a series for its metadata.
pub(super) const QUEUED_METADATA: u8 = 14;

/// The field that the queued layout adds to a series for its start time.
pub(super) const QUEUED_START: u8 = 15;

/// The schemas of exponential native histograms.
pub(super) const SCHEMAS: RangeInclusive<i32> = -4..=8;

/// The schema of a native histogram with custom bucket bounds.
pub(super) const CUSTOM_SCHEMA: i32 = -53;

/// The most characters that Prometheus accepts in all of an exemplar's label names and values.
pub(super) const MAX_EXEMPLAR_CHARS: usize = 128;

/// Whether a native histogram's buckets add up to its count, as Prometheus requires. The count may
/// be higher only if the sum is NaN, since a NaN observation is counted but is in no bucket.
pub(super) fn counts_agree<'a>(
    buckets: impl Iterator<Item = &'a u64>,
    count: u64,
    sum: f64,
) -> bool {
    let total: u128 = buckets.map(|&count| u128::from(count)).sum();
    total == count.into() || sum.is_nan() && total < count.into()
}
