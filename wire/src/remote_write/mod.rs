//! Prometheus remote write 1.0 and 2.0, without their compression.
//!
//! ```text
//! 1.0  WriteRequest { 1: repeated TimeSeries, 3: repeated Metadata }
//!      TimeSeries   { 1: repeated Label, 2: repeated Sample, 3: Exemplars, 4: Histograms }
//!      Label        { 1: name, 2: value }
//!      Sample       { 1: double value, 2: int64 milliseconds }
//!      Exemplar     { 1: repeated Label, 2: double value, 3: int64 milliseconds }
//!      Metadata     { 1: type, 2: family name, 4: help, 5: unit }
//!
//! 2.0  Request      { 4: repeated symbol, 5: repeated TimeSeries }
//!      TimeSeries   { 1: label references, 2: repeated Sample, 3: Histograms, 4: Exemplars,
//!                     5: Metadata, 6: start time, as it was before it moved to each point }
//!      Sample       { as in 1.0, 3: start time }
//!      Exemplar     { 1: label references, 2 and 3 as in 1.0 }
//!      Metadata     { 1: type, 3: help reference, 4: unit reference }
//!
//! Both Histogram    { 1, 2: count, 3: sum, 4: schema, 5: zero threshold, 6, 7: zero count,
//!                     8 to 10: negative spans, deltas and floats, 11 to 13: positive ones,
//!                     14: reset hint, 15: milliseconds, 16: custom bounds, 17: start time in 2.0 }
//! ```
//!
//! # The queued layout
//!
//! Chunks wait on disk, so this is a stored format: later releases must read it, and may only add
//! fields to it. Whatever the version, a chunk is a valid 1.0 `WriteRequest`. Chunks may be joined end
//! to end, and cut between any two top-level fields. Each series has one sample or one histogram.
//!
//! A chunk that was made for 1.0 has its metadata in field 3, now and then. One that was made for 2.0
//! has these in each series instead. 1.0 does not use the numbers, so its receivers skip them.
//!
//! ```text
//! TimeSeries { 14: 1.0's Metadata without the family name, 15: int64 start time in milliseconds }
//! ```
//!
//! [`to_v2`] and [`Downgrade`] make requests of it. The first leaves out field 3.

mod decode;
mod encode;
mod metadata;
mod queued;

use std::ops::RangeInclusive;

pub use decode::{Request, Taken, decode, decode_v2};
pub use encode::{Extras, RemoteWriteEncoder, Review};
use http::{HeaderMap, HeaderName};
pub use queued::{Downgrade, Split, split_native, to_v2};

/// The `proto` parameter of 2.0's content type.
pub const MESSAGE_V2: &str = "io.prometheus.write.v2.Request";

/// The fields that the queued layout adds to a series.
const QUEUED_METADATA: u8 = 14;
const QUEUED_START: u8 = 15;

/// The schemas of exponential native histograms.
const SCHEMAS: RangeInclusive<i32> = -4..=8;
/// The schema of a native histogram with bounds of its own.
const CUSTOM_SCHEMA: i32 = -53;
/// In the names and values of an exemplar's labels together. Prometheus takes no more.
const MAX_EXEMPLAR_CHARS: usize = 128;

/// How much a request holds, or how much of it was written.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Counts {
    pub samples: u64,
    pub histograms: u64,
    pub exemplars: u64,
}

impl Counts {
    const HEADERS: [&str; 3] = [
        "x-prometheus-remote-write-samples-written",
        "x-prometheus-remote-write-histograms-written",
        "x-prometheus-remote-write-exemplars-written",
    ];

    /// What a 2.0 answer says was written. `None` if it has none of the headers.
    pub fn of_answer(headers: &HeaderMap) -> Option<Self> {
        let counts = Self::HEADERS.map(|name| headers.get(name)?.to_str().ok()?.parse().ok());
        let [samples, histograms, exemplars] = counts.map(Option::unwrap_or_default);
        counts.iter().any(Option::is_some).then_some(Self { samples, histograms, exemplars })
    }

    /// Sets the headers of a 2.0 answer.
    pub fn announce(self, headers: &mut HeaderMap) {
        let counts = [self.samples, self.histograms, self.exemplars];
        for (name, count) in Self::HEADERS.into_iter().zip(counts) {
            headers.insert(HeaderName::from_static(name), count.into());
        }
    }
}

/// Prometheus's rule for a native histogram: only a NaN is counted and is in no bucket.
fn counts_agree<'a>(buckets: impl Iterator<Item = &'a u64>, count: u64, sum: f64) -> bool {
    let total: u128 = buckets.map(|&count| u128::from(count)).sum();
    total == count.into() || sum.is_nan() && total < count.into()
}
