//! OTLP/JSON, transcoded to and from protobuf so that one codec holds all the meaning.

mod read;
pub(super) mod schema;
mod write;

pub use read::to_protobuf;
pub use write::from_protobuf;
