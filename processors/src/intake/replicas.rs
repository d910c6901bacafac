//! The tables of merged series and of their targets, with their bounds, timers and expiry.

use std::time::Duration;

use gpupipe_model::state::Slab;
use gpupipe_model::store::{SeriesId, SeriesMap, Store};
use gpupipe_model::time::{EXPIRY, SWEEP_INTERVAL};
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::metrics::Metrics;
use super::routes::{Replica, Route, Routes};
use super::series::{Call, MergedSeries};
use super::target::{self, Target};

/// The memory of a series with two copies, without its waiting points, and that of a target.
const SERIES_BYTES: usize = 300;
const TARGET_BYTES: usize = 400;
/// How often the series that wait for time to pass are reviewed.
const REVIEW_INTERVAL: Duration = Duration::from_millis(400);
/// The interval that is assumed of a target none of whose series has room.
const UNTRACKED_INTERVAL: Duration = Duration::from_secs(60);

/// Every series that is merged from replicas' copies.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Replicas {
    series: Slab<MergedSeries>,
    targets: Slab<Target>,
    targets_by_key: ahash::HashMap<u64, u32>,
    /// The positions of the series that wait for time to pass.
    listed: Vec<u32>,
    #[serde(skip)]
    waiting_bytes: usize,
    /// The service times of the last review of `listed`, and of the last search for expired series.
    reviewed: Timestamp,
    swept: Timestamp,
    /// The position of each output series.
    #[serde(skip)]
    positions: SeriesMap<u32>,
}

