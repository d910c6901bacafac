//! Generates `docs/config-reference.md` from `gpupipe schema`, and checks that the page is current.

use serde_json::Value;

use super::{assert_is_current, head, row, schema};

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Describes in words the values that a JSON schema allows, such as "list of text".
fn kind(schema: &Value) -> String {
    let either = |choices: Vec<String>| choices.join(if choices.len() > 2 { ", " } else { " or " });
    if let Some(title) = schema["title"].as_str() {
        title.into()
    } else if let Some(name) = schema["$ref"].as_str().and_then(|target| target.rsplit('/').next())
    {
        format!("[{name}](#{})", name.replace('.', ""))
    } else if let Some(word) = schema["const"].as_str() {
        format!("`{word}`")
    } else if schema["enum"].is_array() {
        either(items(&schema["enum"]).map(|word| format!("`{}`", word.as_str().unwrap())).collect())
    } else if schema["anyOf"].is_array() || schema["allOf"].is_array() {
        let choices = items(&schema["anyOf"]).chain(items(&schema["allOf"]));
        either(choices.filter(|choice| choice["pattern"].is_null()).map(kind).collect())
    } else {
        let word = |name: &Value| match name.as_str().unwrap() {
            "array" => format!("list of {}", kind(&schema["items"])),
            "object" => format!("table of {}", kind(&schema["additionalProperties"])),
            "string" => "text".into(),
            other => other.into(),
        };
        let single = Some(&schema["type"]).filter(|name| name.is_string());
        either(items(&schema["type"]).chain(single).map(word).collect())
    }
}

/// A Markdown table of one config section's keys, with the required keys first.
fn table(heading: &str, schema: &Value) -> String {
    let mut keys: Vec<_> = schema["properties"].as_object().unwrap().iter().collect();
    let is_required = |key: &str| items(&schema["required"]).any(|required| required == key);
    keys.retain(|(key, property)| *key != "type" || property["const"].is_null());
    keys.sort_by_key(|(key, _)| !is_required(key));
    let mut text =
        format!("\n### `{heading}`\n\n") + &head(&["Key", "Value", "Default", "Meaning"]);
    for (key, property) in keys {
        let default = match property["default"].to_string().as_str() {
            _ if is_required(key) => "required".into(),
            "null" | "\"\"" | "[]" | "{}" => String::new(),
            default => format!("`{}`", default.replace("\",\"", "\", \"")),
        };
        let meaning = property["description"].as_str();
        let meaning = meaning.unwrap_or_else(|| panic!("{heading}.{key} has no doc comment"));
        text += &row(&[&format!("`{key}`"), &kind(property), &default, meaning]);
    }
    text
}

#[test]
fn the_reference_of_keys_is_current() {
    let mut rest = schema()["definitions"].as_object().unwrap().clone();
    let mut body = "[Configuration](configuration.md) has the form of the file and of its values.\n\n## The process\n".to_owned();
    for (name, heading) in [
        ("service", "service"),
        ("service.telemetry", "service.telemetry"),
        ("status", "status"),
        ("pipeline", "pipelines.NAME"),
    ] {
        body += &table(heading, &rest.remove(name).unwrap());
    }
    for (role, title) in
        [("receiver", "Receivers"), ("processor", "Processors"), ("exporter", "Exporters")]
    {
        body += &format!("\n## {title}\n");
        rest.retain(|name, definition| {
            if let Some(kind) = name.strip_prefix(&format!("{role}.")) {
                body += &table(&format!("{role}s.{kind}"), definition);
            }
            !name.starts_with(role)
        });
    }
    body += "\n## Tables within those\n";
    body.extend(rest.iter().map(|(name, definition)| table(name, definition)));
    assert_is_current("config-reference.md", "Config reference", &body);
}
