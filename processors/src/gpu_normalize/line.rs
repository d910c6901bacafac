//! Sorts the labels of an exporter's line into four groups: the device's labels, the holder's
//! labels, the details for `gpu_info`, and the context labels, which pass through.

use std::collections::BTreeSet;

use gpupipe_gpu::cards::{self, is_usable_uuid, stand_in_uuid, usable_uuid};
use gpupipe_gpu::catalogue::Scope;
use gpupipe_gpu::dcgm::{self, Meaning};
use gpupipe_gpu::holder::DEVICE_LABELS;
use gpupipe_gpu::partition;
use gpupipe_model::store::SeriesView;
use gpupipe_model::{Labels, Origin};
use serde::{Deserialize, Serialize};

use super::labels;
use super::mapping::{Mapping, Vendor};
use super::owner;

/// The exporters' labels that are dropped, because the portable device labels replace them.
const REPLACED_LABELS: [&str; 20] = [
    "model_name",
    "UUID",
    "uuid",
    "device",
    "modelName",
    "Hostname",
    "hostname",
    "GPU_I_ID",
    "GPU_I_PROFILE",
    "GPU_UUID",
    "GPU_ID",
    "gpu_id",
    "HOSTNAME",
    "card_model",
    "CARD_MODEL",
    "card_series",
    "card_vendor",
    "gpu_partition_id",
    "kfd_process_id",
    "deployment_mode",
];

/// The exporters' labels that move to `gpu_info`, each with its name on `gpu_info`.
const DETAIL_LABELS: [(&str, &str); 7] = [
    ("pci_bus_id", "pci_bus_id"),
    ("serial_number", "serial"),
    ("SERIAL_NUMBER", "serial"),
    ("driver_version", "driver_version"),
    ("vbios_version", "vbios_version"),
    ("gpu_compute_partition_type", "compute_partition"),
    ("gpu_memory_partition_type", "memory_partition"),
];

/// A MIG instance, or one of AMD's compute partitions.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(super) struct Instance {
    pub id: String,
    pub profile: String,
}

impl Instance {
    /// The portable labels that identify the instance within its card.
    pub(super) fn labels(&self) -> [(&str, &str); 2] {
        [("gpu_instance", &self.id), ("mig_profile", &self.profile)]
    }
}

/// The labels of an exporter's line, other than the holder's labels, sorted by what they describe.
pub(super) struct Line {
    /// The portable labels that identify the card: `gpu`, `gpu_uuid`, `model` and `node`.
    pub device: Labels,
    pub instance: Option<Instance>,
    /// Whether the line is a whole-card metric on an AMD partition other than the first. AMD's
    /// exporter gives 0 for such a line.
    pub is_partition_placeholder: bool,
    /// The labels for the card's `gpu_info`.
    pub details: Labels,
    /// The point attributes that pass through to the card's series.
    pub context: Labels,
    /// The line's origin, with only the resource attributes that pass through.
    pub origin: Origin,
}

/// How a line identifies its device, whichever vendor's labels it has.
struct Device {
    /// The card's index on its machine.
    index: String,
    /// The card's UUID, or a substitute. Empty if the labels are not enough to make a substitute.
    uuid: String,
    instance: Option<Instance>,
}

/// Whether a label says nothing about the device or its holder, and so passes through.
pub(super) fn is_context(key: &str, owner_labels: &BTreeSet<String>) -> bool {
    !(DEVICE_LABELS.contains(&key)
        || REPLACED_LABELS.contains(&key)
        || DETAIL_LABELS.iter().any(|(known, _)| *known == key)
        || key.starts_with(dcgm::PREFIX)
        || owner::is_holder_label(key)
        || owner_labels.contains(key))
}

impl Line {
    /// Sorts a series' labels. `owner_labels` names more labels that belong to a holder.
    pub(super) fn read(
        series: SeriesView<'_>,
        mapping: &Mapping,
        owner_labels: &BTreeSet<String>,
    ) -> Self {
        let keep = |key: &str| match key {
            "gpu_partition_id" => partition_without_mode(series).is_some(),
            _ => is_context(key, owner_labels) && !mapping.consumed.contains(&key),
        };
        let (context, origin) = labels::filtered(series, keep);
        let Device { index, uuid, instance } = match mapping.vendor {
            Vendor::Nvidia => nvidia_device(series),
            Vendor::Amd => amd_device(series),
        };
        let model = series.first_label(&[
            "modelName",
            "model_name",
            "card_series",
            "card_model",
            "CARD_MODEL",
            "model",
        ]);
        let is_card_metric = mapping
            .field
            .is_some_and(|field| field.row().scope == Scope::Card && !field.row().health);
        let is_later_partition = mapping.vendor == Vendor::Amd
            && instance.as_ref().is_some_and(|instance| instance.id != "0");
        Self {
            device: Labels::from_pairs([
                ("gpu", &*index),
                ("gpu_uuid", &uuid),
                ("model", model),
                ("node", labels::node(series)),
            ]),
            is_partition_placeholder: is_card_metric && is_later_partition,
            instance,
            details: details(series, mapping.vendor),
            context,
            origin,
        }
    }
}

