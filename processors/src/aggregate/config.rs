//! The settings of the `aggregate` processor, and the checks that span several rules.

use std::time::Duration;

use gpupipe_model::time::MAX_OUTPUT_INTERVAL;
use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::{ConfigError, Period};
use schemars::JsonSchema;
use serde::Deserialize;

use super::rule::Rule;
use crate::sources::MAX_WAIT;

const MIN_WINDOW: Duration = Duration::from_millis(100);

/// `type = "aggregate"`
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The length of a window, at least `100ms`. A window over `4m` leaves gaps in queries, and
    /// draws a warning.
    #[serde(default = "default_window")]
    pub(super) window: Period,
    /// How long a window stays open after its end, when no source is behind.
    #[serde(default = "default_grace")]
    pub(super) grace: Period<true>,
    /// The longest that a window waits for a source that is silent or behind. Time in which gpupipe
    /// was down or refusing, or in which the source is catching up, does not count.
    #[serde(default = "default_max_wait")]
    pub(super) max_wait: Period<true>,
    /// Whether the samples that a rule matches are also passed on, beside the results.
    #[serde(default = "default_keep_input")]
    pub(super) keep_input: bool,
    /// Which series to aggregate, and how.
    pub(super) rules: Vec<Rule>,
}

fn default_window() -> Period {
    Period::seconds(60)
}

fn default_grace() -> Period<true> {
    Period::seconds(10)
}

fn default_max_wait() -> Period<true> {
    Period(MAX_WAIT)
}

fn default_keep_input() -> bool {
    true
}

impl Config {
    /// Checks the settings, and tells each rule which shard it runs in.
    pub(super) fn prepare(&mut self, context: &Context<'_>) -> Result<(), ConfigError> {
        let Period(window) = self.window;
        if window < MIN_WINDOW {
            return Err(ConfigError::new("window", "the window is too short", "use 100ms or more"));
        }
        if window > MAX_OUTPUT_INTERVAL && !context.shard.is_replayed {
            tracing::warn!(
                parent: context.meter.span(),
                "a window over 4m leaves gaps in queries, since Prometheus looks back only 5m; \
                 query its outputs with last_over_time()"
            );
        }
        for (index, rule) in self.rules.iter().enumerate() {
            rule.check().map_err(|error| error.within("rules", index))?;
            check_collisions(rule, &self.rules[..index])
                .map_err(|error| error.within("rules", index))?;
        }
        for (index, rule) in self.rules.iter_mut().enumerate() {
            rule.bind_to_shard(&context.shard).map_err(|error| error.within("rules", index))?;
        }
        Ok(())
    }
}

/// Refuses a rule that could produce the same output series as an earlier rule.
fn check_collisions(rule: &Rule, earlier_rules: &[Rule]) -> Result<(), ConfigError> {
    for (number, earlier) in (1..).zip(earlier_rules) {
        if let Some(name) = earlier.colliding_name(rule) {
            return Err(ConfigError::new(
                "match",
                format!("this rule's outputs could collide with rule {number}'s: `{name}`"),
                "give one of them a name of its own, as in name = \"tenant:{metric}:{output}\"",
            ));
        }
    }
    Ok(())
}
