//! Reads a GPU's identity and its MIG devices from NVML.

use gpupipe_gpu::partition;

use super::library::{Code, Device, Library, Result};
use crate::devices::{Identity, Instance, Missing, Part};

/// The names of the brands, indexed by `nvmlBrandType_t` and spelt as DCGM spells them.
const BRANDS: [&str; 17] = [
    "Unknown",
    "Quadro",
    "Tesla",
    "NVS",
    "Grid",
    "GeForce",
    "Titan",
    "NVIDIA Virtual Applications",
    "NVIDIA Virtual PC",
    "NVIDIA Virtual Compute Server",
    "NVIDIA RTX Virtual Workstation",
    "NVIDIA vGaming",
    "Quadro RTX",
    "NVIDIA RTX",
    "NVIDIA",
    "GeForce RTX",
    "Titan RTX",
];
const MAX_MIG_SLOTS: u32 = 64;

/// Whether asking again would give the same failure.
fn is_permanent(code: Code) -> bool {
    matches!(code.into(), Missing::Unsupported | Missing::NoPermission)
}

/// The UUID of a GPU or MIG device, or an empty string if the driver has no UUID for the device.
pub(super) fn uuid(device: Device<'_>) -> Result<String> {
    match device.uuid() {
        Err(Code::NOT_SUPPORTED | Code::FUNCTION_NOT_FOUND) => Ok(String::new()),
        uuid => uuid,
    }
}

/// Reads a GPU's identity, and returns with it whether the identity is complete. An incomplete
/// identity is worth reading again. A temporary failure to read the UUID or the model is an error,
/// since an empty device label would start new series.
pub(super) fn read(library: &Library, device: Device<'_>, index: u32) -> Result<(Identity, bool)> {
    let uuid = uuid(device)?;
    let model = device
        .name()
        .or_else(|code| if is_permanent(code) { Ok(String::new()) } else { Err(code) })?;
    let brand = |brand: u32| BRANDS.get(brand as usize).copied().unwrap_or_default().to_owned();
    let details = [
        ("vendor", Ok("nvidia".into())),
        ("pci_bus_id", device.pci_bus_id()),
        ("driver_version", library.driver_version()),
        ("nvml_version", library.nvml_version()),
        ("brand", device.brand().map(brand)),
        ("serial", device.serial()),
        ("vbios_version", device.vbios_version()),
        ("inforom_oem_version", device.inforom_version(0)),
        ("inforom_ecc_version", device.inforom_version(1)),
        ("inforom_power_version", device.inforom_version(2)),
        ("inforom_image_version", device.inforom_image_version()),
    ];
    let minor = device.minor_number();
    let failures = details.iter().filter_map(|(_, text)| text.as_ref().err().copied());
    let complete = failures.chain(minor.err()).all(is_permanent);
    let details = details.into_iter().filter_map(|(label, text)| Some((label.into(), text.ok()?)));
    Ok((Identity { index, uuid, model, minor: minor.ok(), details: details.collect() }, complete))
}

/// A MIG compute instance, which is the unit that a pod is given. The compute instances of one GPU
/// instance share that GPU instance's memory and counters.
pub(super) struct MigDevice<'a> {
    pub device: Device<'a>,
    pub instance: Instance,
    pub compute_instance: u32,
    pub uuid: String,
    /// The compute instance's profile, which can be smaller than the profile of its GPU instance.
    pub profile: String,
}

impl MigDevice<'_> {
    pub(super) fn part(&self, model: &str) -> Part {
        let names = if self.uuid.is_empty() { Vec::new() } else { vec![self.uuid.clone()] };
        Part {
            compute_instance: Some(self.compute_instance),
            names,
            share: partition::share(model, &self.profile).unwrap_or_default(),
            instance: Some(self.instance.clone()),
        }
    }
}

/// Lists a GPU's MIG devices. The list is empty if MIG is off or this process may not see them.
pub(super) fn mig_devices(gpu: Device<'_>) -> Result<Vec<MigDevice<'_>>> {
    let walk = || {
        let slots = if gpu.is_partitioned()? { gpu.mig_slots()?.min(MAX_MIG_SLOTS) } else { 0 };
        let mut found = Vec::new();
        for slot in 0..slots {
            match gpu.mig_device(slot).and_then(describe) {
                Ok(device) => found.push(device),
                Err(code) if code == Code::NOT_FOUND || is_permanent(code) => {}
                Err(code) => return Err(code),
            }
        }
        Ok(found)
    };
    walk().or_else(|code| if is_permanent(code) { Ok(Vec::new()) } else { Err(code) })
}

fn describe(device: Device<'_>) -> Result<MigDevice<'_>> {
    let name = device.name()?;
    let profile = name.rsplit_once("MIG ").map_or("", |(_, profile)| profile);
    // A compute instance that has only part of its GPU instance is called `1c.3g.40gb`.
    let is_count = |text: &str| text.parse::<u8>().is_ok();
    let whole =
        profile.split_once("c.").filter(|(n, _)| is_count(n)).map_or(profile, |(_, rest)| rest);
    Ok(MigDevice {
        device,
        instance: Instance { id: device.gpu_instance()?, profile: whole.into() },
        profile: profile.into(),
        compute_instance: device.compute_instance()?,
        uuid: uuid(device)?,
    })
}
