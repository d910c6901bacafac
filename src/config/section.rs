//! The `[receivers]`, `[processors]` and `[exporters]` tables, and the building of their entries.

use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::engine::{Recipe, Signature};
use gpupipe_pipeline::metrics::{Meter, Registry, Role};
use gpupipe_pipeline::shard::Shard;
use gpupipe_processors::limits::Limits;
use gpupipe_status::ComponentOutline;
use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::component_type::{Built, ComponentType};
use super::diagnostic::{Diagnostic, suggest};
use super::source::Source;
use super::thresholds::{self, ProcessorTable};
use super::value::{Names, Value};
use super::{recipe, variables};

/// One component's table in the config, such as `[receivers.scrape]`.
struct Entry<'a, C: ?Sized + 'static> {
    name: String,
    kind: &'static ComponentType<C>,
    /// The component's keys, other than `type`.
    table: Value<'a>,
    used: bool,
}

impl<'a, C: ?Sized> Entry<'a, C> {
    fn expanded_table(&self) -> Result<Value<'a>, Diagnostic> {
        let mut table = self.table.clone();
        variables::expand(&mut table, self.kind.literal_keys)?;
        Ok(table)
    }
}

/// The components of one role that a file defines.
pub(super) struct Section<'a, C: ?Sized + 'static> {
    role: Role,
    entries: Vec<Entry<'a, C>>,
    source: &'a Source,
    /// A hash of the config of each component built from this section, by which a reload tells
    /// whether the component has changed.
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
        types: &'static [ComponentType<C>],
        source: &'a Source,
    ) -> Result<Self, Diagnostic> {
        let word = role.word();
        let section = match root.remove(format!("{word}s").as_str()) {
            Some(value) => into_table(value, &format!("[{word}s.NAME]"))?,
            None => DeTable::default(),
        };
        let mut entries = Vec::new();
        for (key, value) in section {
            let name = Spanned::new(key.span(), key.get_ref().to_string());
            let mut table = into_table(value, &format!("[{word}s.{}]", name.get_ref()))?;
            let mut type_key = None;
            if let Some(mut value) = table.remove("type") {
                variables::expand(&mut value, &[])?;
                type_key = Some(Spanned::<String>::deserialize(value.into_deserializer())?);
            }
            let wanted = type_key.as_ref().unwrap_or(&name);
            let Some(kind) = types.iter().find(|kind| kind.name == wanted.get_ref()) else {
                let cause = format!("unknown {word} type `{}`", wanted.get_ref());
                let mut fix = suggest(wanted.get_ref(), types.iter().map(|kind| kind.name));
                if type_key.is_none() {
                    fix.push_str("\na table's name is its type, unless it has type = \"…\"");
                }
                return Err(Diagnostic::new(wanted.span(), cause, fix));
            };
            let table = Spanned::new(name.span(), DeValue::Table(table));
            entries.push(Entry { name: name.into_inner(), kind, table, used: false });
        }
        if role == Role::Processor {
            let tables = entries.iter_mut().map(|entry| ProcessorTable {
                name: &entry.name,
                kind: entry.kind.name,
                table: &mut entry.table,
            });
            thresholds::share(&mut tables.collect::<Vec<_>>(), root);
        }
        Ok(Self { role, entries, source, signatures: Vec::new() })
    }

    fn build_entry(
        &self,
        entry: &Entry<'_, C>,
        meter: Meter,
        shard: Shard,
    ) -> Result<Built<C>, Diagnostic> {
        let directory = self.source.directory();
        let files = self.source.files.clone();
        (entry.kind.build)(entry.expanded_table()?, &Context { meter, directory, files, shard })
    }

    /// Builds a new instance of the component that a pipeline names.
    pub(super) fn build(
        &mut self,
        name: &Spanned<String>,
        meter: Meter,
        shard: &Shard,
    ) -> Result<Box<C>, Diagnostic> {
        let index = self.position(name)?;
        Ok(self.build_at(index, meter, shard)?.component)
    }

    /// Like [`build`](Self::build), and also returns the recipe by which to build the same again.
    pub(super) fn build_with_recipe(
        &mut self,
        name: &Spanned<String>,
        meter: Meter,
        shard: &Shard,
    ) -> Result<(Box<C>, Recipe), Diagnostic> {
        let index = self.position(name)?;
        let Built { component, files, .. } = self.build_at(index, meter, shard)?;
        let entry = &self.entries[index];
        let keys = recipe::keys_text(entry.expanded_table()?)?;
        let shard = Shard { name: Some(shard.replica()), ..shard.clone() };
        Ok((component, Recipe { kind: entry.kind.name.into(), keys, files, shard }))
    }

    /// The position in `entries` of the component that a pipeline names.
    fn position(&self, name: &Spanned<String>) -> Result<usize, Diagnostic> {
        let word = self.role.word();
        let wanted = name.get_ref();
        let Some(index) = self.entries.iter().position(|entry| entry.name == *wanted) else {
            let cause = format!("there is no {word} named `{wanted}`");
            let defined = suggest(wanted, self.entries.iter().map(|entry| entry.name.as_str()));
            let fix = format!("{defined}\nto define it, add a table [{word}s.{wanted}]");
            return Err(Diagnostic::new(name.span(), cause, fix.trim()));
        };
        Ok(index)
    }

    fn build_at(
        &mut self,
        index: usize,
        meter: Meter,
        shard: &Shard,
    ) -> Result<Built<C>, Diagnostic> {
        self.entries[index].used = true;
        let entry = &self.entries[index];
        let built = self.build_entry(entry, meter, shard.clone())?;
        let signature = Signature { kind: entry.kind.name, keys: built.config_hash };
        self.signatures.push(((self.role, entry.name.clone()), signature));
        Ok(built)
    }

    /// Lists the components' names, in the order written.
    pub(super) fn names(&self) -> Vec<Spanned<String>> {
        self.entries
            .iter()
            .map(|entry| Spanned::new(entry.table.span(), entry.name.clone()))
            .collect()
    }

    /// Returns the type and the table of the component `name`.
    pub(super) fn find(&self, name: &str) -> Option<(&'static str, &Value<'a>)> {
        self.entries
            .iter()
            .find(|entry| entry.name == name)
            .map(|entry| (entry.kind.name, &entry.table))
    }

    /// Reads the limits of the processor `name`, for the status page and `preview`. The values are
    /// validated only when the processor is built.
    pub(super) fn limits(&self, name: &str) -> Result<Limits, Diagnostic> {
        let Some(("budget" | "gpu_accounting" | "gpu_diagnose", table)) = self.find(name) else {
            return Ok(Limits::default());
        };
        let mut table = table.clone();
        variables::expand(&mut table, &[])?;
        Ok(Limits::deserialize(table.into_deserializer())?)
    }

    /// Describes the named components for the status page. A missing or invalid component is skipped
    /// here, since building the pipeline refuses that component with a better message.
    pub(super) fn outline(&self, names: &[Spanned<String>]) -> Vec<ComponentOutline> {
        let mut parts = Vec::new();
        for name in names.iter().map(Spanned::get_ref) {
            if let Some((kind, _)) = self.find(name) {
                let limits = self.limits(name).unwrap_or_default();
                parts.push(ComponentOutline { name: name.clone(), kind, limits });
            }
        }
        parts
    }

    /// Returns the positions in `built` of the receivers or exporters that a pipeline names. Pipelines
    /// share these components, so each is built and added to `built` only the first time.
    pub(super) fn build_shared(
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
        let mut unused = Vec::new();
        for entry in self.entries.iter().filter(|entry| !entry.used) {
            let meter = Registry::default().meter(self.role, &entry.name);
            self.build_entry(entry, meter, Shard::default())?;
            unused.push(format!("{} `{}`", self.role.word(), entry.name));
        }
        Ok(unused)
    }
}
