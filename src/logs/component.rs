//! Finds the component that a log event belongs to, and gives the status page each component's last
//! warning or error.

use std::fmt::{self, Write};

use gpupipe_pipeline::metrics::Role;
use gpupipe_status::last_errors;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::{LookupSpan, Scope};

/// The component that a span stands for. The span's name is the component's role, and the span's
/// field `component` is the component's name.
#[derive(Clone, Hash)]
pub(super) struct Component {
    pub role: Role,
    pub name: String,
}

impl Component {
    /// Returns the innermost component among the spans around an event.
    pub(super) fn of<S: for<'a> LookupSpan<'a>>(scope: Option<Scope<'_, S>>) -> Option<Self> {
        scope?.find_map(|span| span.extensions().get::<Self>().cloned())
    }
}

impl Visit for Component {
    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "component" {
            self.name = value.into();
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

/// Returns an event's message, followed by its other fields as `key=value`.
pub(super) fn message_and_fields(event: &Event<'_>) -> String {
    let mut text = String::new();
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
        "message" => text.insert_str(0, &format!("{value:?}")),
        name => _ = write!(text, " {name}={value:?}"),
    });
    text
}

/// Attaches a [`Component`] to each component's span, and records the warnings and errors inside
/// such a span for the status page.
pub(super) struct ComponentLayer;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for ComponentLayer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let roles = [Role::Receiver, Role::Processor, Role::Exporter];
        if let Some(role) =
            roles.into_iter().find(|role| role.word() == attributes.metadata().name())
            && attributes.fields().field("component").is_some()
            && let Some(span) = context.span(id)
        {
            let mut component = Component { role, name: String::new() };
            attributes.record(&mut component);
            span.extensions_mut().insert(component);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        if *event.metadata().level() <= Level::WARN
            && let Some(component) = Component::of(context.event_scope(event))
        {
            last_errors::record(Some(component.role), &component.name, &message_and_fields(event));
        }
    }
}
