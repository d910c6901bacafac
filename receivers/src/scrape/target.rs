//! Scrapes one target, and adds the series that report on each scrape, such as `up`.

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

/// The wait before each attempt to fetch a page. A fetch is tried again only for lack of memory.
const FETCH_DELAYS: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(300), Duration::from_secs(1)];

/// How long a fetched page waits for room in the exporters' queues. The wait is short, because the
/// page holds memory that other pipelines need too.
const SUBMIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The name and help text of each series that reports on a scrape.
const REPORTS: [(&str, &str); 5] = [
    ("up", "1 if the scrape succeeded, else 0."),
    ("scrape_duration_seconds", "How long the scrape took."),
    ("scrape_samples_scraped", "Samples read from the page."),
    ("scrape_samples_post_metric_relabeling", "Samples handed to the pipelines."),
    ("scrape_series_added", "Series that were not on the page the last time."),
];

/// What all the targets of one receiver share.
pub(super) struct ScrapeContext {
    pub ingest: Ingest,
    fetcher: Fetcher,
    skipped: Counter,
    log: Throttle,
}

/// A target's page or the error from fetching it, and how long the fetch took.
struct Fetched {
    page: Result<(Bytes, Format), String>,
    duration: Duration,
    /// Reserves memory for the page, and for the points that are parsed from the page.
    _charge: Charge,
}

impl ScrapeContext {
    pub(super) fn new(appender: Appender, fetcher: Fetcher) -> Self {
        let help = "Scrapes that were left out, for want of memory or of room in a queue.";
        let skipped = appender.meter().counter("gpupipe_scrapes_skipped_total", help, &[]);
        Self { ingest: Ingest::new(appender), fetcher, skipped, log: Throttle::default() }
    }

    /// Fetches a page within the memory limit. Returns `None`, and counts a skipped scrape, if
    /// there is no memory for the page even after other scrapes have had time to end.
    async fn fetch(&self, url: &Url) -> Option<Fetched> {
        let memory = self.ingest.appender.memory();
        for delay in FETCH_DELAYS {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            let started = Instant::now();
            let mut charge = memory.charge();
            if !charge.add(0) {
                continue;
            }
            let max_size = memory.limit() / 4;
            let mut size = 0;
            let mut fits = true;
            let mut allow = |bytes: usize| {
                size += bytes;
                fits &= charge.add(2 * bytes);
                fits && size <= max_size
            };
            let mut page = self.fetcher.fetch(url, &mut allow).await;
            if size > max_size {
                let mib = max_size >> 20;
                page = Err(format!("the page is over {mib} MiB, a quarter of `memory_limit`"));
            } else if !fits {
                continue;
            }
            return Some(Fetched { page, duration: started.elapsed(), _charge: charge });
        }
        self.record_skip(url, "being near `memory_limit`");
        None
    }

    /// Counts a scrape that was left out, and warns of it at a limited rate.
    fn record_skip(&self, url: &Url, reason: &str) {
        self.skipped.add(1);
        tracing::debug!(parent: self.ingest.span(), %url, reason, "skipped a scrape");
        if self.log.allows() {
            tracing::warn!(parent: self.ingest.span(), "skipped a scrape of {url}, {reason}");
        }
    }
}

/// One scrape target, and what is remembered between its scrapes.
pub(super) struct Target {
    snapshot_id: usize,
    pub url: Url,
    labels: TargetLabels,
    /// The series of [`REPORTS`]. The target's last snapshot keeps these ids alive in the store.
    reports: Option<[SeriesId; REPORTS.len()]>,
    /// Whether the last scrape failed.
    is_down: bool,
    /// When the last scrape began.
    last_scrape: Option<Timestamp>,
}

/// Returns the id under which the engine remembers a target's last series. The id depends only on
/// the target's labels, so it stays the same when other targets come and go.
pub(super) fn snapshot_id(labels: &Labels) -> usize {
    let mut hasher = DefaultHasher::new();
    labels.hash(&mut hasher);
    hasher.finish() as usize
}

