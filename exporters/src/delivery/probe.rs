//! A request that any working backend takes, to tell an outage from data that it fails on.
//!
//! An empty one would not do: a Prometheus whose disk is full takes that. Nor would newer data,
//! which would put the older out of order. So it is one stale marker, which no query shows.

use std::io;
use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point};
use gpupipe_wire::Encoder;

use super::block::Block;

/// Between two attempts of a request that is under suspicion.
pub(super) const PAUSE: Duration = Duration::from_millis(200);
/// So many failures of the data and so many working probes, with no exception, are no chance.
const CONCLUSIVE: u32 = 16;

/// What speaks against one request.
#[derive(Default)]
pub(super) struct ProbeResults {
    failures: u32,
    probes: u32,
}

impl ProbeResults {
    /// Returns how many probes to send now. The number varies, and is 0 at least once, or a
    /// balancer that takes turns could give every probe to a sound replica and every attempt to a
    /// dead one.
    pub(super) fn note_failure(&mut self) -> u32 {
        self.failures += 1;
        if self.failures == CONCLUSIVE / 2 { 0 } else { fastrand::u32(..3) }
    }

    pub(super) fn note_probe(&mut self) {
        self.probes += 1;
    }

    /// Enough to halve the request, which costs no data.
    pub(super) fn has_working_probe(&self) -> bool {
        self.probes > 0
    }

    /// Enough to drop it.
    pub(super) fn is_conclusive(&self) -> bool {
        self.failures.min(self.probes) >= CONCLUSIVE
    }
}

/// It is no newer than any sample of `stalled`, so as not to move the backend's horizon past them.
pub(super) fn block(stalled: &Block, mut encoder: Box<dyn Encoder>) -> io::Result<Block> {
    static SENDER: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| format!("{:016x}", fastrand::u64(..)));
    let (mut store, mut batch, mut chunk) = (Store::new(1 << 20), Batch::default(), None);
    let metric = Metric::prometheus("gpupipe_delivery_probe", FamilyType::Unknown);
    let key = store.plain_key(metric, Labels::from_pairs([("sender", SENDER.as_str())]));
    let samples = stalled.decode().map(|(batch, _)| batch).unwrap_or_default();
    let time = samples.iter().map(|point| point.time).fold(stalled.time, Ord::min);
    batch.push(Point::stale(store.series(key), time));
    encoder.encode(&batch, &store, &mut |encoded| chunk = Some(encoded));
    stalled.packing.pack(chunk.ok_or(io::ErrorKind::InvalidData)?, stalled.time)
}
