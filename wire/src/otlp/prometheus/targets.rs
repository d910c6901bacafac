//! What `target_info` has said about each `job` and `instance`.

use std::time::Duration;

use gpupipe_model::{Labels, Timestamp};

/// Twice as long as Prometheus takes a series with no new sample to be live.
const EXPIRY: Duration = gpupipe_model::time::LOOKBACK.saturating_mul(2);
const ENTRY_OVERHEAD: usize = 128;

struct Target {
    labels: Labels,
    /// No other labels have had it.
    version: u64,
    updated: Timestamp,
}

/// By the hash of `job` and `instance`.
#[derive(Default)]
pub(super) struct Targets {
    known: ahash::HashMap<u64, Target>,
    bytes: usize,
    versions: u64,
}

fn size(labels: &Labels) -> usize {
    labels.weight() + ENTRY_OVERHEAD
}

impl Targets {
    /// Takes the labels of a `target_info` sample, unless that would pass `max_bytes`.
    pub(super) fn learn(&mut self, target: u64, labels: &Labels, max_bytes: usize) {
        let updated = Timestamp::now();
        let freed = match self.known.get_mut(&target) {
            Some(known) if known.labels == *labels => return known.updated = updated,
            Some(known) => size(&known.labels),
            None => 0,
        };
        self.bytes -= freed;
        if self.bytes + size(labels) > max_bytes {
            self.known.remove(&target);
            return;
        }
        (self.bytes, self.versions) = (self.bytes + size(labels), self.versions + 1);
        self.known
            .insert(target, Target { labels: labels.clone(), version: self.versions, updated });
    }

    pub(super) fn labels(&self, target: u64) -> Option<&Labels> {
        self.known.get(&target).map(|known| &known.labels)
    }

    /// Changes when the labels do. 0 if there are none.
    #[inline]
    pub(super) fn version(&self, target: u64) -> u64 {
        self.known.get(&target).map_or(0, |known| known.version)
    }

    pub(super) fn expire(&mut self, now: Timestamp) {
        self.known.retain(|_, known| now.since(known.updated) < EXPIRY);
        self.bytes = self.known.values().map(|known| size(&known.labels)).sum();
    }
}
