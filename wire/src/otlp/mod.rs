//! OTLP's metrics request and response. The table in `json/schema.rs` names every field number.

mod common;
mod decode;
mod encode;
pub mod json;
mod point_kind;
mod prometheus;
mod read_point;
mod write_point;

pub use decode::{Request, decode};
pub use encode::OtlpEncoder;
pub use prometheus::TranslatingEncoder;

use crate::DecodeError;
use crate::proto::{Fields, Put};

/// The path of the export call over HTTP.
pub const HTTP_PATH: &str = "/v1/metrics";
/// The path of the export call over gRPC.
pub const GRPC_PATH: &str = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export";

/// An `ExportMetricsServiceResponse`. With no rejected points, it reports full success.
#[derive(Debug, Default, PartialEq)]
pub struct Response {
    /// The number of points that the receiver rejected.
    pub rejected_points: u64,
    /// The receiver's explanation of the rejections.
    pub message: String,
}

impl Response {
    /// Encodes the response as protobuf.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        if self.rejected_points > 0 {
            out.put_nested(1, |out| {
                out.put_varint(1, self.rejected_points);
                out.put_text(2, &self.message);
            });
        }
        out
    }

    /// Decodes a response from protobuf.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut response = Self::default();
        let mut fields = Fields(bytes);
        while let Some((number, partial_success)) = fields.next()? {
            if number != 1 {
                continue;
            }
            let mut fields = Fields(partial_success.bytes()?);
            while let Some((number, field)) = fields.next()? {
                match number {
                    1 => response.rejected_points = (field.varint()? as i64).max(0) as u64,
                    2 => response.message = field.text()?.into(),
                    _ => {}
                }
            }
        }
        Ok(response)
    }
}
