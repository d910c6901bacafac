use std::time::Duration;

use gpupipe_model::NAME_LABEL;
use gpupipe_model::matching::Selector;
use gpupipe_model::time::MAX_OUTPUT_INTERVAL;
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::shard::{REPLICA_LABEL, Shard};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Aggregate;
use super::output::Output;

const MIN_WINDOW: Duration = Duration::from_millis(100);

const METRIC: &str = "{metric}";
const OUTPUT: &str = "{output}";
const EXPORTED_REPLICA: &str = "exported_replica";

/// `type = "aggregate"`
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The length of a window, at least `100ms`. Over `4m` it leaves gaps in queries, and draws a
    /// warning.
    #[serde(default = "default_window")]
    window: Period,
    /// How long after its end a window still takes samples.
    #[serde(default = "default_grace")]
    grace: Period<true>,
    /// Whether the samples that a rule matches go on, beside the results.
    #[serde(default = "default_keep_input")]
    keep_input: bool,
    /// What to aggregate, and how.
    rules: Vec<Rule>,
}

fn default_window() -> Period {
    Period::seconds(60)
}

fn default_grace() -> Period<true> {
    Period::seconds(10)
}

fn default_keep_input() -> bool {
    true
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "aggregate_rule")]
pub(super) struct Rule {
    /// The series to aggregate.
    #[serde(rename = "match")]
    pub selector: Selector,
    /// The labels to keep. With neither this nor `without`, none is.
    by: Option<Vec<String>>,
    /// The labels to lose, in place of `by`.
    without: Option<Vec<String>>,
    /// What to make of each group: `sum`, `avg`, `min`, `max`, `count`, `samples`, any `pNN`,
    /// `total`, `rate` or `histogram`.
    pub outputs: Vec<Output>,
    /// The outputs' name, in which `{metric}` and `{output}` are filled in. Without `{output}`,
    /// several outputs each add `:` and theirs.
    name: Option<String>,
    /// Allows groups that span shards, and labels the results with `replica`.
    #[serde(default)]
    partial: bool,
    /// The shard's name, if the input is split or the rule is partial.
    #[serde(skip)]
    replica: Option<String>,
}

impl Rule {
    pub(super) fn keeps(&self, label: &str) -> bool {
        let lists = |labels: &Vec<String>| labels.iter().any(|listed| listed == label);
        self.without.as_ref().map_or(self.by.as_ref().is_some_and(lists), |without| !lists(without))
    }

