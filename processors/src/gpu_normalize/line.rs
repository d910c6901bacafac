//! Sorts the labels of an exporter's line into its device's, its holder's, its card's details, and
//! the rest, which pass through.

use std::collections::BTreeSet;

use gpupipe_gpu::cards::{self, Unplaced, is_usable_uuid, stand_in_uuid, usable_uuid};
use gpupipe_gpu::catalogue::Scope;
use gpupipe_gpu::dcgm::{self, Meaning};
use gpupipe_gpu::holder::DEVICE_LABELS;
use gpupipe_gpu::partition;
use gpupipe_model::store::SeriesView;
use gpupipe_model::{Attribute, Labels, Origin};

use super::owner;
use super::vocabulary::{Sense, Vendor};

/// An exporter's labels that the device labels replace.
const REPLACED: [&str; 20] = [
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

/// An exporter's labels that go to `gpu_info`, and their names there.
const DETAILS: [(&str, &str); 7] = [
    ("pci_bus_id", "pci_bus_id"),
    ("serial_number", "serial"),
    ("SERIAL_NUMBER", "serial"),
    ("driver_version", "driver_version"),
    ("vbios_version", "vbios_version"),
    ("gpu_compute_partition_type", "compute_partition"),
    ("gpu_memory_partition_type", "memory_partition"),
];

/// A MIG instance, or one of AMD's compute partitions.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Instance {
    pub id: String,
    pub profile: String,
}

pub(super) struct Line {
    /// The card's device labels.
    pub device: Labels,
    pub instance: Option<Instance>,
    /// It is one of AMD's later partitions, which repeat the card's figures as 0.
    pub is_echo: bool,
    pub details: Labels,
    /// The point attributes that pass through.
    pub context: Labels,
    /// With the resource attributes that pass through.
    pub origin: Origin,
}

pub(super) fn first<'a>(series: SeriesView<'a>, keys: &[&str]) -> &'a str {
    keys.iter().map(|key| series.label(key)).find(|value| !value.is_empty()).unwrap_or_default()
}

/// A `node` label comes from service discovery. `Hostname` is often just the exporter's pod.
pub(super) fn node<'a>(series: SeriesView<'a>) -> &'a str {
    first(series, &["node", "Hostname", "hostname", "HOSTNAME"])
}

/// Whether a label says nothing about the device or its holder, and so passes through.
pub(super) fn is_context(key: &str, owner_labels: &BTreeSet<String>) -> bool {
    !(DEVICE_LABELS.contains(&key)
        || REPLACED.contains(&key)
        || DETAILS.iter().any(|(known, _)| *known == key)
        || key.starts_with(dcgm::PREFIX)
        || owner::is_label(key)
        || owner_labels.contains(key))
}

/// A series' point attributes and origin, with only the labels that `keeps`.
pub(super) fn keeping(series: SeriesView<'_>, keeps: impl Fn(&str) -> bool) -> (Labels, Origin) {
    let kept = |labels: &Labels| -> Labels {
        labels.as_received().filter(|label| keeps(label.key)).map(Attribute::from).collect()
    };
    let mut origin = series.origin.clone();
    if let Some(resource) = &mut origin.resource {
        resource.attributes = kept(&resource.attributes);
    }
    (kept(series.attrs), origin)
}

impl Line {
    /// Why the line's labels do not tell its card from all others, if they do not.
    pub(super) fn unplaced(&self) -> Option<Unplaced> {
        if self.device.get("gpu_uuid").is_some() {
            None
        } else if self.device.get("gpu").is_some() {
            Some(Unplaced::NoNodeLabel)
        } else {
            Some(Unplaced::NoCardLabel)
        }
    }

