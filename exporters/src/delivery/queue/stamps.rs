//! Tracks which logged batches a queue has taken whole, so that a replay does not queue them again.

use std::collections::VecDeque;

use gpupipe_pipeline::component::Stamp;

/// The most stamps that wait for their points to be safe. Past that the newest is replaced, which
/// can only cause repeats.
const MAX_PENDING: usize = 4096;

/// A position before which a power cut loses no point, and the last stamp that ends there or earlier.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Durable {
    pub position: u64,
    pub stamp: Option<Stamp>,
}

pub(super) struct Stamps {
    /// The last batch that an earlier process queued whole, with all batches before it.
    pub recovered: Option<Stamp>,
    durable: Durable,
    /// The later stamps, each with the position after its batch.
    pending: VecDeque<(u64, Stamp)>,
}

impl Stamps {
    pub(super) fn new(durable: Durable) -> Self {
        Self { recovered: durable.stamp, durable, pending: VecDeque::new() }
    }

    /// Whether an earlier process has queued the batch that has `stamp`.
    pub(super) fn was_queued(&self, stamp: Stamp) -> bool {
        self.recovered.is_some_and(|last| last.log == stamp.log && stamp.sequence <= last.sequence)
    }

    /// Adds the stamp of the batch that ends at the position `end`.
    pub(super) fn push(&mut self, end: u64, stamp: Stamp) {
        self.pending.truncate(MAX_PENDING - 1);
        self.pending.push_back((end, stamp));
    }

    /// Records that the points before `position` are synced, delivered or dropped.
    pub(super) fn advance(&mut self, position: u64) -> Durable {
        self.durable.position = self.durable.position.max(position);
        while let Some((_, stamp)) = self.pending.pop_front_if(|(end, _)| *end <= position) {
            self.durable.stamp = Some(stamp);
        }
        self.durable
    }
}
