//! A value of a component's `type` key, with the functions that build and describe such a component.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use gpupipe_pipeline::component::{Config, Context};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::IntoDeserializer;

use super::diagnostic::Diagnostic;
use super::signature;
use super::value::Value;

/// One type of component, such as `scrape`. `C` is `dyn Receiver`, `dyn Processor` or `dyn Exporter`.
pub(crate) struct ComponentType<C: ?Sized> {
    pub(super) name: &'static str,
    pub(super) schema: fn(&mut SchemaGenerator) -> Schema,
    /// The keys under which `${…}` is plain text.
    pub(super) literal_keys: &'static [&'static str],
    /// Builds a component from its table, whose variables have been expanded.
    pub(super) build: fn(Value<'_>, &Context<'_>) -> Result<Built<C>, Diagnostic>,
}

impl<C: ?Sized> Clone for ComponentType<C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<C: ?Sized> Copy for ComponentType<C> {}

/// A component that has been built, and the hash of its config.
pub(super) struct Built<C: ?Sized> {
    pub component: Box<C>,
    pub config_hash: u64,
    /// The text of each file that the config names, by the path that it gives.
    pub files: BTreeMap<PathBuf, Arc<str>>,
}

/// Declares the component type `name`, whose table in the config deserializes into `T`.
pub(crate) const fn component_type<C: ?Sized, T: Config<C> + JsonSchema>(
    name: &'static str,
) -> ComponentType<C> {
    ComponentType {
        name,
        schema: T::json_schema,
        literal_keys: T::LITERAL_KEYS,
        build: build::<C, T>,
    }
}

fn build<C: ?Sized, T: Config<C>>(
    table: Value<'_>,
    context: &Context<'_>,
) -> Result<Built<C>, Diagnostic> {
    let config = T::deserialize(table.clone().into_deserializer())?;
    let mut files = BTreeMap::new();
    for path in config.files() {
        if let Some(resolved) = context.resolve_unless_empty(path)
            && let Ok(text) = context.files.read(&resolved)
        {
            files.insert(path.to_owned(), text);
        }
    }
    let config_hash = signature::of_table(&table, (&files, &context.shard.key));
    let component = config.build(context).map_err(|error| Diagnostic::in_table(error, &table))?;
    Ok(Built { component, config_hash, files })
}
