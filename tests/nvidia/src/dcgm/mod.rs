//! The fake DCGM's connections, groups and watches, which fail where the real DCGM's would.

mod fields;
mod queries;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex};

use crate::scenario::{Gpu, Scenario};
use crate::{Code, Result, lock, trace, write_out};

const BAD_PARAMETER: Code = -1;
const NOT_SUPPORTED: Code = -6;
const UNINITIALIZED: Code = -10;
const WRONG_VERSION: Code = -12;
const UNKNOWN_FIELD: Code = -13;
const NOT_WATCHED: Code = -16;
const NOT_CONNECTED: Code = -21;
const DUPLICATE_NAME: Code = -26;
const NO_MODULE: Code = -33;
const PROFILING_LIBRARY: Code = -37;
const TOO_MANY_PASSES: Code = -38;
const NO_NVML: Code = -56;

const GPU: u32 = 1;
const GPU_INSTANCE: u32 = 4;
const COMPUTE_INSTANCE: u32 = 5;

/// A DCGM entity: its kind and its id. The id of a GPU instance or compute instance is 100 times
/// its GPU's id, plus its position on the GPU.
type Entity = [u32; 2];

#[derive(Default)]
struct Connection {
    embedded: bool,
    restarts: u32,
    groups: BTreeMap<usize, Vec<Entity>>,
    field_groups: BTreeMap<usize, (String, Vec<u16>)>,
    /// How often each watch has been read, by group id and field group id.
    watches: BTreeMap<(usize, usize), u32>,
    /// The number of health checks so far, by group id.
    checks: BTreeMap<usize, u32>,
}

struct State {
    initialised: bool,
    last_id: usize,
    connections: BTreeMap<usize, Connection>,
    paused: bool,
    /// For each GPU whose timestamps the scenario has frozen, the time at which they stopped.
    frozen: BTreeMap<u32, i64>,
}

static STATE: Mutex<State> = Mutex::new(State {
    initialised: false,
    last_id: 0,
    connections: BTreeMap::new(),
    paused: false,
    frozen: BTreeMap::new(),
});

fn is_profiling(field: u16) -> bool {
    (1001..1100).contains(&field)
}

fn new_id() -> usize {
    let mut state = lock(&STATE);
    state.last_id += 1;
    state.last_id
}

/// Runs `work` on a connection, or fails if the connection is closed or the host engine has gone.
fn with_connection<T>(
    handle: usize,
    work: impl FnOnce(&mut Connection, &Scenario) -> Result<T>,
) -> Result<T> {
    let scenario = Scenario::now();
    let mut state = lock(&STATE);
    let connection = state.connections.get_mut(&handle).ok_or(NOT_CONNECTED)?;
    if !connection.embedded && (scenario.dcgm.down || scenario.dcgm.restarts != connection.restarts)
    {
        return Err(NOT_CONNECTED);
    }
    work(connection, &scenario)
}

fn connected(handle: usize) -> Result<Arc<Scenario>> {
    with_connection(handle, |_, _| Ok(())).map(|()| Scenario::now())
}

/// Finds an entity in the scenario. Returns the entity's GPU, and the GPU or MIG device itself.
fn find(scenario: &Scenario, [group, id]: Entity) -> Result<(&Gpu, &Gpu)> {
    let gpu = |id: u32| scenario.gpus.get(id as usize).ok_or(BAD_PARAMETER);
    match group {
        GPU => Ok((gpu(id)?, gpu(id)?)),
        GPU_INSTANCE | COMPUTE_INSTANCE => Ok((
            gpu(id / 100)?,
            gpu(id / 100)?.instances.get(id as usize % 100).ok_or(BAD_PARAMETER)?,
        )),
        _ => Err(BAD_PARAMETER),
    }
}

unsafe fn check_version(data: *const u8, word: u32) -> Result<()> {
    // SAFETY: every struct begins with its version word.
    if unsafe { data.cast::<u32>().read() } == word { Ok(()) } else { Err(WRONG_VERSION) }
}

unsafe fn connect(out: *mut usize, embedded: bool) -> Result<()> {
    let scenario = Scenario::now();
    let id = new_id();
    let mut state = lock(&STATE);
    if !state.initialised {
        return Err(UNINITIALIZED);
    }
    state.connections.insert(
        id,
        Connection { embedded, restarts: scenario.dcgm.restarts, ..Connection::default() },
    );
    // SAFETY: the caller gave room for a handle.
    unsafe { write_out(out, id) }
}

fn close(handle: usize, call: &str) -> Result<()> {
    let connection = lock(&STATE).connections.remove(&handle).ok_or(NOT_CONNECTED)?;
    let left = connection.groups.len() + connection.field_groups.len() + connection.watches.len();
    trace(format_args!("{call} leaving {left} objects"));
    Ok(())
}

