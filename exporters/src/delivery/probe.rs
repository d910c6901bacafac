//! A request that any working backend takes, to tell an outage from data that it fails on.
//!
//! An empty one would not do: a Prometheus whose disk is full takes that. Nor would newer data,
//! which would put the older out of order. So it is one stale marker, which no query shows.

use std::io;

use gpupipe_pipeline::model::{Batch, FamilyType, Labels, Metric, Point};
use gpupipe_pipeline::store::Store;
use gpupipe_wire::Encoder;

use super::block::Block;

/// It bears the time of `stalled`, so as not to move the backend's horizon past the backlog.
pub(super) fn block(stalled: &Block, mut encoder: Box<dyn Encoder>) -> io::Result<Block> {
    static SENDER: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| format!("{:016x}", fastrand::u64(..)));
    let (mut store, mut batch, mut chunk) = (Store::new(1 << 20), Batch::default(), None);
    let metric = Metric::prometheus("gpupipe_delivery_probe", FamilyType::Unknown);
    let key = store.plain_key(metric, Labels::from_pairs([("sender", SENDER.as_str())]));
    batch.push(Point::stale(store.series(key), stalled.time));
    encoder.encode(&batch, &store, &mut |encoded| chunk = Some(encoded));
    stalled.packing.pack(chunk.ok_or(io::ErrorKind::InvalidData)?, stalled.time)
}
