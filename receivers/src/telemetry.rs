//! Puts gpupipe's own metrics into a pipeline, as a scrape of the admin page would find them.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::Reading;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::schedule::Schedule;

/// The default time between two readings of gpupipe's own metrics.
pub const INTERVAL: Period = Period::seconds(15);

/// The start time of gpupipe's own counters. It is set while the first config is built, when every
/// counter is still 0.
static STARTED: LazyLock<Timestamp> = LazyLock::new(Timestamp::now);

/// `type = "telemetry"`
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The time between two readings of gpupipe's own metrics.
    #[schemars(extend("default" = INTERVAL))]
    interval: Option<Period>,
    /// Labels to add to every series. They can replace `job` and `instance`.
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

/// Returns the labels that tell this process from every other: `job`, `instance`, and the `given`
/// labels, which may replace those two. `instance` has the host name, which in Kubernetes is the
/// pod's name. `$NODE_NAME` would be the same for all of a node's sidecars.
pub fn identity(given: &BTreeMap<String, String>) -> Result<Labels, ConfigError> {
    if given.keys().any(|name| name.is_empty() || name.starts_with("__")) {
        let cause = "a label's name is empty, or begins with `__`";
        return Err(ConfigError::new("labels", cause, "give it another name"));
    }
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let instance = format!("{}:{}", host.trim(), std::process::id());
    let given = given.iter().map(|(name, value)| (&**name, &**value));
    Ok(Labels::from_pairs([("job", "gpupipe"), ("instance", &instance)].into_iter().chain(given)))
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, _: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        let interval = self.interval.unwrap_or(INTERVAL).0;
        Ok(Box::new(Telemetry { interval, identity: identity(&self.labels)?, started: *STARTED }))
    }
}

struct Telemetry {
    interval: Duration,
    identity: Labels,
    started: Timestamp,
}

impl Receiver for Telemetry {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let mut schedule = Schedule::new(self.interval, Duration::ZERO, stop.clone());
        Ok(Box::pin(async move {
            while let Some(now) = schedule.next().await {
                // Read the metrics before submitting. Reading some of them takes the engine's lock,
                // which is already held while the batch is filled.
                let readings = appender.meter().registry().read();
                let submitted =
                    appender.submit_snapshot(0, now, appender.batch(), |batch, store, _| {
                        for reading in &readings {
                            self.add(reading, now, batch, store);
                        }
                    });
                stop.run_until_cancelled(submitted).await;
            }
        }))
    }
}

impl Telemetry {
    /// Adds one of gpupipe's own metrics to `batch`, as a point at `now`.
    fn add(&self, reading: &Reading, now: Timestamp, batch: &mut Batch, store: &mut Store) {
        let metric = Metric::prometheus(reading.name, reading.family);
        // If a metric has a label of the same name as one that identifies the process, the metric's
        // value wins. Otherwise two series could become one.
        let reading_labels = reading.labels.iter().map(|(name, value)| (*name, &**value));
        let labels = Labels::from_pairs(self.identity.pairs().chain(reading_labels));
        let key = store.plain_key(Metric { description: reading.help.into(), ..metric }, labels);
        let start = if reading.family == FamilyType::Counter { self.started } else { Timestamp(0) };
        batch.push(Point { start, ..Point::sample(store.series(key), now, reading.value) });
    }
}
