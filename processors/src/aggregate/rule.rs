//! One aggregation rule: which series it matches, which labels it keeps, and what its outputs are
//! called.

use gpupipe_model::NAME_LABEL;
use gpupipe_model::matching::Selector;
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::shard::{REPLICA_LABEL, Shard};
use schemars::JsonSchema;
use serde::Deserialize;

use super::output::{InputKind, Output};
use crate::value_type::split_histogram_suffix;

const METRIC_PLACEHOLDER: &str = "{metric}";
const OUTPUT_PLACEHOLDER: &str = "{output}";
/// The new name of an input's `replica` label, when a partial rule sets `replica` itself.
const EXPORTED_REPLICA: &str = "exported_replica";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "aggregate_rule")]
pub(super) struct Rule {
    /// The series to aggregate.
    #[serde(rename = "match")]
    pub selector: Selector,
    /// The labels to keep. With neither `by` nor `without`, no label is kept.
    by: Option<Vec<String>>,
    /// The labels to remove, in place of `by`.
    without: Option<Vec<String>>,
    /// What to compute for each group: `sum`, `avg`, `min`, `max`, `count`, `samples`, any `pNN`,
    /// `last`, `total`, `increase`, `rate` or `histogram`.
    outputs: Vec<Output>,
    /// The metric name of the results, in which `{metric}` and `{output}` are filled in. If the
    /// rule has several outputs and the name has no `{output}`, `:{output}` is added.
    name: Option<String>,
    /// Allows groups that span shards, and labels the results with `replica`.
    #[serde(default)]
    partial: bool,
    /// The name of this process's shard, if the input is sharded or the rule is partial.
    #[serde(skip)]
    replica: Option<String>,
}

impl Rule {
    /// The rule's outputs that are computed from one kind of input, in the config's order.
    pub(super) fn outputs_of(&self, input_kind: InputKind) -> impl Iterator<Item = Output> {
        self.outputs.iter().copied().filter(move |output| output.input_kind() == input_kind)
    }

    fn keeps(&self, label: &str) -> bool {
        match (&self.without, &self.by) {
            (Some(without), _) => !without.iter().any(|listed| listed == label),
            (None, Some(by)) => by.iter().any(|listed| listed == label),
            (None, None) => false,
        }
    }

