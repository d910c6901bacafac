//! The kinds of rule that a preview suggests, and how each is written as TOML.

/// The labels that tell the devices of one node apart.
pub(super) const DEVICE_LABELS: [&str; 4] = ["gpu", "gpu_uuid", "gpu_instance", "mig_profile"];

/// A rule of `aggregate` that takes more bytes than this is written on two lines.
const MAX_RULE_LINE: usize = 96;

/// A way to reduce the series of a metric.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rule {
    /// Drop the metric.
    Drop {
        processor_name: &'static str,
        /// A description of the dropped metrics, which follows the word "Drop" in the suggestion.
        description: &'static str,
    },
    /// Merge the copies of a device's reading, by removing these labels.
    OncePerDevice(Vec<String>),
    /// Roll the devices of each node up into one series.
    PerNode,
    /// Aggregate the series that differ only in these labels into one series.
    Without(Vec<String>),
}

/// A metric that a rule could be applied to.
pub(super) struct Candidate {
    pub metric: String,
    /// The output of `aggregate` that suits the metric. `None` if the rule drops the metric.
    pub output: Option<&'static str>,
    /// About how many series the rule would save of this metric.
    pub estimated_saving: u64,
}

impl Rule {
    /// What the rule does, as a sentence with no full stop.
    pub(super) fn description(&self) -> String {
        match self {
            Self::Drop { description, .. } => format!("Drop {description}"),
            Self::OncePerDevice(_) => {
                "Keep each device's figure once, not for each pod or MIG instance".into()
            }
            Self::PerNode => "Keep these figures for each node, not for each card".into(),
            Self::Without(labels) => format!("Roll up over `{}`", labels.join("`, `")),
        }
    }

    /// A name for the processor that applies the rule.
    pub(super) fn processor_name(&self) -> String {
        match self {
            Self::Drop { processor_name, .. } => processor_name.to_string(),
            Self::OncePerDevice(_) => "once_per_device".into(),
            Self::PerNode => "per_node".into(),
            Self::Without(labels) => format!("without_{}", labels[0].replace(['.', ':'], "_")),
        }
    }

    /// The TOML table of a processor called `name`, which applies the rule to `candidates`.
    pub(super) fn toml(&self, name: &str, candidates: &[Candidate]) -> String {
        let keys = match self {
            Self::Drop { .. } => relabel_keys(candidates),
            Self::OncePerDevice(labels) | Self::Without(labels) => {
                aggregate_keys(candidates, labels)
            }
            Self::PerNode => aggregate_keys(candidates, &DEVICE_LABELS.map(String::from)),
        };
        format!("[processors.{name}]\n{keys}")
    }
}

/// The keys of a `relabel` processor that drops the candidates' metrics.
fn relabel_keys(candidates: &[Candidate]) -> String {
    let mut rules = String::new();
    for candidate in candidates {
        let regex = format!("regex = '{}'", candidate.metric.replace('.', "\\."));
        rules += &format!("  {{ action = \"drop\", source_labels = [\"__name__\"], {regex} }},\n");
    }
    format!("type = \"relabel\"\nrules = [\n{rules}]\n")
}

/// The keys of an `aggregate` processor that replaces the candidates' metrics with rollups that lack
/// `labels`.
fn aggregate_keys(candidates: &[Candidate], labels: &[String]) -> String {
    let without = format!("without = [\"{}\"]", labels.join("\", \""));
    let mut rules = String::new();
    for candidate in candidates {
        let output = candidate.output.unwrap_or_default();
        let start = format!("  {{ match = \"{}\", outputs = [\"{output}\"],", candidate.metric);
        let one_line = format!("{start} {without} }},\n");
        if one_line.len() <= MAX_RULE_LINE {
            rules += &one_line;
        } else {
            rules += &format!("{start}\n    {without} }},\n");
        }
    }
    format!("type = \"aggregate\"\nkeep_input = false\nrules = [\n{rules}]\n")
}
