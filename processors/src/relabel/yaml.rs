//! Rules from a YAML file, as vmagent takes them or as cut from a Prometheus config.

use std::fmt;
use std::path::Path;

use gpupipe_pipeline::config::{ConfigError, FileCache};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, Deserialize, Deserializer};

use super::rule::Rule;

/// The keys under which Prometheus keeps rules, in the order in which it applies them.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Sections {
    relabel_configs: Option<Vec<Rule>>,
    metric_relabel_configs: Option<Vec<Rule>>,
    write_relabel_configs: Option<Vec<Rule>>,
}

/// Reads a rules file, which is either a list of rules or a map of [`Sections`].
struct Document;

impl<'de> de::Visitor<'de> for Document {
    type Value = Vec<Rule>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of relabel rules")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, rules: A) -> Result<Vec<Rule>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(rules))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Vec<Rule>, A::Error> {
        let Sections { relabel_configs, metric_relabel_configs, write_relabel_configs } =
            Sections::deserialize(MapAccessDeserializer::new(map))?;
        let sections = [relabel_configs, metric_relabel_configs, write_relabel_configs];
        Ok(sections.into_iter().flatten().flatten().collect())
    }

    /// Accepts an empty file, such as one with every rule commented out.
    fn visit_none<E>(self) -> Result<Vec<Rule>, E> {
        Ok(Vec::new())
    }

    fn visit_unit<E>(self) -> Result<Vec<Rule>, E> {
        Ok(Vec::new())
    }
}

/// Reads the rules in a YAML file. An error gives the file, line and column.
pub(super) fn load(path: &Path, files: &FileCache) -> Result<Vec<Rule>, ConfigError> {
    let file = path.display();
    let text = files.read(path).map_err(|error| {
        let fix = "check the path; a relative one starts at this config's folder";
        ConfigError::new("file", format!("cannot read {file}: {error}"), fix)
    })?;
    serde_norway::Deserializer::from_str(&text).deserialize_any(Document).map_err(|error| {
        let (line, column) = error.location().map_or((1, 1), |at| (at.line(), at.column()));
        let message =
            error.to_string().replacen(&format!(" at line {line} column {column}"), "", 1);
        // Drop the message's leading path, such as `.[2].regex: `. The line number says as much.
        let is_path = |path: &str| !path.contains(' ');
        let message =
            message.split_once(": ").filter(|(path, _)| is_path(path)).map_or(&*message, |m| m.1);
        let fix = "the file must hold a list of rules, alone or under `metric_relabel_configs:`";
        ConfigError::new("file", format!("{file}:{line}:{column}: {message}"), fix)
    })
}
