//! The `otlp` exporter's encoder.

use gpupipe_wire::Encoder;
use gpupipe_wire::otlp::{OtlpEncoder, TranslatingEncoder};

pub(crate) fn encoder(translate: bool) -> Box<dyn Encoder> {
    if translate { Box::<TranslatingEncoder>::default() } else { Box::<OtlpEncoder>::default() }
}
