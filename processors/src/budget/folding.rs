//! The series that are being folded: their points on the way in, and their folds' on the way out.

use gpupipe_model::counter::{CounterState, NoIncrease};
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::{LOOKBACK, MAX_AHEAD, MILLISECOND};
use gpupipe_model::{Batch, Point, Timestamp, Value};
use hashbrown::HashTable;
use slab::Slab;

use super::blame::Culprit;
use super::ended::End;
use super::fold::{Census, Way};
use super::{Budget, Fate};

/// A series that is being folded. It is known by its fingerprint, and not held in the store.
pub(super) struct Member {
    pub fingerprint: u64,
    /// What it was when last seen, which tells whether a plan is still its own.
    pub identity: SeriesId,
    /// The key of its classic histogram, or 0.
    pub family: u64,
    /// Its last point, whatever its kind.
    pub counter: CounterState,
    /// When that came, by our clock.
    pub seen: Timestamp,
    pub fold: u32,
    pub culprit: Culprit,
    pub is_delta: bool,
    pub health: Health,
}

/// Whether a member is a health signal that found no room.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Health {
    No,
    /// It is, and its last point went out before it was folded.
    Sent,
    /// It is, and its last point has not gone out.
    Unsent,
}

impl Member {
    /// With its place in the index, and for a histogram's line, a share of its family.
    pub(super) const BYTES: usize = size_of::<Self>() + 24;

    pub(super) fn bytes(&self) -> usize {
        Self::BYTES + self.counter.heap_bytes()
    }
}

#[derive(Default)]
pub(super) struct Members {
    pub all: Slab<Member>,
    by_fingerprint: HashTable<u32>,
}

impl Members {
    pub(super) fn find(&self, fingerprint: u64) -> Option<u32> {
        let same = |&at: &u32| self.all[at as usize].fingerprint == fingerprint;
        self.by_fingerprint.find(fingerprint, same).copied()
    }

    fn insert(&mut self, member: Member) -> u32 {
        let (fingerprint, index) = (member.fingerprint, self.all.insert(member) as u32);
        self.by_fingerprint
            .insert_unique(fingerprint, index, |&at| self.all[at as usize].fingerprint);
        index
    }

    fn remove(&mut self, index: u32) -> Member {
        let member = self.all.remove(index as usize);
        if let Ok(entry) = self.by_fingerprint.find_entry(member.fingerprint, |&at| at == index) {
            entry.remove();
        }
        member
    }
}

/// The memory that all series being folded may take.
pub(super) fn max_bytes(store: &Store) -> usize {
    store.max_bytes() / 4
}

impl Budget {
    pub(super) fn add_member(&mut self, member: Member) -> u32 {
        self.quotas.resize_folded(self.folds.all[member.fold as usize].tenant, 0, member.bytes());
        self.families.add_folded(member.family);
        self.members.insert(member)
    }

    pub(super) fn remove_member(&mut self, index: u32) -> Member {
        let member = self.members.remove(index);
        self.quotas.resize_folded(self.folds.all[member.fold as usize].tenant, member.bytes(), 0);
        self.families.remove_folded(member.family);
        member
    }

