//! A card's compute partitions, from the topology that the kernel's KFD driver publishes.

use std::path::Path;

use super::card::{entries, text};
use crate::devices::{Part, PciAddress};

/// Empty if the card at `address` is whole. Without the topology, its parts are one with no name.
/// `directory` is `<DRM class directory>/card<n>/device`.
pub(super) fn read(directory: &Path, address: &str, mode: &str) -> Vec<Part> {
    if !mode.ends_with("PX") || mode == "SPX" {
        return Vec::new();
    }
    let drm = directory.ancestors().nth(2).unwrap_or(directory);
    let names = |node: &Path| {
        let properties = text(&node.join("properties")).ok()?;
        let number = |key: &str| {
            let value = |line| str::strip_prefix(line, key)?.strip_prefix(' ')?.trim().parse().ok();
            properties.lines().find_map(value)
        };
        // The low three bits of the location number the partition.
        let location: u32 = number("location_id")?;
        let own = PciAddress([number("domain")?, location >> 8 & 0xff, location >> 3 & 0x1f]);
        let render = format!("renderD{}", number("drm_render_minor").filter(|&minor| minor > 0)?);
        // The first partition's device is the card, and the others' is `amdgpu_xcp_<n>`.
        let device = std::fs::read_link(drm.join(&render).join("device")).unwrap_or_default();
        let device = device.file_name().unwrap_or_default().to_string_lossy().into();
        (PciAddress::parse(address) == Some(own)).then(|| vec![render, device])
    };
    let nodes = entries(&drm.join("../kfd/kfd/topology/nodes"));
    let mut names: Vec<_> = nodes.iter().filter_map(|node| names(node)).collect();
    names.sort();
    names.resize(names.len().max(1), Vec::new());
    let share = 1.0 / names.len() as f64;
    names.into_iter().map(|names| Part { names, share, ..Part::default() }).collect()
}
