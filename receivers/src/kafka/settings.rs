//! The validated settings of a `kafka` receiver.

use std::time::Duration;

use gpupipe_net::kafka::Connection;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

// The values of the `start` key. A doc comment here would end up in the config's schema.
#[derive(Clone, Copy, Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub(super) enum Start {
    #[default]
    Earliest,
    Latest,
}

/// What a `kafka` receiver needs to join its consumer group and read its topic.
#[derive(Clone)]
pub(super) struct Settings {
    pub connection: Connection,
    pub topic: String,
    pub start: Start,
    pub sender_timeout: Duration,
}
