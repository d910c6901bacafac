//! Reads OTLP from a Kafka topic, as a member of a consumer group.
//!
//! Each partition has its own copy of the processors, and its own [`clock`]. Nothing of either is
//! stored: whoever takes a partition over builds them again by replay, as its [`progress`] says.
//!
//! Invariants:
//! - What a commit calls delivered has reached the backend.
//! - No window closes before a commit has said that it may. So a member that has lost a partition
//!   sends no more results for it, and its successor knows which may have gone out.

mod clock;
mod group;
mod progress;
mod reader;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use gpupipe_net::http::ClientTls;
use gpupipe_net::kafka::{self, Connection, Keys, Sasl};
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::engine::Appender;
use group::Member;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `type = "kafka"`
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Some of the cluster's brokers, as `host:port`.
    brokers: Vec<String>,
    /// The topic to read.
    #[serde(default = "kafka::default_topic")]
    topic: String,
    /// The consumer group, whose members share the partitions.
    #[serde(default = "default_group")]
    group: String,
    /// Where a group that has no offset for a partition begins.
    #[serde(default)]
    start: Start,
    /// How long windows wait for a sender that has fallen silent. Set several times the senders'
    /// interval, and well above their `timeout`.
    #[serde(default = "default_sender_timeout")]
    sender_timeout: Period,
    /// Turns TLS on, with the certificates to trust and to show.
    tls: Option<ClientTls>,
    /// SASL's mechanism, user and password.
    #[serde(default)]
    auth: Sasl,
    /// More settings, by librdkafka's names.
    #[serde(default)]
    properties: BTreeMap<String, String>,
}

fn default_group() -> String {
    "gpupipe".into()
}

fn default_sender_timeout() -> Period {
    Period::seconds(60)
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Start {
    #[default]
    Earliest,
    Latest,
}

#[derive(Clone)]
struct Settings {
    connection: Connection,
    topic: String,
    start: Start,
    sender_timeout: Duration,
}

impl Config {
    fn keys(&self) -> Keys<'_> {
        let Self { brokers, topic, tls, auth, properties, .. } = self;
        Keys { brokers, topic, tls: tls.as_ref(), auth, properties }
    }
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
        } else if self.sender_timeout.0 < Duration::from_secs(2) {
            let fix = "write several times the senders' interval, and 2s at least";
            return Err(ConfigError::new("sender_timeout", "it is too short", fix));
        }
        let defaults = [
            // Other protocols take every partition away at each change, and all would be replayed.
            ("partition.assignment.strategy", "cooperative-sticky"),
            // What it has fetched is outside `memory_limit`.
            ("queued.max.messages.kbytes", "8192"),
            ("fetch.max.bytes", "4194304"),
            ("fetch.queue.backoff.ms", "20"),
            // The look-up of a quiet partition's end waits behind the broker's open fetch.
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
        // librdkafka's commits and look-ups block.
        Ok(Box::pin(
            async move { drop(tokio::task::spawn_blocking(move || member.run(&stop)).await) },
        ))
    }

    fn is_partitioned(&self) -> bool {
        true
    }
}
