//! OTLP/JSON. It is transcoded to and from protobuf, so that only the protobuf codec needs to know
//! what the fields mean.

mod read;
pub(super) mod schema;
mod write;

pub use read::to_protobuf;
pub use write::from_protobuf;
