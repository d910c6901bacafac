//! The counters and histograms of the GPU queue, by tenant and GPU model. They begin from 0 each
//! time a process acquires the Lease.

use ahash::HashMap;
use gpupipe_model::Labels;

use super::cache::{Event, EventKind};
use super::objects::Outcome;
use crate::queue_metrics::{self as metrics, Histogram, MAX_LABEL_SETS, Page};

/// The series of a tenant and model are ended after this many seconds without an event.
const EXPIRY: u64 = 6 * 3600;

/// The totals of one tenant and GPU model.
#[derive(Default)]
struct Entry {
    waits: Histogram,
    starts: Histogram,
    failed: u64,
    succeeded: u64,
    last_event: u64,
    is_reported: bool,
}

/// The totals of all tenants, by their series' labels. Times are in seconds since 1970.
#[derive(Default)]
pub(super) struct Totals(HashMap<Labels, Entry>);

impl Totals {
    /// Counts each event under its tenant and GPU model.
    pub(super) fn add(&mut self, events: impl Iterator<Item = Event>, now: u64) {
        for Event { kind, request, model } in events {
            let mut labels = Labels::from_pairs(request.tenant.pairs().chain([("model", &*model)]));
            if self.0.len() >= MAX_LABEL_SETS && !self.0.contains_key(&labels) {
                labels = metrics::overflow_labels();
            }
            let entry = self.0.entry(labels).or_default();
            entry.last_event = now;
            match kind {
                EventKind::Scheduled(seconds) => entry.waits.add(seconds),
                EventKind::Started(seconds) => entry.starts.add(seconds),
                EventKind::Ended(Outcome::Succeeded) => entry.succeeded += 1,
                EventKind::Ended(Outcome::Failed) => entry.failed += 1,
            }
        }
    }

    /// Drops the totals that have expired, and adds the series of the rest to `page`.
    pub(super) fn report(&mut self, now: u64, page: &mut Page) {
        self.0.retain(|_, entry| now.saturating_sub(entry.last_event) < EXPIRY);
        for (labels, entry) in &mut self.0 {
            let is_new = !entry.is_reported;
            entry.is_reported = true;
            entry.waits.report(&metrics::WAIT, labels, is_new, page);
            entry.starts.report(&metrics::START, labels, is_new, page);
            for (result, count) in [("failed", entry.failed), ("succeeded", entry.succeeded)] {
                let labels = Labels::from_pairs(labels.pairs().chain([("result", result)]));
                page.counter(&metrics::FINISHED, labels, count, is_new);
            }
        }
    }
}
