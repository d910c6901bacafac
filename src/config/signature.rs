//! Hashes by which a reload tells whether a table or a file has changed. A table's hash ignores
//! layout, comments and the order of keys.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use toml::de::DeValue;

use super::value::Value;

/// Hashes `table` together with `more`, such as the contents of the files that the table names.
pub(super) fn of_table(table: &Value<'_>, more: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    hash_value(table.get_ref(), &mut hasher);
    more.hash(&mut hasher);
    hasher.finish()
}

/// Combines an existing hash with `more`.
pub(super) fn mix(hash: u64, more: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    (hash, more).hash(&mut hasher);
    hasher.finish()
}

/// Hashes the contents of `files`. A pipe is not read, since reading would empty the pipe or block.
pub(crate) fn of_files(files: &[PathBuf]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for file in files {
        file.is_file().then(|| std::fs::read(file).ok()).hash(&mut hasher);
    }
    hasher.finish()
}

fn hash_value(value: &DeValue<'_>, hasher: &mut DefaultHasher) {
    value.type_str().hash(hasher);
    match value {
        DeValue::Table(table) => {
            let mut entries: Vec<_> = table.iter().collect();
            entries.sort_by_key(|(key, _)| key.get_ref());
            entries.len().hash(hasher);
            for (key, value) in entries {
                key.get_ref().hash(hasher);
                hash_value(value.get_ref(), hasher);
            }
        }
        DeValue::Array(items) => {
            items.len().hash(hasher);
            for item in items {
                hash_value(item.get_ref(), hasher);
            }
        }
        scalar => format!("{scalar:?}").hash(hasher),
    }
}
