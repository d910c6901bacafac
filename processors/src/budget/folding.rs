//! Adds the points of series with no slot to their folds, and sends the folds' points.

use gpupipe_model::counter::{CounterState, NoIncrease};
use gpupipe_model::store::Store;
use gpupipe_model::time::{LOOKBACK, MAX_AHEAD, MILLISECOND};
use gpupipe_model::{Batch, Point, Timestamp, Value};

use super::ended::{EndedSeries, LastSample};
use super::fold::{FoldKind, MemberStats};
use super::member::{HealthSignal, Member, max_folding_bytes};
use super::outcome::Outcome;
use super::state::Budget;

impl Budget {
    /// Stores a new member of a fold, charges its memory to its tenant, and returns its index.
    pub(super) fn add_member(&mut self, member: Member) -> u32 {
        let tenant = self.folds.all[member.fold as usize].tenant;
        self.quotas.add_member(tenant, member.bytes());
        self.histograms.add_folded(member.histogram);
        self.members.insert(member)
    }

    pub(super) fn remove_member(&mut self, index: u32) -> Member {
        let member = self.members.remove(index);
        let tenant = self.folds.all[member.fold as usize].tenant;
        self.quotas.remove_member(tenant, member.bytes());
        self.histograms.remove_folded(member.histogram);
        member
    }

    /// Removes a member whose series ended at `time`, and remembers it in case it comes back.
    fn end_member(&mut self, index: u32, time: Timestamp) {
        let member = self.remove_member(index);
        let ended = EndedSeries { time, last: LastSample::of(&member.counter), was_folded: true };
        self.recently_ended.add(member.fingerprint, ended);
    }

    /// Adds a point of the member at `index` to the member's fold.
    #[inline]
    pub(super) fn fold_point(
        &mut self,
        index: u32,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Outcome {
        let member = &mut self.members.all[index as usize];
        self.overflow_stats.count_point(member.stats);
        if point.time > now + MAX_AHEAD {
            return Outcome::TooFarAhead;
        }
        if point.is_stale() {
            if point.time >= member.counter.time() {
                self.end_member(index, point.time.min(now));
            }
            return Outcome::Folded;
        }

        member.seen_at = now;
        member.fold = self.folds.resolve_merges(member.fold);
        let fold = &mut self.folds.all[member.fold as usize];
        fold.newest = fold.newest.max(point.time);
        let is_newest = point.time > member.counter.time();
        if is_newest && member.health_signal == HealthSignal::LastPointSent {
            member.health_signal = HealthSignal::LastPointFolded;
        }
        if fold.kind == FoldKind::Gauge {
            if is_newest {
                member.counter.record(point.time, point.number().unwrap_or(f64::NAN));
            }
            return Outcome::Folded;
        }

        // A delta's recent timestamps and a histogram's last buckets take memory on the heap.
        let bytes_before = member.bytes();
        if member.is_delta || point.number().is_none() {
            let needed = Member::MIN_BYTES + CounterState::heap_bytes_for(point, member.is_delta);
            let growth = needed.saturating_sub(bytes_before);
            if growth > 0 && !self.quotas.has_memory(fold.tenant, growth, max_folding_bytes(store))
            {
                return Outcome::StoreFull;
            }
        }
        let increase = if member.is_delta {
            member.counter.delta(point)
        } else {
            let watched_since =
                self.watched_since.unwrap_or(now).max(self.recently_ended.complete_since(now));
            member.counter.increase(point, watched_since)
        };
        self.quotas.resize_memory(fold.tenant, bytes_before, member.bytes());
        match increase {
            Ok(increase) => fold.add_increase(&increase),
            Err(NoIncrease::Unusable) => return Outcome::Unfoldable,
            Err(NoIncrease::Old) => {}
        }
        // A summary's count and sum have been folded, but its quantiles are lost.
        match point.value {
            Value::Summary(summary) if !summary.quantiles.is_empty() => Outcome::Unfoldable,
            _ => Outcome::Folded,
        }
    }

    /// Makes each fold follow its metric's current type. Remote write can send a metric's type long
    /// after its first samples, which turns a gauge's fold into a counter's.
    pub(super) fn update_fold_kinds(&mut self, store: &Store) {
        for (_, fold) in &mut self.folds.all {
            if fold.is_forced_gauge {
                continue;
            }
            // If a fold has been sent as a gauge, give it a start time. Should its metric now turn
            // out to be a counter, it goes on from its last value and not from 0.
            if fold.kind == FoldKind::Gauge && fold.is_emitting {
                fold.start = self.folds_sent_at;
            }
            fold.kind = FoldKind::of(store.view(fold.series).metric);
        }
    }

    /// Recomputes each fold's [`MemberStats`], and ends the members that have been silent for
    /// `expire_after`.
    fn update_member_stats(&mut self, now: Timestamp) {
        for (_, fold) in &mut self.folds.all {
            fold.members = MemberStats::default();
        }
        let mut expired = Vec::new();
        for (index, member) in &mut self.members.all {
            let silence = now.since(member.seen_at);
            if silence >= self.config.expire_after.0 {
                expired.push(index);
                continue;
            }
            member.fold = self.folds.resolve_merges(member.fold);
            let fold = &mut self.folds.all[member.fold as usize];
            fold.members.count += 1;
            // A folded series counts as live only if its last point arrived recently and also has a
            // recent timestamp. Otherwise a sender's backlog of old samples would bring back pods
            // that are long gone.
            let lag = fold.newest.min(now).since(member.counter.time());
            if silence < LOOKBACK && lag < LOOKBACK {
                fold.members.live += 1;
                fold.members.combined.add(fold.method, member.counter.value);
            }
        }
        for index in expired {
            let last_time = self.members.all[index].counter.time();
            self.end_member(index as u32, last_time.min(now));
        }
    }

    /// Sends stale markers for the folds that have ended, and then a point for each live fold.
    /// `is_final` says that the process is stopping, so that nothing can be left for later.
    pub(super) fn emit_folds(&mut self, is_final: bool, out: &mut Batch, now: Timestamp) {
        self.update_member_stats(now);
        let previous_time = self.folds_sent_at;
        let time = now.max(previous_time + MILLISECOND);
        self.folds_sent_at = time;

        let mut unused = Vec::new();
        for (index, fold) in self.folds.all.iter_mut().filter(|(_, fold)| !fold.is_live()) {
            fold.emit_stale_marker(time, out);
            if fold.members.count == 0 {
                unused.push(index as u32);
            }
        }
        for index in unused {
            self.folds.remove(index, &mut self.quotas);
        }

        for (_, fold) in self.folds.all.iter_mut().filter(|(_, fold)| fold.is_live()) {
            if self.withholds_totals && fold.kind != FoldKind::Gauge {
                fold.pending = None;
                continue;
            }
            let points_before = out.len();
            fold.emit(previous_time, time, is_final, out);
            self.quotas.tenant_mut(fold.tenant).points += (out.len() - points_before) as u64;
        }
    }
}
