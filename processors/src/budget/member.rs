//! What the budget keeps for each input series that is being folded.

use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::counter::CounterState;
use gpupipe_model::state::Slab;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::{LOOKBACK, MAX_SCRAPE_GAP};
use hashbrown::HashTable;
use serde::{Deserialize, Serialize};

use super::copies::{NO_READING, Reading};
use super::fold::{Fold, FoldKind};
use super::overflow_stats::StatsId;
use super::slot::{LastSample, no_series};
use crate::sources::SourceId;
use crate::stored::is_default;

/// The shortest time between two samples that says when the next is due. Closer ones are a burst.
const MIN_INTERVAL: Duration = Duration::from_millis(200);

/// The memory that all folds' members and histogram buckets may take: a quarter of the store's.
pub(super) fn max_folding_bytes(store: &Store) -> usize {
    store.max_bytes() / 4
}

/// An input series that is being folded. It is identified by its fingerprint, so that the store is
/// free to forget its labels.
#[derive(Deserialize, Serialize)]
pub(super) struct Member {
    pub fingerprint: u64,
    /// The series' identity when it was last seen. A stored plan that points at this member is
    /// valid only for that identity, since members' indexes are reused.
    #[serde(skip, default = "no_series")]
    pub identity: SeriesId,
    /// The key of the series' classic histogram, or
    /// [`NO_HISTOGRAM`](super::classic_histograms::NO_HISTOGRAM).
    #[serde(default, skip_serializing_if = "is_default")]
    pub histogram: u64,
    /// The series' [reading key](super::copies::reading_key).
    #[serde(default, skip_serializing_if = "is_default")]
    pub reading: u64,
    /// The series' newest point, for a gauge as well as for a counter.
    pub counter: CounterState,
    /// The earliest sample of a counter whose gain before that sample has not been counted.
    #[serde(default, skip_serializing_if = "LastSample::is_none")]
    pub baseline: LastSample,
    /// The service time at which the series' last point arrived.
    pub seen_at: Timestamp,
    /// The last two times between the series' samples, in milliseconds; 0 where there is none.
    pub gaps: [u32; 2],
    pub source: SourceId,
    /// The index of the member's fold, which may since have been merged into another fold.
    pub fold: u32,
    #[serde(skip)]
    pub stats: StatsId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub flags: Flags,
}

/// What sets a member apart from most.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Flags {
    pub is_delta: bool,
    pub health_signal: HealthSignal,
    /// Whether the backend has samples of the series itself.
    pub has_passed: bool,
    /// Whether the series passes unchanged and adds nothing to its fold, as under `report`.
    pub is_passing: bool,
    /// Whether the config has changed since the series was placed.
    pub needs_review: bool,
    /// Whether the series' last sample is from before it joined its fold, and only a baseline.
    pub is_resumed: bool,
    /// Whether the series' last sample was too old to count in any open step.
    pub is_late: bool,
    /// Whether later samples of the series are [held](super::gaps) behind a gap.
    pub has_gap: bool,
}

/// Whether a folded series is a health signal. Such a series leaves its fold when its value
/// changes, and its previous point is then sent too, unless the backend already has that point.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
pub(super) enum HealthSignal {
    #[default]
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
        let reading = if self.reading == NO_READING { 0 } else { 2 * size_of::<Reading>() };
        Self::MIN_BYTES + reading + self.counter.heap_bytes()
    }

    /// Whether the series has had a sample since it joined its fold.
    #[inline]
    pub(super) fn has_sample(&self) -> bool {
        self.counter.time().millis() > 0 && !self.flags.is_resumed
    }

    /// The usual time between the series' samples: the longer of the last two, since a sender's
    /// phase can shift.
    #[inline]
    pub(super) fn interval(&self) -> Option<Duration> {
        let millis = self.gaps[0].max(self.gaps[1]);
        (millis > 0).then(|| Duration::from_millis(millis.into()))
    }

    /// How long after a sample the next is due. For a new member this is a guess.
    #[inline]
    pub(super) fn expected_interval(&self, fold: &Fold) -> Duration {
        self.interval().or(fold.member_interval).unwrap_or(MAX_SCRAPE_GAP)
    }

    /// The shortest time in which the next sample may be due, if anything is known of that.
    pub(super) fn shortest_interval(&self, fold: &Fold) -> Option<Duration> {
        let millis = self.gaps.into_iter().filter(|&gap| gap > 0).min();
        let interval = millis.map(|millis| Duration::from_millis(millis.into()));
        // Timestamps jitter, so a sample can be a little early.
        interval.or(fold.member_interval).map(|interval| interval - interval / 50)
    }

    /// Records the time between the series' last two samples.
    #[inline]
    pub(super) fn record_gap(&mut self, gap: Duration) {
        if gap >= MIN_INTERVAL {
            self.gaps = [gap.min(LOOKBACK).as_millis() as u32, self.gaps[0]];
        }
    }

    /// The time from which the last sample no longer counts, if no other follows. For a gauge, that
    /// is when the next was due.
    #[inline]
    pub(super) fn expiry(&self, fold: &Fold) -> Timestamp {
        let is_gauge = fold.kind == FoldKind::Gauge;
        self.counter.time() + if is_gauge { self.expected_interval(fold) } else { LOOKBACK }
    }

    /// The time until which the last sample counts, if the next sample or marker is at `next`. It
    /// stands in for one missed sample, and no more.
    #[inline]
    pub(super) fn counts_until(&self, next: Timestamp, fold: &Fold) -> Timestamp {
        let longest_gap = self.interval().map_or(LOOKBACK, |interval| interval * 2 + interval / 2);
        if next.since(self.counter.time()) <= longest_gap {
            next
        } else {
            self.expiry(fold).min(next)
        }
    }
}

/// All input series that are being folded, with an index by fingerprint.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Members {
    pub all: Slab<Member>,
    #[serde(skip)]
    by_fingerprint: HashTable<u32>,
}

impl Members {
    /// Builds the index of members that have just been loaded.
    pub(super) fn index(&mut self) {
        let rehash = |&index: &u32| self.all[index as usize].fingerprint;
        self.by_fingerprint = HashTable::with_capacity(self.all.len());
        for (index, member) in self.all.iter() {
            self.by_fingerprint.insert_unique(member.fingerprint, index as u32, rehash);
        }
    }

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

    pub(super) fn remove(&mut self, index: u32) -> Option<Member> {
        let member = self.all.remove(index as usize)?;
        let entry = self.by_fingerprint.find_entry(member.fingerprint, |&other| other == index);
        if let Ok(entry) = entry {
            entry.remove();
        }
        Some(member)
    }
}
