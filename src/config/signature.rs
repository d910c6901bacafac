//! Tells one version of a table from another, whatever its layout, comments and order of keys.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use toml::de::DeValue;

use super::Value;

/// A hash of `table`, and of what is in the files that it names.
pub(super) fn of(table: &Value<'_>, texts: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    feed(table.get_ref(), &mut hasher);
    texts.hash(&mut hasher);
    hasher.finish()
}

/// A hash that depends on `more` as well.
pub(super) fn mix(hash: u64, more: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    (hash, more).hash(&mut hasher);
    hasher.finish()
}

/// A hash of what is in `files`. A pipe is left alone, since reading would empty it or wait.
pub(crate) fn contents(files: &[PathBuf]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for file in files {
        file.is_file().then(|| std::fs::read(file).ok()).hash(&mut hasher);
    }
    hasher.finish()
}

fn feed(value: &DeValue<'_>, hasher: &mut DefaultHasher) {
    value.type_str().hash(hasher);
    match value {
        DeValue::Table(table) => {
            let mut entries: Vec<_> = table.iter().collect();
            entries.sort_by_key(|(key, _)| key.get_ref());
            entries.len().hash(hasher);
            for (key, value) in entries {
                key.get_ref().hash(hasher);
                feed(value.get_ref(), hasher);
            }
        }
        DeValue::Array(items) => {
            items.len().hash(hasher);
            items.iter().for_each(|item| feed(item.get_ref(), hasher));
        }
        scalar => format!("{scalar:?}").hash(hasher),
    }
}
