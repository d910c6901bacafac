//! Writes the budget's checkpoints, and restores them in the next process.
//!
//! Without a checkpoint, series would get their slots in another order after a restart. A series
//! that had a slot and is now folded would count twice, until the backend gave up on it five
//! minutes later. So every series that went out before, and cannot continue under the current
//! config, is ended with a stale marker.
//!
//! In case of a crash, an *interim* checkpoint of the slots is written periodically while anything
//! is folded. Totals are not restored from it: a counter that fell back to an older total would be
//! read as a reset, and that total would count again.

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::{MAX_CHECKPOINT_AGE, MILLISECOND};
use gpupipe_model::{Batch, Point, Timestamp};
use prost::Message;

use super::config::Overflow;
use super::ended::{EndedSeries, LastSample};
use super::folds::{FoldRequest, FoldTarget};
use super::member::{HealthSignal, Member};
use super::overflow_stats::StatsId;
use super::shed::{FoldLabels, Shape};
use super::slot::{Charge, RestoredSlot};
use super::state::{AbandonedFold, Budget};
use super::stored::{self, State};
use super::tenant::{ChurnMinute, Pool};
use crate::series_text::unflatten;
use crate::value_type::MergeMethod;

const METHODS: [MergeMethod; 5] =
    [MergeMethod::Sum, MergeMethod::Avg, MergeMethod::Min, MergeMethod::Max, MergeMethod::Union];
/// The shortest time between interim checkpoints. The time grows with their cost, by a millisecond
/// for each slot: a budget with 30,000 slots writes one every 30 s.
const MIN_INTERIM_INTERVAL: Duration = Duration::from_secs(10);
const MAX_INTERIM_INTERVAL: Duration = Duration::from_secs(60);

impl Budget {
    /// Writes an interim checkpoint if one is due. While nothing is folded, the checkpoint is left
    /// empty, since the order in which series arrive after a crash then makes no difference.
    pub(super) fn write_interim_checkpoint(&mut self, store: &Store, now: Timestamp) {
        let interval = Duration::from_millis(self.slots.len() as u64)
            .clamp(MIN_INTERIM_INTERVAL, MAX_INTERIM_INTERVAL);
        // Series from the checkpoint that have not been seen again mean that gpupipe has only just
        // restarted. Assume then that folding goes on, since the folded series may be yet to
        // arrive.
        let may_fold = !self.members.all.is_empty() || !self.restored_slots.is_empty();
        let is_folding = self.config.overflow == Overflow::Fold && may_fold;
        let is_due = match self.interim_checkpoint_at {
            Some(last) => !(last..last + interval).contains(&now),
            None => is_folding,
        };
        if !is_due || !self.handover.is_kept() {
            return;
        }
        if is_folding {
            self.interim_checkpoint_at = Some(now);
            self.handover.leave(self.encode_checkpoint(store, true));
        } else {
            self.interim_checkpoint_at = None;
            self.handover.leave(Vec::new());
        }
    }

    /// The settings that decide what is folded and how, as text. The tenant label comes first.
    fn config_signature(&self) -> Vec<String> {
        let config = &self.config;
        let limit_text =
            |limit: Option<u64>| limit.map_or(String::new(), |limit| limit.to_string());
        let mut signature = vec![
            config.tenant_label.clone().unwrap_or_default(),
            config.shed.join(","),
            config.keep.join(","),
            limit_text(config.max_series),
            limit_text(config.max_new_per_hour),
            config.fold_reserve_of(1_000_000).to_string(),
        ];
        for rule in &config.folds {
            signature.push(format!("{} {}", rule.selector.text(), rule.method.word()));
        }
        signature
    }

