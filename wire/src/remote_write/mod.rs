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
//! The encoder writes one layout for both versions. Its chunks wait on disk, so this is a stored
//! format: later releases must read it, and may only add fields to it. Whatever the version, a
//! chunk is a valid 1.0 `WriteRequest`. Chunks may be joined end to end, and cut between any two
//! top-level fields. Each series has one sample or one histogram.
//!
//! A chunk encoded for 1.0 has metadata in field 3, once for each family between two sweeps. A
//! chunk encoded for 2.0 has the two fields below in each series instead. 1.0 does not use their
//! numbers, so its receivers skip them.
//!
//! ```text
//! TimeSeries { 14: 1.0's Metadata without the family name, 15: int64 start time in milliseconds }
//! ```
//!
//! [`to_v2`] and [`Downgrade`] turn queued chunks into requests. [`to_v2`] leaves out field 3.

mod counts;
mod decode;
mod encode;
mod label;
mod metadata;
mod protocol;
mod queued;

pub use counts::Counts;
pub use decode::{Accepted, Request, decode, decode_v2};
pub use encode::{Extras, Recompressor, RemoteWriteEncoder};
pub use protocol::MESSAGE_V2;
pub use queued::{Downgrade, Split, split_native, to_v2};
