//! What the budget keeps for each input series that is being folded.

use gpupipe_model::Timestamp;
use gpupipe_model::counter::CounterState;
use gpupipe_model::store::{SeriesId, Store};
use hashbrown::HashTable;
use slab::Slab;

use super::overflow_stats::StatsId;

/// The memory that all folds' members and histogram buckets may take: a quarter of the store's.
pub(super) fn max_folding_bytes(store: &Store) -> usize {
    store.max_bytes() / 4
}

/// An input series that is being folded. It is identified by its fingerprint, so that the store is
/// free to forget its labels.
pub(super) struct Member {
    pub fingerprint: u64,
    /// The series' identity when it was last seen. A stored plan that points at this member is
    /// valid only for that identity, since members' indexes are reused.
    pub identity: SeriesId,
    /// The key of the series' classic histogram, or
    /// [`NO_HISTOGRAM`](super::classic_histograms::NO_HISTOGRAM).
    pub histogram: u64,
    /// The series' newest point, for a gauge as well as for a counter.
    pub counter: CounterState,
    /// When the series' last point arrived, by gpupipe's clock.
    pub seen_at: Timestamp,
    /// The index of the member's fold, which may since have been merged into another fold.
    pub fold: u32,
    pub stats: StatsId,
    pub is_delta: bool,
    pub health_signal: HealthSignal,
}

/// Whether a folded series is a health signal. Such a series leaves its fold when its value
/// changes, and its previous point is then sent too, unless the backend already has that point.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum HealthSignal {
    No,
    /// A health signal whose last point went out unchanged, before the series was folded.
    LastPointSent,
    /// A health signal whose last point was folded.
    LastPointFolded,
}

impl Member {
    /// The least memory that a member takes. The 24 extra bytes are for its entry in the index of
    /// fingerprints, and for its share of a classic histogram's entry.
    pub(super) const MIN_BYTES: usize = size_of::<Self>() + 24;

    pub(super) fn bytes(&self) -> usize {
        Self::MIN_BYTES + self.counter.heap_bytes()
    }
}

/// All input series that are being folded, with an index by fingerprint.
#[derive(Default)]
pub(super) struct Members {
    pub all: Slab<Member>,
    by_fingerprint: HashTable<u32>,
}

impl Members {
    pub(super) fn find(&self, fingerprint: u64) -> Option<u32> {
        let is_match = |&index: &u32| self.all[index as usize].fingerprint == fingerprint;
        self.by_fingerprint.find(fingerprint, is_match).copied()
    }

    pub(super) fn insert(&mut self, member: Member) -> u32 {
        let fingerprint = member.fingerprint;
        let index = self.all.insert(member) as u32;
        let rehash = |&index: &u32| self.all[index as usize].fingerprint;
        self.by_fingerprint.insert_unique(fingerprint, index, rehash);
        index
    }

    pub(super) fn remove(&mut self, index: u32) -> Member {
        let member = self.all.remove(index as usize);
        let entry = self.by_fingerprint.find_entry(member.fingerprint, |&other| other == index);
        if let Ok(entry) = entry {
            entry.remove();
        }
        member
    }
}
