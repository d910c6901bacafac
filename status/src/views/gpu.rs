//! `/api/v1/gpu`: one GPU's readings, holders, verdicts and XIDs.

use gpupipe_gpu::activity::Signal;
use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::xid;
use serde_json::{Map, Value, json};

use super::values::rounded;
use crate::card::{Slice, dominant_state};
use crate::clock::{self, Seconds};
use crate::device::InfoSeries;
use crate::fleet_state::FleetState;

/// Describes the card that has this `id` in the table of cards. `None` if there is no such card.
pub(crate) fn of(fleet_state: &FleetState, id: &str) -> Option<Value> {
    let config_outline = fleet_state.config_outline();
    let now = clock::now();
    let contents = fleet_state.contents(now);
    let card = contents.cards.get_by_id(id)?;
    let slices = card.slices(&config_outline.thresholds(&card.pipelines), now);
    let health = card.faults(Field::Verdict, now).map(labels);
    Some(json!({
        "uuid": id,
        "node": card.node,
        "index": card.index,
        "model": card.model,
        "simulated": card.is_simulated,
        "state": dominant_state(&slices),
        "seconds_since_reading": now.saturating_sub(card.last_seen),
        "watts": card.whole().reading(Field::Power, now).map(rounded),
        "celsius": card.whole().reading(Field::Temperature, now).map(rounded),
        "diagnosed": config_outline.has("gpu_diagnose"),
        "health": health.collect::<Vec<_>>(),
        "xids": card.faults(Field::XidErrors, now).map(xid).collect::<Vec<_>>(),
        "devices": slices.iter().map(|slice| device(slice, now)).collect::<Vec<_>>(),
    }))
}

/// Describes one partition, or a card that has no partitions.
fn device(slice: &Slice<'_>, now: Seconds) -> Value {
    let Slice { device, share, state } = *slice;
    let activity = device.activity(now);
    let reading = |field| device.reading(field, now).map(rounded);
    let holder = |allocation: &InfoSeries| {
        let mut holder = labels(allocation);
        holder.insert("share".into(), rounded(allocation.value).into());
        holder
    };
    json!({
        "instance": device.instance,
        "profile": device.profile,
        "share": rounded(share),
        "state": state,
        "signal": activity.best().map(|(_, signal)| signal_name(signal)),
        "kernel": activity.kernel().map(rounded),
        "sm": reading(Field::SmActive),
        "occupancy": reading(Field::SmOccupancy),
        "tensor": reading(Field::TensorActive),
        "dram": reading(Field::DramActive),
        "memory_used_bytes": reading(Field::MemoryUsed),
        "memory_free_bytes": reading(Field::MemoryFree),
        "holders": device.live(Field::Allocation, now).map(holder).collect::<Vec<_>>(),
        "verdict": device.live(Field::Verdict, now).find(|verdict| !verdict.is_fault()).map(labels),
    })
}

/// The name of an activity signal in the JSON.
fn signal_name(signal: Signal) -> &'static str {
    match signal {
        Signal::Sm => "sm",
        Signal::Engine => "engine",
        Signal::Kernel => "kernel",
    }
}

/// The labels that the status page stores of an allocation or a verdict, as a JSON object.
fn labels(info: &InfoSeries) -> Map<String, Value> {
    info.labels.pairs().map(|(key, value)| (key.into(), value.into())).collect()
}

/// Describes one XID: its count, its meaning, and what to do about it.
fn xid(info: &InfoSeries) -> Value {
    let known = xid::describe(info.label("xid").parse().unwrap_or_default());
    json!({
        "xid": info.label("xid"),
        "severity": info.label("severity"),
        "count": info.value,
        "meaning": known.meaning,
        "action": known.action,
    })
}
