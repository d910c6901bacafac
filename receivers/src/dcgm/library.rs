//! Safe wrappers around DCGM's C functions. Any call may block.

#![allow(unsafe_code, reason = "FFI")]

use std::alloc::Layout;
use std::ffi::{CString, c_char, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::abi::{self, ConnectParams, Entity, HistoryValue, MAX_DEVICES, Value, Versioned};
use crate::devices::DriverGuard;

/// A `dcgmReturn_t` other than success.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Code(pub i32);

impl Code {
    pub(super) const BAD_PARAMETER: Self = Self(-1);
    /// DCGM's "not supported", also used here for a symbol that the library lacks.
    pub(super) const NOT_SUPPORTED: Self = Self(-6);
    pub(super) const UNINITIALIZED: Self = Self(-10);
    pub(super) const WRONG_VERSION: Self = Self(-12);
    pub(super) const UNKNOWN_FIELD: Self = Self(-13);
    pub(super) const STALE: Self = Self(-15);
    pub(super) const NO_PERMISSION: Self = Self(-17);
    pub(super) const GPU_LOST: Self = Self(-18);
    pub(super) const DISCONNECTED: Self = Self(-21);
    pub(super) const NEEDS_ROOT: Self = Self(-29);
    pub(super) const NO_MODULE: Self = Self(-33);
    pub(super) const IN_USE: Self = Self(-34);
    pub(super) const NO_PROFILING: Self = Self(-36);
    pub(super) const PROFILING_LIBRARY: Self = Self(-37);
    pub(super) const TOO_MANY_PASSES: Self = Self(-38);
    pub(super) const PAUSED: Self = Self(-54);
    pub(super) const NO_NVML: Self = Self(-56);

    /// Whether this error means that the connection is gone, with all its groups and watches.
    pub(super) fn ends_connection(self) -> bool {
        [Self::DISCONNECTED, Self::UNINITIALIZED].contains(&self)
    }
}

pub(super) type Result<T> = std::result::Result<T, Code>;

/// Calls a DCGM function. The caller must give the argument types of DCGM's header, and pointers to
/// buffers as large as the sizes passed with them.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $kind:ty),*)) => {
        // SAFETY: the caller gives the header's types and large enough buffers, and DCGM is
        // thread-safe.
        unsafe {
            match $library.0.get::<unsafe extern "C" fn($($kind),*) -> i32>(stringify!($name).as_bytes()) {
                Ok(function) => match function($($argument),*) {
                    0 => Ok(()),
                    code => Err(Code(code)),
                },
                Err(_) => Err(Code::NOT_SUPPORTED),
            }
        }
    };
}

/// Allocates a zeroed DCGM struct with its version word set. The struct is made directly on the
/// heap, since some of DCGM's structs take a megabyte.
fn zeroed_versioned<T: Versioned>() -> Box<T> {
    // SAFETY: the layout is `T`'s, all zeros is a valid `T`, and it begins with its version word.
    unsafe {
        let memory = std::alloc::alloc_zeroed(Layout::new::<T>());
        if memory.is_null() {
            std::alloc::handle_alloc_error(Layout::new::<T>());
        }
        memory.cast::<u32>().write(T::WORD);
        Box::from_raw(memory.cast())
    }
}

/// A random name for a group. Group names must be unique among all clients of a host engine.
fn unique_name() -> CString {
    CString::new(format!("gpupipe-{:016x}", fastrand::u64(..))).unwrap_or_default()
}

/// The loaded DCGM library. The library is never unloaded, since it can leave threads running. DCGM
/// opens and closes NVML by itself.
pub(super) struct Library(ManuallyDrop<libloading::Library>);