/// The labels that a line contributes to its card's `gpu_info`.
pub(super) fn details(series: SeriesView<'_>, vendor: Vendor) -> Labels {
    let mut found: Vec<(&str, String)> = Vec::new();
    for label in series.labels() {
        // DCGM writes `<<<NULL>>>` and the like for a text that it could not read.
        if label.value.starts_with("<<<") {
            continue;
        }
        if let Some(&(_, name)) = DETAIL_LABELS.iter().find(|(key, _)| *key == label.key) {
            // Partition modes are put in upper case, as the kernel writes them.
            let is_mode = name.ends_with("_partition");
            found.push((
                name,
                if is_mode { label.value.to_uppercase() } else { label.value.into() },
            ));
        } else if let Some(Meaning::Detail(detail)) = dcgm::meaning(label.key) {
            if !DEVICE_LABELS.contains(&detail.label) {
                found.push((detail.label, label.value.into()));
            }
        } else if label.key.starts_with(dcgm::PREFIX) {
            found.push((label.key, label.value.into()));
        }
    }
    let vendor = if vendor == Vendor::Amd { "amd" } else { "nvidia" };
    let found = found.iter().map(|(key, value)| (*key, value.as_str()));
    Labels::from_pairs(found.chain([("vendor", vendor)]))
}

fn nvidia_device(series: SeriesView<'_>) -> Device {
    let id = series.label("GPU_I_ID");
    let profile = series.label("GPU_I_PROFILE");
    let instance = (!id.is_empty()).then(|| Instance { id: id.into(), profile: profile.into() });
    let machine = cards::machine(series);
    let slot = series.first_label(&["gpu", "pci_bus_id", "device"]);
    let uuid = match usable_uuid(series) {
        Some(uuid) => uuid.into(),
        None if machine.is_empty() || slot.is_empty() => String::new(),
        None => stand_in_uuid(machine, slot),
    };
    Device { index: series.label("gpu").into(), uuid, instance }
}

/// The partition number of a line from AMD's exporter, if the number is above 0 and the line does
/// not give the partition mode. Such a line is treated as describing the whole card, and keeps
/// `gpu_partition_id` so that it stays a series of its own.
fn partition_without_mode(series: SeriesView<'_>) -> Option<u32> {
    let nth = series.label("gpu_partition_id").parse::<u8>().ok().filter(|&nth| nth > 0)?;
    let mode = series.label("gpu_compute_partition_type").to_lowercase();
    let has_mode = matches!(&*mode, "spx" | "none") || partition::share("", &mode).is_some();
    (!has_mode).then_some(nth.into())
}

/// Identifies the device of a line from AMD's exporter. That exporter gives a UUID only if it is
/// asked to, and numbers each partition as a separate GPU.
fn amd_device(series: SeriesView<'_>) -> Device {
    let id = series.label("gpu_partition_id");
    let mode = series.label("gpu_compute_partition_type").to_lowercase();
    let partition = id.parse::<u32>().ok().filter(|_| partition::share("", &mode).is_some());
    // A card's index is the `gpu_id` of its first partition.
    let gpu_id = series.first_label(&["gpu_id", "GPU_ID"]);
    let nth = partition.or_else(|| partition_without_mode(series));
    let card_index = nth.and_then(|nth| gpu_id.parse::<u32>().ok()?.checked_sub(nth));
    let index = card_index.map_or(gpu_id.into(), |index| index.to_string());
    let serial = series.first_label(&["serial_number", "SERIAL_NUMBER"]);
    let uuid = match series.first_label(&["gpu_uuid", "GPU_UUID"]) {
        uuid if is_usable_uuid(uuid) && partition.is_none() => uuid.into(),
        _ if serial.contains(|c: char| matches!(c, '1'..='9')) => format!("GPU-{serial}"),
        _ if cards::machine(series).is_empty() => String::new(),
        _ => stand_in_uuid(cards::machine(series), &index),
    };
    Device { index, uuid, instance: partition.map(|_| Instance { id: id.into(), profile: mode }) }
}
