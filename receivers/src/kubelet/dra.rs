//! Identifies the GPUs of Kubernetes' dynamic resource allocation (DRA). The kubelet gives only a
//! device's driver, pool and name. The node's ResourceSlices say which GPU has that name.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::pod_resources::ClaimResource;
use crate::devices::PciAddress;
use crate::owners::{CardId, DeviceId, PartId, Unresolved};

/// The DRA drivers whose devices are GPUs.
const DRIVERS: [&str; 2] = ["gpu.nvidia.com", "gpu.amd.com"];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Attribute {
    string: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Device {
    name: String,
    attributes: BTreeMap<String, Attribute>,
    /// In API version `v1beta1`, the attributes are nested under this field.
    basic: Option<Box<Device>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Pool {
    name: String,
    generation: i64,
}

/// The parts of a ResourceSlice's `spec` that are parsed.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct SliceSpec {
    driver: String,
    pool: Pool,
    devices: Option<Vec<Device>>,
}

/// What is kept of one ResourceSlice.
#[derive(Clone, Debug)]
pub(super) struct Slice {
    driver: String,
    pool: Pool,
    /// The GPU behind each device name. `None` if the device's attributes identify no GPU.
    devices: BTreeMap<String, Option<DeviceId>>,
}

impl Device {
    /// Finds the GPU, or the partition of a GPU, that the device's attributes describe.
    fn identify(&self) -> Option<DeviceId> {
        let attributes = &self.basic.as_deref().unwrap_or(self).attributes;
        // An attribute's name may have its driver's domain in front, as in `gpu.amd.com/pciAddr`.
        let text = |name: &str| {
            let found = attributes.iter().find(|(key, _)| key.rsplit('/').next() == Some(name));
            found.map(|(_, value)| value.string.as_str()).filter(|text| !text.is_empty())
        };
        if let Some(address) = text("pciAddr").or_else(|| text("parentPciAddr")) {
            // AMD's devices are called `gpu-<card>-<render minor>`.
            let part = PartId::NamedIfSplit(format!("renderD{}", self.name.rsplit('-').next()?));
            return Some(DeviceId { card: CardId::Address(PciAddress::parse(address)?), part });
        }
        match text("uuid") {
            Some(uuid) => DeviceId::parse(uuid).map(|(device, _)| device),
            // A MIG instance that is created on demand has no UUID yet, only a parent and a
            // profile.
            None => Some(DeviceId {
                card: CardId::Uuid(text("parentUUID")?.into()),
                part: PartId::Profile(text("profile")?.into()),
            }),
        }
    }
}

impl From<SliceSpec> for Slice {
    fn from(SliceSpec { driver, pool, devices }: SliceSpec) -> Self {
        let devices = devices.iter().flatten().filter(|_| DRIVERS.contains(&&*driver));
        let devices = devices.map(|device| (device.name.clone(), device.identify())).collect();
        Self { driver, pool, devices }
    }
}

impl ClaimResource {
    /// Whether the device comes from a GPU driver. An old kubelet names no driver, and then the
    /// device's CDI names decide.
    pub(super) fn is_gpu(&self) -> bool {
        if !self.driver.is_empty() {
            return DRIVERS.contains(&self.driver.as_str());
        }
        self.cdi_devices.iter().any(|cdi| DRIVERS.iter().any(|driver| cdi.name.contains(driver)))
    }

    /// Returns the device's name for messages and keys: `driver/pool/device`, or else its CDI name.
    pub(super) fn id(&self) -> String {
        match (&*self.driver, self.cdi_devices.last()) {
            ("", Some(cdi)) => cdi.name.clone(),
            _ => format!("{}/{}/{}", self.driver, self.pool, self.device),
        }
    }

    /// Looks the device up in the newest generation of its pool's ResourceSlices.
    pub(super) fn identify(&self, slices: Option<&[Slice]>) -> Result<DeviceId, Unresolved> {
        if self.driver.is_empty() {
            return Err(Unresolved::UnknownForm);
        }
        let pool = slices.unwrap_or_default().iter();
        let pool = pool.filter(|slice| slice.driver == self.driver && slice.pool.name == self.pool);
        let newest = pool.clone().map(|slice| slice.pool.generation).max();
        let mut current = pool.filter(|slice| Some(slice.pool.generation) == newest);
        let found = current.find_map(|slice| slice.devices.get(&self.device));
        found.ok_or(Unresolved::NeedsApiServer)?.clone().ok_or(Unresolved::UnknownForm)
    }
}
