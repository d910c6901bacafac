//! The facts about a card that are text, and so are labels of `gpu_info`.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A label of `gpu_info`, and its names in other dialects. DCGM's names are without `DCGM_FI_`.
#[derive(Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Detail {
    pub label: &'static str,
    pub dcgm_id: u16,
    pub dcgm_classic: &'static str,
    pub dcgm_new: &'static str,
    /// The label's attribute name in OpenTelemetry's conventions.
    pub otel: Option<&'static str>,
}

/// A detail is stored as its label.
impl Serialize for Detail {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.label)
    }
}

impl<'de> Deserialize<'de> for &'static Detail {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let label = String::deserialize(deserializer)?;
        let detail = DETAILS.iter().find(|detail| detail.label == label);
        detail.ok_or_else(|| D::Error::custom(format!("`{label}` is no label of `gpu_info`")))
    }
}

const fn detail(
    label: &'static str,
    dcgm_id: u16,
    dcgm_classic: &'static str,
    dcgm_new: &'static str,
    otel: Option<&'static str>,
) -> Detail {
    Detail { label, dcgm_id, dcgm_classic, dcgm_new, otel }
}

/// Every label of `gpu_info` that has a name in another dialect.
#[rustfmt::skip]
pub static DETAILS: &[Detail] = &[
    detail("gpu_uuid", 54, "DEV_UUID", "DEV_GPU_UUID", Some("hw.id")),
    detail("model", 50, "DEV_NAME", "DEV_GPU_NAME", Some("hw.model")),
    detail("pci_bus_id", 57, "DEV_PCI_BUSID", "DEV_PCI_BUS_ID", None),
    detail("driver_version", 1, "DRIVER_VERSION", "SYSTEM_DRIVER_VERSION", Some("hw.driver_version")),
    detail("nvml_version", 2, "NVML_VERSION", "SYSTEM_NVML_VERSION", None),
    detail("brand", 51, "DEV_BRAND", "DEV_GPU_BRAND", None),
    detail("serial", 53, "DEV_SERIAL", "DEV_BOARD_SERIAL", Some("hw.serial_number")),
    detail("vbios_version", 85, "DEV_VBIOS_VERSION", "DEV_VBIOS_VERSION", Some("hw.firmware_version")),
    detail("inforom_oem_version", 56, "DEV_OEM_INFOROM_VER", "DEV_INFOROM_OEM_VERSION", None),
    detail("inforom_ecc_version", 80, "DEV_ECC_INFOROM_VER", "DEV_INFOROM_ECC_VERSION", None),
    detail("inforom_power_version", 81, "DEV_POWER_INFOROM_VER", "DEV_INFOROM_POWER_VERSION", None),
    detail("inforom_image_version", 82, "DEV_INFOROM_IMAGE_VER", "DEV_INFOROM_IMAGE_VERSION", None),
];
