//! Makes a pipeline's `gpu_accounting` and `gpu_diagnose` agree on when a device is working.

use toml::de::{DeTable, DeValue};

use super::value::Value;

/// The keys of [`gpupipe_gpu::activity::Thresholds`].
const KEYS: [&str; 3] = ["idle_below", "kernel_busy_above", "sm_idle_below"];

/// One processor of the config.
pub(super) struct ProcessorTable<'t, 'a> {
    pub name: &'t str,
    /// The processor's `type`.
    pub kind: &'t str,
    pub table: &'t mut Value<'a>,
}

/// Copies each activity threshold that a pipeline's `gpu_accounting` sets to the pipeline's
/// `gpu_diagnose` if that leaves it out, and the other way round. If the config `root` has no
/// pipelines, as `preview` allows, all processors count as one pipeline.
pub(super) fn share(processors: &mut [ProcessorTable<'_, '_>], root: &DeTable<'_>) {
    let mut pipelines = processor_lists(root);
    if pipelines.is_empty() {
        pipelines.push(processors.iter().map(|processor| processor.name).collect());
    }
    let mut copies = Vec::new();
    for names in &pipelines {
        for (from, to) in [("gpu_accounting", "gpu_diagnose"), ("gpu_diagnose", "gpu_accounting")] {
            for key in KEYS {
                let sources =
                    processors.iter().filter(|p| p.kind == from && names.contains(&p.name));
                let mut entries = sources
                    .filter_map(|source| source.table.get_ref().as_table()?.get_key_value(key));
                if let Some((key, value)) = entries.next() {
                    copies.push((names, to, key.clone(), value.clone()));
                }
            }
        }
    }
    for (names, to, key, value) in copies {
        for target in processors.iter_mut().filter(|p| p.kind == to && names.contains(&p.name)) {
            if let DeValue::Table(table) = target.table.get_mut() {
                table.entry(key.clone()).or_insert(value.clone());
            }
        }
    }
}

/// The names of each pipeline's processors. A malformed pipeline is skipped here, and refused later.
fn processor_lists<'t>(root: &'t DeTable<'_>) -> Vec<Vec<&'t str>> {
    let Some(pipelines) = root.get("pipelines").and_then(|value| value.get_ref().as_table()) else {
        return Vec::new();
    };
    let lists = pipelines.values().filter_map(|pipeline| {
        let names = pipeline.get_ref().get("processors")?.get_ref().as_array()?;
        Some(names.iter().filter_map(|name| name.get_ref().as_str()).collect())
    });
    lists.collect()
}