    pub(super) fn read(
        series: SeriesView<'_>,
        sense: &Sense,
        owner_labels: &BTreeSet<String>,
    ) -> Self {
        let keeps = |key: &str| is_context(key, owner_labels) && !sense.consumed.contains(&key);
        let (context, origin) = keeping(series, keeps);
        let (index, uuid, instance) = match sense.vendor {
            Vendor::Nvidia => nvidia_device(series),
            Vendor::Amd => amd_device(series),
        };
        let model = first(
            series,
            &["modelName", "model_name", "card_series", "card_model", "CARD_MODEL", "model"],
        );
        let is_cards = sense
            .field
            .is_some_and(|field| field.row().scope == Scope::Card && !field.row().health);
        let is_later = |own: &Instance| sense.vendor == Vendor::Amd && own.id != "0";
        Self {
            device: Labels::from_pairs([
                ("gpu", &*index),
                ("gpu_uuid", &uuid),
                ("model", model),
                ("node", node(series)),
            ]),
            is_echo: is_cards && instance.as_ref().is_some_and(is_later),
            instance,
            details: details(series, sense.vendor),
            context,
            origin,
        }
    }
}

fn details(series: SeriesView<'_>, vendor: Vendor) -> Labels {
    let detail = |key: &str, value: &str| match (
        DETAILS.iter().find(|(known, _)| *known == key),
        dcgm::meaning(key),
    ) {
        // As the kernel writes them.
        (Some((_, own)), _) if own.ends_with("_partition") => {
            Some((own.to_string(), value.to_uppercase()))
        }
        (Some((_, own)), _) => Some((own.to_string(), value.into())),
        (_, Some(Meaning::Detail(detail))) => {
            (!DEVICE_LABELS.contains(&detail.label)).then(|| (detail.label.into(), value.into()))
        }
        _ => key.starts_with(dcgm::PREFIX).then(|| (key.into(), value.into())),
    };
    let found: Vec<(String, String)> =
        series.labels().filter_map(|label| detail(label.key, label.value)).collect();
    let vendor = if vendor == Vendor::Amd { "amd" } else { "nvidia" };
    let found = found.iter().filter(|(_, value)| !value.starts_with("<<<"));
    Labels::from_pairs(found.map(|(key, value)| (&**key, &**value)).chain([("vendor", vendor)]))
}

fn nvidia_device(series: SeriesView<'_>) -> (String, String, Option<Instance>) {
    let (id, profile) = (series.label("GPU_I_ID"), series.label("GPU_I_PROFILE"));
    let instance = (!id.is_empty()).then(|| Instance { id: id.into(), profile: profile.into() });
    let machine = cards::machine(series);
    let slot = first(series, &["gpu", "pci_bus_id", "device"]);
    let uuid = match usable_uuid(series) {
        Some(uuid) => uuid.into(),
        None if machine.is_empty() || slot.is_empty() => String::new(),
        None => stand_in_uuid(machine, slot),
    };
    (series.label("gpu").into(), uuid, instance)
}

/// AMD's exporter gives a UUID only if asked to, and numbers each partition as a GPU of its own.
fn amd_device(series: SeriesView<'_>) -> (String, String, Option<Instance>) {
    let (id, mode) = (
        series.label("gpu_partition_id"),
        series.label("gpu_compute_partition_type").to_lowercase(),
    );
    let partition = id.parse::<u32>().ok().filter(|_| partition::share("", &mode).is_some());
    let own_index = first(series, &["gpu_id", "GPU_ID"]);
    let card_index =
        own_index.parse::<u32>().ok().zip(partition).and_then(|(own, nth)| own.checked_sub(nth));
    let index = card_index.map_or(own_index.into(), |index| index.to_string());
    let serial = first(series, &["serial_number", "SERIAL_NUMBER"]);
    let uuid = match first(series, &["gpu_uuid", "GPU_UUID"]) {
        uuid if is_usable_uuid(uuid) && partition.is_none() => uuid.into(),
        _ if serial.contains(|c: char| matches!(c, '1'..='9')) => format!("GPU-{serial}"),
        _ => stand_in_uuid(cards::machine(series), &index),
    };
    (index, uuid, partition.map(|_| Instance { id: id.into(), profile: mode }))
}
