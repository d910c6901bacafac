//! All that is known of one GPU.

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::xid;
use serde_json::{Map, Value, json};

use super::fleet::chief_state;
use super::short;
use crate::Board;
use crate::board::{self, Seconds};
use crate::card::{Fact, Slice};

pub(crate) fn of(board: &Board, uuid: &str) -> Option<Value> {
    let (layout, now) = (board.layout(), board::now());
    let contents = board.contents(now);
    let card = &contents.cards[*contents.by_uuid.get(uuid)?];
    let (whole, slices) = (&card.devices[0], card.slices(now));
    let health = card.faults(Field::Verdict, now).map(labels);
    Some(json!({
        "uuid": *card.uuid,
        "node": *card.node,
        "index": *card.index,
        "model": *card.model,
        "simulated": card.is_simulated,
        "state": chief_state(&slices),
        "seconds_since_reading": now.saturating_sub(card.seen),
        "watts": whole.reading(Field::Power, now).map(short),
        "celsius": whole.reading(Field::Temperature, now).map(short),
        "diagnosed": layout.has("gpu_diagnose"),
        "health": health.collect::<Vec<_>>(),
        "xids": card.faults(Field::XidErrors, now).map(xid).collect::<Vec<_>>(),
        "devices": slices.iter().map(|slice| device(slice, now)).collect::<Vec<_>>(),
    }))
}

fn device(&Slice { device, share, state }: &Slice<'_>, now: Seconds) -> Value {
    let reading = |field| device.reading(field, now).map(short);
    let holder = |fact: &Fact| {
        let mut own = labels(fact);
        own.insert("share".into(), short(fact.value).into());
        own
    };
    json!({
        "instance": device.instance,
        "profile": device.profile,
        "share": short(share),
        "state": state,
        "signal": device.activity(now).map(|(_, signal)| signal),
        "kernel": device.kernel(now).map(short),
        "sm": reading(Field::SmActive),
        "occupancy": reading(Field::SmOccupancy),
        "tensor": reading(Field::TensorActive),
        "dram": reading(Field::DramActive),
        "memory_used_bytes": reading(Field::MemoryUsed),
        "memory_free_bytes": reading(Field::MemoryFree),
        "holders": device.facts(Field::Allocation, now).map(holder).collect::<Vec<_>>(),
        "verdict": device.facts(Field::Verdict, now).find(|own| !own.is_fault()).map(labels),
    })
}

fn labels(fact: &Fact) -> Map<String, Value> {
    fact.labels.pairs().map(|(key, value)| (key.into(), value.into())).collect()
}

fn xid(fact: &Fact) -> Value {
    let known = xid::describe(fact.label("xid").parse().unwrap_or_default());
    json!({
        "xid": fact.label("xid"),
        "severity": fact.label("severity"),
        "count": fact.value,
        "meaning": known.meaning,
        "action": known.action,
    })
}