    /// The labels of the group that a series with `labels` is in, sorted. It also keeps `bound`.
    pub(super) fn group<'a>(
        &'a self,
        labels: impl Iterator<Item = (&'a str, &'a str)>,
        bound: Option<&str>,
    ) -> Vec<(&'a str, &'a str)> {
        // What an earlier rule has made of this shard's part stays partial.
        let own = self.replica.as_deref().map(|name| (REPLICA_LABEL, name));
        let stays =
            |pair: &(&str, &str)| self.keeps(pair.0) || Some(pair.0) == bound || Some(*pair) == own;
        let mut pairs: Vec<_> = labels.filter(stays).collect();
        if let Some(own) = own.filter(|own| self.partial && !pairs.contains(own)) {
            if pairs.iter().any(|pair| pair.0 == REPLICA_LABEL) {
                pairs.retain(|pair| pair.0 != EXPORTED_REPLICA);
            }
            let foreign = pairs.iter_mut().filter(|pair| pair.0 == REPLICA_LABEL);
            foreign.for_each(|pair| pair.0 = EXPORTED_REPLICA);
            pairs.push(own);
        }
        pairs.sort_unstable();
        pairs
    }

    /// Refuses a rule whose groups could span shards, unless it says so.
    fn place(&mut self, shard: &Shard) -> Result<(), ConfigError> {
        self.replica = (self.partial || !shard.key.is_empty()).then(|| shard.replica());
        let is_whole = |label: &str| {
            let is_kept = match label {
                NAME_LABEL => self.name.as_ref().is_none_or(|name| name.contains(METRIC)),
                _ => self.keeps(label),
            };
            self.partial || is_kept || self.selector.required(label).is_some()
        };
        let (key, remedy) = match self.without {
            Some(_) => ("without", "remove `{}` from `without`"),
            None => ("by", "add `{}` to `by`"),
        };
        shard.require_exact(
            (key, "each shard has only a part of this rule's groups"),
            is_whole,
            remedy,
        )
    }

    pub(super) fn output_name(&self, metric: &str, output: Output) -> String {
        let name = match &self.name {
            None => format!("{METRIC}:{OUTPUT}"),
            Some(name) if self.outputs.len() > 1 && !name.contains(OUTPUT) => {
                format!("{name}:{OUTPUT}")
            }
            Some(name) => name.clone(),
        };
        let stem = metric.strip_suffix("_total").filter(|_| output == Output::Total);
        name.replace(OUTPUT, &output.word()).replace(METRIC, stem.unwrap_or(metric))
    }

    /// Equal for rules that do the same. Checkpoints hold it.
    pub(super) fn signature(&self) -> Vec<String> {
        let list = |labels: &Option<Vec<String>>| labels.as_ref().map(|own| own.join(","));
        let labels = list(&self.by).unwrap_or_default();
        let labels = list(&self.without).map_or(labels, |lost| format!("-{lost}"));
        let names = self.outputs.iter().map(|&output| self.output_name(METRIC, output));
        let words = self.outputs.iter().map(|output| output.word().into_owned());
        let words = words.chain(self.replica.clone().filter(|_| self.partial));
        [self.selector.text().into(), labels].into_iter().chain(names).chain(words).collect()
    }

    fn check(&self) -> Result<(), ConfigError> {
        let mut outputs = self.outputs.iter().enumerate();
        let name = self.output_name("metric", Output::Sum);
        let valid = |c: char| c.is_ascii_alphanumeric() || "_:.".contains(c);
        let (key, cause, fix) = if self.by.is_some() && self.without.is_some() {
            ("without", "a rule takes `by` or `without`, not both", "remove one of them")
        } else if self.outputs.is_empty() {
            ("outputs", "the rule has no outputs", "list some, as in outputs = [\"sum\", \"max\"]")
        } else if outputs.any(|(at, output)| self.outputs[..at].contains(output)) {
            ("outputs", "an output is listed twice", "remove the repeat")
        } else if !name.starts_with(|c: char| !c.is_ascii_digit()) || !name.chars().all(valid) {
            let fix = "use letters, digits, `_` and `:`, with {metric} and {output} if you like";
            ("name", "this is not a metric's name", fix)
        } else {
            return Ok(());
        };
        Err(ConfigError::new(key, cause, fix))
    }

    /// A name that both rules could give to one label set. Rules that differ only in `by` can: a
    /// series may lack the labels that they differ in.
    fn collision(&self, other: &Self) -> Option<String> {
        let mut conflicts = self.selector.conflicts(&other.selector);
        let mut names_differ = false;
        for label in &mut conflicts {
            names_differ |= label == NAME_LABEL;
            if label != NAME_LABEL && self.keeps(label) && other.keeps(label) {
                return None;
            }
        }
        // If either rule names its metric, that is the one on which the two could meet.
        let names = |rule: &Self, partner: &Self| -> Vec<String> {
            let shared = partner.selector.required(NAME_LABEL).filter(|_| !names_differ);
            let metric = rule.selector.required(NAME_LABEL).or(shared).unwrap_or("<metric>");
            rule.outputs.iter().map(|&output| rule.output_name(metric, output)).collect()
        };
        let theirs = names(other, self);
        names(self, other).into_iter().find(|name| theirs.contains(name))
    }
}

impl component::Config<dyn Processor> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        let Self { window: Period(window), grace: Period(grace), keep_input, mut rules } = self;
        if window < MIN_WINDOW {
            return Err(ConfigError::new("window", "the window is too short", "use 100ms or more"));
        } else if window > MAX_OUTPUT_INTERVAL && !context.shard.is_replayed {
            tracing::warn!(
                "processor `{}`: a window over 4m leaves gaps in queries, since Prometheus looks \
                 back only 5m; query its outputs with last_over_time()",
                context.meter.name()
            );
        }
        for (index, rule) in rules.iter().enumerate() {
            rule.check().map_err(|error| error.within("rules", index))?;
            let mut earlier = rules[..index].iter().zip(1..);
            if let Some((name, nth)) = earlier.find_map(|(r, nth)| Some((r.collision(rule)?, nth)))
            {
                let cause =
                    format!("this rule's outputs could collide with rule {nth}'s: `{name}`");
                let fix =
                    "give one of them a name of its own, as in name = \"tenant:{metric}:{output}\"";
                return Err(ConfigError::new("match", cause, fix).within("rules", index));
            }
        }
        for (index, rule) in rules.iter_mut().enumerate() {
            rule.place(&context.shard).map_err(|error| error.within("rules", index))?;
        }
        Ok(Box::new(Aggregate::new(rules, window, grace, keep_input, context)))
    }
}
