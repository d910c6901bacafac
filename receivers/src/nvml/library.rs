//! Safe wrappers around NVML's C functions. Any call may block.
//!
//! The raw bindings are used because the `nvml-wrapper` crate hides what is needed here: a field's
//! scope, MIG instance ids, and the newer clock events and error codes.

#![allow(unsafe_code, reason = "FFI")]

use std::ffi::{c_char, c_uint};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;

use nvml_wrapper_sys::bindings as c;

use crate::devices::{DriverGuard, Missing, c_text};

/// An `nvmlReturn_t` other than success.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Code(pub u32);

impl Code {
    pub(super) const INVALID_ARGUMENT: Self = Self(2);
    pub(super) const NOT_SUPPORTED: Self = Self(3);
    pub(super) const NO_PERMISSION: Self = Self(4);
    pub(super) const NOT_FOUND: Self = Self(6);
    const INSUFFICIENT_SIZE: Self = Self(7);
    pub(super) const DRIVER_NOT_LOADED: Self = Self(9);
    pub(super) const TIMEOUT: Self = Self(10);
    /// NVML's "function not found", also used here for a symbol that the library lacks.
    pub(super) const FUNCTION_NOT_FOUND: Self = Self(13);
    pub(super) const GPU_LOST: Self = Self(15);
    pub(super) const RESET_REQUIRED: Self = Self(16);
    pub(super) const VERSION_MISMATCH: Self = Self(18);
    pub(super) const IN_USE: Self = Self(19);
    const DEPRECATED: Self = Self(26);
}

impl From<Code> for Missing {
    fn from(code: Code) -> Self {
        match code {
            Code::NOT_SUPPORTED | Code::FUNCTION_NOT_FOUND | Code::DEPRECATED => Self::Unsupported,
            // An old driver answers "invalid argument" for a field that a later driver added.
            Code::INVALID_ARGUMENT => Self::Unsupported,
            Code::NO_PERMISSION => Self::NoPermission,
            Code::GPU_LOST | Code::RESET_REQUIRED => Self::Lost,
            _ => Self::Failed,
        }
    }
}

pub(super) type Result<T> = std::result::Result<T, Code>;

fn check(status: u32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Code(status)) }
}

/// Calls an NVML function. The caller must pass only handles that NVML gave and that are still
/// open, and pointers to buffers as large as the sizes passed with them.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),*)) => {
        match &$library.functions.$name {
            // SAFETY: the caller passes open handles and large enough buffers, and NVML is
            // thread-safe.
            Ok(function) => check(unsafe { function($($argument),*) }),
            Err(_) => Err(Code::FUNCTION_NOT_FOUND),
        }
    };
}

/// Calls an NVML function through [`call`], and returns what it writes to its last argument.
macro_rules! get {
    ($library:expr, $name:ident($($argument:expr),*)) => {{
        let mut out = zeroed();
        call!($library, $name($($argument,)* &raw mut out)).map(|()| out)
    }};
}

/// Calls an NVML function through [`call`], and returns the text that it writes. The function's
/// last two arguments must be a buffer and the buffer's size.
macro_rules! text {
    ($library:expr, $name:ident($($argument:expr),*)) => {{
        let mut out = [0u8; 128];
        let size = out.len() as c_uint;
        call!($library, $name($($argument,)* out.as_mut_ptr().cast(), size)).map(|()| c_text(&out))
    }};
}

/// An all-zero value of one of NVML's C types. Must not be used for any other type.
fn zeroed<T: Copy>() -> T {
    // SAFETY: NVML's C types hold nothing but numbers and raw pointers.
    unsafe { std::mem::zeroed() }
}

/// An initialised NVML.
pub(super) struct Library {
    functions: c::NvmlLib,
    _guard: DriverGuard,
}

pub(super) enum OpenError {
    Load(libloading::Error),
    Init(Code),
}

impl Library {
    pub(super) fn open(
        path: &Path,
        guard: &DriverGuard,
    ) -> std::result::Result<Arc<Self>, OpenError> {
        struct Uninitialised {
            functions: c::NvmlLib,
        }
        // SAFETY: loading runs the library's code; the operator has named it as NVML.
        let functions = unsafe { c::NvmlLib::new(path) }.map_err(OpenError::Load)?;
        let loaded = Uninitialised { functions };
        call!(loaded, nvmlInit_v2()).map_err(OpenError::Init)?;
        Ok(Arc::new(Self { functions: loaded.functions, _guard: guard.clone() }))
    }

