//! OTLP's `ExportMetricsServiceRequest`. Field numbers are in [`json::schema`], by name.

mod common;
mod decode;
mod encode;
pub mod json;
mod points;
mod prometheus;

pub use decode::{Request, decode};
pub use encode::OtlpEncoder;
pub use prometheus::TranslatingEncoder;

use crate::DecodeError;
use crate::proto::{Fields, Put};

/// The path of the export call over HTTP.
pub const HTTP_PATH: &str = "/v1/metrics";
/// The path of the export call over gRPC.
pub const GRPC_PATH: &str = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export";

/// An `ExportMetricsServiceResponse`. With no rejected points it is a full success.
#[derive(Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Response {
    pub rejected_points: u64,
    pub message: String,
}

impl Response {
    /// Its protobuf form.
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

    /// Reads its protobuf form.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut response = Self::default();
        let mut fields = Fields(bytes);
        while let Some((number, partial_success)) = fields.next()? {
            let mut fields = Fields(if number == 1 { partial_success.bytes()? } else { &[] });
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
