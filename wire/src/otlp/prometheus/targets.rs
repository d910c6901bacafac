//! Remembers the labels of each target's `target_info`. A target is a `job` and an `instance`.

use std::time::Duration;

use gpupipe_model::{Labels, Timestamp};

/// How long a target's labels are kept after its last `target_info` sample: twice Prometheus's
/// lookback.
const EXPIRY: Duration = gpupipe_model::time::LOOKBACK.saturating_mul(2);
const ENTRY_OVERHEAD: usize = 128;

struct Target {
    labels: Labels,
    /// The version of the target's labels: a number that no other set of labels has had.
    version: u64,
    updated: Timestamp,
}

/// The `target_info` labels of each target, by the hash of its `job` and `instance`.
#[derive(Default)]
pub(super) struct Targets {
    known: ahash::HashMap<u64, Target>,
    bytes: usize,
    /// The highest version number that any target's labels have been given.
    last_version: u64,
}

fn size(labels: &Labels) -> usize {
    labels.heap_bytes() + ENTRY_OVERHEAD
}

impl Targets {
    /// Records the labels of a `target_info` sample. If that would exceed `max_bytes`, the target
    /// is forgotten instead.
    pub(super) fn record(&mut self, target: u64, labels: &Labels, max_bytes: usize) {
        let updated = Timestamp::now();
        let freed = match self.known.get_mut(&target) {
            Some(known) if known.labels == *labels => {
                known.updated = updated;
                return;
            }
            Some(known) => size(&known.labels),
            None => 0,
        };
        self.bytes -= freed;
        if self.bytes + size(labels) > max_bytes {
            self.known.remove(&target);
            return;
        }
        self.bytes += size(labels);
        self.last_version += 1;
        self.known
            .insert(target, Target { labels: labels.clone(), version: self.last_version, updated });
    }

    pub(super) fn labels(&self, target: u64) -> Option<&Labels> {
        self.known.get(&target).map(|known| &known.labels)
    }

    /// A number that changes whenever the target's labels do. It is 0 for an unknown target.
    #[inline]
    pub(super) fn version(&self, target: u64) -> u64 {
        self.known.get(&target).map_or(0, |known| known.version)
    }

    pub(super) fn expire(&mut self, now: Timestamp) {
        self.known.retain(|_, known| now.since(known.updated) < EXPIRY);
        self.bytes = self.known.values().map(|known| size(&known.labels)).sum();
    }
}
