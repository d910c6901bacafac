//! The accounts, and how their `gpu_usage_*` counters are published.
//!
//! An *account* is one set of usage counters. Its labels are the tenant's label, if there is a
//! tenant, and the labels that the config lists in `by`. The cards whose own account is the same
//! are a *group*. A tenant may turn up on any card of a group, so its account waits for them all.

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::state::Slab;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::{LOOKBACK, MILLISECOND};
use gpupipe_model::{Batch, Labels, Point, Timestamp};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::progress::{AccountId, FleetProgress};
use super::settings::Settings;
use super::total::{Backlog, Grid, Pending, TimeRange, Total};
use super::usage::{self, KINDS, Usage};

/// The usage counters of one tenant and one combination of the `by` labels.
#[derive(Default, Deserialize, Serialize)]
struct Account {
    labels: Labels,
    counters: [Option<Box<Total>>; KINDS],
    /// The groups whose cards may add to the account, each named by its cards' own account.
    groups: SmallVec<[AccountId; 2]>,
    /// The service time at which something was last counted.
    updated: Timestamp,
    /// The earliest time for a new counter's first point. It is after the last point of every
    /// ended counter that could have had the same labels.
    earliest_start: Timestamp,
}

/// All accounts of one processor.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Accounts {
    all: Slab<Account>,
    #[serde(skip)]
    by_labels: HashMap<Labels, AccountId>,
    backlog: Backlog,
    /// The times of the points, and the service time, during a round of counting.
    #[serde(skip)]
    grid: Grid,
    #[serde(skip)]
    served: Timestamp,
}

impl Accounts {
    /// Finds or adds the account of cards that have these labels.
    pub(super) fn of_card(&mut self, labels: Labels) -> AccountId {
        let id = self.find_or_insert(labels);
        self.join(id, id);
        id
    }

    /// Finds or adds the account of a holder of a card, whose own account is `card`.
    pub(super) fn of_holder(&mut self, labels: Labels, card: AccountId) -> AccountId {
        let id = self.find_or_insert(labels);
        self.join(id, card);
        id
    }

    fn find_or_insert(&mut self, labels: Labels) -> AccountId {
        *self.by_labels.entry(labels).or_insert_with_key(|labels| {
            let account = Account { labels: labels.clone(), ..Account::default() };
            AccountId(self.all.insert(account) as u32)
        })
    }

    /// Records that the cards of `group` may add to an account.
    fn join(&mut self, id: AccountId, group: AccountId) {
        let earliest_start = self.all[group.index()].earliest_start;
        let account = &mut self.all[id.index()];
        if !account.groups.contains(&group) {
            account.groups.push(group);
            account.earliest_start = account.earliest_start.max(earliest_start);
        }
    }

    pub(super) fn labels(&self, id: AccountId) -> &Labels {
        &self.all[id.index()].labels
    }

    /// Rebuilds what is not saved.
    pub(super) fn rebuild_index(&mut self) {
        for (position, account) in self.all.iter() {
            self.by_labels.insert(account.labels.clone(), AccountId(position as u32));
        }
    }

    /// Gives an account a counter from a checkpoint. `None` if there is no such `kind` of usage.
    pub(super) fn import(
        &mut self,
        id: AccountId,
        kind: usize,
        total: Total,
        served: Timestamp,
    ) -> Option<()> {
        let account = &mut self.all[id.index()];
        account.updated = served;
        *account.counters.get_mut(kind)? = Some(Box::new(total));
        Some(())
    }

    /// Prepares for calls of [`add`](Self::add) at the service time `served`. Usage that waits to be
    /// published may take `max_bytes`.
    pub(super) fn begin_round(&mut self, interval: Duration, max_bytes: usize, served: Timestamp) {
        self.grid = Grid::new(interval);
        self.backlog.max_entries = max_bytes / (2 * size_of::<Pending>());
        self.served = served;
    }

