//! Tests of AMD cards' UUIDs and partitions, on made-up sysfs trees.

use std::path::Path;
use std::time::Duration;

use super::Amd;
use crate::devices::{Driver, DriverGuard, Report, XidInbox};

const ADDRESS: &str = "0000:1a:00.0";

fn write(sys: &Path, name: &str, text: &str) {
    let path = sys.join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}

/// A sysfs tree with one card that has these files.
fn machine(files: &[(&str, &str)]) -> tempfile::TempDir {
    let sys = tempfile::tempdir().unwrap();
    let uevent = format!("DRIVER=amdgpu\nPCI_SLOT_NAME={ADDRESS}\n");
    write(sys.path(), "drm/card0/device/uevent", &uevent);
    for (name, text) in files {
        write(sys.path(), &format!("drm/card0/device/{name}"), text);
    }
    sys
}

/// Adds a topology node on the card's PCI device. An empty `device` gives it no render device.
fn add_node(sys: &Path, number: u32, device: &str) {
    let minor = if device.is_empty() { 0 } else { 128 + number };
    let properties = format!("location_id {}\ndomain 0\ndrm_render_minor {minor}", 0x1a00 + number);
    write(sys, &format!("kfd/kfd/topology/nodes/{number}/properties"), &properties);
    if !device.is_empty() {
        let render = sys.join(format!("drm/renderD{minor}"));
        std::fs::create_dir(&render).unwrap();
        std::os::unix::fs::symlink(format!("../../../{device}"), render.join("device")).unwrap();
    }
}

fn read(sys: &Path) -> Report {
    let mut driver = Amd::new(sys.join("drm"), Duration::from_secs(1));
    let session = driver.open(&DriverGuard::default(), &XidInbox::default()).unwrap();
    session.probes()[0].lock().read()
}

fn shares(mode: &str, devices: &[&str]) -> Vec<f64> {
    let sys = machine(&[("current_compute_partition", mode), ("product_name", "MI300X")]);
    for (number, device) in (0..).zip(devices) {
        add_node(sys.path(), number, device);
    }
    read(sys.path()).parts.unwrap().iter().map(|part| part.share).collect()
}

#[test]
fn a_unique_id_of_zero_is_no_uuid() {
    for id in ["", "0", "0000000000000000", "0x0"] {
        let identity = read(machine(&[("unique_id", id)]).path()).identity.unwrap();
        assert!(!identity.has_uuid(), "{id:?}");
        assert_eq!(identity.substitute_uuid("n1"), "GPU-n1-0000:1a:00.0");
    }
    assert_eq!(read(machine(&[("unique_id", "0a10")]).path()).identity.unwrap().uuid, "GPU-0a10");
}

#[test]
fn a_partitions_share_follows_from_the_number_of_partitions_and_not_the_model() {
    for count in 2..=8 {
        let mut devices = vec!["amdgpu_xcp_1"; count];
        devices[0] = ADDRESS;
        for mode in ["CPX", "UNKNOWN", ""] {
            assert_eq!(shares(mode, &devices), vec![1.0 / count as f64; count], "{mode}");
        }
    }
}

#[test]
fn partitions_that_cannot_be_named_or_seen_still_count() {
    assert_eq!(shares("CPX", &[ADDRESS, "amdgpu_xcp_1", "amdgpu_xcp_2", ""]), [0.25; 4]);
    assert_eq!(shares("QPX", &[ADDRESS]), [0.25; 4]);
}

#[test]
fn a_whole_card_has_no_partitions() {
    for mode in ["SPX", ""] {
        assert!(shares(mode, &[ADDRESS]).is_empty());
        assert!(shares(mode, &[ADDRESS, "0000:1a:00.1"]).is_empty());
    }
}

#[test]
fn a_lone_visible_partition_is_not_named_as_the_whole_card() {
    let sys = machine(&[("current_compute_partition", "CPX")]);
    add_node(sys.path(), 3, "amdgpu_xcp_2");
    let parts = read(sys.path()).parts.unwrap();
    assert!(parts.len() == 1 && parts[0].names.is_empty());
}
