//! The calls into NVML, with their results in the catalogue's units. Any of them may block.

use std::path::{Path, PathBuf};

use gpupipe_gpu::catalogue::Field;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_MEMORY_TEMP;
use nvml_wrapper::{Device, Nvml};

/// What a GPU says about itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Identity {
    pub uuid: String,
    pub model: String,
    pub pci_bus_id: String,
    pub driver_version: String,
}

/// Why there is no reading.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Missing {
    /// This GPU or driver doesn't have it.
    Unsupported,
    /// The GPU has fallen off the bus, or needs a reset.
    Lost,
    Failed,
}

impl From<NvmlError> for Missing {
    fn from(error: NvmlError) -> Self {
        use NvmlError::*;
        match error {
            NotSupported | FunctionNotFound | FailedToLoadSymbol(_) => Self::Unsupported,
            GpuLost | ResetRequired => Self::Lost,
            _ => Self::Failed,
        }
    }
}

/// One round's view of one GPU. The default is a GPU that did not answer.
#[derive(Default)]
pub(super) struct Gpu {
    pub identity: Option<Identity>,
    pub up: bool,
    pub readings: Vec<(Field, Result<f64, Missing>)>,
}

pub(super) struct Driver {
    library: PathBuf,
    /// Loaded at the first round, and again after it fails.
    nvml: Option<Nvml>,
}

impl Driver {
    pub(super) fn new(library: PathBuf) -> Self {
        Self { library, nvml: None }
    }

    /// Every GPU, by index; or what is wrong and what to do.
    pub(super) fn read(&mut self) -> Result<Vec<Gpu>, String> {
        let explain = |error| explain(error, &self.library);
        let nvml = match self.nvml.take() {
            Some(nvml) => nvml,
            None => Nvml::builder().lib_path(self.library.as_os_str()).init().map_err(explain)?,
        };
        let count = nvml.device_count().map_err(explain)?;
        if count == 0 {
            return Err("the NVIDIA driver lists no GPU. In a container, ask for the devices \
                        (NVIDIA_VISIBLE_DEVICES=all); with no GPU, try `gpupipe demo`"
                .into());
        }
        let version = nvml.sys_driver_version().unwrap_or_default();
        let gpus = (0..count).map(|index| read_gpu(&nvml, index, &version).unwrap_or_default());
        let gpus = gpus.collect();
        self.nvml = Some(nvml);
        Ok(gpus)
    }
}

fn explain(error: NvmlError, library: &Path) -> String {
    match error {
        NvmlError::LibloadingError(cause) => {
            let cause = std::error::Error::source(&cause).unwrap_or(&cause);
            format!(
                "cannot load {} ({cause}). Install the NVIDIA driver, or set `library` to its \
                 libnvidia-ml.so.1; in a container, use the NVIDIA runtime with the `utility` \
                 capability. With no GPU, try `gpupipe demo`",
                library.display()
            )
        }
        NvmlError::FailedToLoadSymbol(_) => format!(
            "{} is not NVML. Set `library` to the NVIDIA driver's libnvidia-ml.so.1",
            library.display()
        ),
        NvmlError::DriverNotLoaded => "the NVIDIA driver is not loaded. Load it with `modprobe \
                                       nvidia` and check `nvidia-smi`. With no GPU, try `gpupipe \
                                       demo`"
            .into(),
        NvmlError::LibRmVersionMismatch => "the NVIDIA library and kernel module are of different \
                                            versions. Reboot, or reload the module"
            .into(),
        NvmlError::NoPermission => "the NVIDIA driver denies access. Give this user read and \
                                    write access to /dev/nvidia*"
            .into(),
        other => format!("NVML failed: {other}. Check that `nvidia-smi` works"),
    }
}

fn read_gpu(nvml: &Nvml, index: u32, driver_version: &str) -> Result<Gpu, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let identity = Identity {
        uuid: device.uuid()?,
        model: optional(device.name())?,
        pci_bus_id: optional(device.pci_info().map(|pci| pci.bus_id))?,
        driver_version: driver_version.into(),
    };
    let readings = read_fields(&device);
    let has = |why| readings.iter().any(|(_, reading)| *reading == Err(why));
    let answered = readings.iter().any(|(_, reading)| reading.is_ok());
    let up = !has(Missing::Lost) && (answered || !has(Missing::Failed));
    Ok(Gpu { identity: Some(identity), up, readings })
}

/// A label that the GPU may never have. A passing failure stays an error, since an empty label
/// would start new series.
fn optional(label: Result<String, NvmlError>) -> Result<String, NvmlError> {
    use NvmlError::*;
    match label {
        Err(NotSupported | NoPermission | FailedToLoadSymbol(_)) => Ok(String::new()),
        other => other,
    }
}

fn read_fields(device: &Device<'_>) -> Vec<(Field, Result<f64, Missing>)> {
    let scaled = |reading: Result<u32, NvmlError>, scale: fn(f64) -> f64| {
        reading.map(|value| scale(value.into())).map_err(Missing::from)
    };
    let utilization = device.utilization_rates().map(|u| [u.gpu, u.memory]).map_err(Missing::from);
    let percent = |nth: usize| utilization.map(|both| f64::from(both[nth]) / 100.0);
    let memory = device.memory_info().map(|m| [m.used, m.free, m.reserved, m.total]);
    let memory = memory.map_err(Missing::from);
    let bytes = |nth: usize| memory.map(|all| all[nth] as f64);
    let energy = device.total_energy_consumption().map(|millijoules| millijoules as f64 / 1e3);
    vec![
        (Field::KernelActive, percent(0)),
        (Field::MemoryActive, percent(1)),
        (Field::MemoryUsed, bytes(0)),
        (Field::MemoryFree, bytes(1)),
        (Field::MemoryReserved, bytes(2)),
        (Field::MemoryTotal, bytes(3)),
        (Field::Power, scaled(device.power_usage(), |milliwatts| milliwatts / 1e3)),
        (Field::Energy, energy.map_err(Missing::from)),
        (Field::Temperature, scaled(device.temperature(TemperatureSensor::Gpu), |celsius| celsius)),
        (Field::MemoryTemperature, field_value(device, NVML_FI_DEV_MEMORY_TEMP)),
        (Field::SmClock, scaled(device.clock_info(Clock::SM), |megahertz| megahertz * 1e6)),
        (Field::MemoryClock, scaled(device.clock_info(Clock::Memory), |megahertz| megahertz * 1e6)),
    ]
}

/// The call, the field and the value each have a status of their own.
fn field_value(device: &Device<'_>, id: u32) -> Result<f64, Missing> {
    let sample = device.field_values_for(&[FieldId(id)])?.pop().ok_or(Missing::Failed)??;
    Ok(match sample.value? {
        SampleValue::F64(value) => value,
        SampleValue::U32(value) => value.into(),
        SampleValue::U64(value) => value as f64,
        SampleValue::I64(value) => value as f64,
    })
}
