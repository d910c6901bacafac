//! The file's JSON Schema, from the types that read it.

use gpupipe_pipeline::metrics::Role;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::{PipelineTable, Type, service};
use crate::components::Table;

/// Draft 7, which TOML's editors read.
pub(crate) fn schema() -> Value {
    let (mut generator, types) = (SchemaSettings::draft07().into_generator(), Table::get());
    let mut schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "gpupipe's config",
        "type": "object",
        "additionalProperties": false,
        "properties": {
            "service": generator.subschema_for::<service::Table>(),
            "status": generator.subschema_for::<gpupipe_status::Settings>(),
            "receivers": section(Role::Receiver, &types.receivers, &mut generator),
            "processors": section(Role::Processor, &types.processors, &mut generator),
            "exporters": section(Role::Exporter, &types.exporters, &mut generator),
            "pipelines": {
                "type": "object",
                "additionalProperties": generator.subschema_for::<PipelineTable>(),
            },
        },
    });
    schema["definitions"] = generator.take_definitions(true).into();
    fit_to_toml(&mut schema);
    schema
}

/// A table's name is its type, unless it has a `type`.
fn section<C: ?Sized>(role: Role, types: &[Type<C>], generator: &mut SchemaGenerator) -> Value {
    let (word, mut by_name, mut all) = (role.word(), Map::new(), Vec::new());
    let link = |name: &str| json!({ "$ref": format!("#/definitions/{name}") });
    for kind in types {
        if by_name.contains_key(kind.name) {
            continue;
        }
        let (name, mut own) =
            (format!("{word}.{}", kind.name), (kind.schema)(generator).to_value());
        own["properties"]["type"] = json!({ "const": kind.name });
        by_name.insert(kind.name.into(), json!({ "anyOf": [link(&name), link(word)] }));
        all.push(link(&name));
        generator.definitions_mut().insert(name, own);
    }
    generator.definitions_mut().insert(word.into(), json!({ "required": ["type"], "anyOf": all }));
    json!({ "type": "object", "properties": by_name, "additionalProperties": link(word) })
}

/// TOML has no null, and any text may be a variable.
fn fit_to_toml(value: &mut Value) {
    let schema = match value {
        Value::Array(items) => return items.iter_mut().for_each(fit_to_toml),
        Value::Object(schema) => schema,
        _ => return,
    };
    schema.retain(|_, own| !own.is_null());
    for (key, own) in schema.iter_mut() {
        match (key.as_str(), own) {
            ("type" | "enum" | "anyOf", Value::Array(choices)) => {
                choices.retain(|own| !own.is_null() && own != "null" && own["type"] != "null");
                choices.iter_mut().for_each(fit_to_toml);
            }
            ("description", Value::String(text)) => *text = text.replace('\n', " "),
            (_, own) => fit_to_toml(own),
        }
    }
    if let Some(words) = schema
        .remove("enum")
        .map(|words| json!({ "enum": words }))
        .or_else(|| schema.remove("oneOf").map(|words| json!({ "anyOf": words })))
    {
        schema.insert("anyOf".into(), json!([words, { "type": "string", "pattern": "\\$\\{" }]));
    }
}
