//! Keeps one scrape loop running for each target that is configured or discovered.
//!
//! When a target goes, its loop stops first, then its stale markers are submitted, and only then do
//! new loops start. So no series gets a point out of order.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use gpupipe_model::Labels;
use gpupipe_model::time::MILLISECOND;
use gpupipe_net::http::Url;
use gpupipe_pipeline::component::Stop;
use gpupipe_pipeline::metrics::Gauge;
use tokio::task::{JoinError, JoinSet};

use super::discovery::Updates;
use super::group::TargetSpec;
use super::source::TargetList;
use super::target::{ScrapeContext, Target, snapshot_id};
use crate::schedule::Schedule;

/// The most time between the first scrapes of two new targets, which keeps many targets from being
/// scraped all at once.
const STAGGER: Duration = Duration::from_millis(10);

/// How long new scrape loops wait after series were ended. A stale marker may be stamped one
/// millisecond ahead, and the next point of its series must be later.
const STALE_MARKER_WAIT: Duration = MILLISECOND.saturating_mul(2);

/// The validated config keys that say which targets to scrape, and how.
pub(super) struct Settings {
    /// The targets of the `targets` key, which are always scraped.
    pub static_targets: Vec<TargetSpec>,
    /// The labels that a discovered target gets unless its group sets them.
    pub default_labels: BTreeMap<String, String>,
    pub max_targets: usize,
    pub honor_labels: bool,
    pub interval: Duration,
}

/// Why a discovered target is not scraped.
#[derive(Clone, Copy)]
enum SkipReason {
    /// An earlier target has the same labels and the same URL.
    Duplicate,
    /// An earlier target has the same labels and another URL.
    Conflict,
    /// The target's address or labels make no valid URL.
    Invalid,
    /// There are already `max_targets` discovered targets.
    OverLimit,
}

/// The values of the `reason` label, in the order of [`SkipReason`]'s variants.
const REASONS: [&str; 4] = ["duplicate", "conflict", "invalid", "over_limit"];

/// The targets that were skipped for one reason.
#[derive(Default)]
struct Skipped {
    count: u64,
    /// Describes the first skipped target. Empty if the reason deserves no warning.
    example: String,
}

/// The targets that were chosen for scraping, and those that were skipped, by reason.
#[derive(Default)]
struct Selection {
    /// The targets to scrape, by their labels.
    wanted: HashMap<Labels, Url>,
    skipped: [Skipped; REASONS.len()],
}

impl Selection {
    fn skip(&mut self, reason: SkipReason, example: impl FnOnce() -> String) {
        let skipped = &mut self.skipped[reason as usize];
        if skipped.count == 0 {
            skipped.example = example();
        }
        skipped.count += 1;
    }

    /// Adds a target that `source` lists, unless its labels are taken or the limit is reached.
    fn offer(&mut self, target: TargetSpec, source: &str, settings: &Settings) {
        let TargetSpec { url, labels } = target;
        let max_targets = settings.max_targets;
        let discovered = self.wanted.len() - settings.static_targets.len();
        match self.wanted.get(&labels) {
            Some(known) if *known == url => self.skip(SkipReason::Duplicate, String::new),
            Some(_) => self.skip(SkipReason::Conflict, || {
                format!(
                    "{url} in {source}: another URL has the same labels; give each its own \
                     `instance`"
                )
            }),
            None if discovered >= max_targets => self.skip(SkipReason::OverLimit, || {
                format!("{url} in {source}: there are over {max_targets}; raise `max_targets`")
            }),
            None => {
                self.wanted.insert(labels, url);
            }
        }
    }
}

/// The handle of one target's scrape loop.
struct RunningLoop {
    url: Url,
    stop: Stop,
}

/// The scrape loops of one receiver.
pub(super) struct Pool {
    settings: Settings,
    context: Arc<ScrapeContext>,
    running: HashMap<Labels, RunningLoop>,
    /// The loops' tasks. A task returns its target when it is stopped.
    loops: JoinSet<Target>,
    targets_gauge: Gauge,
    skipped_gauges: [Gauge; REASONS.len()],
}

impl Pool {
    pub(super) fn new(settings: Settings, context: ScrapeContext) -> Self {
        let meter = context.ingest.appender.meter();
        let targets_gauge =
            meter.gauge("gpupipe_scrape_targets", "Targets that are being scraped.", &[]);
        let help = "Targets that discovery lists and that are not scraped.";
        let skipped_gauges = REASONS.map(|reason| {
            meter.gauge("gpupipe_scrape_targets_skipped", help, &[("reason", reason)])
        });
        Self {
            settings,
            context: Arc::new(context),
            running: HashMap::new(),
            loops: JoinSet::new(),
            targets_gauge,
            skipped_gauges,
        }
    }

