//! Polls the `file_sd` files and each `dns_sd` name separately, so that a slow source holds up no
//! other source.

use std::time::Duration;

use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use gpupipe_net::dns::Query;
use gpupipe_pipeline::component::{Context, StartError};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::{Counter, Meter};

use super::dns::{self, DnsSource};
use super::files::{FileSource, Patterns};
use super::source::{Source, TargetList};

/// All the targets of one discovery source, sent each time they change.
pub(super) struct Update {
    /// Identifies the source: 0 for the files, and from 1 for the DNS names.
    pub source_index: usize,
    pub lists: Vec<TargetList>,
}

/// The updates of all of a receiver's discovery sources, merged into one stream.
pub(super) type Updates = SelectAll<BoxStream<'static, Update>>;

/// The validated `file_sd` and `dns_sd` keys.
pub(super) struct Discovery {
    patterns: Option<Patterns>,
    queries: Vec<Query>,
}

impl Discovery {
    pub(super) fn new(
        files: &[String],
        names: &[dns::Config],
        context: &Context<'_>,
    ) -> Result<Self, ConfigError> {
        let patterns = if files.is_empty() { None } else { Some(Patterns::new(files, context)?) };
        let mut queries = Vec::new();
        for (index, name) in names.iter().enumerate() {
            queries.push(name.build().map_err(|error| error.within("dns_sd", index))?);
        }
        Ok(Self { patterns, queries })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.patterns.is_none() && self.queries.is_empty()
    }

    /// Opens every source. The sources are polled for as long as the returned stream is read.
    pub(super) fn start(
        self,
        scrape_interval: Duration,
        appender: &Appender,
    ) -> Result<Updates, StartError> {
        let meter = appender.meter();
        let mut updates = Updates::new();
        if let Some(patterns) = self.patterns {
            let files = FileSource::new(patterns, appender.memory().limit());
            updates.push(Poller::new(0, files, scrape_interval, meter).into_stream());
        }
        for (index, query) in (1..).zip(self.queries) {
            let name = DnsSource::new(query.open()?);
            updates.push(Poller::new(index, name, scrape_interval, meter).into_stream());
        }
        Ok(updates)
    }
}

/// Polls one discovery source at an interval, and reports the source's errors.
struct Poller<S> {
    source_index: usize,
    source: S,
    interval: Duration,
    /// The wait before the next poll, which is zero before the first poll.
    delay: Duration,
    /// The errors of the last poll, sorted.
    last_errors: Vec<String>,
    failures: Counter,
    meter: Meter,
}

impl<S: Source> Poller<S> {
    fn new(source_index: usize, source: S, scrape_interval: Duration, meter: &Meter) -> Self {
        let failures = meter.counter(
            "gpupipe_discovery_failures_total",
            "Readings of a file and DNS look-ups that failed, and left the targets as they were.",
            &[("mechanism", S::MECHANISM)],
        );
        Self {
            source_index,
            source,
            interval: scrape_interval.min(S::MAX_REFRESH_INTERVAL),
            delay: Duration::ZERO,
            last_errors: Vec::new(),
            failures,
            meter: meter.clone(),
        }
    }

    fn into_stream(self) -> BoxStream<'static, Update> {
        let updates = stream::unfold(self, |mut poller| async move {
            let update = poller.next_update().await;
            Some((update, poller))
        });
        updates.boxed()
    }

    /// Polls the source until its targets change.
    async fn next_update(&mut self) -> Update {
        loop {
            tokio::time::sleep(self.delay).await;
            self.delay = self.interval;
            let mut errors = Vec::new();
            let lists = self.source.refresh(&mut errors).await;
            tracing::debug!(
                parent: self.meter.span(),
                mechanism = S::MECHANISM,
                changed = lists.is_some(),
                errors = errors.len(),
                "polled discovery"
            );
            self.report(errors);
            if let Some(lists) = lists {
                return Update { source_index: self.source_index, lists };
            }
        }
    }

    /// Counts every error of a poll, and logs only the errors that the previous poll did not have.
    fn report(&mut self, mut errors: Vec<String>) {
        self.failures.add(errors.len() as u64);
        errors.sort();
        for error in &errors {
            if self.last_errors.binary_search(error).is_err() {
                tracing::warn!(parent: self.meter.span(), "{error}");
            }
        }
        if errors.is_empty() && !self.last_errors.is_empty() {
            tracing::info!(parent: self.meter.span(), "`{}_sd` works again", S::MECHANISM);
        }
        self.last_errors = errors;
    }
}
