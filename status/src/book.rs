//! What one pipeline's usage counters have gained since the process started.

use std::collections::BTreeMap;

use ahash::{HashMap, RandomState};
use gpupipe_model::store::SeriesView;

use super::board::{Seconds, clip};

/// Longer than any interval between a counter's points.
const FORGET_AFTER: Seconds = 3600;
/// Past this many accounts, those that have had no point for so long become one for each model.
const MANY_ACCOUNTS: usize = 1000;
const MERGE_AFTER: Seconds = 600;
const OTHERS: &str = "(others)";
const COUNTER_BYTES: usize = 64;

/// What a counter counts.
#[derive(Clone, Copy)]
pub(super) enum Item {
    Busy,
    Idle,
    Unknown,
    Unallocated,
    Kernel,
    Sm,
    Joules,
}

impl Item {
    pub(super) fn of(series: SeriesView<'_>) -> Option<Self> {
        let name = series.metric.name.strip_prefix("gpu_usage_")?;
        Some(match (name, series.label("state"), series.label("signal")) {
            ("seconds_total", "busy", _) => Self::Busy,
            ("seconds_total", "idle", _) => Self::Idle,
            ("seconds_total", "unknown", _) => Self::Unknown,
            ("seconds_total", "unallocated", _) => Self::Unallocated,
            ("active_seconds_total", _, "kernel") => Self::Kernel,
            ("active_seconds_total", _, "sm") => Self::Sm,
            ("energy_joules_total", ..) => Self::Joules,
            _ => return None,
        })
    }
}

/// By [`Item`]; `None` for one that has no counter.
pub(super) type Amounts = [Option<f64>; 7];

pub(super) fn raise(total: &mut Option<f64>, amount: Option<f64>) {
    *total = total.iter().copied().chain(amount).reduce(|a, b| a + b);
}

pub(super) struct Book {
    pub opened: Seconds,
    pub is_simulated: bool,
    /// By tenant and model, with the time of each one's last point.
    pub accounts: BTreeMap<(String, String), (Amounts, Seconds)>,
    /// Each counter's last value, and when it came. The key is a hash of its name and labels, which
    /// unlike a series' id outlasts a reload.
    counters: HashMap<u64, (f64, Seconds)>,
    hasher: RandomState,
}

fn account_bytes((tenant, model): &(String, String)) -> usize {
    2 * size_of::<((String, String), Amounts)>() + tenant.len() + model.len()
}

impl Book {
    pub(super) fn new(opened: Seconds) -> Self {
        let (is_simulated, accounts, counters, hasher) = Default::default();
        Self { opened, is_simulated, accounts, counters, hasher }
    }

    /// Takes a counter's value, or its end. Its first is a baseline, and a fall is a reset.
    pub(super) fn observe(
        &mut self,
        (item, series, tenant_label): (Item, SeriesView<'_>, &str),
        value: Option<f64>,
        now: Seconds,
        mut take_room: impl FnMut(usize) -> Option<()>,
    ) -> Option<()> {
        let key = self.hasher.hash_one((&series.metric.name, series.attrs, series.origin));
        let Some(value) = value.filter(|value| value.is_finite() && *value >= 0.0) else {
            self.counters.remove(&key);
            return Some(());
        };
        let account = (clip(series.label(tenant_label)).into(), clip(series.label("model")).into());
        if !self.accounts.contains_key(&account) {
            take_room(account_bytes(&account))?;
        }
        if !self.counters.contains_key(&key) {
            take_room(COUNTER_BYTES)?;
        }
        let last = self.counters.insert(key, (value, now)).map_or(value, |(last, _)| last);
        let (amounts, seen) = self.accounts.entry(account).or_default();
        *seen = now;
        *amounts[item as usize].get_or_insert(0.0) +=
            if value < last { value } else { value - last };
        self.is_simulated |= series.label("simulated") == "true";
        Some(())
    }

    pub(super) fn forget_old(&mut self, now: Seconds) {
        self.counters.retain(|_, (_, seen)| now.saturating_sub(*seen) < FORGET_AFTER);
        if self.accounts.len() <= MANY_ACCOUNTS {
            return;
        }
        let has_left = |(tenant, _): &(String, String), (_, seen): &mut (Amounts, Seconds)| {
            !tenant.is_empty() && now.saturating_sub(*seen) >= MERGE_AFTER
        };
        for ((_, model), (amounts, _)) in Vec::from_iter(self.accounts.extract_if(.., has_left)) {
            let (totals, _) = self.accounts.entry((OTHERS.into(), model)).or_default();
            totals.iter_mut().zip(amounts).for_each(|(total, amount)| raise(total, amount));
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.counters.len() * COUNTER_BYTES + self.accounts.keys().map(account_bytes).sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_that_have_left_give_up_their_room_and_keep_their_hours() {
        let mut book = Book::new(0);
        for job in 0..2000 {
            let seen = if job == 7 { 500 } else { 0 };
            book.accounts.insert((job.to_string(), "H100".into()), ([Some(2.0); 7], seen));
        }
        book.forget_old(599);
        assert_eq!(book.accounts.len(), 2000);
        book.forget_old(600);
        let left: Vec<_> = book.accounts.iter().map(|(key, own)| (&*key.0, own.0[0])).collect();
        assert_eq!(left, [("(others)", Some(3998.0)), ("7", Some(2.0))]);
    }
}