    pub(super) fn count(&self) -> Result<u32> {
        get!(self, nvmlDeviceGetCount_v2())
    }

    pub(super) fn driver_version(&self) -> Result<String> {
        text!(self, nvmlSystemGetDriverVersion())
    }

    pub(super) fn nvml_version(&self) -> Result<String> {
        text!(self, nvmlSystemGetNVMLVersion())
    }

    pub(super) fn device(self: &Arc<Self>, index: u32) -> Result<Device<'_>> {
        get!(self, nvmlDeviceGetHandleByIndex_v2(index)).map(|raw| Device { library: self, raw })
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        call!(self, nvmlShutdown()).ok();
    }
}

/// A handle to a GPU or a MIG device. Handles are fetched again for each reading, since NVML reuses
/// MIG handles.
#[derive(Clone, Copy)]
pub(super) struct Device<'a> {
    library: &'a Arc<Library>,
    raw: c::nvmlDevice_t,
}

/// Defines methods that each make one NVML call on the device. `$how` is the macro `get` or `text`.
macro_rules! getters {
    ($($method:ident($($argument:ident),*) -> $out:ty = $how:ident $name:ident;)*) => {$(
        pub(super) fn $method(self, $($argument: u32),*) -> Result<$out> {
            $how!(self.library, $name(self.raw $(, $argument)*))
        }
    )*};
}

/// A device's memory, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Memory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
    /// The memory that the driver reserves. `None` on old drivers, which count that memory as used.
    pub reserved: Option<u64>,
}

impl<'a> Device<'a> {
    getters! {
        uuid() -> String = text nvmlDeviceGetUUID;
        name() -> String = text nvmlDeviceGetName;
        serial() -> String = text nvmlDeviceGetSerial;
        vbios_version() -> String = text nvmlDeviceGetVbiosVersion;
        inforom_version(object) -> String = text nvmlDeviceGetInforomVersion;
        inforom_image_version() -> String = text nvmlDeviceGetInforomImageVersion;
        minor_number() -> u32 = get nvmlDeviceGetMinorNumber;
        brand() -> u32 = get nvmlDeviceGetBrand;
        utilization() -> c::nvmlUtilization_t = get nvmlDeviceGetUtilizationRates;
        milliwatts() -> u32 = get nvmlDeviceGetPowerUsage;
        requested_limit() -> u32 = get nvmlDeviceGetPowerManagementLimit;
        enforced_limit() -> u32 = get nvmlDeviceGetEnforcedPowerLimit;
        millijoules() -> u64 = get nvmlDeviceGetTotalEnergyConsumption;
        celsius(sensor) -> u32 = get nvmlDeviceGetTemperature;
        megahertz(clock) -> u32 = get nvmlDeviceGetClockInfo;
        fan_percent() -> u32 = get nvmlDeviceGetFanSpeed;
        performance_state() -> u32 = get nvmlDeviceGetPerformanceState;
        pcie_replays() -> u32 = get nvmlDeviceGetPcieReplayCounter;
        pcie_throughput(direction) -> u32 = get nvmlDeviceGetPcieThroughput;
        mig_slots() -> u32 = get nvmlDeviceGetMaxMigDeviceCount;
        gpu_instance() -> u32 = get nvmlDeviceGetGpuInstanceId;
        compute_instance() -> u32 = get nvmlDeviceGetComputeInstanceId;
    }

    pub(super) fn pci_bus_id(self) -> Result<String> {
        let pci: c::nvmlPciInfo_t = get!(self.library, nvmlDeviceGetPciInfo_v3(self.raw))?;
        Ok(c_text(&pci.busId.map(|letter: c_char| letter.to_ne_bytes()[0])))
    }

    pub(super) fn memory(self) -> Result<Memory> {
        let version = size_of::<c::nvmlMemory_v2_t>() as u32 | 2 << 24;
        let mut m = c::nvmlMemory_v2_t { version, ..zeroed() };
        match call!(self.library, nvmlDeviceGetMemoryInfo_v2(self.raw, &raw mut m)) {
            Err(Code::FUNCTION_NOT_FOUND) => {
                let m: c::nvmlMemory_t = get!(self.library, nvmlDeviceGetMemoryInfo(self.raw))?;
                Ok(Memory { total: m.total, free: m.free, used: m.used, reserved: None })
            }
            status => status.map(|()| Memory {
                total: m.total,
                free: m.free,
                used: m.used,
                reserved: Some(m.reserved),
            }),
        }
    }

