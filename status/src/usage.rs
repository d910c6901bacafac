//! Adds up the increases of one pipeline's `gpu_usage_*` counters since the process started.

use std::collections::BTreeMap;

use ahash::{HashMap, RandomState};
use gpupipe_model::counter::increase;
use gpupipe_model::identity::BackendSeries;
use gpupipe_model::store::SeriesView;

use crate::clock::Seconds;
use crate::memory::{NoRoom, clip};

/// How long a silent counter's last value is kept. This is longer than any interval between points.
const COUNTER_EXPIRY: Seconds = 3600;
/// When there are more accounts (pairs of a tenant and a GPU model) than this, those that have had
/// no usage reported lately are merged into one for each GPU model.
const MERGE_ABOVE_ACCOUNTS: usize = 1000;
/// How long an account must have been silent before it may be merged.
const MERGE_AFTER: Seconds = 600;
/// The tenant of the merged accounts.
const OTHERS: &str = "(others)";
/// An estimate of the memory that one counter's last value takes.
const COUNTER_BYTES: usize = 64;

/// What a usage counter counts: joules of energy, or else seconds.
#[derive(Clone, Copy)]
pub(crate) enum UsageKind {
    Busy,
    Idle,
    Unknown,
    Unallocated,
    Kernel,
    Sm,
    Joules,
}

impl UsageKind {
    /// What `series` counts. `None` if it is not a usage counter that the page shows.
    pub(crate) fn of(series: SeriesView<'_>) -> Option<Self> {
        let name = series.metric.name.strip_prefix("gpu_usage_")?;
        match (name, series.label("state"), series.label("signal")) {
            ("seconds_total", "busy", _) => Some(Self::Busy),
            ("seconds_total", "idle", _) => Some(Self::Idle),
            ("seconds_total", "unknown", _) => Some(Self::Unknown),
            ("seconds_total", "unallocated", _) => Some(Self::Unallocated),
            ("active_seconds_total", _, "kernel") => Some(Self::Kernel),
            ("active_seconds_total", _, "sm") => Some(Self::Sm),
            ("energy_joules_total", ..) => Some(Self::Joules),
            _ => None,
        }
    }
}

/// Adds `amount`, if there is one, to a total that is `None` until its first amount.
pub(crate) fn add_optional(total: &mut Option<f64>, amount: Option<f64>) {
    if let Some(amount) = amount {
        *total.get_or_insert(0.0) += amount;
    }
}

/// The tenant and GPU model whose usage an [`Account`] holds.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AccountKey {
    pub tenant: String,
    pub model: String,
}

impl AccountKey {
    /// An estimate of the memory that this key and its account take.
    fn bytes(&self) -> usize {
        2 * size_of::<(Self, Account)>() + self.tenant.len() + self.model.len()
    }
}

/// One tenant's usage of one GPU model.
#[derive(Clone, Default)]
pub(crate) struct Account {
    /// The total of each [`UsageKind`]. `None` for a kind that has had no counter.
    amounts: [Option<f64>; 7],
    last_seen: Seconds,
}

impl Account {
    /// The account's total of `kind`. `None` if no counter of that kind has been seen.
    pub(crate) fn amount(&self, kind: UsageKind) -> Option<f64> {
        self.amounts[kind as usize]
    }
}

/// A counter's last value, and when it arrived.
struct LastValue {
    value: f64,
    last_seen: Seconds,
}

/// The usage that one pipeline has counted, by tenant and GPU model.
pub(crate) struct UsageTotals {
    /// When the counted usage began: the time of the oldest sample, which a backlog can put before the
    /// start of the process.
    pub started: Seconds,
    pub is_simulated: bool,
    pub accounts: BTreeMap<AccountKey, Account>,
    /// Each counter's last value, by a hash of the series' identity. Unlike a series' id, the hash
    /// outlasts a reload.
    counters: HashMap<u64, LastValue>,
    hasher: RandomState,
}

impl UsageTotals {
    pub(crate) fn new(started: Seconds) -> Self {
        Self {
            started,
            is_simulated: false,
            accounts: BTreeMap::new(),
            counters: HashMap::default(),
            hasher: RandomState::new(),
        }
    }

    /// Adds a counter's increase to its tenant's account. A counter's first value is only a baseline,
    /// and a missing or invalid `value` ends the counter. `take_memory` is asked for any new bytes.
    pub(crate) fn observe(
        &mut self,
        kind: UsageKind,
        series: SeriesView<'_>,
        tenant_label: &str,
        value: Option<f64>,
        now: Seconds,
        mut take_memory: impl FnMut(usize) -> Result<(), NoRoom>,
    ) -> Result<(), NoRoom> {
        let counter_key = self.hasher.hash_one(BackendSeries::of(&series));
        let Some(value) = value.filter(|value| value.is_finite() && *value >= 0.0) else {
            self.counters.remove(&counter_key);
            return Ok(());
        };
        let account_key = AccountKey {
            tenant: clip(series.label(tenant_label)).into(),
            model: clip(series.label("model")).into(),
        };
        if !self.accounts.contains_key(&account_key) {
            take_memory(account_key.bytes())?;
        }
        if !self.counters.contains_key(&counter_key) {
            take_memory(COUNTER_BYTES)?;
        }
        let previous = self.counters.insert(counter_key, LastValue { value, last_seen: now });
        let amount = previous.map_or(0.0, |previous| increase(previous.value, value));
        let account = self.accounts.entry(account_key).or_default();
        account.last_seen = now;
        add_optional(&mut account.amounts[kind as usize], Some(amount));
        self.is_simulated |= series.label("simulated") == "true";
        Ok(())
    }

    /// Forgets silent counters. If there are many accounts, also merges those of tenants that have
    /// left.
    pub(crate) fn remove_expired(&mut self, now: Seconds) {
        self.counters.retain(|_, last| now.saturating_sub(last.last_seen) < COUNTER_EXPIRY);
        if self.accounts.len() <= MERGE_ABOVE_ACCOUNTS {
            return;
        }
        let has_left = |key: &AccountKey, account: &mut Account| {
            !key.tenant.is_empty() && now.saturating_sub(account.last_seen) >= MERGE_AFTER
        };
        let departed: Vec<_> = self.accounts.extract_if(.., has_left).collect();
        for (key, account) in departed {
            let merged_key = AccountKey { tenant: OTHERS.into(), model: key.model };
            let merged = self.accounts.entry(merged_key).or_default();
            for (total, amount) in merged.amounts.iter_mut().zip(account.amounts) {
                add_optional(total, amount);
            }
        }
    }

    /// An estimate of the memory that the counters and accounts take.
    pub(crate) fn heap_bytes(&self) -> usize {
        let account_bytes: usize = self.accounts.keys().map(AccountKey::bytes).sum();
        self.counters.len() * COUNTER_BYTES + account_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_that_have_left_are_merged_and_keep_their_hours() {
        let mut totals = UsageTotals::new(0);
        for job in 0..2000 {
            let key = AccountKey { tenant: job.to_string(), model: "H100".into() };
            let last_seen = if job == 7 { 500 } else { 0 };
            totals.accounts.insert(key, Account { amounts: [Some(2.0); 7], last_seen });
        }
        totals.remove_expired(599);
        assert_eq!(totals.accounts.len(), 2000);
        totals.remove_expired(600);
        let accounts = totals.accounts.iter();
        let busy: Vec<_> = accounts
            .map(|(key, account)| (&*key.tenant, account.amount(UsageKind::Busy)))
            .collect();
        assert_eq!(busy, [("(others)", Some(3998.0)), ("7", Some(2.0))]);
    }
}