impl Replicas {
    /// Prepares a call that adds its points to `out`.
    pub(super) fn call<'a>(
        &self,
        out: &'a mut Batch,
        store: &'a Store,
        now: Timestamp,
        served: Timestamp,
    ) -> Call<'a> {
        let waiting_bytes = self.waiting_bytes;
        Call {
            out,
            store,
            now,
            served,
            is_forced: false,
            waiting_bytes,
            released: 0,
            has_switched: false,
            has_left_gap: false,
        }
    }

    /// Rebuilds what is not stored.
    pub(super) fn index(&mut self) {
        for (position, series) in self.series.iter() {
            self.positions.insert(series.output, position as u32);
            self.waiting_bytes += series.waiting_bytes();
        }
    }

    /// Merges the points of a batch whose series have been routed. Returns how many of them did not
    /// go straight through.
    pub(super) fn process(
        &mut self,
        batch: &Batch,
        routes: &Routes,
        metrics: &Metrics,
        call: &mut Call<'_>,
    ) -> usize {
        let before = call.out.len() - call.released;
        let mut refused = 0;
        for point in batch.iter() {
            let Some(Route { output, replica }) = routes.get(point.series) else {
                call.out.push(point);
                continue;
            };
            let point = Point { series: output, ..point };
            if let Some(position) = self.positions.get(output) {
                self.add(position, replica, point, metrics, call);
            } else if !self.add_new(replica, point, metrics, call) {
                refused += 1;
            }
        }
        self.waiting_bytes = call.waiting_bytes;
        let withheld = batch.len() - (call.out.len() - call.released - before);
        metrics.store_full.add(refused as u64);
        metrics.copies.add((withheld - refused) as u64);
        withheld
    }

    fn add(
        &mut self,
        position: u32,
        replica: Replica,
        point: Point<'_>,
        metrics: &Metrics,
        call: &mut Call<'_>,
    ) {
        let series = &mut self.series[position as usize];
        let target = &mut self.targets[series.target as usize];
        target.hear(replica, call.served);
        let is_waiting = series.add(replica, point, target, call);
        self.list_if(is_waiting, position);
        self.review_target(position, metrics, call);
    }

    /// Takes the point of a series that is not in the table. Returns false if there is no room even
    /// for its target.
    #[cold]
    fn add_new(
        &mut self,
        replica: Replica,
        point: Point<'_>,
        metrics: &Metrics,
        call: &mut Call<'_>,
    ) -> bool {
        let view = call.store.view(point.series);
        let key = target::key_of(view);
        let max_bytes = call.store.max_bytes();
        if !self.targets_by_key.contains_key(&key)
            && self.targets.len() * TARGET_BYTES >= max_bytes / 8
        {
            return false;
        }
        let add = || self.targets.insert(Target::new(replica)) as u32;
        let target_position = *self.targets_by_key.entry(key).or_insert_with(add);
        let target = &mut self.targets[target_position as usize];

        if call.store.has_room() && self.series.len() * SERIES_BYTES < max_bytes / 2 {
            let series = MergedSeries::new(point.series, view, target_position, target.interval);
            let position = self.series.insert(series) as u32;
            target.members.push(position);
            self.positions.insert(point.series, position);
            self.add(position, replica, point, metrics, call);
            return true;
        }

        metrics.untracked.add(1);
        target.hear(replica, call.served);
        if target.members.is_empty() {
            target.interval = UNTRACKED_INTERVAL;
            if target.is_leader_silent(call.served) && target.switch_to(replica, call.served) {
                metrics.failovers.add(1);
            }
        }
        if replica == target.owner(point.time) {
            if target.members.is_empty() {
                target.record(replica, point.time, UNTRACKED_INTERVAL, call.served);
            }
            call.out.push(point);
        }
        true
    }

    fn list_if(&mut self, is_waiting: bool, position: u32) {
        if is_waiting && !std::mem::replace(&mut self.series[position as usize].is_listed, true) {
            self.listed.push(position);
        }
    }

    fn review(&mut self, position: u32, call: &mut Call<'_>) {
        let series = &mut self.series[position as usize];
        let is_waiting = series.review(&mut self.targets[series.target as usize], call);
        self.list_if(is_waiting, position);
    }

    /// Reviews the target's other series if the one at `position` has changed its leader, so that the
    /// new leader's waiting pages are forwarded whole, or has left a gap, which a series that has since
    /// ended may fill.
    #[inline]
    fn review_target(&mut self, position: u32, metrics: &Metrics, call: &mut Call<'_>) {
        let has_switched = std::mem::take(&mut call.has_switched);
        if !std::mem::take(&mut call.has_left_gap) && !has_switched {
            return;
        }
        let target = self.series[position as usize].target as usize;
        metrics.failovers.add(has_switched.into());
        for nth in 0..self.targets[target].members.len() {
            self.review(self.targets[target].members[nth], call);
        }
        call.has_left_gap = false;
    }

    /// Forwards the points whose wait is over, and forgets the series that have expired.
    pub(super) fn tick(&mut self, metrics: &Metrics, call: &mut Call<'_>) {
        if call.served.since(self.reviewed) >= REVIEW_INTERVAL {
            self.reviewed = call.served;
            self.review_listed(metrics, call);
        }
        if call.served.since(self.swept) >= SWEEP_INTERVAL {
            self.swept = call.served;
            self.sweep(call.served);
        }
    }

    /// Forwards the points that would be forwarded if no more came.
    pub(super) fn flush(&mut self, metrics: &Metrics, call: &mut Call<'_>) {
        call.is_forced = true;
        self.review_listed(metrics, call);
    }

    fn review_listed(&mut self, metrics: &Metrics, call: &mut Call<'_>) {
        for position in std::mem::take(&mut self.listed) {
            self.series[position as usize].is_listed = false;
            self.review(position, call);
            self.review_target(position, metrics, call);
        }
        self.waiting_bytes = call.waiting_bytes;
    }

    fn sweep(&mut self, served: Timestamp) {
        self.series.retain(|_, series| {
            series.shrink();
            let is_kept = served.since(series.heard) < EXPIRY;
            if !is_kept {
                self.waiting_bytes -= series.waiting_bytes();
                self.positions.remove(series.output);
            }
            is_kept
        });
        let is_kept = |position: &u32| self.series.contains(*position as usize);
        self.listed.retain(is_kept);
        self.targets.retain(|_, target| {
            target.members.retain(is_kept);
            !target.members.is_empty() || served.since(target.leader_heard) < EXPIRY
        });
        self.targets_by_key.retain(|_, position| self.targets.contains(*position as usize));
    }

    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.series.iter().for_each(|(_, series)| keep(series.output));
    }

    pub(super) fn merged_series(&self) -> usize {
        self.series.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.series.len() * SERIES_BYTES + self.targets.len() * TARGET_BYTES + self.waiting_bytes
    }
}
