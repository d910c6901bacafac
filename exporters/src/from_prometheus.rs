//! The `otlp` exporter's encoder.

use gpupipe_wire::Encoder;
use gpupipe_wire::otlp::OtlpEncoder;

pub(crate) fn encoder(_translate: bool) -> Box<dyn Encoder> {
    Box::new(OtlpEncoder::default())
}
