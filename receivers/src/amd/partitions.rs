//! Finds an AMD card's compute partitions, in the topology that the kernel's KFD driver publishes.
//!
//! Each partition is one node of the topology, and has an equal share of the card. The model's name
//! is never used, since the same mode gives different numbers of partitions on different cards.

use std::path::Path;

use super::sysfs::{entries, text};
use crate::devices::{Part, PciAddress};

/// Lists the partitions of the card at `address`, whose compute partition mode is `mode`.
/// `directory` is `<DRM class directory>/card<n>/device`.
///
/// The list is empty for a whole card. If a card is partitioned but the topology does not show how,
/// the list has a single part with no name, which stands for the whole card.
pub(super) fn read(directory: &Path, address: &str, mode: &str) -> Vec<Part> {
    if mode == "SPX" {
        return Vec::new();
    }
    let drm = directory.ancestors().nth(2).unwrap_or(directory);
    let mut names = Vec::new();
    if let Some(address) = PciAddress::parse(address) {
        for node in entries(&drm.join("../kfd/kfd/topology/nodes")) {
            if let Some(found) = partition_names(&node, drm, address) {
                names.push(found);
            }
        }
    }
    names.sort();
    // A container may be unable to read the topology nodes of partitions that it was not given. If
    // the mode says how many partitions there are, add the missing ones without names.
    if let Some(count) = partitions_in_mode(mode)
        && (1..count).contains(&names.len())
    {
        names.resize(count, Vec::new());
    }
    if names.len() < 2 {
        let is_partitioned = mode.ends_with("PX");
        if !is_partitioned {
            return Vec::new();
        }
        names = vec![Vec::new()];
    }
    let share = 1.0 / names.len() as f64;
    names.into_iter().map(|names| Part { names, share, ..Part::default() }).collect()
}

/// The number of partitions in a mode that fixes the number. CPX does not: it makes one partition
/// for each compute die.
fn partitions_in_mode(mode: &str) -> Option<usize> {
    match mode {
        "DPX" => Some(2),
        "TPX" => Some(3),
        "QPX" => Some(4),
        _ => None,
    }
}

/// The names that device plugins use for a topology node, or `None` if the node is not a partition
/// of the card at `card`. A partition without a render device has no names.
fn partition_names(node: &Path, drm: &Path, card: PciAddress) -> Option<Vec<String>> {
    let properties = text(&node.join("properties")).ok()?;
    let number = |key: &str| -> Option<u32> {
        let value = |line| str::strip_prefix(line, key)?.strip_prefix(' ')?.trim().parse().ok();
        properties.lines().find_map(value)
    };
    let location = number("location_id")?;
    let address = PciAddress {
        domain: number("domain")?,
        bus: location >> 8 & 0xff,
        device: location >> 3 & 0x1f,
        // The kernel puts a partition's number in the bits of the PCI function.
        function: location & 0x7,
    };
    // Skip the topology nodes of other cards, and those of CPUs, which have the location 0.
    if location == 0 || !address.is_same_device(card) {
        return None;
    }
    let Some(minor) = number("drm_render_minor").filter(|&minor| minor > 0) else {
        return Some(Vec::new());
    };
    // In sysfs, the first partition's render device links to the card's PCI address, and each other
    // partition's links to a device called `amdgpu_xcp_<n>`.
    let render = format!("renderD{minor}");
    let device = std::fs::read_link(drm.join(&render).join("device")).unwrap_or_default();
    let device: String = device.file_name().unwrap_or_default().to_string_lossy().into();
    // Another PCI function of the same device is a separate virtual GPU, and no partition.
    if PciAddress::parse(&device).is_some_and(|other| other != card) {
        return None;
    }
    Some(vec![render, device])
}
