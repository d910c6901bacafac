//! Where a pipeline gets its `intake` stage, which merges HA replicas and guards against wrong clocks.

use std::collections::BTreeMap;

use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::engine::Recipe;
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::shard::Shard;
use toml::Spanned;
use toml::de::DeValue;

use super::diagnostic::Diagnostic;
use super::recipe::build_from_recipe;
use super::section::Section;
use crate::components::INTAKE;

/// The types of processor whose results a second copy of a series, or a wrong clock, would spoil.
const GUARDED: [&str; 5] =
    ["gpu_normalize", "gpu_accounting", "gpu_diagnose", "aggregate", "budget"];
/// The keys under which naming a label asks for it to be removed, and not for it to be told apart.
const REMOVING_KEYS: [&str; 2] = ["without", "shed"];

/// An `intake` stage of one pipeline.
pub(super) struct Intake {
    /// The stage's name in metrics, logs and reports.
    pub name: &'static str,
    /// The position, among the pipeline's configured processors, of the one that it comes before.
    pub position: usize,
    pub recipe: Recipe,
}

impl Intake {
    /// Plans the stages for a pipeline of these `processors`.
    ///
    /// `intake` comes before the first processor that counts, and leaves alone any replica label that
    /// a later one uses. An earlier processor that only keeps time gets `intake_clocks`, which merges
    /// nothing.
    pub(super) fn plan(
        processors: &[Spanned<String>],
        section: &Section<'_, dyn Processor>,
        replica_labels: &[String],
        shard: &Shard,
    ) -> Vec<Self> {
        let found: Vec<_> = processors.iter().map(|name| section.find(name.get_ref())).collect();
        let stage = |name, position, labels: Vec<String>| {
            let keys = format!("replica_labels = {}\n", toml::Value::from(labels));
            let shard = Shard { name: Some(shard.replica()), ..shard.clone() };
            let recipe = Recipe { kind: INTAKE.name.into(), keys, files: BTreeMap::new(), shard };
            Self { name, position, recipe }
        };
        let guarded =
            found.iter().position(|found| found.is_some_and(|(kind, _)| GUARDED.contains(&kind)));
        let mut stages = Vec::new();
        let mut earlier = found[..guarded.unwrap_or(found.len())].iter();
        if let Some(position) = earlier
            .position(|found| found.is_some_and(|(kind, table)| keeps_time(kind, table.get_ref())))
        {
            stages.push(stage("intake_clocks", position, Vec::new()));
        }
        if let Some(position) = guarded {
            let later_tables =
                || found[position..].iter().flatten().map(|(_, table)| table.get_ref());
            let mut labels = replica_labels.to_vec();
            labels.retain(|label| !later_tables().any(|table| uses(table, label)));
            stages.push(stage("intake", position, labels));
        }
        stages
    }

    /// Builds the stage. An error points at `next`, the name of the processor that it comes before.
    pub(super) fn build(
        &self,
        next: &Spanned<String>,
        meter: Meter,
    ) -> Result<Box<dyn Processor>, Diagnostic> {
        build_from_recipe(&self.recipe, meter)
            .map_err(|cause| Diagnostic::new(next.span(), cause, "check `replica_labels`"))
    }
}

/// Whether a processor of this type and table follows its samples' times, though it is not [`GUARDED`].
fn keeps_time(kind: &str, table: &DeValue<'_>) -> bool {
    let on_collision = table.get("on_collision").and_then(|value| value.get_ref().as_str());
    kind == "delta_to_cumulative"
        || kind == "relabel" && on_collision.is_some_and(|way| way != "refuse")
}

/// Whether a value of a processor's table groups or selects by `label`.
fn uses(value: &DeValue<'_>, label: &str) -> bool {
    match value {
        DeValue::String(text) => text
            .split(|c: char| !c.is_alphanumeric() && c != '_' && c != '.')
            .any(|word| word == label),
        DeValue::Array(items) => items.iter().any(|item| uses(item.get_ref(), label)),
        DeValue::Table(table) => {
            let removes = |key: &str| REMOVING_KEYS.contains(&key);
            let action = table.get("action").and_then(|action| action.get_ref().as_str());
            action != Some("labeldrop")
                && table
                    .iter()
                    .any(|(key, item)| !removes(key.get_ref()) && uses(item.get_ref(), label))
        }
        _ => false,
    }
}
