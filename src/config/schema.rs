//! Generates the config file's JSON Schema from the types that deserialize the file.

use gpupipe_pipeline::metrics::Role;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::component_type::ComponentType;
use super::pipeline::PipelineTable;
use super::service::ServiceTable;
use crate::components::ComponentTypes;

/// Returns the config's JSON Schema in draft 7, which is the draft that TOML editors read.
pub(crate) fn schema() -> Value {
    let mut generator = SchemaSettings::draft07().into_generator();
    let types = ComponentTypes::get();
    let mut schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "gpupipe's config",
        "type": "object",
        "additionalProperties": false,
        "properties": {
            "service": generator.subschema_for::<ServiceTable>(),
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

/// Returns the schema of the `[receivers]`, `[processors]` or `[exporters]` table. A component's
/// name is its type, unless the component has a `type` key.
fn section<C: ?Sized>(
    role: Role,
    types: &[ComponentType<C>],
    generator: &mut SchemaGenerator,
) -> Value {
    let word = role.word();
    let mut by_name = Map::new();
    let mut all = Vec::new();
    let link = |name: &str| json!({ "$ref": format!("#/definitions/{name}") });
    for kind in types {
        if by_name.contains_key(kind.name) {
            continue;
        }
        let name = format!("{word}.{}", kind.name);
        let mut schema = (kind.schema)(generator).to_value();
        schema["properties"]["type"] = json!({ "const": kind.name });
        by_name.insert(kind.name.into(), json!({ "anyOf": [link(&name), link(word)] }));
        all.push(link(&name));
        generator.definitions_mut().insert(name, schema);
    }
    generator.definitions_mut().insert(word.into(), json!({ "required": ["type"], "anyOf": all }));
    json!({ "type": "object", "properties": by_name, "additionalProperties": link(word) })
}

/// Adapts a schema to a TOML config: removes null, which TOML lacks, and lets a `${VAR}` reference
/// stand in for any value of an enum.
fn fit_to_toml(value: &mut Value) {
    let schema = match value {
        Value::Array(items) => return items.iter_mut().for_each(fit_to_toml),
        Value::Object(schema) => schema,
        _ => return,
    };
    schema.retain(|_, child| !child.is_null());
    for (key, child) in schema.iter_mut() {
        match (key.as_str(), child) {
            ("type" | "enum" | "anyOf", Value::Array(choices)) => {
                choices.retain(|choice| {
                    !choice.is_null() && choice != "null" && choice["type"] != "null"
                });
                choices.iter_mut().for_each(fit_to_toml);
            }
            ("description", Value::String(text)) => *text = text.replace('\n', " "),
            (_, child) => fit_to_toml(child),
        }
    }
    let choices = if let Some(words) = schema.remove("enum") {
        json!({ "enum": words })
    } else if let Some(variants) = schema.remove("oneOf") {
        json!({ "anyOf": variants })
    } else {
        return;
    };
    schema.insert("anyOf".into(), json!([choices, { "type": "string", "pattern": "\\$\\{" }]));
}
