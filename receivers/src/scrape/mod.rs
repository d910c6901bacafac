//! Scrapes pages in the Prometheus text format or OpenMetrics.
//!
//! Every attempt adds `up` and its kin. A series that leaves a page gets a stale marker, and so
//! does every series of a target at its first failed scrape.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::engine::{Inlet, Snapshot};
use gpupipe_pipeline::model::{Batch, FamilyType, Labels, Metric, NAME_LABEL, Point, Timestamp};
use gpupipe_pipeline::store::{SeriesId, Store};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::http::{Access, Client, ClientTls, Credentials, Headers, Proxy, Url, header};
use gpupipe_wire::text::{self, Format, TargetLabels};
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE, LOCATION};
use http::{HeaderMap, HeaderValue, Method};
use serde::Deserialize;
use tokio::task::JoinSet;

use crate::ingest::{Ingest, content_encoding};
use crate::schedule::Schedule;

const FORMATS: &str =
    "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.4,*/*;q=0.1";
const MAX_REDIRECTS: usize = 5;
/// Between the first scrapes of one target and the next, so that many don't all come at once.
const STAGGER: Duration = Duration::from_millis(10);

const REPORTS: [(&str, &str); 5] = [
    ("up", "1 if the scrape succeeded, else 0."),
    ("scrape_duration_seconds", "How long the scrape took."),
    ("scrape_samples_scraped", "Samples read from the page."),
    ("scrape_samples_post_metric_relabeling", "Samples handed to the pipelines."),
    ("scrape_series_added", "Series that were not on the page the last time."),
];

/// `type = "scrape"`
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The pages' URLs. One with no path gets `/metrics`.
    targets: Vec<Url>,
    /// The time between two scrapes of a target.
    #[serde(default = "default_interval")]
    interval: Period,
    /// The longest that a scrape may take. By default the interval, up to ten seconds.
    timeout: Option<Period>,
    /// Added to every series. They can replace `job` and `instance`.
    #[serde(default)]
    labels: BTreeMap<String, String>,
    /// Sent with every request.
    #[serde(default)]
    headers: Headers,
    /// The certificates to trust and to show.
    #[serde(default)]
    tls: ClientTls,
    /// The token, or the user and password.
    #[serde(default)]
    auth: Credentials,
    /// The proxy to go through.
    #[serde(default)]
    proxy: Proxy,
}

fn default_interval() -> Period {
    Period::seconds(15)
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        if self.targets.is_empty() {
            let fix = "list the pages, as in targets = [\"http://127.0.0.1:9400/metrics\"]";
            return Err(ConfigError::new("targets", "there is nothing to scrape", fix));
        }
        if self.labels.keys().any(|name| name.is_empty() || name == NAME_LABEL) {
            let cause = "a label's name is empty, or is `__name__`";
            return Err(ConfigError::new("labels", cause, "give it another name"));
        }
        let urls: Vec<_> = self.targets.iter().map(with_path).collect();
        let mut targets: Vec<(Url, TargetLabels)> = Vec::new();
        for (url, instance) in urls.iter().zip(instances(&urls)) {
            let own = [("job", context.meter.name()), ("instance", &instance)];
            let given = self.labels.iter().map(|(name, value)| (name.as_str(), value.as_str()));
            let labels = Labels::from_pairs(own.into_iter().chain(given));
            if targets.iter().any(|(_, other)| *other.labels() == labels) {
                let cause = format!("{url} would have the same labels as an earlier target");
                let fix = "list each target once, and set `instance` only for a single target";
                return Err(ConfigError::new("", cause, fix).within("targets", targets.len()));
            }
            targets.push((url.clone(), TargetLabels::new(labels)));
        }
        let interval = self.interval.0;
        let timeout = self.timeout.map_or(interval.min(Duration::from_secs(10)), |given| given.0);
        let access = Access::new(self.headers, self.tls, self.auth, self.proxy, context)?;
        Ok(Box::new(Scraper { targets, interval, timeout, access }))
    }
}

fn with_path(url: &Url) -> Url {
    match url.path() {
        "/" => url.with_path("/metrics"),
        _ => url.clone(),
    }
}

/// Each target's host and port. Targets that share those add their path, or their `up` series would
/// be one. A query may hold a secret, so targets that differ only in it are numbered instead.
fn instances(urls: &[Url]) -> Vec<String> {
    let mut servers = BTreeMap::<String, Vec<&Url>>::new();
    urls.iter().for_each(|url| servers.entry(url.host_and_port()).or_default().push(url));
    let instance = |url: &Url| {
        let server = url.host_and_port();
        let sharing = servers.get(&server).map_or(&[][..], Vec::as_slice);
        let mut twins = sharing.iter().filter(|other| other.path() == url.path());
        match twins.position(|twin| twin.query() == url.query()) {
            _ if sharing.len() == 1 => server,
            Some(nth @ 1..) => format!("{server}{}#{}", url.path(), nth + 1),
            _ => server + url.path(),
        }
    };
    urls.iter().map(instance).collect()
}

