//! One target: its scrapes, and the series that report on them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use bytes::Bytes;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};
use gpupipe_net::http::Url;
use gpupipe_pipeline::engine::{Appender, Snapshot};
use gpupipe_pipeline::memory::Charge;
use gpupipe_pipeline::metrics::Counter;
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_wire::text::{self, Format, TargetLabels};

use super::fetch::Fetcher;
use crate::ingest::Ingest;

/// Before each attempt to fit a page in memory.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_millis(300), Duration::from_secs(1)];

/// How long a page waits for room in the queues, holding memory that other pipelines need too.
const PATIENCE: Duration = Duration::from_secs(2);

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
    skipped: Counter,
    log: Throttle,
}

struct Fetched {
    page: Result<(Bytes, Format), String>,
    duration: Duration,
    /// For the page, and the points that are read from it.
    _charge: Charge,
}

impl Shared {
    pub(super) fn new(appender: Appender, fetcher: Fetcher) -> Self {
        let help = "Scrapes that were left out, for want of memory or of room in a queue.";
        let skipped = appender.meter().counter("gpupipe_scrapes_skipped_total", help, &[]);
        Self { ingest: Ingest::new(appender), fetcher, skipped, log: Throttle::default() }
    }

    /// `None` if there is no memory for the page, even after other scrapes have had time to end.
    async fn fetch(&self, url: &Url) -> Option<Fetched> {
        let appender = &self.ingest.appender;
        for pause in PAUSES {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            let (mut charge, started) = (appender.memory().charge(), Instant::now());
            if !charge.add(0) {
                continue;
            }
            let (mut size, mut fits, most) = (0, true, appender.memory().limit() / 4);
            let mut allow = |bytes: usize| {
                size += bytes;
                fits &= charge.add(2 * bytes);
                fits && size <= most
            };
            let mut page = self.fetcher.fetch(url, &mut allow).await;
            if size > most {
                page = Err(format!(
                    "the page is over {} MiB, a quarter of `memory_limit`",
                    most >> 20
                ));
            } else if !fits {
                continue;
            }
            return Some(Fetched { page, duration: started.elapsed(), _charge: charge });
        }
        self.skip(url, "being near `memory_limit`");
        None
    }

    fn skip(&self, url: &Url, why: &str) {
        self.skipped.add(1);
        if self.log.allows() {
            let name = self.ingest.appender.meter().name();
            tracing::warn!("receiver `{name}`: skipped a scrape of {url}, {why}");
        }
    }
}

pub(super) struct Target {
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

/// The number of a target's snapshot. It follows from the labels, and not from what else is listed.
pub(super) fn source_of(labels: &Labels) -> usize {
    let mut source = DefaultHasher::new();
    labels.hash(&mut source);
    source.finish() as usize
}

impl Target {
    pub(super) fn new(url: Url, labels: Labels, honor_labels: bool) -> Self {
        Self {
            source: source_of(&labels),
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
    pub(super) async fn end(self, appender: &Appender) {
        // One that has not been scraped may have its predecessor's.
        let time = Timestamp::now().max(self.scraped.unwrap_or_default() + MILLISECOND);
        appender.submit_snapshot(self.source, time, appender.batch(), |_, _, _| {}).await;
    }

    pub(super) async fn scrape(&mut self, shared: &Shared, now: Timestamp) {
        let appender = &shared.ingest.appender;
        let now = if appender.room().await { Timestamp::now() } else { now };
        if self.scraped.replace(now) == Some(now) {
            return;
        }
        // A skipped scrape says nothing of the target, so it ends no series and gives no `up`.
        let Some(Fetched { page: fetched, duration, _charge }) = shared.fetch(&self.url).await
        else {
            return;
        };
        let mut batch = appender.batch();
        let page = fetched.as_ref().map_err(String::clone).and_then(|(body, format)| {
            text::decode_for(&self.labels, body, *format, now, &mut batch)
                .map_err(|error| error.to_string())
        });
        let submitted = appender.submit_snapshot(self.source, now, batch, |batch, store, last| {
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
            appender.reject(
                "duplicate",
                self.report(outcome.is_ok(), duration, now, batch, store, last),
            );
            self.note(appender, outcome.err());
        });
        if tokio::time::timeout(PATIENCE, submitted).await.is_err() {
            shared.skip(&self.url, "since a queue is full");
        }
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

    fn note(&mut self, appender: &Appender, failure: Option<String>) {
        let (name, url) = (appender.meter().name(), &self.url);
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