    pub(super) fn clock_events(self) -> Result<u64> {
        match get!(self.library, nvmlDeviceGetCurrentClocksEventReasons(self.raw)) {
            Err(Code::FUNCTION_NOT_FOUND) => {
                get!(self.library, nvmlDeviceGetCurrentClocksThrottleReasons(self.raw))
            }
            mask => mask,
        }
    }

    pub(super) fn encoder_percent(self) -> Result<u32> {
        let mut percent = 0;
        get!(self.library, nvmlDeviceGetEncoderUtilization(self.raw, &raw mut percent))
            .map(|_| percent)
    }

    pub(super) fn decoder_percent(self) -> Result<u32> {
        let mut percent = 0;
        get!(self.library, nvmlDeviceGetDecoderUtilization(self.raw, &raw mut percent))
            .map(|_| percent)
    }

    pub(super) fn is_licensed(self) -> Result<bool> {
        let grid: c::nvmlGridLicensableFeatures_t =
            get!(self.library, nvmlDeviceGetGridLicensableFeatures_v4(self.raw))?;
        let mut features =
            grid.gridLicensableFeatures.iter().take(grid.licensableFeaturesCount as usize);
        Ok(grid.isGridLicenseSupported != 0 && features.any(|feature| feature.featureState != 0))
    }

    /// Reads a value for each pair of field id and scope. The whole call can fail, and so can any
    /// single field.
    pub(super) fn fields(self, wanted: impl Iterator<Item = (u32, u32)>) -> Vec<Result<f64>> {
        let ask = |(id, scope)| c::nvmlFieldValue_t { fieldId: id, scopeId: scope, ..zeroed() };
        let mut fields: Vec<_> = wanted.map(ask).collect();
        let count = fields.len() as i32;
        let start = fields.as_mut_ptr();
        let status = call!(self.library, nvmlDeviceGetFieldValues(self.raw, count, start));
        let value = |field: &c::nvmlFieldValue_t| {
            status.and(check(field.nvmlReturn))?;
            // SAFETY: the union is zeroed and every member is a plain number.
            Ok(unsafe {
                match field.valueType {
                    0 => field.value.dVal,
                    1 => field.value.uiVal.into(),
                    2 | 3 => field.value.ullVal as f64,
                    4 => field.value.sllVal as f64,
                    5 => field.value.siVal.into(),
                    6 => field.value.usVal.into(),
                    _ => return Err(Code::NOT_SUPPORTED),
                }
            })
        };
        fields.iter().map(value).collect()
    }

    pub(super) fn is_partitioned(self) -> Result<bool> {
        let mut current = 0;
        get!(self.library, nvmlDeviceGetMigMode(self.raw, &raw mut current))
            .map(|_pending| current == 1)
    }