    /// Serializes the budget's state. A full checkpoint must be taken right after the folds' final
    /// points, since it has no place for merged folds or pending increases.
    pub(super) fn encode_checkpoint(&self, store: &Store, is_interim: bool) -> Vec<u8> {
        let fingerprints = self.folds.fingerprints;
        // Protobuf messages merge when they are concatenated. Encoding one item at a time avoids a
        // second copy of the whole state in memory.
        let mut bytes = Vec::new();
        let mut append = |state: State| bytes.extend(state.encode_to_vec());
        append(State {
            time: self.folds_sent_at.0,
            fingerprint_key: vec![fingerprints.0, fingerprints.1],
            signature: self.config_signature(),
            is_interim,
            ..State::default()
        });
        for (id, tenant) in &self.quotas.tenants {
            append(State { tenants: vec![stored::Tenant::of(id, tenant)], ..State::default() });
        }

        let mut append_slot = |fingerprint: u64, charge: Option<Charge>, last: LastSample| {
            let last = if is_interim { LastSample::NONE } else { last };
            let slot = stored::Slot::of(fingerprint, charge, last);
            append(State { slots: vec![slot], ..State::default() });
        };
        for (_, slot) in &self.slots {
            append_slot(fingerprints.of(&store.view(slot.series)), Some(slot.charge), slot.last);
        }
        // With `overflow = "report"`, the series over the limit were passed on unchanged and no
        // fold was sent. So store those series as having gone out, and store no folds.
        let sends_folds = !self.config.is_report_only();
        if !sends_folds {
            for (_, member) in &self.members.all {
                append_slot(member.fingerprint, None, LastSample::of(&member.counter));
            }
        }
        for (&fingerprint, restored) in &self.restored_slots {
            append_slot(fingerprint, restored.charge, restored.last);
        }

        if sends_folds {
            for (id, fold) in &self.folds.all {
                let mut fold =
                    stored::Fold::of(id, fold, &self.folds.sets[fold.set as usize], store);
                // Store every fold in a periodic checkpoint as having sent a point, since it may
                // send its first one before a crash. The next process then sends it a stale marker.
                fold.is_emitting |= is_interim;
                append(State { folds: vec![fold], ..State::default() });
            }
        }
        if is_interim {
            return bytes;
        }
        if sends_folds {
            for (_, member) in &self.members.all {
                append(State { members: vec![stored::Member::of(member)], ..State::default() });
            }
        }
        for (&fingerprint, ended) in self.recently_ended.iter() {
            let ended = stored::EndedSeries {
                fingerprint,
                time: ended.time.0,
                last_time: ended.last.time.0,
                last_value: ended.last.value,
                was_folded: ended.was_folded && sends_folds,
            };
            append(State { ended: vec![ended], ..State::default() });
        }
        bytes
    }

    /// Restores as much of a checkpoint as fits the current limits.
    pub(super) fn restore(&mut self, state: State, store: &mut Store, now: Timestamp) {
        let is_recent = now.since(Timestamp(state.time)) <= MAX_CHECKPOINT_AGE;
        self.folds.fingerprints = match state.fingerprint_key[..] {
            [first, second] if is_recent => Fingerprints(first, second),
            _ => {
                tracing::warn!(
                    parent: &self.warnings.span,
                    "starting afresh, since its checkpoint is too old"
                );
                return;
            }
        };
        // After a crash, the previous process's folds may have sent points until a moment ago.
        let stopped_at = if state.is_interim { now } else { Timestamp(state.time) };
        self.watched_since = Some(stopped_at);
        self.folds_sent_at = now.max(stopped_at + 2 * MILLISECOND);

        let signature = self.config_signature();
        let has_same_tenant_label = state.signature.first() == signature.first();
        // Folds are restored only after a clean shutdown with the same settings. Under other
        // limits, the series that were folded are decided afresh, since they may fit now.
        let continues_folds = !state.is_interim
            && state.signature == signature
            && self.config.overflow == Overflow::Fold;
        // These map a stored tenant's id to its new index. The second has only the tenants whose
        // folds continue.
        let mut tenants = HashMap::default();
        let mut folding_tenants = HashMap::default();
        if has_same_tenant_label {
            for stored in &state.tenants {
                let index = self.quotas.find_or_add_tenant(&stored.name, now);
                let index = *tenants.entry(stored.id).or_insert(index);
                let (minutes, _) = stored.churn.as_chunks();
                self.quotas.tenant_mut(index).churn.minutes = minutes
                    .iter()
                    .map(|&[minute, new_series]| ChurnMinute { minute, new_series })
                    .collect();
                if continues_folds && stored.limit == self.config.limit_of(&stored.name) {
                    folding_tenants.insert(stored.id, index);
                }
            }
        }
        for slot in &state.slots {
            if !self.restored_slots.contains_key(&slot.fingerprint) {
                let tenant = tenants.get(&slot.tenant);
                let charge = tenant.and_then(|&tenant| self.charge_stored_slot(slot, tenant));
                let last = LastSample { time: Timestamp(slot.newest), value: slot.value };
                self.restored_slots.insert(slot.fingerprint, RestoredSlot { charge, last });
            }
        }
        let mut folds = HashMap::default();
        for fold in &state.folds {
            let tenant = folding_tenants.get(&fold.tenant).copied();
            if let Some(index) = self.restore_fold(fold, tenant, store) {
                folds.insert(fold.id, index);
            }
        }
        self.folds.new_keys.clear();
        for member in state.members {
            let fold = folds.get(&member.fold).copied();
            self.restore_member(member, fold, now.since(stopped_at));
        }
        for ended in state.ended {
            if continues_folds || !ended.was_folded {
                let last = LastSample { time: Timestamp(ended.last_time), value: ended.last_value };
                let time = Timestamp(ended.time);
                let restored = EndedSeries { time, last, was_folded: ended.was_folded };
                self.recently_ended.add(ended.fingerprint, restored);
            }
        }
    }

