//! Tests of remote write 1.0 and 2.0, and of the translations between remote write and OTLP.

mod codec;
mod fallback;
mod from_prometheus;
mod prometheus;
mod receiver;
mod reference;

use gpupipe_model::Batch;
use gpupipe_model::store::Store;
use gpupipe_wire::Encoder;

/// Encodes `batch` and joins the chunks. Asserts that every point is in a chunk or counted as
/// rejected.
fn encode(encoder: &mut dyn Encoder, batch: &Batch, store: &Store) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut points = 0;
    let rejections = encoder.encode(batch, store, &mut |chunk| {
        points += chunk.points;
        bytes.extend(chunk.bytes);
    });
    assert_eq!(points + rejections.total(), batch.len() as u64);
    bytes
}

/// The config of an exporter `out` that sends remote write to `url`.
fn exporter(url: &str, keys: &str) -> String {
    format!("[exporters.out]\ntype = 'remote_write'\nurl = '{url}'\n{keys}\n")
}
