//! Makes `gpu_accounting` and `gpu_diagnose` agree on when a device is working.

use toml::de::DeValue;

use super::value::Value;

/// The keys of [`gpupipe_gpu::activity::Thresholds`].
const KEYS: [&str; 3] = ["idle_below", "kernel_busy_above", "sm_idle_below"];

/// Copies each threshold that one of the two types of processor sets into the tables of the other
/// type that leave it out. `tables` has each processor's type and table, and `text` is the config.
/// Nothing is copied from a type whose processors set different values.
pub(super) fn share(tables: &mut [(&str, &mut Value<'_>)], text: &str) {
    let mut copies = Vec::new();
    for (from, to) in [("gpu_accounting", "gpu_diagnose"), ("gpu_diagnose", "gpu_accounting")] {
        for key in KEYS {
            let sources = tables.iter().filter(|(kind, _)| *kind == from);
            let mut entries =
                sources.filter_map(|(_, table)| table.get_ref().as_table()?.get_key_value(key));
            let Some((name, value)) = entries.next() else { continue };
            if entries.all(|(_, other)| text.get(other.span()) == text.get(value.span())) {
                copies.push((to, name.clone(), value.clone()));
            }
        }
    }
    for (to, name, value) in copies {
        for (_, table) in tables.iter_mut().filter(|(kind, _)| *kind == to) {
            if let DeValue::Table(table) = table.get_mut() {
                table.entry(name.clone()).or_insert(value.clone());
            }
        }
    }
}
