//! The OTLP, remote write and text codecs. They do no I/O: the transports are in `gpupipe-net`.
//!
//! A decoder works in two steps. `decode` reads the bytes into a batch and needs no shared state,
//! so a failure changes nothing. `intern` then gives each point its series id. It looks up each
//! distinct label set in the store by its raw bytes, and parses the labels only on a miss.
//!
//! An [`Encoder`] caches the encoded form of each name and label set, and copies it for each point.

pub mod cache;
pub mod compress;
mod distinct;
mod encoder;
mod error;
mod limits;
pub mod otlp;
mod proto;
mod raw_key;
mod rejections;
pub mod remote_write;
pub mod scratch;
mod snappy;
pub mod split;
pub mod text;
pub mod translate;

pub use encoder::{Chunk, Encoder};
pub use error::{DecodeError, MAX_BODY_BYTES};
pub use rejections::Rejections;
