//! Probes: requests that any working backend accepts, to tell an outage from data that it fails on.
//!
//! A probe is one stale marker, which no query shows. An empty request would prove nothing, since a
//! Prometheus with a full disk accepts it. Newer data would make the waiting data out of order.

use std::io;
use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point};
use gpupipe_wire::Encoder;

use super::block::Block;

/// The pause between two attempts of a request whose data is suspected of making the backend fail.
pub(super) const PAUSE: Duration = Duration::from_millis(200);
/// How many times a request must fail, and how many probes (test requests) must work in between,
/// before the request is dropped. A failed probe restarts both counts.
const CONCLUSIVE: u32 = 16;

/// Counts one request's failures, and the probes that worked between them.
#[derive(Default)]
pub(super) struct ProbeResults {
    failures: u32,
    probes: u32,
}

impl ProbeResults {
    /// Counts a failure of the request, and returns how many probes (test requests) to send now.
    ///
    /// The number is random, and is 0 at least once for each request. With a fixed pattern, a
    /// round-robin load balancer could send every probe to a healthy replica and every real request
    /// to a dead one.
    pub(super) fn note_failure(&mut self) -> u32 {
        self.failures += 1;
        if self.failures == CONCLUSIVE / 2 { 0 } else { fastrand::u32(..3) }
    }

    pub(super) fn note_probe(&mut self) {
        self.probes += 1;
    }

    /// Whether the backend has answered any probe (test request). If so, the failing request may be
    /// halved, since halving loses no data.
    pub(super) fn has_working_probe(&self) -> bool {
        self.probes > 0
    }

    /// Whether the request has failed so often among working probes that it may be dropped.
    pub(super) fn is_conclusive(&self) -> bool {
        self.failures.min(self.probes) >= CONCLUSIVE
    }
}

/// Builds a probe for the request that begins with `stalled`.
///
/// The probe is no newer than any sample of `stalled`, so that it cannot make those samples too old
/// for the backend.
pub(super) fn block(stalled: &Block, mut encoder: Box<dyn Encoder>) -> io::Result<Block> {
    static SENDER: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| format!("{:016x}", fastrand::u64(..)));
    let mut store = Store::new(1 << 20);
    let mut batch = Batch::default();
    let metric = Metric::prometheus("gpupipe_delivery_probe", FamilyType::Unknown);
    let key = store.plain_key(metric, Labels::from_pairs([("sender", SENDER.as_str())]));
    let samples = stalled.decode().map(|(batch, _)| batch).unwrap_or_default();
    let time = samples.iter().map(|point| point.time).fold(stalled.time, Ord::min);
    batch.push(Point::stale(store.series(key), time));
    let mut chunk = None;
    encoder.encode(&batch, &store, &mut |encoded| chunk = Some(encoded));
    stalled.packing.pack(chunk.ok_or(io::ErrorKind::InvalidData)?, stalled.time)
}