impl Library {
    pub(super) fn load(path: &Path) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: loading runs the library's code; the operator has named it as DCGM.
        unsafe { libloading::Library::new(path) }.map(|library| Self(ManuallyDrop::new(library)))
    }

    /// Connects to `host`, or starts an embedded engine if that is empty.
    pub(super) fn connect(
        self,
        host: &str,
        timeout: Duration,
        guard: &DriverGuard,
    ) -> Result<Arc<Engine>> {
        const AUTOMATIC: u32 = 1;
        call!(self, dcgmInit())?;
        let mut handle = 0;
        if host.is_empty() {
            call!(self, dcgmStartEmbedded(AUTOMATIC => u32, &raw mut handle => *mut usize))?;
        } else {
            let host =
                ["unix://", "tcp://"].iter().find_map(|s| host.strip_prefix(s)).unwrap_or(host);
            let mut params = ConnectParams {
                version: ConnectParams::WORD,
                persist: 0,
                timeout_millis: timeout.as_millis().try_into().unwrap_or(u32::MAX),
                is_unix_socket: host.contains('/').into(),
            };
            let host = CString::new(host).map_err(|_| Code::BAD_PARAMETER)?;
            call!(self, dcgmConnect_v2(host.as_ptr() => *const c_char, &raw mut params => *mut ConnectParams, &raw mut handle => *mut usize))?;
        }
        Ok(Arc::new(Engine {
            library: self,
            handle,
            embedded: host.is_empty(),
            _guard: guard.clone(),
        }))
    }
}

/// A connection to a DCGM host engine, which is either embedded or a separate nv-hostengine.
pub(super) struct Engine {
    library: Library,
    handle: usize,
    embedded: bool,
    _guard: DriverGuard,
}

/// Calls a DCGM function through [`call`], with the engine's handle as the first argument.
macro_rules! call_engine {
    ($engine:expr, $name:ident($($argument:expr => $kind:ty),*)) => {
        call!($engine.library, $name($engine.handle => usize $(, $argument => $kind)*))
    };
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.embedded {
            call_engine!(self, dcgmStopEmbedded()).ok();
            call!(self.library, dcgmShutdown()).ok();
        } else {
            // `dcgmShutdown` is not called, since it would end other receivers' connections too.
            call_engine!(self, dcgmDisconnect()).ok();
        }
    }
}

impl Engine {
    pub(super) fn gpus(&self) -> Result<Vec<u32>> {
        let mut ids = [0; MAX_DEVICES];
        let mut count = 0;
        call_engine!(self, dcgmGetAllSupportedDevices(ids.as_mut_ptr() => *mut u32, &raw mut count => *mut i32))?;
        Ok(ids.into_iter().take(count.try_into().unwrap_or(0)).collect())
    }

    pub(super) fn hierarchy(&self) -> Result<Box<abi::Hierarchy>> {
        let mut out = zeroed_versioned();
        call_engine!(self, dcgmGetGpuInstanceHierarchy(&raw mut *out => *mut abi::Hierarchy))
            .map(|()| out)
    }

    pub(super) fn peers(&self) -> Result<Box<abi::Peers>> {
        let mut out = zeroed_versioned();
        call_engine!(self, dcgmGetNvLinkP2PStatus(&raw mut *out => *mut abi::Peers)).map(|()| out)
    }

    pub(super) fn profiling_fields(&self, gpu: u32) -> Result<Vec<u16>> {
        let mut out = zeroed_versioned::<abi::MetricGroups>();
        out.gpu = gpu;
        call_engine!(self, dcgmProfGetSupportedMetricGroups(&raw mut *out => *mut abi::MetricGroups))?;
        let groups = out.groups.iter().take(out.count as usize);
        Ok(groups.flat_map(|group| group.fields.into_iter().take(group.count as usize)).collect())
    }

    pub(super) fn set_paused(&self, paused: bool) -> Result<()> {
        if paused {
            call_engine!(self, dcgmProfPause())
        } else {
            call_engine!(self, dcgmProfResume())
        }
    }

    /// Waits until every watched field has a first value.
    pub(super) fn update(&self) -> Result<()> {
        call_engine!(self, dcgmUpdateAllFields(1 => i32))
    }

    /// Reads the newest value of each field, in any order. With `live`, DCGM asks the driver
    /// directly, so the fields need no watch.
    pub(super) fn latest(
        &self,
        mut entity: Entity,
        fields: &[u16],
        live: bool,
    ) -> Result<Vec<Value>> {
        let mut values = Vec::new();
        for fields in fields.chunks(abi::MAX_FIELDS_IN_GROUP) {
            let start = values.len();
            let mut ids = fields.to_vec();
            values.extend(fields.iter().map(|_| *zeroed_versioned::<Value>()));
            call_engine!(self, dcgmEntitiesGetLatestValues(
                &raw mut entity => *mut Entity, 1 => u32,
                ids.as_mut_ptr() => *mut u16, ids.len() as u32 => u32,
                live.into() => u32, values[start..].as_mut_ptr() => *mut Value
            ))?;
        }
        Ok(values)
    }

