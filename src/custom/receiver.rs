//! The public trait for a custom receiver that polls a source, and its engine adapter.

use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};
use gpupipe_pipeline::component::{self, Context, StartError, Stop, Task};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_receivers::schedule::Schedule;
use serde::de::DeserializeOwned;

use super::config::Custom;

/// Any error. Its text is shown to the operator, so the text must hold no secret.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// A reading counts as hung after three intervals plus this margin.
const READ_TIMEOUT_MARGIN: Duration = Duration::from_secs(5);

/// A receiver that polls a source at a fixed interval. The implementing type is also the receiver's
/// table in the config.
///
/// Deserializing must do no I/O, since `gpupipe check` also deserializes the config.
pub trait Receiver: DeserializeOwned + Send + 'static {
    /// The time between two readings, from a millisecond to a year.
    fn interval(&self) -> Duration;

    /// Puts all of the source's current samples on `page`. This method may block.
    ///
    /// A series that was on the last page and is missing from this page gets a stale marker. An error
    /// is logged and counted, and ends every series. A reading that takes longer than three intervals
    /// plus five seconds counts as an error, and no other reading starts until it returns.
    fn read(&mut self, page: &mut Page) -> Result<(), Error>;
}

/// The samples of one reading. A label with an empty value is left out. If a series is repeated, its
/// first sample is kept.
#[derive(Default)]
pub struct Page(Vec<Sample>);

struct Sample {
    metric: Metric,
    labels: Labels,
    value: f64,
}

impl Page {
    /// Adds a value that can rise and fall.
    pub fn gauge(&mut self, name: &str, labels: &[(&str, &str)], value: f64) {
        self.add(Metric::prometheus(name, FamilyType::Gauge), labels, value);
    }

    /// Adds a total that only rises, until its source starts again.
    pub fn counter(&mut self, name: &str, labels: &[(&str, &str)], value: f64) {
        self.add(Metric::prometheus(name, FamilyType::Counter), labels, value);
    }

    /// Returns the value of the series that has exactly these labels, for your tests.
    pub fn value(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let labels = Labels::from_pairs(labels.iter().copied());
        let found =
            self.0.iter().find(|sample| sample.metric.name == name && sample.labels == labels);
        found.map(|sample| sample.value)
    }

    fn add(&mut self, metric: Metric, labels: &[(&str, &str)], value: f64) {
        self.0.push(Sample { metric, labels: Labels::from_pairs(labels.iter().copied()), value });
    }

    /// Moves the page's samples into `batch`. Returns how many samples the store had no room for.
    fn fill(self, now: Timestamp, batch: &mut Batch, store: &mut Store) -> u64 {
        let offered = self.0.len();
        batch.extend(self.0.into_iter().filter_map(|Sample { metric, labels, value }| {
            let key = store.plain_key(metric, labels);
            Some(Point::sample(store.admit(key)?, now, value))
        }));
        (offered - batch.len()) as u64
    }
}

impl<R: Receiver> component::Config<dyn component::Receiver> for Custom<R> {
    fn build(self, _: &Context<'_>) -> Result<Box<dyn component::Receiver>, ConfigError> {
        let allowed = Duration::from_millis(1)..=Duration::from_hours(366 * 24);
        if !allowed.contains(&self.0.interval()) {
            let fix = "choose from a millisecond to a year";
            return Err(ConfigError::new("interval", "the interval is out of range", fix));
        }
        Ok(Box::new(self))
    }
}

impl<R: Receiver> component::Receiver for Custom<R> {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let schedule = Schedule::new(self.0.interval(), Duration::ZERO, stop.clone());
        Ok(Box::pin(async move {
            stop.run_until_cancelled(poll(self.0, schedule, appender)).await;
        }))
    }
}

/// Reads the receiver on schedule, and submits each page. If `read` panics, this task ends, and the
/// engine then stops the process.
async fn poll<R: Receiver>(mut receiver: R, mut schedule: Schedule, appender: Appender) {
    let meter = appender.meter();
    let log = Throttle::default();
    let help = "Readings of a custom receiver that failed or hung.";
    let failures = meter.counter("gpupipe_read_failures_total", help, &[]);
    let fail = |error: Error| {
        failures.add(1);
        if log.allows() {
            tracing::warn!(parent: meter.span(), "{error}");
        }
        Page::default()
    };
    let timeout = receiver.interval().saturating_mul(3).saturating_add(READ_TIMEOUT_MARGIN);
    while let Some(now) = schedule.next().await {
        let span = meter.span().clone();
        let mut read = tokio::task::spawn_blocking(move || {
            let _span = span.entered();
            let mut page = Page::default();
            let outcome = receiver.read(&mut page).map(|()| page);
            (receiver, outcome)
        });
        receiver = match tokio::time::timeout(timeout, &mut read).await {
            Ok(Ok((receiver, outcome))) => {
                submit(outcome.unwrap_or_else(fail), now, &appender).await;
                receiver
            }
            Ok(Err(_)) => return,
            Err(_) => {
                submit(fail("its reading hangs".into()), now, &appender).await;
                let Ok((receiver, _too_old)) = read.await else { return };
                receiver
            }
        };
    }
}

async fn submit(page: Page, now: Timestamp, appender: &Appender) {
    let mut refused = 0;
    let fill = |batch: &mut _, store: &mut _, _: &_| refused = page.fill(now, batch, store);
    appender.submit_snapshot(0, now, appender.batch(), fill).await;
    appender.reject("store_full", refused);
}
