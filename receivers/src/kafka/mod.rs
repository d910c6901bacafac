//! Reads OTLP from a Kafka topic, as a member of a consumer group.
//!
//! Each partition has its own copy of the processors, and its own [`clock`]. The partition is their
//! input log: the member that takes it over loads the [`snapshot`] that the last commit names, and
//! replays the messages since then. The [`driver`] derives every call of the processors from those
//! messages and from the commit's notes, so the replay reaches the same state and output.
//!
//! Invariants:
//! - No message is processed, and no note is applied, before a commit has promised it. So a member
//!   that has lost a partition sends only what the next owner computes too.
//! - Output that a commit calls delivered has reached the backend.
//! - A commit names a snapshot only once Kafka has all of it, and the output before it is delivered.
//! - State that cannot be recovered whole is not recovered at all. Counting then begins after all
//!   that the last commit promised, which counts nothing twice.

mod assignment;
mod backlog;
mod clock;
mod context;
mod driver;
mod index;
mod member;
mod metadata;
mod progress;
mod reader;
mod settings;
mod silence;
mod snapshot;
mod snapshot_writer;

use std::path::Path;
use std::time::Duration;

use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::engine::Appender;
use member::Member;
use schemars::JsonSchema;
use serde::Deserialize;
use settings::{Settings, Start};

gpupipe_net::with_kafka_keys! {
    /// `type = "kafka"`
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Config {
        /// The consumer group, whose members share the partitions.
        #[serde(default = "default_group")]
        group: String,
        /// Where reading begins in a partition for which the group has no committed offset.
        #[serde(default)]
        start: Start,
        /// How long a partition's clock waits for a sender that has fallen silent. Set several times
        /// the senders' interval, and well above their `timeout`.
        #[serde(default = "default_sender_timeout")]
        sender_timeout: Period,
    }
}

fn default_group() -> String {
    "gpupipe".into()
}

fn default_sender_timeout() -> Period {
    Period::seconds(60)
}

impl component::Config<dyn Receiver> for Config {
    fn files(&self) -> Vec<&Path> {
        self.keys().files()
    }

    fn build(self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        if self.group.is_empty() || self.group.contains('\0') {
            return Err(ConfigError::new(
                "group",
                "this is not a group's name",
                "write one such as \"gpupipe\"",
            ));
        }
        if self.sender_timeout.0 < Duration::from_secs(2) {
            let fix = "write several times the senders' interval, and 2s at least";
            return Err(ConfigError::new("sender_timeout", "it is too short", fix));
        }
        let defaults = [
            // Move only the partitions that change owner. The other strategies revoke all
            // partitions at each rebalance, and each partition's messages would then have to be
            // replayed.
            ("partition.assignment.strategy", "cooperative-sticky"),
            // Keep librdkafka's buffers small, because they are outside `memory_limit`.
            ("queued.max.messages.kbytes", "8192"),
            ("fetch.max.bytes", "4194304"),
            ("fetch.queue.backoff.ms", "20"),
            // Keep each fetch of messages short, because a request for the partitions' end offsets
            // has to wait until the current fetch returns.
            ("fetch.wait.max.ms", "100"),
            ("topic.metadata.refresh.interval.ms", "30000"),
        ];
        let fixed = [
            ("group.id", &*self.group),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "false"),
            ("auto.offset.reset", "earliest"),
        ];
        let connection = self.keys().build(&defaults, &fixed, context)?;
        let Self { topic, start, sender_timeout: Period(sender_timeout), .. } = self;
        Ok(Box::new(Settings { connection, topic, start, sender_timeout }))
    }
}

impl Receiver for Settings {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let member = Member::open(*self, appender)?;
        Ok(Box::pin(async move {
            // The member needs a thread of its own, because librdkafka's commits and look-ups
            // block.
            tokio::task::spawn_blocking(move || member.run(&stop)).await.ok();
        }))
    }

    fn is_partitioned(&self) -> bool {
        true
    }
}