    pub(super) fn mig_device(self, slot: u32) -> Result<Device<'a>> {
        let raw = get!(self.library, nvmlDeviceGetMigDeviceHandleByIndex(self.raw, slot))?;
        Ok(Self { raw, ..self })
    }

    /// Lists the device's compute, graphics and MPS processes. A process can be in several lists.
    pub(super) fn processes(self) -> [Result<Vec<c::nvmlProcessInfo_t>>; 3] {
        let Self { library, raw } = self;
        [
            list(|n, out| call!(library, nvmlDeviceGetComputeRunningProcesses_v3(raw, n, out))),
            list(|n, out| call!(library, nvmlDeviceGetGraphicsRunningProcesses_v3(raw, n, out))),
            list(|n, out| call!(library, nvmlDeviceGetMPSComputeRunningProcesses_v3(raw, n, out))),
        ]
    }

    /// The processes' utilisation samples taken after `since`, in microseconds since 1970.
    pub(super) fn process_samples(
        self,
        since: u64,
    ) -> Result<Vec<c::nvmlProcessUtilizationSample_t>> {
        list(|n, out| call!(self.library, nvmlDeviceGetProcessUtilization(self.raw, out, n, since)))
    }

    pub(super) fn has_gpm(self) -> Result<bool> {
        let mut support = c::nvmlGpmSupport_t { version: c::NVML_GPM_SUPPORT_VERSION, ..zeroed() };
        call!(self.library, nvmlGpmQueryDeviceSupport(self.raw, &raw mut support))?;
        Ok(support.isSupportedDevice != 0)
    }

    /// Takes a GPM sample of the whole GPU, or of one GPU instance.
    pub(super) fn sample(self, instance: Option<u32>) -> Result<Sample> {
        let raw = get!(self.library, nvmlGpmSampleAlloc())?;
        let sample = Sample { library: self.library.clone(), raw };
        match instance {
            Some(id) => call!(self.library, nvmlGpmMigSampleGet(self.raw, id, raw)),
            None => call!(self.library, nvmlGpmSampleGet(self.raw, raw)),
        }
        .map(|()| sample)
    }

    /// Subscribes to the GPU's XIDs. Each GPU has a separate event set, so that a failing GPU does
    /// not affect the other GPUs.
    pub(super) fn watch_xids(self) -> Result<Events> {
        const XID: u64 = 0x8;
        let raw = get!(self.library, nvmlEventSetCreate())?;
        let events = Events { library: self.library.clone(), raw };
        call!(self.library, nvmlDeviceRegisterEvents(self.raw, XID, raw)).map(|()| events)
    }
}

/// Reads a list from NVML, and retries with a larger buffer while the buffer is too small. The list
/// can grow between the call that gives its size and the next call.
fn list<T: Copy>(read: impl Fn(*mut c_uint, *mut T) -> Result<()>) -> Result<Vec<T>> {
    const MAX_ITEMS: usize = 1 << 16;
    let mut capacity = 128;
    loop {
        let mut items = vec![zeroed(); capacity];
        let mut count = capacity as c_uint;
        match read(&raw mut count, items.as_mut_ptr()) {
            Err(Code::INSUFFICIENT_SIZE) if capacity < MAX_ITEMS => {
                capacity = (2 * capacity.max(count as usize)).min(MAX_ITEMS);
            }
            status => {
                items.truncate(count as usize);
                return status.map(|()| items);
            }
        }
    }
}

/// A snapshot of the GPM counters.
pub(super) struct Sample {
    library: Arc<Library>,
    raw: c::nvmlGpmSample_t,
}

// SAFETY: NVML's handles belong to no thread.
unsafe impl Send for Sample {}

impl Sample {
    /// The value of each GPM metric in `ids`, over the time from the `earlier` sample to this
    /// sample.
    pub(super) fn since(&self, earlier: &Self, ids: &[u32]) -> Result<Vec<Result<f64>>> {
        let mut request = c::nvmlGpmMetricsGet_t {
            version: c::NVML_GPM_METRICS_GET_VERSION,
            sample1: earlier.raw,
            sample2: self.raw,
            ..zeroed()
        };
        for (metric, &id) in request.metrics.iter_mut().zip(ids) {
            metric.metricId = id;
            request.numMetrics += 1;
        }
        call!(self.library, nvmlGpmMetricsGet(&raw mut request))?;
        let metrics = request.metrics.iter().take(ids.len());
        Ok(metrics.map(|metric| check(metric.nvmlReturn).map(|()| metric.value)).collect())
    }
}

impl Drop for Sample {
    fn drop(&mut self) {
        call!(self.library, nvmlGpmSampleFree(self.raw)).ok();
    }
}

/// An event set for one GPU's XIDs. The driver queues the XIDs until they are fetched.
pub(super) struct Events {
    library: Arc<Library>,
    raw: c::nvmlEventSet_t,
}

// SAFETY: NVML's handles belong to no thread.
unsafe impl Send for Events {}

impl Events {
    /// Fetches the next XID's code, or fails with [`Code::TIMEOUT`] if the queue is empty.
    pub(super) fn next(&self) -> Result<u64> {
        let mut event = c::nvmlEventData_t { device: null_mut(), ..zeroed() };
        call!(self.library, nvmlEventSetWait_v2(self.raw, &raw mut event, 1))?;
        Ok(event.eventData)
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        call!(self.library, nvmlEventSetFree(self.raw)).ok();
    }
}
