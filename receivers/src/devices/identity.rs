//! What a driver says that a GPU is, and the UUID made up for a GPU that lacks a usable one.

use std::borrow::Cow;

use super::address::PciAddress;

/// Labels that a series has in addition to the device labels.
pub(crate) type Tags = Vec<(Cow<'static, str>, String)>;

/// A GPU's index, UUID, model and versions, as its driver reports them.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Identity {
    pub index: u32,
    /// The driver's UUID for the GPU. It can be empty, all zeros, or the same as another GPU's.
    pub uuid: String,
    pub model: String,
    /// The minor number of the GPU's device file, by which GKE names the GPU.
    pub minor: Option<u32>,
    /// The labels of the GPU's `gpu_info` series.
    pub details: Tags,
}

impl Identity {
    pub(crate) fn detail(&self, label: &str) -> Option<&str> {
        self.details.iter().find(|(key, _)| key == label).map(|(_, value)| value.as_str())
    }

    pub(crate) fn address(&self) -> Option<PciAddress> {
        PciAddress::parse(self.detail("pci_bus_id")?)
    }

    /// Whether the driver gave a real UUID, and not a placeholder such as a row of zeros.
    pub(crate) fn has_uuid(&self) -> bool {
        gpupipe_gpu::cards::is_usable_uuid(&self.uuid)
    }

    /// A UUID made of the machine's name and the GPU's PCI address, or else the GPU's index. Such a
    /// UUID is unique in a fleet, and the same after a restart.
    pub(crate) fn substitute_uuid(&self, node: &str) -> String {
        match self.address() {
            Some(address) => format!("GPU-{node}-{}", address.sysfs_name()),
            None => format!("GPU-{node}-{}", self.index),
        }
    }
}