    pub(super) fn group(self: &Arc<Self>, entities: &[Entity]) -> Result<Group> {
        const EMPTY: u32 = 1;
        let name = unique_name();
        let mut id = 0;
        call_engine!(self, dcgmGroupCreate(EMPTY => u32, name.as_ptr() => *const c_char, &raw mut id => *mut usize))?;
        let group = Group { engine: self.clone(), id };
        for entity in entities {
            call_engine!(self, dcgmGroupAddEntity(id => usize, entity.group => u32, entity.id => u32))?;
        }
        Ok(group)
    }

    pub(super) fn field_group(self: &Arc<Self>, fields: &[u16]) -> Result<FieldGroup> {
        let name = unique_name();
        let mut fields = fields.to_vec();
        let mut id = 0;
        call_engine!(self, dcgmFieldGroupCreate(
            fields.len() as i32 => i32, fields.as_mut_ptr() => *mut u16,
            name.as_ptr() => *const c_char, &raw mut id => *mut usize
        ))?;
        Ok(FieldGroup { engine: self.clone(), id, fields })
    }
}

pub(super) struct FieldGroup {
    engine: Arc<Engine>,
    id: usize,
    pub fields: Vec<u16>,
}

impl Drop for FieldGroup {
    fn drop(&mut self) {
        call_engine!(self.engine, dcgmFieldGroupDestroy(self.id => usize)).ok();
    }
}

/// A DCGM group of GPUs and MIG instances, which is destroyed when dropped.
pub(super) struct Group {
    engine: Arc<Engine>,
    id: usize,
}

impl Drop for Group {
    fn drop(&mut self) {
        call_engine!(self.engine, dcgmGroupDestroy(self.id => usize)).ok();
    }
}

/// A request that DCGM sample some fields of a group. Sampling stops when the watch is dropped.
pub(super) struct Watch {
    group: Arc<Group>,
    pub fields: Arc<FieldGroup>,
}

impl Drop for Watch {
    fn drop(&mut self) {
        call_engine!(self.group.engine, dcgmUnwatchFields(self.group.id => usize, self.fields.id => usize))
            .ok();
    }
}

impl Group {
    /// Asks DCGM to sample `fields` once in each `period`, and to keep the samples for `retention`.
    pub(super) fn watch(
        self: &Arc<Self>,
        fields: &Arc<FieldGroup>,
        period: Duration,
        retention: Duration,
    ) -> Result<Watch> {
        call_engine!(self.engine, dcgmWatchFields(
            self.id => usize, fields.id => usize, period.as_micros() as i64 => i64,
            retention.as_secs_f64() => f64, 0 => i32
        ))?;
        Ok(Watch { group: self.clone(), fields: fields.clone() })
    }

    pub(super) fn watch_health(&self, systems: u32) -> Result<()> {
        call_engine!(self.engine, dcgmHealthSet(self.id => usize, systems => u32))
    }

    pub(super) fn health<const CAPACITY: usize>(&self) -> Result<Box<abi::Health<CAPACITY>>>
    where
        abi::Health<CAPACITY>: Versioned,
    {
        let mut out = zeroed_versioned();
        call_engine!(self.engine, dcgmHealthCheck(self.id => usize, &raw mut *out => *mut abi::Health<CAPACITY>))?;
        Ok(out)
    }
}

type Visit<'a> = &'a mut dyn FnMut(&HistoryValue);
type Callback = unsafe extern "C" fn(u32, u32, *const HistoryValue, i32, *mut c_void) -> i32;

impl Watch {
    /// Calls `visit` for each sample taken since `micros`, in microseconds since 1970.
    pub(super) fn since(&self, micros: i64, mut visit: Visit<'_>) -> Result<()> {
        unsafe extern "C" fn each(
            _: u32,
            _: u32,
            values: *const HistoryValue,
            count: i32,
            visit: *mut c_void,
        ) -> i32 {
            for nth in 0..usize::try_from(count).unwrap_or(0) {
                // SAFETY: DCGM passes `count` values, and the pointer to `visit` that it was given.
                unsafe { (*visit.cast::<Visit<'_>>())(&*values.add(nth)) }
            }
            0
        }
        let mut next = 0;
        call_engine!(self.group.engine, dcgmGetValuesSince_v2(
            self.group.id => usize, self.fields.id => usize, micros => i64, &raw mut next => *mut i64,
            each => Callback, (&raw mut visit).cast() => *mut c_void
        ))
    }
}
