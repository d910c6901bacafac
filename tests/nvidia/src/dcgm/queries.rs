//! The fake DCGM's functions that fill in a struct. Each field is written at its offset in DCGM's
//! real struct.

use std::ffi::c_void;

use super::{
    BAD_PARAMETER, COMPUTE_INSTANCE, Entity, GPU, GPU_INSTANCE, NO_MODULE, NOT_WATCHED, STATE,
    UNKNOWN_FIELD, check_version, connected, fields, find, is_profiling, with_connection,
};
use crate::scenario::Scenario;
use crate::{Result, lock, now_micros, write_out};

const VALUE_SIZE: usize = 4128;

type Callback = unsafe extern "C" fn(u32, u32, *const u8, i32, *mut c_void) -> i32;

unsafe fn put<T>(data: *mut u8, offset: usize, value: T) {
    // SAFETY: the caller's struct has this field.
    unsafe { data.add(offset).cast::<T>().write_unaligned(value) }
}

fn gpu_index([group, id]: Entity) -> u32 {
    if group == GPU { id } else { id / 100 }
}

/// How often the watch that covers an entity's field has been read. Fails if there is no such
/// watch.
fn reads(handle: usize, entity: Entity, field: u16) -> Result<u32> {
    with_connection(handle, |connection, _| {
        let covers = |(group, fields): &(usize, usize)| {
            connection.groups.get(group).is_some_and(|group| group.contains(&entity))
                && connection.field_groups.get(fields).is_some_and(|(_, ids)| ids.contains(&field))
        };
        connection
            .watches
            .iter()
            .find(|(key, _)| covers(key))
            .map(|(_, reads)| *reads)
            .ok_or(NOT_WATCHED)
    })
}

unsafe fn put_value(
    handle: usize,
    scenario: &Scenario,
    entity: Entity,
    field: u16,
    live: bool,
    out: *mut u8,
) -> Result<()> {
    let (gpu, device) = find(scenario, entity)?;
    let index = gpu_index(entity);
    let reads = if live { Ok(u32::MAX) } else { reads(handle, entity, field) };
    let mut state = lock(&STATE);
    let locked_out = !gpu.gpm && (state.paused || scenario.dcgm.profiler);
    let blanked = scenario.dcgm.blank
        || gpu.error.is_some()
        || is_profiling(field) && (reads == Ok(0) || locked_out);
    let micros = if scenario.dcgm.frozen || gpu.frozen {
        *state.frozen.entry(index).or_insert_with(now_micros)
    } else {
        state.frozen.remove(&index);
        Scenario::xid_times(&gpu.uuid).pop().filter(|_| field == 230).unwrap_or_else(now_micros)
    };
    let (kind, bytes) =
        fields::value(scenario, index, gpu, device, field).encode(blanked && field != 230);
    // SAFETY: `out` is a `dcgmFieldValue_v2`.
    unsafe {
        put(out, 4, entity);
        put(out, 12, [field, kind]);
        put(out, 16, reads.err().unwrap_or(0));
        put(out, 24, micros);
        out.add(32).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
    }
    Ok(())
}

