//! A value of a component's `type` key, with the functions that build and describe such a component.

use gpupipe_pipeline::component::{Config, Context};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::IntoDeserializer;

use super::diagnostic::Diagnostic;
use super::value::Value;
use super::{signature, variables};

/// One type of component, such as `scrape`. `C` is `dyn Receiver`, `dyn Processor` or `dyn Exporter`.
pub(crate) struct ComponentType<C: ?Sized> {
    pub(super) name: &'static str,
    pub(super) schema: fn(&mut SchemaGenerator) -> Schema,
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
}

/// Declares the component type `name`, whose table in the config deserializes into `T`.
pub(crate) const fn component_type<C: ?Sized, T: Config<C> + JsonSchema>(
    name: &'static str,
) -> ComponentType<C> {
    ComponentType { name, schema: T::json_schema, build: build::<C, T> }
}

fn build<C: ?Sized, T: Config<C>>(
    mut table: Value<'_>,
    context: &Context<'_>,
) -> Result<Built<C>, Diagnostic> {
    variables::expand(&mut table, T::LITERAL_KEYS)?;
    let config = T::deserialize(table.clone().into_deserializer())?;
    let paths = config.files().into_iter().filter_map(|path| context.resolve_unless_empty(path));
    let file_contents: Vec<_> = paths.map(|path| context.files.read(&path)).collect();
    let config_hash = signature::of_table(&table, (file_contents, &context.shard.key));
    let component = config.build(context).map_err(|error| Diagnostic::in_table(error, &table))?;
    Ok(Built { component, config_hash })
}