    /// The sorted labels of the group to which a series with `labels` belongs. `bound_label` is
    /// `le` for a classic histogram's series, and is kept whatever the rule says.
    pub(super) fn group_labels<'a>(
        &'a self,
        labels: impl Iterator<Item = (&'a str, &'a str)>,
        bound_label: Option<&str>,
    ) -> Vec<(&'a str, &'a str)> {
        // An input with this shard's `replica` label is an earlier rule's partial result. The label
        // is kept, because whatever is computed from a partial result is partial too.
        let replica = self.replica.as_deref().map(|name| (REPLICA_LABEL, name));
        let mut kept = Vec::new();
        for (key, value) in labels {
            if self.keeps(key) || Some(key) == bound_label || Some((key, value)) == replica {
                kept.push((key, value));
            }
        }
        if let Some(replica) = replica
            && self.partial
            && !kept.contains(&replica)
        {
            export_replica_label(&mut kept);
            kept.push(replica);
        }
        kept.sort_unstable();
        kept
    }

    /// Records the shard's name. Refuses a rule whose groups could span shards, unless the rule is
    /// `partial`.
    pub(super) fn bind_to_shard(&mut self, shard: &Shard) -> Result<(), ConfigError> {
        if self.partial || !shard.key.is_empty() {
            self.replica = Some(shard.replica());
        }
        let may_shard_by = |label: &str| {
            let is_kept = if label == NAME_LABEL {
                self.name.as_ref().is_none_or(|name| name.contains(METRIC_PLACEHOLDER))
            } else {
                self.keeps(label)
            };
            self.partial || is_kept || self.selector.required(label).is_some()
        };
        let (key, remedy) = match self.without {
            Some(_) => ("without", "remove `{}` from `without`"),
            None => ("by", "add `{}` to `by`"),
        };
        let cause = "each shard has only a part of this rule's groups";
        shard.require_exact(key, cause, may_shard_by, remedy)
    }

    /// The metric name of one output for the input `metric`, such as `gpu_power_watts:max`.
    pub(super) fn output_name(&self, metric: &str, output: Output) -> String {
        let template = match &self.name {
            None => format!("{METRIC_PLACEHOLDER}:{OUTPUT_PLACEHOLDER}"),
            Some(name) if self.outputs.len() > 1 && !name.contains(OUTPUT_PLACEHOLDER) => {
                format!("{name}:{OUTPUT_PLACEHOLDER}")
            }
            Some(name) => name.clone(),
        };
        let stem = match output {
            Output::Total => metric.strip_suffix("_total").unwrap_or(metric),
            _ => metric,
        };
        template
            .replace(OUTPUT_PLACEHOLDER, &output.name_suffix())
            .replace(METRIC_PLACEHOLDER, stem)
    }

    /// Text that is equal for two rules with the same effect. Checkpoints of version 1 have it, so
    /// its format must not change.
    pub(super) fn signature(&self) -> Vec<String> {
        let mut signature = vec![self.selector.text().into(), self.grouping()];
        signature.extend(self.output_names(METRIC_PLACEHOLDER));
        signature.extend(self.outputs.iter().map(|output| output.name_suffix().into_owned()));
        if self.partial
            && let Some(replica) = &self.replica
        {
            signature.push(replica.clone());
        }
        signature
    }

    /// The rule's `by` or `without`, as text.
    fn grouping(&self) -> String {
        match (&self.without, &self.by) {
            (Some(without), _) => format!("-{}", without.join(",")),
            (None, Some(by)) => by.join(","),
            (None, None) => String::new(),
        }
    }

    /// Whether the open windows of `old` have all that this rule needs.
    pub(super) fn can_finish_windows_of(&self, old: &Self) -> bool {
        let has_percentiles =
            |rule: &Self| rule.outputs.iter().any(|output| output.is_percentile());
        let has_input = |output: &Output| old.outputs_of(output.input_kind()).next().is_some();
        self.selector.text() == old.selector.text()
            && self.grouping() == old.grouping()
            && self.outputs.iter().all(has_input)
            && (has_percentiles(old) || !has_percentiles(self))
    }

    /// The forms of the metric names of the rule's results.
    pub(super) fn name_patterns(&self) -> Vec<NamePattern> {
        let mut patterns = Vec::new();
        for &output in &self.outputs {
            let metric = self.selector.required(NAME_LABEL).filter(|_| output != Output::Histogram);
            let name = self.output_name(metric.unwrap_or(METRIC_PLACEHOLDER), output);
            let prefix = name.split(METRIC_PLACEHOLDER).next().unwrap_or_default();
            let suffix = name.rsplit(METRIC_PLACEHOLDER).next().unwrap_or_default();
            patterns.push(NamePattern { prefix: prefix.into(), suffix: suffix.into() });
        }
        patterns
    }

    fn output_names(&self, metric: &str) -> Vec<String> {
        self.outputs.iter().map(|&output| self.output_name(metric, output)).collect()
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        if self.by.is_some() && self.without.is_some() {
            let cause = "a rule takes `by` or `without`, not both";
            return Err(ConfigError::new("without", cause, "remove one of them"));
        }
        if self.outputs.is_empty() {
            let fix = "list some, as in outputs = [\"sum\", \"max\"]";
            return Err(ConfigError::new("outputs", "the rule has no outputs", fix));
        }
        for (index, output) in self.outputs.iter().enumerate() {
            if self.outputs[..index].contains(output) {
                let cause = "an output is listed twice";
                return Err(ConfigError::new("outputs", cause, "remove the repeat"));
            }
        }
        if !is_metric_name(&self.output_name("metric", Output::Sum)) {
            let fix = "use letters, digits, `_` and `:`, with {metric} and {output} if you like";
            return Err(ConfigError::new("name", "this is not a metric's name", fix));
        }
        Ok(())
    }

    /// A metric name under which both rules could produce the same series, if there is one.
    ///
    /// Rules that differ only in `by` can collide: `by = ["pod"]` and `by = ["node"]` give the same
    /// output series for an input that has neither label.
    pub(super) fn colliding_name(&self, other: &Self) -> Option<String> {
        let mut match_different_metrics = false;
        for label in self.selector.conflicts(&other.selector) {
            if label == NAME_LABEL {
                match_different_metrics = true;
            } else if self.keeps(label) && other.keeps(label) {
                // The two rules match different values of a label that both keep in their results,
                // so they can never produce the same series.
                return None;
            }
        }
        // If only one rule's selector names a metric, the rules could meet only on that metric.
        let output_names = |rule: &Self, partner: &Self| {
            let mut metric = rule.selector.required(NAME_LABEL);
            if metric.is_none() && !match_different_metrics {
                metric = partner.selector.required(NAME_LABEL);
            }
            rule.output_names(metric.unwrap_or("<metric>"))
        };
        let other_names = output_names(other, self);
        output_names(self, other).into_iter().find(|name| other_names.contains(name))
    }
}

/// How the metric names of one output begin and end.
pub(super) struct NamePattern {
    prefix: String,
    suffix: String,
}

impl NamePattern {
    /// Whether `name`, or the classic histogram that it is a line of, has this form.
    pub(super) fn matches(&self, name: &str) -> bool {
        let family = split_histogram_suffix(name).map_or(name, |(family, _)| family);
        name.starts_with(&self.prefix)
            && (name.ends_with(&self.suffix) || family.ends_with(&self.suffix))
    }
}

/// Renames a `replica` label to `exported_replica`, replacing any label that has that name.
fn export_replica_label(labels: &mut Vec<(&str, &str)>) {
    if !labels.iter().any(|&(key, _)| key == REPLICA_LABEL) {
        return;
    }
    labels.retain(|&(key, _)| key != EXPORTED_REPLICA);
    for (key, _) in labels {
        if *key == REPLICA_LABEL {
            *key = EXPORTED_REPLICA;
        }
    }
}

fn is_metric_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:.".contains(c))
}
