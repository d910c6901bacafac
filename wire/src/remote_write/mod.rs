//! Prometheus remote write 1.0, without its compression.
//!
//! ```text
//! WriteRequest { 1: repeated TimeSeries, 3: repeated Metadata }
//! TimeSeries   { 1: repeated Label, 2: repeated Sample, 3: exemplars, 4: native histograms }
//! Label        { 1: name, 2: value }
//! Sample       { 1: double value, 2: int64 milliseconds }
//! Metadata     { 1: type, 2: family name, 4: help, 5: unit }
//! ```

mod decode;
mod encode;

pub use decode::{Request, decode};
pub use encode::RemoteWriteEncoder;