fn set_paused(handle: usize, paused: bool, call: &str) -> Result<()> {
    if connected(handle)?.gpus.iter().all(|gpu| gpu.gpm) {
        return Err(NOT_SUPPORTED);
    }
    lock(&STATE).paused = paused;
    trace(format_args!("{call}"));
    Ok(())
}

export! {
    fn dcgmInit() {
        lock(&STATE).initialised = true;
        Ok(())
    }

    fn dcgmShutdown() {
        lock(&STATE).initialised = false;
        Ok(())
    }

    fn dcgmStartEmbedded(_mode: u32, out: *mut usize) {
        if Scenario::now().error.is_some() {
            return Err(NO_NVML);
        }
        trace(format_args!("dcgmStartEmbedded"));
        connect(out, true)
    }

    fn dcgmConnect_v2(address: *const c_char, params: *const [u32; 4], out: *mut usize) {
        check_version(params.cast(), 0x0200_0010)?;
        if Scenario::now().dcgm.down {
            return Err(NOT_CONNECTED);
        }
        let [_, persist, _, unix] = *params;
        trace(format_args!("dcgmConnect {:?} persist={persist} unix={unix}", CStr::from_ptr(address)));
        connect(out, false)
    }

    fn dcgmStopEmbedded(handle: usize) { close(handle, "dcgmStopEmbedded") }

    fn dcgmDisconnect(handle: usize) { close(handle, "dcgmDisconnect") }

    fn dcgmProfPause(handle: usize) { set_paused(handle, true, "dcgmProfPause") }

    fn dcgmProfResume(handle: usize) { set_paused(handle, false, "dcgmProfResume") }

    fn dcgmUpdateAllFields(handle: usize, _wait: i32) { connected(handle).map(drop) }

    fn dcgmGroupCreate(handle: usize, _kind: u32, _name: *const c_char, out: *mut usize) {
        let id = new_id();
        with_connection(handle, |connection, _| Ok(connection.groups.insert(id, Vec::new())))?;
        write_out(out, id)
    }

    fn dcgmGroupAddEntity(handle: usize, group: usize, kind: u32, id: u32) {
        with_connection(handle, |connection, scenario| {
            find(scenario, [kind, id])?;
            connection.groups.get_mut(&group).ok_or(BAD_PARAMETER)?.push([kind, id]);
            Ok(())
        })
    }

    fn dcgmGroupDestroy(handle: usize, group: usize) {
        with_connection(handle, |connection, _| connection.groups.remove(&group).map(drop).ok_or(BAD_PARAMETER))
    }

    fn dcgmFieldGroupCreate(handle: usize, count: i32, ids: *const u16, name: *const c_char, out: *mut usize) {
        let ids = std::slice::from_raw_parts(ids, count as usize);
        let id = new_id();
        let name = CStr::from_ptr(name).to_string_lossy().into_owned();
        with_connection(handle, |connection, scenario| {
            if !(1..=128).contains(&count) || !ids.iter().all(|&id| fields::exists(scenario, id)) {
                return Err(BAD_PARAMETER);
            } else if connection.field_groups.values().any(|(known, _)| *known == name) {
                return Err(DUPLICATE_NAME);
            }
            Ok(connection.field_groups.insert(id, (name, ids.to_vec())))
        })?;
        write_out(out, id)
    }

    fn dcgmFieldGroupDestroy(handle: usize, group: usize) {
        with_connection(handle, |connection, _| connection.field_groups.remove(&group).map(drop).ok_or(BAD_PARAMETER))
    }

    fn dcgmWatchFields(handle: usize, group: usize, fields: usize, _period: i64, _keep: f64, _most: i32) {
        with_connection(handle, |connection, scenario| {
            let first = *connection.groups.get(&group).and_then(|group| group.first()).ok_or(BAD_PARAMETER)?;
            let (gpu, _) = find(scenario, first)?;
            let (_, ids) = connection.field_groups.get(&fields).ok_or(BAD_PARAMETER)?;
            let profiling = ids.iter().filter(|&&id| is_profiling(id)).count();
            if profiling > 0 && !gpu.gpm {
                if !gpu.profiling {
                    return Err(NO_MODULE);
                } else if scenario.dcgm.profiler {
                    return Err(PROFILING_LIBRARY);
                } else if scenario.dcgm.passes.is_some_and(|most| profiling > most) {
                    return Err(TOO_MANY_PASSES);
                }
                trace(format_args!("dcgmWatchFields for profiling"));
            }
            connection.watches.insert((group, fields), 0);
            Ok(())
        })
    }

    fn dcgmUnwatchFields(handle: usize, group: usize, fields: usize) {
        with_connection(handle, |connection, _| connection.watches.remove(&(group, fields)).map(drop).ok_or(NOT_WATCHED))
    }

    fn dcgmHealthSet(handle: usize, group: usize, _systems: u32) {
        with_connection(handle, |connection, _| Ok(connection.checks.insert(group, 0))).map(drop)
    }
}