struct Scraper {
    targets: Vec<(Url, TargetLabels)>,
    interval: Duration,
    timeout: Duration,
    access: Access,
}

impl Receiver for Scraper {
    fn start(self: Box<Self>, inlet: Inlet, stop: Stop) -> Result<Task, StartError> {
        let Self { targets, interval, timeout, access } = *self;
        let fetcher = Fetcher::new(targets.iter().map(|(url, _)| url), &access, timeout)?;
        let shared = Arc::new(Shared { ingest: Ingest::new(inlet), fetcher });
        let stagger = STAGGER.min(interval / targets.len() as u32);
        Ok(Box::pin(async move {
            let mut loops = JoinSet::new();
            for (number, (url, labels)) in targets.into_iter().enumerate() {
                let mut schedule = Schedule::new(interval, stagger * number as u32, stop.clone());
                let mut target = Target { number, url, labels, reports: None, failure: None };
                let (shared, stop) = (shared.clone(), stop.clone());
                loops.spawn(async move {
                    while let Some(now) = schedule.next().await {
                        stop.run_until_cancelled(target.scrape(&shared, now)).await;
                    }
                });
            }
            while let Some(Ok(())) = loops.join_next().await {}
        }))
    }
}

struct Shared {
    ingest: Ingest,
    fetcher: Fetcher,
}

/// Gets a page once, as a scrape of `url` would.
pub async fn fetch_once(url: &Url, timeout: Duration) -> Result<(Bytes, Format), String> {
    let fetcher = Fetcher::new([url], &Access::default(), timeout).map_err(|error| error.0)?;
    fetcher.fetch(&with_path(url)).await
}

struct Fetcher {
    client: Client,
    fixed: HeaderMap,
}

impl Fetcher {
    fn new<'a>(
        urls: impl IntoIterator<Item = &'a Url>,
        access: &Access,
        timeout: Duration,
    ) -> Result<Self, StartError> {
        let mut fixed = HeaderMap::new();
        fixed.insert(ACCEPT, HeaderValue::from_static(FORMATS));
        fixed.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        if let Ok(seconds) = timeout.as_secs_f64().to_string().try_into() {
            fixed.insert("x-prometheus-scrape-timeout-seconds", seconds);
        }
        Ok(Self { client: Client::new(urls, access, timeout, false)?, fixed })
    }

    async fn fetch(&self, url: &Url) -> Result<(Bytes, Format), String> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let answer = self.client.send(Method::GET, &url, &self.fixed, Bytes::new()).await;
            let answer = answer.map_err(|error| error.to_string())?;
            if answer.status.is_redirection() {
                let next = url.on_same_server(header(&answer.headers, LOCATION));
                url = next.ok_or("it redirects to another server; scrape that one instead")?;
                continue;
            } else if !answer.status.is_success() {
                return Err(answer.summary());
            }
            let compression = content_encoding(&answer.headers, Compression::None);
            let compression = compression.ok_or("its Content-Encoding is not gzip")?;
            let body = compression.decompress(answer.body).map_err(|error| error.to_string())?;
            let format = Format::of(header(&answer.headers, CONTENT_TYPE), &body);
            return Ok((body, format));
        }
        Err("it redirects too often".into())
    }
}

struct Target {
    number: usize,
    url: Url,
    labels: TargetLabels,
    /// The series of [`REPORTS`], which the target's snapshot holds.
    reports: Option<[SeriesId; REPORTS.len()]>,
    /// Why the last scrape failed. Only a change between up and down is logged.
    failure: Option<String>,
}

impl Target {
    async fn scrape(&mut self, shared: &Shared, now: Timestamp) {
        let (inlet, started) = (&shared.ingest.inlet, Instant::now());
        let fetched = shared.fetcher.fetch(&self.url).await;
        let duration = started.elapsed();
        let mut batch = inlet.batch();
        let page = fetched.as_ref().map_err(String::clone).and_then(|(body, format)| {
            text::decode(body, *format, now, &mut batch).map_err(|error| error.to_string())
        });
        let submitted = inlet.submit_snapshot(self.number, now, batch, |batch, store, last| {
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

#[cfg(test)]
mod tests {
    #[test]
    fn instances_differ_and_show_no_query() {
        let urls = ["http://a:1/m?s", "http://b:1/m?s", "http://b:1/m?t", "http://b:1/n?s"];
        let instances = super::instances(&urls.map(|url| url.parse().unwrap()));
        assert_eq!(instances, ["a:1", "b:1/m", "b:1/m#2", "b:1/n"]);
    }
}
