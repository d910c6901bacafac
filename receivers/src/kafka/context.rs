//! What the readers of one member's partitions share.

use gpupipe_net::kafka::ErrorReporter;
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::Counter;
use gpupipe_pipeline::throttle::Throttle;

use super::settings::Settings;
use super::snapshot::{self, Producer};

/// The member's settings, its way into the engine, and its means to store snapshots.
pub(super) struct Context {
    pub settings: Settings,
    pub appender: Appender,
    pub errors: ErrorReporter,
    /// Counts the takeovers that had to do without the processors' state.
    pub lost_states: Counter,
    pub snapshot_errors: Counter,
    pub snapshot_error_log: Throttle,
    /// The client that writes snapshots, from the first snapshot on.
    producer: Option<Producer>,
}

impl Context {
    pub(super) fn new(settings: Settings, appender: Appender, errors: ErrorReporter) -> Self {
        let counter = |name, help| appender.meter().counter(name, help, &[]);
        Self {
            lost_states: counter(
                "gpupipe_kafka_lost_states_total",
                "Partitions that were taken over without their processors' state.",
            ),
            snapshot_errors: counter(
                "gpupipe_kafka_snapshot_errors_total",
                "Snapshots that could not be written to their partition.",
            ),
            settings,
            appender,
            errors,
            snapshot_error_log: Throttle::default(),
            producer: None,
        }
    }

    /// The size of the largest snapshot that is written or read.
    pub(super) fn max_snapshot_bytes(&self) -> usize {
        self.appender.memory().limit() / 2
    }

    pub(super) fn producer(&mut self) -> Result<Producer, String> {
        if let Some(producer) = &self.producer {
            return Ok(producer.clone());
        }
        let producer = snapshot::open_producer(&self.settings, self.errors.clone())?;
        Ok(self.producer.insert(producer).clone())
    }
}
