//! The part of a pipeline's input that one copy of its processors sees.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::ConfigError;

/// The label that keeps the partial results of different shards apart.
pub const REPLICA_LABEL: &str = "replica";

/// The label names of `shard_by` or `sharded_by`. Their order makes no difference.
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
#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
pub struct Shard {
    /// The labels that choose a series' shard. Empty if the input is not sharded.
    pub key: Vec<String>,
    /// This shard's name. `None` stands for the host name.
    pub name: Option<String>,
    /// Whether the shard's clock follows the data's timestamps, so that another process can rebuild
    /// the shard's state by replaying the same data.
    pub is_replayed: bool,
}

impl Shard {
    /// The value of [`REPLICA_LABEL`]: the shard's name, or else the host name.
    pub fn replica(&self) -> String {
        if let Some(name) = &self.name {
            return name.clone();
        }
        std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into()
    }

    /// Whether some of this shard's input can move to another process while this process runs.
    /// Output series that outlive their input then need [`REPLICA_LABEL`]. Without it, both
    /// processes would send a counter with the same labels, and a backend would read the mixed
    /// values as resets.
    pub fn can_lose_keys(&self) -> bool {
        !self.key.is_empty() && !self.is_replayed
    }

    /// Returns a config error unless `keeps` is true for every label of the shard key.
    ///
    /// The error points at the config key `key`, and `consequence` says what would go wrong.
    /// `remedy` tells the user how to keep the label, with `{}` in place of the label's name.
    pub fn require_exact(
        &self,
        key: &'static str,
        consequence: &str,
        keeps: impl Fn(&str) -> bool,
        remedy: &str,
    ) -> Result<(), ConfigError> {
        let Some(label) = self.key.iter().find(|label| !keeps(label)) else { return Ok(()) };
        let cause = format!("the input is sharded by `{label}`, so {consequence}");
        let fix = format!(
            "{}\nor set partial = true, which labels each shard's results with `{REPLICA_LABEL}`",
            remedy.replace("{}", label)
        );
        Err(ConfigError::new(key, cause, fix))
    }
}
