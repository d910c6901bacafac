//! The JSON log: one flat object on each line.
//!
//! `tracing`'s own JSON format cannot give the keys that docs/operations.md promises: it names the
//! time `timestamp`, writes the level in capitals, and nests a span's fields.

use std::fmt;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::{Map, Value};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::{JsonFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::component::Component;
use super::flood;

/// The keys that the log itself writes. An event's field with such a name gets the prefix `field_`.
const RESERVED_KEYS: [&str; 5] = ["time", "level", "kind", "component", "left_out"];

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    level: String,
    /// The component's role: `receiver`, `processor` or `exporter`.
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    component: Option<&'a str>,
    message: Value,
    /// How many similar lines the flood filter has left out since the last one that was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    left_out: Option<u64>,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

/// Writes an event as a JSON object, with the event's component and fields at the top level.
pub(super) struct JsonFormat;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for JsonFormat {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let left_out = flood::take_left_out();
        let mut json = String::new();
        context.format_fields(Writer::new(&mut json), event)?;
        let mut fields: Map<String, Value> = serde_json::from_str(&json).map_err(|_| fmt::Error)?;
        for key in RESERVED_KEYS {
            if let Some(value) = fields.remove(key) {
                fields.insert(format!("field_{key}"), value);
            }
        }
        let component = Component::of(context.event_scope());
        let line = Line {
            time: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            level: event.metadata().level().as_str().to_lowercase(),
            kind: component.as_ref().map(|component| component.role.word()),
            component: component.as_ref().map(|component| component.name.as_str()),
            message: fields.remove("message").unwrap_or_else(|| "".into()),
            left_out,
            fields,
        };
        writeln!(writer, "{}", serde_json::to_string(&line).map_err(|_| fmt::Error)?)
    }
}
