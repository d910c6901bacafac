//! `/api/v1/pipeline`: the pipelines, with each component's counters. A client works out rates from
//! two responses.

use gpupipe_model::Timestamp;
use gpupipe_pipeline::metrics::{Reading, Registry, Role};
use serde_json::{Value, json};

use super::values::{readings_of, value_of};
use crate::last_errors::last_error;
use crate::outline::{ComponentOutline, ConfigOutline, PipelineOutline};

/// The drop reasons that are no loss: the config asks for the drop, or the data goes on in another
/// form. The alert `GpupipeLosingPoints` has the same list.
const INTENDED: [&str; 13] = [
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
    "replica",
    "deferred",
];

/// Describes the process and every pipeline of the running config.
pub(crate) fn of(config_outline: &ConfigOutline, registry: &Registry) -> Value {
    let readings = registry.read();
    let value = |name| value_of(&readings, name);
    let parts = |role, parts: &[ComponentOutline]| -> Vec<_> {
        parts.iter().map(|part| component(role, part, &readings)).collect()
    };
    let pipeline = |outline: &PipelineOutline| {
        json!({
            "name": outline.name,
            "receivers": parts(Role::Receiver, &outline.receivers),
            "processors": parts(Role::Processor, &outline.processors),
            "exporters": parts(Role::Exporter, &outline.exporters),
        })
    };
    json!({
        "time": Timestamp::now().millis(),
        "version": env!("CARGO_PKG_VERSION"),
        "simulated": config_outline.is_simulated(),
        "config_current": value("gpupipe_config_current") != Some(0.0),
        "memory_used_bytes": value("gpupipe_memory_used_bytes"),
        "memory_limit_bytes": value("gpupipe_memory_limit_bytes"),
        "active_series": value("gpupipe_active_series"),
        "pipelines": config_outline.pipelines.iter().map(pipeline).collect::<Vec<_>>(),
    })
}

/// Describes one component: its points, drops, queue and last error.
fn component(role: Role, part: &ComponentOutline, readings: &[Reading]) -> Value {
    // A metric can have several series for one component: a sharded exporter has a queue per replica.
    let values = |name| {
        let all = readings_of(readings, name).iter();
        all.filter(|reading| reading.label(role.word()) == part.name).map(|reading| reading.value)
    };
    let sum = |name| values(name).reduce(|a, b| a + b);
    let dropped = readings_of(readings, "gpupipe_points_dropped_total").iter().filter(|reading| {
        reading.value > 0.0
            && reading.label("component") == part.name
            && reading.label("kind") == role.word()
    });
    let describe_drop = |reading: &Reading| {
        let reason = reading.label("reason");
        json!({ "reason": reason, "points": reading.value, "intended": INTENDED.contains(&reason) })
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
        "dropped": dropped.map(describe_drop).collect::<Vec<_>>(),
        "queue": sum("gpupipe_queue_points").map(queue),
        "last_error": last_error(role, &part.name),
    })
}