    /// Adds `amount`, which was used during `range`, to one of an account's counters.
    pub(super) fn add(&mut self, id: AccountId, usage: Usage, amount: f64, range: TimeRange) {
        let account = &mut self.all[id.index()];
        let total = account.counters[usage as usize].get_or_insert_with(|| Box::new(Total::new()));
        total.add(amount, range, account.earliest_start, self.grid, &mut self.backlog);
        account.updated = self.served;
    }

    /// How many amounts have been moved to a later point since the last call, for want of memory.
    pub(super) fn take_postponed(&mut self) -> u64 {
        std::mem::take(&mut self.backlog.postponed)
    }

    /// Writes the points that are due to `out`, up to about `max_points`. Returns whether that was
    /// all of them.
    pub(super) fn publish(
        &mut self,
        progress: &FleetProgress,
        max_points: usize,
        settings: &Settings,
        out: &mut Batch,
        store: &mut Store,
    ) -> bool {
        let grid = Grid::new(settings.interval);
        let replica = settings.replica.as_deref();
        let points_per_counter = (max_points / (KINDS * self.all.len()).max(1)).max(2);
        let mut is_complete = true;
        for (_, Account { labels, counters, groups, .. }) in self.all.iter_mut() {
            let cards = progress.of(groups);
            // An account of several machines does not follow one whose clock is ahead.
            let is_one_machine = labels.get("node").or(labels.get("gpu_uuid")).is_some();
            let latest = if is_one_machine { Timestamp(u64::MAX) } else { progress.now };
            for (kind, total) in counters.iter_mut().enumerate() {
                let Some(total) = total else { continue };
                let cards = if kind == Usage::Energy as usize { cards.energy } else { cards.time };
                let mut points = 0;
                while let Some(next) = total.next_point(cards, latest, grid) {
                    if points == points_per_counter {
                        is_complete = false;
                        break;
                    }
                    let intern = || usage::intern(labels, kind, replica, store);
                    let series = *total.series.get_or_insert_with(intern);
                    total.publish(next, series, &mut self.backlog, out);
                    points += 1;
                }
            }
        }
        is_complete
    }

    /// Ends the counters of each account that has counted nothing for `idle` at the service time
    /// `served`. A series gets a stale marker if queries still show it.
    pub(super) fn end_counters(
        &mut self,
        idle: Duration,
        out: &mut Batch,
        now: Timestamp,
        served: Timestamp,
    ) {
        let mut ended_in_groups = Vec::new();
        for (_, account) in self.all.iter_mut() {
            let has_pending = account.counters.iter().flatten().any(|total| total.has_pending());
            if served.since(account.updated) < idle || has_pending {
                continue;
            }
            for total in account.counters.iter_mut().filter_map(Option::take) {
                let time = total.published + MILLISECOND;
                if let Some(series) = total.series
                    && now.since(time) <= LOOKBACK
                {
                    out.push(Point::stale(series, time));
                }
                let start = time + MILLISECOND;
                account.earliest_start = account.earliest_start.max(start);
                ended_in_groups.extend(account.groups.iter().map(|&group| (group, start)));
            }
        }
        for (group, start) in ended_in_groups {
            let earliest_start = &mut self.all[group.index()].earliest_start;
            *earliest_start = start.max(*earliest_start);
        }
    }

    /// Removes the accounts that have no counter and are not `in_use`.
    pub(super) fn sweep(&mut self, in_use: impl Iterator<Item = AccountId>) {
        let mut is_kept = vec![false; self.all.capacity()];
        for id in in_use {
            is_kept[id.index()] = true;
        }
        // A group whose account no card uses has no cards, so nothing needs to wait for it.
        for (_, account) in self.all.iter_mut() {
            account.groups.retain(|group| is_kept[group.index()]);
        }
        for (position, account) in self.all.iter() {
            is_kept[position] |= account.counters.iter().any(Option::is_some);
        }
        self.all.retain(|position, _| is_kept[position]);
        self.by_labels.retain(|_, id| is_kept[id.index()]);
    }

    /// Passes each counter's series to `keep`, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        let totals = self.all.iter().flat_map(|(_, account)| account.counters.iter().flatten());
        totals.filter_map(|total| total.series).for_each(keep);
    }
}