impl Target {
    pub(super) fn new(url: Url, labels: Labels, honor_labels: bool) -> Self {
        Self {
            snapshot_id: snapshot_id(&labels),
            url,
            labels: if honor_labels {
                TargetLabels::honoring_page(labels)
            } else {
                TargetLabels::new(labels)
            },
            reports: None,
            is_down: false,
            last_scrape: None,
        }
    }

    pub(super) fn labels(&self) -> &Labels {
        self.labels.labels()
    }

    /// Ends all of the target's series, `up` included, and releases them.
    pub(super) async fn emit_stale_markers(self, appender: &Appender) {
        // Submit the stale markers even if the target was never scraped, since it may have taken
        // over series from the previous receiver at a reload.
        let time = Timestamp::now().max(self.last_scrape.unwrap_or_default() + MILLISECOND);
        appender.submit_snapshot(self.snapshot_id, time, appender.batch(), |_, _, _| {}).await;
    }

    /// Fetches and parses the target's page, and submits its points with the [`REPORTS`] series.
    pub(super) async fn scrape(&mut self, context: &ScrapeContext, scheduled: Timestamp) {
        let appender = &context.ingest.appender;
        let has_waited = appender.room().await;
        let now = if has_waited { Timestamp::now() } else { scheduled };
        if self.last_scrape == Some(now) {
            return;
        }
        self.last_scrape = Some(now);
        // A skipped scrape says nothing about the target, so it ends no series and writes no `up`.
        let Some(fetched) = context.fetch(&self.url).await else { return };
        let duration = fetched.duration;

        let mut batch = appender.batch();
        let page = match &fetched.page {
            Ok((body, format)) => text::decode_for(&self.labels, body, *format, now, &mut batch)
                .map_err(|error| error.to_string()),
            Err(cause) => Err(cause.clone()),
        };
        if page.is_ok() {
            tracing::debug!(
                parent: context.ingest.span(),
                url = %self.url,
                samples = batch.len(),
                "parsed a page"
            );
        }

        let mut points = 0;
        let submit =
            appender.submit_snapshot(self.snapshot_id, now, batch, |batch, store, last| {
                let outcome = page.and_then(|page| {
                    let rejections = page.intern(&self.labels, batch, store);
                    context.ingest.record_rejections(&rejections, &self.url);
                    if batch.is_empty() && rejections.are_all_malformed() {
                        return Err(format!("it is not a metrics page: {}", rejections.example()));
                    }
                    Ok(())
                });
                if outcome.is_err() {
                    batch.clear();
                }
                let displaced =
                    self.add_reports(outcome.is_ok(), duration, now, batch, store, last);
                appender.reject("duplicate", displaced);
                self.record_health(context, outcome);
                points = batch.len();
            });
        if tokio::time::timeout(SUBMIT_TIMEOUT, submit).await.is_err() {
            context.record_skip(&self.url, "since a queue is full");
            return;
        }
        tracing::debug!(
            parent: context.ingest.span(),
            url = %self.url,
            up = !self.is_down,
            points,
            "submitted a scrape"
        );
    }

    /// Adds the [`REPORTS`] series to a scrape's batch. The page's own points of those series are
    /// removed, and their number is returned.
    fn add_reports(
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
        for (series, value) in reports.into_iter().zip(values) {
            batch.push(Point::sample(series, now, value));
        }
        displaced
    }

    /// Remembers whether a scrape succeeded, and logs only a change between up and down.
    fn record_health(&mut self, context: &ScrapeContext, outcome: Result<(), String>) {
        let span = context.ingest.span();
        let url = &self.url;
        match &outcome {
            Err(cause) if !self.is_down => {
                tracing::warn!(parent: span, "cannot scrape {url}: {cause}")
            }
            Ok(()) if self.is_down => tracing::info!(parent: span, "{url} is up again"),
            _ => {}
        }
        self.is_down = outcome.is_err();
    }
}
