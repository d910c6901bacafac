//! The kinds of rule that a preview suggests, and their TOML.

/// What tells the devices of one node apart.
pub(super) const CARD: [&str; 4] = ["gpu", "gpu_uuid", "gpu_instance", "mig_profile"];

/// What could be done to a metric.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Remedy {
    /// With a name for the processor, and what such metrics are.
    Drop(&'static str, &'static str),
    /// A device's copies become one series, without these labels.
    Once(Vec<String>),
    PerNode,
    Without(Vec<String>),
}

pub(super) struct Proposal {
    pub metric: String,
    /// For a rollup.
    pub output: &'static str,
    /// About how many series it saves.
    pub promise: u64,
}

impl Remedy {
    /// What it does, a name for its processor, and the keys of that.
    pub(super) fn write(&self, proposals: &[Proposal]) -> (String, String, String) {
        let rollup = |without: &[String]| {
            let without = format!("without = [\"{}\"]", without.join("\", \""));
            let rule = |Proposal { metric, output, .. }: &Proposal| {
                let rule =
                    format!("  {{ match = \"{metric}\", outputs = [\"{output}\"], {without} }},\n");
                if rule.len() > 96 {
                    rule.replacen(&without, &format!("\n    {without}"), 1).replace(" \n", "\n")
                } else {
                    rule
                }
            };
            let rules: String = proposals.iter().map(rule).collect();
            format!("type = \"aggregate\"\nkeep_input = false\nrules = [\n{rules}]\n")
        };
        match self {
            Self::Drop(name, what) => {
                let rule = |own: &Proposal| {
                    let regex = format!("regex = '{}'", own.metric.replace('.', "\\."));
                    format!("  {{ action = \"drop\", source_labels = [\"__name__\"], {regex} }},\n")
                };
                let rules: String = proposals.iter().map(rule).collect();
                (
                    format!("Drop {what}"),
                    name.to_string(),
                    format!("type = \"relabel\"\nrules = [\n{rules}]\n"),
                )
            }
            Self::Once(labels) => (
                "Keep each device's figure once, not for each pod or MIG instance".into(),
                "once_per_device".into(),
                rollup(labels),
            ),
            Self::PerNode => (
                "Keep these figures for each node, not for each card".into(),
                "per_node".into(),
                rollup(&CARD.map(String::from)),
            ),
            Self::Without(labels) => (
                format!("Roll up over `{}`", labels.join("`, `")),
                format!("without_{}", labels[0].replace(['.', ':'], "_")),
                rollup(labels),
            ),
        }
    }
}
