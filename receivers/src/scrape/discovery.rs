//! Asks the files and each DNS name on their own, so that a slow one holds up no other.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use gpupipe_net::dns::Query;
use gpupipe_pipeline::component::{Context, StartError};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::Meter;

use super::dns::{self, Lookups};
use super::files::{Files, Patterns};
use super::group::Group;

/// The groups of one file or name.
#[derive(Clone)]
pub(super) struct List {
    pub source: Arc<str>,
    pub groups: Arc<[Group]>,
}

/// What a source has, by its number, each time that changes.
pub(super) type Findings = SelectAll<BoxStream<'static, (usize, Vec<List>)>>;

pub(super) trait Source: Send + 'static {
    const MECHANISM: &str;
    /// It is asked at the scrape interval, but no less often than this.
    const REFRESH: Duration;

    /// All that it has, if that has changed. What fails is added to `faults`, and keeps its targets.
    fn ask(&mut self, faults: &mut Vec<String>) -> impl Future<Output = Option<Vec<List>>> + Send;
}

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
        let patterns = (!files.is_empty()).then(|| Patterns::new(files, context)).transpose()?;
        let query = |(at, name): (usize, &dns::Config)| {
            name.build().map_err(|error| error.within("dns_sd", at))
        };
        Ok(Self {
            patterns,
            queries: names.iter().enumerate().map(query).collect::<Result<_, _>>()?,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.patterns.is_none() && self.queries.is_empty()
    }

    pub(super) fn start(
        self,
        interval: Duration,
        appender: &Appender,
    ) -> Result<Findings, StartError> {
        let (mut findings, meter) = (Findings::new(), appender.meter());
        let files = self.patterns.map(|own| Files::new(own, appender.memory().limit()));
        findings.extend(files.map(|own| follow(0, own, interval, meter)));
        for (number, query) in (1..).zip(self.queries) {
            findings.push(follow(number, Lookups::from(query.open()?), interval, meter));
        }
        Ok(findings)
    }
}

/// A fault is counted each time, and logged when it begins.
fn follow<S: Source>(
    number: usize,
    source: S,
    interval: Duration,
    meter: &Meter,
) -> BoxStream<'static, (usize, Vec<List>)> {
    let help =
        "Readings of a file and DNS look-ups that failed, and left the targets as they were.";
    let failures =
        meter.counter("gpupipe_discovery_failures_total", help, &[("mechanism", S::MECHANISM)]);
    let name: Arc<str> = meter.name().into();
    let start = (source, Vec::new(), Duration::ZERO);
    let rounds = stream::unfold(start, move |(mut source, known, pause)| {
        let (failures, name) = (failures.clone(), name.clone());
        async move {
            tokio::time::sleep(pause).await;
            let mut faults = Vec::new();
            let lists = source.ask(&mut faults).await;
            failures.add(faults.len() as u64);
            faults.sort();
            for fault in faults.iter().filter(|fault| known.binary_search(*fault).is_err()) {
                tracing::warn!("receiver `{name}`: {fault}");
            }
            if faults.is_empty() && !known.is_empty() {
                tracing::info!("receiver `{name}`: `{}_sd` works again", S::MECHANISM);
            }
            Some((lists, (source, faults, interval.min(S::REFRESH))))
        }
    });
    rounds.filter_map(move |lists| std::future::ready(Some(number).zip(lists))).boxed()
}
