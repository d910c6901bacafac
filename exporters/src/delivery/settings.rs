//! The settings of an exporter's queue and retries, with their defaults.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_pipeline::config::{ConfigError, Flag, Period, Size};
use gpupipe_wire::Encoder;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::block::Packing;

const MAX_CONCURRENCY: usize = 32;

/// The default of the `give_up_after` key.
pub(crate) const GIVE_UP_AFTER: Period = Period::seconds(300);

/// What happens when a queue is full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub(crate) enum OnFull {
    /// Push back on the receivers, and lose nothing that was acknowledged.
    #[default]
    Block,
    /// Drop and count the oldest data, and hold up no other exporter.
    DropOldest,
}

pub(crate) fn default_queue_size() -> Size {
    Size(128 << 20)
}

pub(crate) fn default_timeout() -> Period {
    Period::seconds(30)
}

/// A queue's size limit, and what it does when full and before acknowledging.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub max_bytes: u64,
    pub on_full: OnFull,
    pub fsync: bool,
}

impl Limits {
    pub(super) fn blocks(self) -> bool {
        self.on_full == OnFull::Block
    }
}

/// An exporter's validated queue and retry keys.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(super) limits: Limits,
    /// Whether `fsync = true` is written out, which is an error with no `state_dir`.
    pub(super) needs_disk: bool,
    pub(super) max_age: Option<Duration>,
    pub(super) concurrency: usize,
    pub(super) give_up_after: Duration,
}

impl Settings {
    pub(crate) fn new(
        size: Size,
        age: Option<Period>,
        on_full: OnFull,
        fsync: Option<Flag>,
    ) -> Self {
        Self {
            limits: Limits { max_bytes: size.0 as u64, on_full, fsync: fsync != Some(Flag(false)) },
            needs_disk: fsync == Some(Flag(true)),
            max_age: age.map(|age| age.0),
            concurrency: 1,
            give_up_after: GIVE_UP_AFTER.0,
        }
    }

    pub(crate) fn with_concurrency(self, concurrency: Option<u32>) -> Result<Self, ConfigError> {
        match concurrency.unwrap_or(1) as usize {
            concurrency @ 1..=MAX_CONCURRENCY => Ok(Self { concurrency, ..self }),
            _ => {
                let fix = format!("write a number from 1 to {MAX_CONCURRENCY}");
                Err(ConfigError::new("concurrency", "it is out of range", fix))
            }
        }
    }

    pub(crate) fn giving_up_after(self, period: Option<Period>) -> Self {
        Self { give_up_after: period.map_or(self.give_up_after, |period| period.0), ..self }
    }
}

/// How an exporter encodes, queues and retries its points.
#[derive(Clone)]
pub(super) struct DeliveryConfig {
    pub settings: Settings,
    pub packing: Packing,
    /// Creates an encoder. An encoder's caches belong to one store, so probes and re-encoded
    /// blocks, which have their own stores, each need a new encoder.
    pub encoder: Arc<dyn Fn() -> Box<dyn Encoder> + Send + Sync>,
}