    /// Charges the room of a stored slot to `tenant`, if it fits the current limits.
    fn charge_stored_slot(&mut self, slot: &stored::Slot, tenant: u32) -> Option<Charge> {
        let cost = u64::from(slot.cost);
        let pool = slot.pool();
        // A tenant's share of the reserve for health signals depends on the order in which series
        // arrived, which is not stored. So a stored health signal is restored if the reserve has
        // free room, whatever its tenant's share.
        let fits = match self.quotas.free_in_health_reserve(pool) {
            Some(free) => cost <= free,
            None => self.quotas.check_room(tenant, pool, cost).is_ok(),
        };
        if !fits || cost == 0 {
            return None;
        }
        self.quotas.charge(tenant, pool, cost);
        Some(Charge { tenant, pool, cost: slot.cost })
    }

    /// Recreates a stored fold for `tenant`, and returns its index. With no tenant or no room, the
    /// fold is queued for a stale marker instead.
    fn restore_fold(
        &mut self,
        stored: &stored::Fold,
        tenant: Option<u32>,
        store: &mut Store,
    ) -> Option<u32> {
        let method = METHODS.into_iter().find(|method| method.word() == stored.method)?;
        let metric = stored.metric()?;
        let labels =
            FoldLabels { resource: unflatten(&stored.resource), attrs: unflatten(&stored.attrs) };
        let has_room =
            |&tenant: &u32| self.quotas.check_room(tenant, Pool::Fold, stored.cost.into()).is_ok();
        let Some(tenant) = tenant.filter(has_room) else {
            let series = labels.intern(metric, store);
            if stored.is_emitting {
                self.abandoned_folds.push(AbandonedFold { series, zero: stored.total.zero() });
            }
            return None;
        };
        let key = labels.key(&metric, &self.config, self.folds.fingerprints);
        let request = FoldRequest {
            series: SeriesId::PENDING,
            cost: stored.cost,
            method,
            is_forced_gauge: stored.is_forced_gauge,
            initial_total: stored.total.clone(),
        };
        let level = (stored.level as usize).min(self.config.last_level());
        let Self { folds, quotas, .. } = self;
        let set =
            folds.find_or_create_set(stored.set_key, tenant, level, Shape::of(&metric), quotas);
        let target = FoldTarget { key, labels };
        let index = folds.find_or_create(set, target, metric, &request, quotas, store);
        let fold = &mut folds.all[index as usize];
        fold.start = Timestamp(stored.start);
        fold.newest = Timestamp(stored.newest);
        fold.is_emitting = stored.is_emitting;
        Some(index)
    }

    /// Puts a stored member back in its `fold`, which is `None` if the fold was not restored.
    fn restore_member(&mut self, stored: stored::Member, fold: Option<u32>, downtime: Duration) {
        let Some(fold) = fold else {
            // The last sample is kept so that, if the series is folded again, its increase since
            // that sample counts.
            let last = LastSample::of(&stored.counter);
            let ended = EndedSeries { time: Timestamp(0), last, was_folded: false };
            self.recently_ended.add(stored.fingerprint, ended);
            return;
        };
        self.add_member(Member {
            fingerprint: stored.fingerprint,
            identity: SeriesId::PENDING,
            histogram: stored.histogram,
            counter: stored.counter,
            // The time for which gpupipe was stopped does not count toward the series' expiry.
            seen_at: Timestamp(stored.seen_at) + downtime,
            fold,
            stats: StatsId::NONE,
            is_delta: stored.is_delta,
            health_signal: HealthSignal::No,
        });
    }

    /// Sends a stale marker for each of the previous process's folds that was not restored, and
    /// returns the number of markers.
    pub(super) fn end_abandoned_folds(&mut self, out: &mut Batch) -> usize {
        // Stamp the stale markers just after the time at which the previous process stopped.
        // Another budget, earlier in the data's path, may send a fold with the same name and
        // labels, and a later marker would make the backend see that fold's points as out of order.
        let time = self.watched_since.unwrap_or_default() + 2 * MILLISECOND;
        let points_before = out.len();
        for fold in std::mem::take(&mut self.abandoned_folds) {
            fold.zero.push(Point::stale(fold.series, time), out);
        }
        out.len() - points_before
    }
}
