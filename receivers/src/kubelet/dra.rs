//! Dynamic resource allocation. The kubelet gives a device's driver, pool and name, and only the
//! node's ResourceSlices say which GPU that is.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::pod_resources::ClaimResource;
use crate::devices::PciAddress;
use crate::owners::{CardId, DeviceId, PartId, Unresolved};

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
    /// Where `v1beta1` has the attributes.
    basic: Option<Box<Device>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Pool {
    name: String,
    generation: i64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct SliceSpec {
    driver: String,
    pool: Pool,
    devices: Option<Vec<Device>>,
}

#[derive(Clone, Debug)]
pub(super) struct Slice {
    driver: String,
    pool: Pool,
    devices: BTreeMap<String, Option<DeviceId>>,
}

impl Device {
    fn identify(&self) -> Option<DeviceId> {
        let attributes = &self.basic.as_deref().unwrap_or(self).attributes;
        // A name may have its driver's domain in front.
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
            // An instance that is made on demand.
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
    pub(super) fn is_gpu(&self) -> bool {
        match &*self.driver {
            "" => {
                self.cdi_devices.iter().any(|cdi| DRIVERS.iter().any(|own| cdi.name.contains(own)))
            }
            driver => DRIVERS.contains(&driver),
        }
    }

    pub(super) fn id(&self) -> String {
        match (&*self.driver, self.cdi_devices.last()) {
            ("", Some(cdi)) => cdi.name.clone(),
            _ => format!("{}/{}/{}", self.driver, self.pool, self.device),
        }
    }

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