export! {
    fn dcgmGetAllSupportedDevices(handle: usize, ids: *mut u32, count: *mut i32) {
        // DCGM 4 leaves out a GPU that is lost.
        let scenario = connected(handle)?;
        let listed = (0..).zip(&scenario.gpus).filter(|(_, gpu)| scenario.dcgm.old || gpu.error != Some(15));
        let listed: Vec<u32> = listed.map(|(id, _)| id).collect();
        ids.copy_from_nonoverlapping(listed.as_ptr(), listed.len());
        write_out(count, listed.len() as i32)
    }

    fn dcgmEntitiesGetLatestValues(
        handle: usize, entities: *const Entity, entity_count: u32, ids: *const u16, id_count: u32,
        flags: u32, out: *mut u8
    ) {
        let entities = std::slice::from_raw_parts(entities, entity_count as usize);
        let ids = std::slice::from_raw_parts(ids, id_count as usize);
        connected(handle)?;
        let scenario = Scenario::unless(|s| entities.iter().any(|&e| find(s, e).is_ok_and(|(gpu, _)| gpu.hang)));
        if !ids.iter().all(|&id| fields::exists(&scenario, id)) {
            return Err(UNKNOWN_FIELD);
        }
        // DCGM promises no order, so the values are returned in the reverse of the order asked for.
        let pairs = entities.iter().flat_map(|&entity| ids.iter().map(move |&id| (entity, id)));
        for (nth, (entity, id)) in pairs.rev().enumerate() {
            put_value(handle, &scenario, entity, id, flags & 1 == 1, out.add(nth * VALUE_SIZE))?;
        }
        with_connection(handle, |connection, _| {
            for ((group, fields), reads) in &mut connection.watches {
                let is_this_group = connection.groups.get(group).is_some_and(|group| group.last() == entities.last());
                let was_read = connection.field_groups.get(fields).is_some_and(|(_, f)| ids.iter().any(|id| f.contains(id)));
                *reads = reads.saturating_add((is_this_group && was_read).into());
            }
            Ok(())
        })
    }

    // Only the XID field has a history here. A MIG device's XIDs are only on its compute instance.
    fn dcgmGetValuesSince_v2(
        handle: usize, group: usize, _fields: usize, since: i64, next: *mut i64, each: Callback,
        context: *mut c_void
    ) {
        let entities = with_connection(handle, |connection, _| connection.groups.get(&group).cloned().ok_or(BAD_PARAMETER))?;
        let scenario = Scenario::now();
        for entity in entities.into_iter().filter(|[kind, _]| *kind != GPU_INSTANCE) {
            let (_, gpu) = find(&scenario, entity)?;
            for (&code, micros) in gpu.xids.iter().zip(Scenario::xid_times(&gpu.uuid)).filter(|(_, at)| *at >= since) {
                let mut value = [0u64; 515];
                let value = value.as_mut_ptr().cast();
                put(value, 4, [230, u16::from(b'i')]);
                put(value, 16, [micros, code.into()]);
                each(entity[0], entity[1], value, 1, context);
            }
        }
        write_out(next, now_micros())
    }

    fn dcgmGetGpuInstanceHierarchy(handle: usize, out: *mut u8) {
        check_version(out, 0x0201_1f08)?;
        let mut count = 0;
        for (index, gpu) in (0..).zip(&connected(handle)?.gpus) {
            for (position, mig) in (0..).zip(&gpu.instances) {
                let instance = [GPU_INSTANCE, index * 100 + position];
                let is_first = gpu.instances.iter().position(|other| other.id == mig.id) == Some(position as usize);
                let mut entries = Vec::new();
                if is_first {
                    entries.push((instance, [GPU, index]));
                }
                entries.push(([COMPUTE_INSTANCE, instance[1]], instance));
                for (entity, parent) in entries {
                    let entry = out.add(8 + 164 * count);
                    put(entry, 0, [entity, parent]);
                    let profile = mig.text("name").unwrap_or_default().bytes().map(u32::from).sum();
                    put(entry, 144, [index, mig.id, mig.compute_id, profile]);
                    count += 1;
                }
            }
        }
        put(out, 4, count as u32);
        Ok(())
    }

    fn dcgmProfGetSupportedMetricGroups(handle: usize, out: *mut u8) {
        check_version(out, 0x0300_0560)?;
        let scenario = connected(handle)?;
        let (gpu, _) = find(&scenario, [GPU, out.add(8).cast::<u32>().read()])?;
        if !gpu.gpm && !gpu.profiling {
            return Err(NO_MODULE);
        }
        put(out, 12, 2u32);
        for (nth, first) in [1001u16, 1007].into_iter().enumerate() {
            put(out, 16 + 136 * nth + 4, 6u32);
            put(out, 16 + 136 * nth + 8, std::array::from_fn::<u16, 6, _>(|at| first + at as u16));
        }
        Ok(())
    }

    fn dcgmHealthCheck(handle: usize, group: usize, out: *mut u8) {
        with_connection(handle, |connection, scenario| {
            check_version(out, if scenario.dcgm.old { 0x0401_050c } else { 0x0510_500c })?;
            let checks = connection.checks.get_mut(&group).ok_or(NOT_WATCHED)?;
            *checks += 1;
            let entity = *connection.groups.get(&group).and_then(|group| group.first()).ok_or(BAD_PARAMETER)?;
            // The first health check only sets a baseline, and reports no incidents.
            let incidents = if *checks > 1 { &find(scenario, entity)?.0.incidents[..] } else { &[] };
            put(out, 8, incidents.len() as u32);
            for (nth, &[system, result, code]) in incidents.iter().enumerate() {
                put(out, 12 + 1044 * nth, [system, result]);
                put(out, 12 + 1044 * nth + 1032, [code, entity[0], entity[1]]);
            }
            Ok(())
        })
    }

    // Two GPUs can reach each other if both have NVLinks in the scenario.
    fn dcgmGetNvLinkP2PStatus(handle: usize, out: *mut u8) {
        const NOT_SUPPORTED: u32 = 5;
        check_version(out, 0x0100_1088)?;
        let gpus = &connected(handle)?.gpus;
        put(out, 4, gpus.len() as u32);
        for (index, gpu) in gpus.iter().enumerate() {
            put(out, 8 + 132 * index, index as u32);
            for (nth, peer) in gpus.iter().enumerate() {
                put(out, 12 + 132 * index + 4 * nth, gpu.number("links").and(peer.number("links")).map_or(NOT_SUPPORTED, |_| 0));
            }
        }
        Ok(())
    }
}
