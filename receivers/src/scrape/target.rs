//! One target: its scrapes, and the series that report on them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use gpupipe_pipeline::engine::{Inlet, Snapshot};
use gpupipe_pipeline::ledger::Count;
use gpupipe_pipeline::model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};
use gpupipe_pipeline::store::{SeriesId, Store};
use gpupipe_wire::http::Url;
use gpupipe_wire::text::{self, TargetLabels};

use super::fetch::Fetcher;
use crate::ingest::Ingest;

/// The least by which two of a series' timestamps differ.
pub(super) const MILLISECOND: Duration = Duration::from_millis(1);

const REPORTS: [(&str, &str); 5] = [
    ("up", "1 if the scrape succeeded, else 0."),
    ("scrape_duration_seconds", "How long the scrape took."),
    ("scrape_samples_scraped", "Samples read from the page."),
    ("scrape_samples_post_metric_relabeling", "Samples handed to the pipelines."),
    ("scrape_series_added", "Series that were not on the page the last time."),
];

/// What all of a receiver's targets use.
pub(super) struct Shared {
    pub ingest: Ingest,
    fetcher: Fetcher,
    skipped: Count,
}

impl Shared {
    pub(super) fn new(inlet: Inlet, fetcher: Fetcher) -> Self {
        let help = "Scrapes that were left out, since the process was near `memory_limit`.";
        let skipped = inlet.meter().count("gpupipe_scrapes_skipped_total", help, &[]);
        Self { ingest: Ingest::new(inlet), fetcher, skipped }
    }
}

pub(super) struct Target {
    /// The number of its snapshot. It follows from the labels, and not from what else is listed.
    source: usize,
    pub url: Url,
    labels: TargetLabels,
    /// The series of [`REPORTS`], which the target's snapshot holds.
    reports: Option<[SeriesId; REPORTS.len()]>,
    /// Why the last scrape failed. Only a change between up and down is logged.
    failure: Option<String>,
    /// When the last scrape began.
    scraped: Option<Timestamp>,
}

impl Target {
    pub(super) fn new(url: Url, labels: Labels, honor_labels: bool) -> Self {
        let mut source = DefaultHasher::new();
        labels.hash(&mut source);
        Self {
            source: source.finish() as usize,
            url,
            labels: if honor_labels {
                TargetLabels::honoring_page(labels)
            } else {
                TargetLabels::new(labels)
            },
            reports: None,
            failure: None,
            scraped: None,
        }
    }

    pub(super) fn labels(&self) -> &Labels {
        self.labels.labels()
    }

    /// Ends its series, `up` included, and lets go of them.
    pub(super) async fn end(self, inlet: &Inlet) {
        let Some(scraped) = self.scraped else { return };
        let time = Timestamp::now().max(scraped + MILLISECOND);
        inlet.submit_snapshot(self.source, time, inlet.batch(), |_, _, _| {}).await;
    }

    pub(super) async fn scrape(&mut self, shared: &Shared, now: Timestamp) {
        if self.scraped.replace(now) == Some(now) {
            return;
        }
        let (inlet, started) = (&shared.ingest.inlet, Instant::now());
        // A skipped scrape says nothing of the target, so it ends no series and gives no `up`.
        let mut charge = inlet.memory().charge();
        if !charge.add(0) {
            return shared.skipped.add(1);
        }
        let fetched = shared.fetcher.fetch(&self.url).await;
        let duration = started.elapsed();
        // While a queue is full, every target waits with its page and the points read from it.
        if !charge.add(fetched.as_ref().map_or(0, |(body, _)| 2 * body.len())) {
            return shared.skipped.add(1);
        }
        let mut batch = inlet.batch();
        let page = fetched.as_ref().map_err(String::clone).and_then(|(body, format)| {
            text::decode(body, *format, now, &mut batch).map_err(|error| error.to_string())
        });
        let submitted = inlet.submit_snapshot(self.source, now, batch, |batch, store, last| {
            let outcome = page.and_then(|page| {
                let rejections = page.intern(&self.labels, batch, store);
                shared.ingest.account(&rejections, &self.url);
                match rejections.counts() {
                    [("malformed", _)] if batch.is_empty() => {
                        Err(format!("it is not a metrics page: {}", rejections.example()))
                    }
                    _ => Ok(()),
                }
            });
            if outcome.is_err() {
                batch.clear();
            }
            inlet.reject(
                "duplicate",
                self.report(outcome.is_ok(), duration, now, batch, store, last),
            );
            self.note(inlet, outcome.err());
        });
        submitted.await;
    }

    /// Adds the [`REPORTS`]. Returns how many of the page's points had to make way for them.
    fn report(
        &mut self,
        up: bool,
        duration: Duration,
        now: Timestamp,
        batch: &mut Batch,
        store: &mut Store,
        last: &Snapshot,
    ) -> u64 {
        let reports = *self.reports.get_or_insert_with(|| {
            REPORTS.map(|(name, help)| {
                let metric = Metric::prometheus(name, FamilyType::Gauge);
                let metric = Metric { description: help.into(), ..metric };
                let key = store.plain_key(metric, self.labels.labels().clone());
                store.series(key)
            })
        });
        let scraped = batch.len() as f64;
        let displaced = batch.retain(|point| !reports.contains(&point.series));
        let added = batch.series().iter().filter(|&&series| !last.contains(series)).count();
        let values = [up.into(), duration.as_secs_f64(), scraped, batch.len() as f64, added as f64];
        batch.extend(
            reports.into_iter().zip(values).map(|(id, value)| Point::sample(id, now, value)),
        );
        displaced
    }

    fn note(&mut self, inlet: &Inlet, failure: Option<String>) {
        let (name, url) = (inlet.meter().name(), &self.url);
        match (&self.failure, &failure) {
            (None, Some(cause)) => {
                tracing::warn!("receiver `{name}`: cannot scrape {url}: {cause}")
            }
            (Some(_), None) => tracing::info!("receiver `{name}`: {url} is up again"),
            _ => {}
        }
        self.failure = failure;
    }
}
