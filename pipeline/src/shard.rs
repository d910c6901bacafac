//! The part of a pipeline's input that one copy of its processors sees.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::ConfigError;

/// The label that keeps the partial results of different shards apart.
pub const REPLICA_LABEL: &str = "replica";

/// `shard_by` or `sharded_by`. Its order makes no difference.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<String>")]
#[schemars(inline)]
pub struct KeyLabels(pub Vec<String>);

impl TryFrom<Vec<String>> for KeyLabels {
    type Error = &'static str;

    fn try_from(mut labels: Vec<String>) -> Result<Self, Self::Error> {
        labels.sort();
        labels.dedup();
        if labels.iter().any(|label| label.is_empty() || label.contains([',', ' '])) {
            return Err("this is not a list of labels; write one such as [\"cluster\", \"node\"]");
        }
        Ok(Self(labels))
    }
}

/// How a pipeline's input is split, and which part is here.
#[derive(Clone, Debug, Default, Hash)]
pub struct Shard {
    /// Series that agree in these labels come to the same shard. Empty if there is only one.
    pub key: Vec<String>,
    /// This shard's name, if it is not the host's.
    pub name: Option<String>,
    /// It follows the data's time, and may be built again from the same data by another process.
    pub is_replayed: bool,
}

impl Shard {
    /// The value of [`REPLICA_LABEL`].
    pub fn replica(&self) -> String {
        let host = || std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        self.name.clone().unwrap_or_else(|| host().trim().into())
    }

    /// Whether a key can pass to another process while this one runs. Series that go on after their
    /// input has stopped then need [`REPLICA_LABEL`]: two counters under one name read as resets.
    pub fn can_lose_keys(&self) -> bool {
        !self.key.is_empty() && !self.is_replayed
    }

    /// Refuses `what`, under `key` in a config, unless it `keeps` every label of the shard's key.
    /// `remedy` is how it could, with `{}` for the label.
    pub fn require_exact(
        &self,
        (key, what): (&'static str, &str),
        keeps: impl Fn(&str) -> bool,
        remedy: &str,
    ) -> Result<(), ConfigError> {
        let Some(label) = self.key.iter().find(|label| !keeps(label)) else { return Ok(()) };
        let cause = format!("the input is sharded by `{label}`, so {what}");
        let fix = format!(
            "{}\nor set partial = true, which labels each shard's results with `{REPLICA_LABEL}`",
            remedy.replace("{}", label)
        );
        Err(ConfigError::new(key, cause, fix))
    }
}
