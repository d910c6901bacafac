//! The `[receivers]`, `[processors]` and `[exporters]` tables, and the building of their entries.

use std::ops::Range;

use gpupipe_pipeline::component::{Config, Context};
use gpupipe_pipeline::config::{ConfigError, Step};
use gpupipe_pipeline::engine::Signature;
use gpupipe_pipeline::metrics::{Meter, Registry, Role};
use gpupipe_pipeline::shard::Shard;
use gpupipe_processors::limits::Limits;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::diagnostic::{Diagnostic, suggest};
use super::{Names, Source, Value, signature, variables};

/// A row of the component table. `C` is `dyn Receiver`, `dyn Processor` or `dyn Exporter`.
pub(crate) struct Type<C: ?Sized> {
    pub(super) name: &'static str,
    pub(super) schema: fn(&mut SchemaGenerator) -> Schema,
    build: fn(Value<'_>, &Context<'_>) -> Result<Built<C>, Diagnostic>,
}

impl<C: ?Sized> Clone for Type<C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<C: ?Sized> Copy for Type<C> {}

/// A component, and the hash of its config.
type Built<C> = (Box<C>, u64);

/// The row for the component whose config is `T`.
pub(crate) const fn of<C: ?Sized, T: Config<C> + JsonSchema>(name: &'static str) -> Type<C> {
    Type {
        name,
        schema: T::json_schema,
        build: |mut table, context| {
            variables::expand(&mut table, T::LITERAL_KEYS)?;
            let config = T::deserialize(table.clone().into_deserializer())?;
            let files = config.files().into_iter();
            let files = files.filter_map(|path| context.resolve_unless_empty(path));
            let texts: Vec<_> = files.map(|path| context.files.read(&path)).collect();
            let hash = signature::of(&table, (texts, &context.shard.key));
            Ok((config.build(context).map_err(|error| place(error, &table))?, hash))
        },
    }
}

/// Points an error into the table that it is about.
pub(super) fn place(
    ConfigError { path, cause, fix }: ConfigError,
    table: &Value<'_>,
) -> Diagnostic {
    Diagnostic::new(locate(table, &path), cause, fix)
}

/// The place of the last value on `path` that exists.
fn locate(mut value: &Value<'_>, path: &[Step]) -> Range<usize> {
    for step in path {
        let inner = match *step {
            Step::Key(key) => value.get_ref().get(key),
            Step::Index(index) => value.get_ref().get(index),
        };
        let Some(inner) = inner else { break };
        value = inner;
    }
    value.span()
}

struct Entry<'a, C: ?Sized + 'static> {
    name: String,
    kind: &'static Type<C>,
    /// Without its `type`.
    table: Value<'a>,
    used: bool,
}

/// The components of one role that a file defines.
pub(super) struct Section<'a, C: ?Sized + 'static> {
    role: Role,
    entries: Vec<Entry<'a, C>>,
    source: &'a Source,
    /// Of those that have been built.
    pub signatures: Vec<((Role, String), Signature)>,
}

fn into_table<'a>(value: Value<'a>, example: &str) -> Result<DeTable<'a>, Diagnostic> {
    let span = value.span();
    match value.into_inner() {
        DeValue::Table(table) => Ok(table),
        other => {
            let cause = format!("expected a table, found {}", other.type_str());
            Err(Diagnostic::new(span, cause, format!("write it as {example}")))
        }
    }
}

impl<'a, C: ?Sized> Section<'a, C> {
    /// Takes the role's table out of the file, and finds each entry's type.
    pub(super) fn take(
        root: &mut DeTable<'a>,
        role: Role,
        types: &'static [Type<C>],
        source: &'a Source,
    ) -> Result<Self, Diagnostic> {
        let word = role.word();
        let section = root.remove(format!("{word}s").as_str());
        let section = section.map(|value| into_table(value, &format!("[{word}s.NAME]")));
        let mut entries = Vec::new();
        for (key, value) in section.transpose()?.unwrap_or_default() {
            let name = Spanned::new(key.span(), key.get_ref().to_string());
            let mut table = into_table(value, &format!("[{word}s.{}]", name.get_ref()))?;
            let given = table.remove("type").map(|mut value| {
                variables::expand(&mut value, &[])?;
                Ok::<_, Diagnostic>(Spanned::<String>::deserialize(value.into_deserializer())?)
            });
            let given = given.transpose()?;
            let wanted = given.as_ref().unwrap_or(&name);
            let kind =
                types.iter().find(|kind| kind.name == wanted.get_ref()).ok_or_else(|| {
                    let mut fix = suggest(wanted.get_ref(), types.iter().map(|kind| kind.name));
                    if given.is_none() {
                        fix.push_str("\na table's name is its type, unless it has type = \"…\"");
                    }
                    Diagnostic::new(
                        wanted.span(),
                        format!("unknown {word} type `{}`", wanted.get_ref()),
                        fix,
                    )
                })?;
            let table = Spanned::new(name.span(), DeValue::Table(table));
            entries.push(Entry { name: name.into_inner(), kind, table, used: false });
        }
        Ok(Self { role, entries, source, signatures: Vec::new() })
    }

