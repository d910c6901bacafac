//! What one tenant is using of the budget: live series, new series, memory and points.

use std::collections::VecDeque;
use std::sync::Arc;

use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

use super::config::Config;

/// The part of the budget that a live series is charged to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(super) enum Pool {
    /// The room within the series limits, apart from the share that is kept for folds. Most series
    /// that pass unchanged are charged here.
    #[default]
    Regular,
    /// Extra room, on top of the limits, for health signals such as XID and ECC errors. It is nine
    /// tenths of the `health_reserve` setting.
    Health,
    /// Extra room, on top of the limits, only for health signals whose value shows a fault. It is
    /// one tenth of the `health_reserve` setting.
    Alarm,
    /// The room for folds: the share of the limits that `fold_reserve` keeps for them, and any
    /// other room that is free within the limits.
    Fold,
    /// No room at all, for a slot that a reload has left over the limits. At its next sample the
    /// series finds room, or is ended.
    Displaced,
}

/// A limit on live series, for one tenant or for all, and how much of it is in use.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct Quota {
    pub limit: Option<u64>,
    fold_reserve: u64,
    /// The live series that pass unchanged, not counting those in the health reserve.
    pub regular: u64,
    /// The live series that Prometheus stores for the folds.
    pub folds: u64,
}

impl Quota {
    pub(super) fn set_limit(&mut self, limit: Option<u64>, config: &Config) {
        self.limit = limit;
        self.fold_reserve = config.fold_reserve_of(limit.unwrap_or(0));
    }

    /// The number of live series that count against the limit.
    pub(super) fn used(&self) -> u64 {
        self.regular + self.folds
    }

    /// Whether `cost` more series fit in `pool`. With a limit of 100 and a fold reserve of 10,
    /// regular series stop at 90, and folds may use whatever is left of the 100.
    pub(super) fn fits(&self, pool: Pool, cost: u64) -> bool {
        let Some(limit) = self.limit else { return true };
        if self.used() + cost > limit {
            return false;
        }
        pool == Pool::Fold || self.regular + cost <= limit - self.fold_reserve
    }

    /// Whether the folds would stay within the fold reserve with `cost` more series.
    pub(super) fn fits_in_fold_reserve(&self, cost: u64) -> bool {
        self.limit.is_none() || self.folds + cost <= self.fold_reserve
    }
}

/// The number of series that were new in one minute.
#[derive(Deserialize, Serialize)]
pub(super) struct ChurnMinute {
    /// Minutes since 1970.
    pub minute: u64,
    pub new_series: u64,
}

/// A tenant's new series in the last hour, by the minute. A minute counts until all of it is over
/// an hour ago: a series that was new at 10:00:30 counts until 11:01:00.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Churn {
    /// The minutes that had any new series, oldest first.
    pub minutes: VecDeque<ChurnMinute>,
}

impl Churn {
    /// Forgets the minutes that no longer count, and returns the number of new series in the rest.
    pub(super) fn in_last_hour(&mut self, now: Timestamp) -> u64 {
        let current = minute_of(now);
        while self.minutes.front().is_some_and(|oldest| oldest.minute + 60 < current) {
            self.minutes.pop_front();
        }
        self.minutes.iter().map(|entry| entry.new_series).sum()
    }

    pub(super) fn add(&mut self, new_series: u64, now: Timestamp) {
        let minute = minute_of(now);
        match self.minutes.back_mut() {
            Some(newest) if newest.minute >= minute => newest.new_series += new_series,
            _ => self.minutes.push_back(ChurnMinute { minute, new_series }),
        }
    }
}

fn minute_of(time: Timestamp) -> u64 {
    time.millis() / 60_000
}

/// The number of points that a tenant had sent by some time, from which a rate is computed.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct PointsAt {
    pub time: Timestamp,
    pub points: u64,
}

/// One tenant's use of the budget. The series that have no tenant share one such record.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Tenant {
    /// The value of the tenant label; empty for the series that have no tenant.
    pub name: Arc<str>,
    pub quota: Quota,
    /// The tenant's live series in [`Pool::Health`], the extra room for health signals.
    pub health: u64,
    /// The tenant's live series in [`Pool::Alarm`], the extra room for signals that show a fault.
    pub alarms: u64,
    /// The tenant's live series in [`Pool::Displaced`].
    pub displaced: u64,
    pub churn: Churn,
    /// The number of the tenant's input series that are being folded.
    pub members: u64,
    /// The memory of those input series, and of the histogram buckets of the tenant's folds.
    pub folding_bytes: u64,
    /// The number of the tenant's fold sets. They hold the tenant's index, so it must not be
    /// reused.
    pub fold_sets: u32,
    /// The number of the tenant's points that have gone out.
    pub points: u64,
    /// The count of points at the start of the period that the tenant's rate covers.
    pub rate_start: PointsAt,
    /// A later count of points, which replaces `rate_start` once it is a minute old.
    pub next_rate_start: PointsAt,
}

impl Tenant {
    /// Whether the tenant has no live series, whether admitted or folded.
    pub(super) fn is_idle(&self) -> bool {
        self.quota.used() == 0
            && self.health == 0
            && self.alarms == 0
            && self.displaced == 0
            && self.members == 0
            && self.fold_sets == 0
    }
}
