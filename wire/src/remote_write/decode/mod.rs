//! Decodes remote write 1.0 and 2.0.
//!
//! Malformed protobuf or an exceeded limit refuses the whole request. Any other error rejects only
//! its point or its series. An entry that gives no point takes no memory.

mod exemplars;
mod native;
mod raw;
mod request;
mod resolve;
mod symbols;
mod time;
mod v1;
mod v2;

pub use request::{Accepted, Request};
pub use v1::decode;
pub use v2::decode_v2;
