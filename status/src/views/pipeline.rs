//! The graph, with each component's counts. Rates are for the reader to work out from two answers.

use gpupipe_model::Timestamp;
use gpupipe_pipeline::metrics::{Reading, Registry, Role};
use serde_json::{Value, json};

use super::named;
use crate::last_errors::last_error;
use crate::{Layout, Outline, Part};

/// The reasons for a drop that the config asks for, or whose data goes on in another form. The alert
/// `GpupipeLosingPoints` has the same list.
const INTENDED: [&str; 11] = [
    "relabel",
    "merged",
    "aggregated",
    "folded",
    "dialect",
    "normalized",
    "repeated",
    "blank",
    "rerouted",
    "replayed",
    "filtered",
];

pub(crate) fn of(layout: &Layout, registry: &Registry) -> Value {
    let readings = registry.read();
    let value = |name| named(&readings, name).first().map(|own| own.value);
    let parts = |role, parts: &[Part]| -> Vec<_> {
        parts.iter().map(|part| component(role, part, &readings)).collect()
    };
    let pipeline = |own: &Outline| {
        json!({
            "name": own.name,
            "receivers": parts(Role::Receiver, &own.receivers),
            "processors": parts(Role::Processor, &own.processors),
            "exporters": parts(Role::Exporter, &own.exporters),
        })
    };
    json!({
        "time": Timestamp::now().millis(),
        "version": env!("CARGO_PKG_VERSION"),
        "simulated": layout.is_simulated(),
        "config_current": value("gpupipe_config_current") != Some(0.0),
        "memory_used_bytes": value("gpupipe_memory_used_bytes"),
        "memory_limit_bytes": value("gpupipe_memory_limit_bytes"),
        "active_series": value("gpupipe_active_series"),
        "pipelines": layout.pipelines.iter().map(pipeline).collect::<Vec<_>>(),
    })
}

fn component(role: Role, part: &Part, readings: &[Reading]) -> Value {
    // A sharded exporter has a queue for each replica.
    let values = |name| {
        let own = named(readings, name).iter().filter(|own| own.label(role.word()) == part.name);
        own.map(|own| own.value)
    };
    let sum = |name| values(name).reduce(|a, b| a + b);
    let dropped = named(readings, "gpupipe_points_dropped_total").iter().filter(|own| {
        own.value > 0.0 && own.label("component") == part.name && own.label("kind") == role.word()
    });
    let drop = |own: &Reading| {
        let reason = own.label("reason");
        json!({ "reason": reason, "points": own.value, "intended": INTENDED.contains(&reason) })
    };
    let queue = |points| {
        json!({
            "points": points,
            "bytes": sum("gpupipe_queue_bytes"),
            "max_bytes": sum("gpupipe_queue_max_bytes"),
            "age_seconds": values("gpupipe_queue_age_seconds").reduce(f64::max),
        })
    };
    let points = sum(match role {
        Role::Receiver => "gpupipe_points_received_total",
        Role::Processor => "gpupipe_points_produced_total",
        Role::Exporter => "gpupipe_points_sent_total",
    });
    json!({
        "name": part.name,
        "type": part.kind,
        "points": points.unwrap_or_default(),
        "dropped": dropped.map(drop).collect::<Vec<_>>(),
        "queue": sum("gpupipe_queue_points").map(queue),
        "last_error": last_error(role, &part.name),
    })
}