    fn build_entry(
        &self,
        entry: &Entry<'_, C>,
        meter: Meter,
        shard: Shard,
    ) -> Result<Built<C>, Diagnostic> {
        let (directory, texts) = (self.source.directory(), self.source.named.clone());
        (entry.kind.build)(entry.table.clone(), &Context { meter, directory, files: texts, shard })
    }

    /// A new instance of the component that a pipeline names.
    pub(super) fn build(
        &mut self,
        name: &Spanned<String>,
        meter: Meter,
        shard: &Shard,
    ) -> Result<Box<C>, Diagnostic> {
        let (word, wanted) = (self.role.word(), name.get_ref());
        let index =
            self.entries.iter().position(|entry| entry.name == *wanted).ok_or_else(|| {
                let defined = suggest(wanted, self.entries.iter().map(|entry| entry.name.as_str()));
                let fix = format!("{defined}\nto define it, add a table [{word}s.{wanted}]");
                Diagnostic::new(
                    name.span(),
                    format!("there is no {word} named `{wanted}`"),
                    fix.trim(),
                )
            })?;
        self.entries[index].used = true;
        let (component, keys) = self.build_entry(&self.entries[index], meter, shard.clone())?;
        let signature = Signature { kind: self.entries[index].kind.name, keys };
        self.signatures.push(((self.role, wanted.clone()), signature));
        Ok(component)
    }

    /// The entries' names, in the order written.
    pub(super) fn names(&self) -> Vec<Spanned<String>> {
        self.entries.iter().map(|own| Spanned::new(own.table.span(), own.name.clone())).collect()
    }

    /// An entry's type, and its table.
    pub(super) fn find(&self, name: &str) -> Option<(&'static str, &Value<'a>)> {
        self.entries.iter().find(|own| own.name == name).map(|own| (own.kind.name, &own.table))
    }

    /// The keys of an entry that reports need. Only building the entry checks them.
    pub(super) fn limits(&self, name: &str) -> Result<Limits, Diagnostic> {
        let Some(("budget" | "gpu_accounting", table)) = self.find(name) else {
            return Ok(Limits::default());
        };
        let mut table = table.clone();
        variables::expand(&mut table, &[])?;
        Ok(Limits::deserialize(table.into_deserializer())?)
    }

    /// The positions in `built` of the components that a pipeline names, building each only once.
    pub(super) fn share(
        &mut self,
        names: &Names,
        built: &mut Vec<(String, Box<C>)>,
        registry: &Registry,
    ) -> Result<Vec<usize>, Diagnostic> {
        let word = self.role.word();
        if names.get_ref().is_empty() {
            let cause = format!("the pipeline has no {word}");
            return Err(Diagnostic::new(names.span(), cause, "name at least one"));
        }
        let mut positions = Vec::new();
        for name in names.get_ref() {
            let position = built.iter().position(|(known, _)| known == name.get_ref());
            if position.is_some_and(|position| positions.contains(&position)) {
                let cause = format!("the {word} `{}` is listed twice", name.get_ref());
                return Err(Diagnostic::new(name.span(), cause, "remove the repeat"));
            }
            positions.push(position.unwrap_or(built.len()));
            if position.is_none() {
                let meter = registry.meter(self.role, name.get_ref());
                built.push((name.get_ref().clone(), self.build(name, meter, &Shard::default())?));
            }
        }
        Ok(positions)
    }

    /// Validates the components that no pipeline names, and lists them.
    pub(super) fn check_unused(&self) -> Result<Vec<String>, Diagnostic> {
        let check = |entry: &Entry<'_, C>| {
            self.build_entry(
                entry,
                Registry::default().meter(self.role, &entry.name),
                Shard::default(),
            )?;
            Ok(format!("{} `{}`", self.role.word(), entry.name))
        };
        self.entries.iter().filter(|entry| !entry.used).map(check).collect()
    }
}
