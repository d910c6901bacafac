//! Keeps one loop running for each target that is listed.
//!
//! A target's loop has stopped before its markers go out, and those have gone out before a successor
//! starts, so no series gets a point out of order.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use gpupipe_model::Labels;
use gpupipe_model::time::MILLISECOND;
use gpupipe_net::http::Url;
use gpupipe_pipeline::component::Stop;
use gpupipe_pipeline::metrics::Gauge;
use tokio::task::JoinSet;

use super::discovery::{Findings, List};
use super::group::Spec;
use super::target::{Shared, Target, source_of};
use crate::schedule::Schedule;

/// Between the first scrapes of one target and the next, so that many don't all come at once.
const STAGGER: Duration = Duration::from_millis(10);

pub(super) struct Settings {
    /// Those of `targets`, which are always scraped.
    pub fixed: Vec<Spec>,
    /// The labels of a discovered target, where its group has none.
    pub defaults: BTreeMap<String, String>,
    pub max_targets: usize,
    pub honor_labels: bool,
    pub interval: Duration,
}

/// Why a target that was found is not scraped.
#[derive(Clone, Copy)]
enum Skip {
    Duplicate,
    Conflict,
    Invalid,
    OverLimit,
}

const REASONS: [&str; 4] = ["duplicate", "conflict", "invalid", "over_limit"];

/// For each reason, a count and the first example.
#[derive(Default)]
struct Skipped([(u64, String); REASONS.len()]);

impl Skipped {
    fn add(&mut self, reason: Skip, example: impl FnOnce() -> String) {
        let (count, first) = &mut self.0[reason as usize];
        if *count == 0 {
            *first = example();
        }
        *count += 1;
    }
}

pub(super) struct Pool {
    settings: Settings,
    shared: Arc<Shared>,
    running: HashMap<Labels, (Url, Stop)>,
    /// Each gives its target back when it is stopped.
    loops: JoinSet<Target>,
    targets: Gauge,
    skipped: [Gauge; REASONS.len()],
}

impl Pool {
    pub(super) fn new(settings: Settings, shared: Shared) -> Self {
        let meter = shared.ingest.appender.meter();
        let help = "Targets that discovery lists and that are not scraped.";
        Self {
            targets: meter.gauge("gpupipe_scrape_targets", "Targets that are being scraped.", &[]),
            skipped: REASONS.map(|reason| {
                meter.gauge("gpupipe_scrape_targets_skipped", help, &[("reason", reason)])
            }),
            settings,
            shared: Arc::new(shared),
            running: HashMap::new(),
            loops: JoinSet::new(),
        }
    }

    /// Returns only if a loop has panicked.
    pub(super) async fn run(&mut self, mut findings: Findings) -> Option<()> {
        let (mut lists, mut awaited) = (BTreeMap::new(), Some(findings.len()));
        loop {
            let (wanted, skipped) = self.choose(lists.values().flatten());
            if let Some(all) = awaited {
                awaited = awaited.filter(|_| lists.len() < all);
                let sources = wanted.keys().map(source_of).collect();
                self.shared.ingest.appender.claim(&sources, awaited.is_none());
                // A marker may be stamped one millisecond ahead.
                tokio::time::sleep(2 * MILLISECOND).await;
            }
            self.change_to(wanted).await?;
            self.report(skipped);
            tokio::select! {
                Some((source, found)) = findings.next() => lists.insert(source, found),
                Some(_) = self.loops.join_next() => return None,
                else => std::future::pending().await,
            };
        }
    }

    /// Shutting down ends no series.
    pub(super) async fn shut_down(mut self) {
        self.loops.shutdown().await;
    }

    /// Of two targets with the same labels the first stands. At the limit, those that are being
    /// scraped keep their place.
    fn choose<'a>(
        &self,
        lists: impl Iterator<Item = &'a List> + Clone,
    ) -> (HashMap<Labels, Url>, Skipped) {
        let Settings { fixed, defaults, max_targets, .. } = &self.settings;
        let mut wanted: HashMap<_, _> =
            fixed.iter().map(|own| (own.labels.clone(), own.url.clone())).collect();
        let mut skipped = Skipped::default();
        for established in [true, false] {
            let groups =
                lists.clone().flat_map(|list| list.groups.iter().map(|own| (&list.source, own)));
            for (source, group) in groups {
                for address in group.addresses() {
                    let Spec { url, labels } = match group.spec(address, defaults) {
                        Ok(spec) if self.running.contains_key(&spec.labels) == established => spec,
                        Err(cause) if established => {
                            skipped.add(Skip::Invalid, || format!("one in {source}: {cause}"));
                            continue;
                        }
                        _ => continue,
                    };
                    let is_full = wanted.len() - fixed.len() >= *max_targets;
                    match wanted.entry(labels) {
                        Entry::Occupied(known) if *known.get() == url => skipped.add(Skip::Duplicate, String::new),
                        Entry::Occupied(_) => skipped.add(Skip::Conflict, || {
                            format!("{url} in {source}: another URL has the same labels; give each its own `instance`")
                        }),
                        Entry::Vacant(_) if is_full => skipped.add(Skip::OverLimit, || {
                            format!("{url} in {source}: there are over {max_targets}; raise `max_targets`")
                        }),
                        Entry::Vacant(place) => drop(place.insert(url)),
                    }
                }
            }
        }
        (wanted, skipped)
    }

    /// A target whose URL alone has changed goes on with its series.
    async fn change_to(&mut self, wanted: HashMap<Labels, Url>) -> Option<()> {
        let outdated = self.running.extract_if(|labels, (url, _)| wanted.get(labels) != Some(url));
        let stopped = outdated.map(|(_, (_, stop))| stop.cancel()).count();
        let mut moved = HashMap::new();
        for _ in 0..stopped {
            let target = self.loops.join_next().await?.ok()?;
            if wanted.contains_key(target.labels()) {
                moved.insert(target.labels().clone(), target);
            } else {
                target.end(&self.shared.ingest.appender).await;
            }
        }
        if stopped > 0 {
            // A marker may be stamped one millisecond ahead.
            tokio::time::sleep(2 * MILLISECOND).await;
        }
        let Settings { interval, honor_labels, .. } = self.settings;
        let stagger = STAGGER.min(interval / (wanted.len() - self.running.len()).max(1) as u32);
        let mut offset = Duration::ZERO;
        for (labels, url) in wanted {
            let Entry::Vacant(place) = self.running.entry(labels) else { continue };
            let mut target = moved
                .remove(place.key())
                .unwrap_or_else(|| Target::new(url.clone(), place.key().clone(), honor_labels));
            target.url = url.clone();
            let (shared, stop) = (self.shared.clone(), place.insert((url, Stop::new())).1.clone());
            let mut schedule = Schedule::new(interval, offset, stop.clone());
            offset += stagger;
            self.loops.spawn(async move {
                while let Some(now) = schedule.next().await {
                    stop.run_until_cancelled(target.scrape(&shared, now)).await;
                }
                target
            });
        }
        Some(())
    }

    fn report(&self, skipped: Skipped) {
        let name = self.shared.ingest.appender.meter().name();
        self.targets.set(self.running.len() as u64);
        for (gauge, (count, example)) in self.skipped.iter().zip(skipped.0) {
            if count > gauge.get() && !example.is_empty() {
                tracing::warn!(
                    "receiver `{name}`: not scraping {count} of its targets, such as {example}"
                );
            }
            gauge.set(count);
        }
    }
}
