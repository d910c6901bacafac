//! Remote write in full, and the translations between it and OTLP.

mod codec;
mod fallback;
mod from_prometheus;
mod prometheus;
mod receiver;
mod twin;

use gpupipe_model::Batch;
use gpupipe_model::store::Store;
use gpupipe_wire::Encoder;

/// The chunks of `batch`, joined. Every point must be in one, or be counted.
fn encode(encoder: &mut dyn Encoder, batch: &Batch, store: &Store) -> Vec<u8> {
    let (mut bytes, mut points) = (Vec::new(), 0);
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
