//! A made-up GPU fleet, for demos and tests. Every series carries `simulated="true"`.
//!
//! The simulated values follow from the config alone; only the timestamps come from the clock.

mod card;
mod queue;
mod story;
mod workload;

use std::time::{Duration, Instant};

use card::{GPUS_PER_NODE, SimulatedCard};
use fastrand::Rng;
use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::engine::Appender;
use schemars::JsonSchema;
use serde::Deserialize;
use story::DemoStory;
use tracing::Span;

use crate::schedule::Schedule;

const MAX_NODES: u32 = 10_000;

/// `type = "simulator"`
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The number of nodes, up to 10,000. Each node has eight GPUs.
    nodes: u32,
    /// The random seed. The same seed gives the same fleet and the same history.
    seed: u64,
    /// The time between readings.
    interval: Period,
    /// How long a pod holds its GPU, on average.
    pod_lifetime: Period,
    /// The mean time between hardware faults, in the whole fleet.
    fault_interval: Period,
    /// Plays the story of `gpupipe demo`: idle cards and a spinning job on the first node, a
    /// simulated scheduler's queue, a flood of `llm_session_tokens` series after 12 s, and an XID
    /// 79 after 36 s.
    story: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            nodes: 4,
            seed: 1,
            interval: Period::seconds(10),
            pod_lifetime: Period::seconds(600),
            fault_interval: Period::seconds(600),
            story: false,
        }
    }
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, _: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        if !(1..=MAX_NODES).contains(&self.nodes) {
            let cause = format!("cannot simulate {} nodes", self.nodes);
            return Err(ConfigError::new("nodes", cause, format!("choose from 1 to {MAX_NODES}")));
        }
        Ok(Box::new(self))
    }
}

impl Receiver for Config {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let span = appender.meter().span().clone();
        let gpus = self.nodes * GPUS_PER_NODE;
        tracing::info!(parent: &span, "simulating {gpus} GPUs; none of this data is real");
        let mut fleet = Fleet::new(&self, span.clone());
        tracing::debug!(parent: &span, nodes = self.nodes, gpus, seed = self.seed, "made up a fleet");
        Ok(Box::pin(async move {
            let mut schedule = Schedule::new(self.interval.0, Duration::ZERO, stop.clone());
            while let Some(now) = schedule.next().await {
                let started = Instant::now();
                let mut points = 0;
                fleet.step();
                // Each node's points are submitted separately, so that even a large fleet holds the
                // engine's lock only briefly at a time.
                for (source, node) in fleet.cards.chunks_mut(GPUS_PER_NODE as usize).enumerate() {
                    let fill = |batch: &mut Batch, store: &mut Store, _: &_| {
                        report(node, now, batch, store);
                        points += batch.len();
                    };
                    let submit = appender.submit_snapshot(source, now, appender.batch(), fill);
                    stop.run_until_cancelled(submit).await;
                    tokio::task::coop::consume_budget().await;
                }
                let duration = started.elapsed();
                tracing::debug!(parent: &span, gpus, points, ?duration, "submitted points");
                if let Some(story) = &mut fleet.story {
                    stop.run_until_cancelled(story.submit(&fleet.cards, &appender, now)).await;
                }
            }
        }))
    }
}

fn report(cards: &mut [SimulatedCard], now: Timestamp, batch: &mut Batch, store: &mut Store) {
    for card in cards {
        card.report(&mut |subject, field, value| {
            let valid = subject.report(field, value, now, batch, store);
            debug_assert!(valid, "{field:?} cannot be {value}");
        });
    }
}

struct Fleet {
    cards: Vec<SimulatedCard>,
    rng: Rng,
    span: Span,
    /// The simulated time that one step covers, in seconds.
    seconds: f64,
    /// The chance, in one step, that a given pod ends.
    churn: f64,
    /// The chance, in one step, that a given card fails.
    failure: f64,
    story: Option<DemoStory>,
}

impl Fleet {
    fn new(config: &Config, span: Span) -> Self {
        let mut rng = Rng::with_seed(config.seed);
        let count = config.nodes * GPUS_PER_NODE;
        let card = |n| SimulatedCard::new(n / GPUS_PER_NODE, n % GPUS_PER_NODE, &mut rng);
        let mut cards: Vec<_> = (0..count).map(card).collect();
        let story = config.story.then(|| DemoStory::new(&mut cards, rng.fork()));
        let chance = |mean: Period| config.interval.0.div_duration_f64(mean.0);
        Self {
            cards,
            story,
            rng,
            span,
            seconds: config.interval.0.as_secs_f64(),
            churn: chance(config.pod_lifetime),
            failure: chance(config.fault_interval) / f64::from(count),
        }
    }

    fn step(&mut self) {
        let _entered = self.span.enter();
        let mut allows_faults = true;
        if let Some(story) = &mut self.story {
            allows_faults = story.is_over();
            story.step(self.seconds, &mut self.cards);
        }
        for card in &mut self.cards {
            if self.rng.f64() < self.failure && allows_faults {
                card.start_random_fault(&mut self.rng);
            }
            card.step(self.seconds, self.churn, &mut self.rng);
        }
    }
}

#[cfg(test)]
mod tests;