    /// Takes a point of the member at `index`.
    #[inline]
    pub(super) fn absorb(
        &mut self,
        index: u32,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Fate {
        let member = &mut self.members.all[index as usize];
        self.blame.count(member.culprit);
        if point.time > now + MAX_AHEAD {
            return Fate::TooFarAhead;
        } else if point.is_stale() {
            if point.time >= member.counter.time() {
                let Member { fingerprint, counter, .. } = self.remove_member(index);
                self.ended.add(fingerprint, End::folded(point.time.min(now), &counter));
            }
            return Fate::Folded;
        }
        (member.fold, member.seen) = (self.folds.current(member.fold), now);
        let fold = &mut self.folds.all[member.fold as usize];
        fold.newest = fold.newest.max(point.time);
        if member.health == Health::Sent && point.time > member.counter.time() {
            member.health = Health::Unsent;
        }
        let before = member.bytes();
        if fold.way == Way::Gauge {
            if point.time > member.counter.time() {
                member.counter.note(point.time, point.number().unwrap_or(f64::NAN));
            }
            return Fate::Folded;
        }
        if member.is_delta || point.number().is_none() {
            let more = (Member::BYTES + CounterState::heap_bytes_for(point, member.is_delta))
                .saturating_sub(before);
            if more > 0 && !self.quotas.fits_folded(fold.tenant, more, max_bytes(store)) {
                return Fate::StoreFull;
            }
        }
        let watched = self.began.unwrap_or(now).max(self.ended.complete_since(now));
        let counter = &mut member.counter;
        let rise =
            if member.is_delta { counter.delta(point) } else { counter.increase(point, watched) };
        self.quotas.resize_folded(fold.tenant, before, member.bytes());
        rise.iter().for_each(|rise| fold.add(rise));
        match (rise, point.value) {
            (Err(NoIncrease::Unusable), _) => Fate::Unfoldable,
            (_, Value::Summary(summary)) if !summary.quantiles.is_empty() => Fate::Unfoldable,
            _ => Fate::Folded,
        }
    }

    /// A metric's type can come long after its samples.
    pub(super) fn retype_folds(&mut self, store: &Store) {
        for (_, fold) in self.folds.all.iter_mut().filter(|(_, fold)| !fold.is_gauge) {
            let way = Way::of(store.view(fold.series).metric);
            // What went out as a gauge is where a counter goes on from.
            if std::mem::replace(&mut fold.way, way) == Way::Gauge && fold.is_emitting {
                fold.start = self.folded_at;
            }
        }
    }

    fn take_census(&mut self, now: Timestamp) {
        self.folds.all.iter_mut().for_each(|(_, fold)| fold.census = Census::default());
        let mut expired = Vec::new();
        for (index, member) in &mut self.members.all {
            let silence = now.since(member.seen);
            if silence >= self.config.expire_after.0 {
                expired.push(index as u32);
                continue;
            }
            member.fold = self.folds.current(member.fold);
            let fold = &mut self.folds.all[member.fold as usize];
            fold.census.members += 1;
            // By the samples' time too, or a backlog would bring back pods that are long gone.
            if silence.max(fold.newest.min(now).since(member.counter.time())) < LOOKBACK {
                fold.census.live += 1;
                fold.census.blend.add(fold.method, member.counter.value);
            }
        }
        for index in expired {
            let Member { fingerprint, counter, .. } = self.remove_member(index);
            self.ended.add(fingerprint, End::folded(counter.time().min(now), &counter));
        }
    }

    /// Sends each fold's point, after the markers of those that have ended. If `is_last`, the process
    /// is stopping, and nothing is left to go out later.
    pub(super) fn emit_folds(&mut self, is_last: bool, out: &mut Batch, now: Timestamp) {
        self.take_census(now);
        let stamps = (self.folded_at, now.max(self.folded_at + MILLISECOND));
        self.folded_at = stamps.1;
        let mut over = Vec::new();
        for (index, fold) in self.folds.all.iter_mut().filter(|(_, fold)| !fold.is_live()) {
            fold.end(stamps.1, out);
            over.extend((fold.census.members == 0).then_some(index as u32));
        }
        over.into_iter().for_each(|index| self.folds.remove(index, &mut self.quotas));
        for (_, fold) in self.folds.all.iter_mut().filter(|(_, fold)| fold.is_live()) {
            if self.is_withholding && fold.way != Way::Gauge {
                fold.pending = None;
                continue;
            }
            let before = out.len();
            fold.emit(stamps, is_last, out);
            self.quotas.tenant(fold.tenant).points += (out.len() - before) as u64;
        }
    }
}
