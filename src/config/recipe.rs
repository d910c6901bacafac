//! Writes a processor's table as a [`Recipe`], and builds a processor from one.

use std::path::Path;

use gpupipe_pipeline::component::{Context, Processor};
use gpupipe_pipeline::engine::Recipe;
use gpupipe_pipeline::metrics::Meter;
use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::diagnostic::Diagnostic;
use super::source::Source;
use super::value::Value;
use crate::components::{ComponentTypes, INTAKE};

/// Writes a table as TOML, in a form that depends on neither its layout nor the order of its keys.
pub(super) fn keys_text(table: Value<'_>) -> Result<String, Diagnostic> {
    let mut table = toml::Table::deserialize(table.into_deserializer())?;
    sort_table(&mut table);
    Ok(table.to_string())
}

fn sort_table(table: &mut toml::Table) {
    let mut entries: Vec<_> = std::mem::take(table).into_iter().collect();
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    for (key, mut value) in entries {
        sort_value(&mut value);
        table.insert(key, value);
    }
}

fn sort_value(value: &mut toml::Value) {
    match value {
        toml::Value::Table(table) => sort_table(table),
        toml::Value::Array(items) => items.iter_mut().for_each(sort_value),
        _ => {}
    }
}

/// Builds the processor that `recipe` describes. It reads neither a variable nor a file.
pub(crate) fn build_from_recipe(
    recipe: &Recipe,
    meter: Meter,
) -> Result<Box<dyn Processor>, String> {
    let mut kinds = [&INTAKE].into_iter().chain(&ComponentTypes::get().processors);
    let Some(kind) = kinds.find(|kind| kind.name == recipe.kind) else {
        return Err(format!("there is no processor type `{}`", recipe.kind));
    };
    let context = Context { shard: recipe.shard.clone(), ..Context::new(meter, Path::new("")) };
    for (path, text) in &recipe.files {
        context.files.insert(path.clone(), text.clone());
    }
    let build = || {
        let table = DeTable::parse(&recipe.keys).map_err(Diagnostic::of_syntax)?.into_inner();
        (kind.build)(Spanned::new(0..0, DeValue::Table(table)), &context)
    };
    match build() {
        Ok(built) => Ok(built.component),
        Err(diagnostic) => Err(diagnostic.render(&Source::new("its stored config", &*recipe.keys))),
    }
}