    /// Starts and stops scrape loops as discovery's targets change. Returns only if a loop panics.
    pub(super) async fn run(&mut self, mut updates: Updates) {
        let source_count = updates.len();
        let mut lists = BTreeMap::new();
        let mut has_heard_all_sources = false;
        loop {
            let Selection { wanted, skipped } = self.select(lists.values().flatten());
            if !has_heard_all_sources {
                // After a reload, take over the series of the targets that the old receiver had.
                has_heard_all_sources = lists.len() >= source_count;
                let snapshots = wanted.keys().map(snapshot_id).collect();
                self.context.ingest.appender.claim(&snapshots, has_heard_all_sources);
                tokio::time::sleep(STALE_MARKER_WAIT).await;
            }
            if self.sync(wanted).await.is_err() {
                return;
            }
            self.report(skipped);
            tokio::select! {
                Some(update) = updates.next() => lists.insert(update.source_index, update.lists),
                Some(_) = self.loops.join_next() => return,
                else => std::future::pending().await,
            };
        }
    }

    /// Stops every scrape loop, without writing stale markers.
    pub(super) async fn shut_down(mut self) {
        self.loops.shutdown().await;
    }

    /// Chooses the targets to scrape. Of two targets with the same labels, the first is kept. At
    /// `max_targets`, the targets that are already being scraped keep their place.
    fn select<'a>(&self, lists: impl Iterator<Item = &'a TargetList> + Clone) -> Selection {
        let mut selection = Selection::default();
        for target in &self.settings.static_targets {
            selection.wanted.insert(target.labels.clone(), target.url.clone());
        }
        // The first pass takes the running targets, and the second pass the new targets.
        for is_first_pass in [true, false] {
            for TargetList { source, groups } in lists.clone() {
                for group in groups.iter() {
                    for address in group.addresses() {
                        match group.target(address, &self.settings.default_labels) {
                            Ok(target) => {
                                if self.running.contains_key(&target.labels) == is_first_pass {
                                    selection.offer(target, source, &self.settings);
                                }
                            }
                            Err(cause) if is_first_pass => {
                                let example = || format!("one in {source}: {cause}");
                                selection.skip(SkipReason::Invalid, example);
                            }
                            Err(_) => {}
                        }
                    }
                }
            }
        }
        selection
    }

    /// Makes the running loops match the `wanted` targets. A target whose URL alone has changed
    /// keeps its series. Fails if a loop has panicked.
    async fn sync(&mut self, wanted: HashMap<Labels, Url>) -> Result<(), JoinError> {
        let mut stopped = 0;
        let outdated =
            self.running.extract_if(|labels, running| wanted.get(labels) != Some(&running.url));
        for (_, running) in outdated {
            running.stop.cancel();
            stopped += 1;
        }
        let mut moved = HashMap::new();
        for _ in 0..stopped {
            let Some(joined) = self.loops.join_next().await else { break };
            let target = joined?;
            if wanted.contains_key(target.labels()) {
                moved.insert(target.labels().clone(), target);
            } else {
                target.emit_stale_markers(&self.context.ingest.appender).await;
            }
        }
        if stopped > 0 {
            tokio::time::sleep(STALE_MARKER_WAIT).await;
        }

        let started = wanted.len() - self.running.len();
        tracing::debug!(
            parent: self.context.ingest.span(),
            targets = wanted.len(),
            started,
            stopped,
            "updated the scrape targets"
        );
        let stagger = STAGGER.min(self.settings.interval / started.max(1) as u32);
        let mut offset = Duration::ZERO;
        for (labels, url) in wanted {
            if self.running.contains_key(&labels) {
                continue;
            }
            let target = match moved.remove(&labels) {
                Some(mut target) => {
                    target.url = url;
                    target
                }
                None => Target::new(url, labels.clone(), self.settings.honor_labels),
            };
            let running = self.spawn_loop(target, offset);
            self.running.insert(labels, running);
            offset += stagger;
        }
        Ok(())
    }

    /// Starts a task that scrapes `target` after `offset`, and then at every interval.
    fn spawn_loop(&mut self, mut target: Target, offset: Duration) -> RunningLoop {
        let stop = Stop::new();
        let running = RunningLoop { url: target.url.clone(), stop: stop.clone() };
        let context = self.context.clone();
        let mut schedule = Schedule::new(self.settings.interval, offset, stop.clone());
        self.loops.spawn(async move {
            while let Some(now) = schedule.next().await {
                stop.run_until_cancelled(target.scrape(&context, now)).await;
            }
            target
        });
        running
    }

    /// Updates the gauges of targets, and warns if more targets are skipped than before.
    fn report(&self, skipped: [Skipped; REASONS.len()]) {
        self.targets_gauge.set(self.running.len() as u64);
        for (gauge, Skipped { count, example }) in self.skipped_gauges.iter().zip(skipped) {
            if count > gauge.get() && !example.is_empty() {
                tracing::warn!(
                    parent: self.context.ingest.span(),
                    "not scraping {count} of its targets, such as {example}"
                );
            }
            gauge.set(count);
        }
    }
}
