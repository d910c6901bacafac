//! The counters and histograms, by tenant and model. They begin from 0 with each holder of the Lease.

use ahash::HashMap;
use gpupipe_model::Labels;

use super::books::{Event, What};
use crate::queue_metrics::{self as page, Histogram, MAX_ACCOUNTS, Page};

/// An account with no event for this many seconds is ended.
const EXPIRY: u64 = 6 * 3600;

#[derive(Default)]
struct Account {
    waits: Histogram,
    starts: Histogram,
    failed: u64,
    succeeded: u64,
    updated: u64,
    is_reported: bool,
}

#[derive(Default)]
pub(super) struct Tally(HashMap<Labels, Account>);

impl Tally {
    pub(super) fn add(&mut self, events: impl Iterator<Item = Event>, now: u64) {
        for Event { what, request, model } in events {
            let labels = Labels::from_pairs(request.tenant.pairs().chain([("model", &*model)]));
            let has_room = self.0.len() < MAX_ACCOUNTS || self.0.contains_key(&labels);
            let account =
                self.0.entry(if has_room { labels } else { page::overflow() }).or_default();
            account.updated = now;
            match what {
                What::Scheduled(seconds) => account.waits.add(seconds),
                What::Started(seconds) => account.starts.add(seconds),
                What::Ended(true) => account.succeeded += 1,
                What::Ended(false) => account.failed += 1,
            }
        }
    }

    pub(super) fn report(&mut self, now: u64, page: &mut Page) {
        self.0.retain(|_, account| now.saturating_sub(account.updated) < EXPIRY);
        for (labels, account) in &mut self.0 {
            let is_new = !std::mem::replace(&mut account.is_reported, true);
            account.waits.report(&page::WAIT, labels, is_new, page);
            account.starts.report(&page::START, labels, is_new, page);
            for (result, count) in [("failed", account.failed), ("succeeded", account.succeeded)] {
                let labels = Labels::from_pairs(labels.pairs().chain([("result", result)]));
                page.counter((&page::FINISHED, ""), labels, count, is_new);
            }
        }
    }
}
