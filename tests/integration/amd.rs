//! Tests of the `amd` receiver, on sysfs captures of real cards and on made-up files.

use std::collections::BTreeMap;
use std::path::Path;

use crate::support::agent::{Agent, table};
use crate::support::{becomes, eventually, needs};

fn agent(sysfs: &Path) -> Agent {
    Agent::start(
        &[&format!(
            "type = 'amd'\ninterval = '100ms'\ntimeout = '1s'\nnode = 'n1'\nsysfs = '{}'",
            sysfs.display()
        )],
        "",
    )
}

#[test]
fn real_cards_read_right() {
    let Some(captures) = needs::data("data/amdgpu-sysfs") else { return };
    // For the RX 6900 XT, the binary `gpu_metrics` table agrees with the sysfs text files on every
    // reading that both have.
    for (card, uuid, model, readings) in [
        ("rx6900xt", "GPU-946d7e1ef9b172dd", "AMD 1002:73BF",
         "gpu_kernel_active_ratio 0.03\ngpu_memory_active_ratio 0\ngpu_memory_used_bytes 668274688
          gpu_memory_total_bytes 17163091968\ngpu_memory_free_bytes 16494817280\ngpu_temperature_celsius 56
          gpu_hotspot_temperature_celsius 59\ngpu_memory_temperature_celsius 54\ngpu_power_watts 36
          gpu_power_limit_watts 289\ngpu_energy_joules_total 269.957\ngpu_sm_clock_hertz 5e8
          gpu_memory_clock_hertz 1e9\ngpu_pcie_replays_total 0\ngpu_memory_used_ratio 0.039\ngpu_up 1"),
        ("vega56", "GPU-n1-0000:0b:00.0", "AMD 1002:687F",
         "gpu_kernel_active_ratio 0\ngpu_memory_used_bytes 16613376\ngpu_memory_total_bytes 8573157376
          gpu_memory_free_bytes 8556544000\ngpu_temperature_celsius 38\ngpu_hotspot_temperature_celsius 38
          gpu_memory_temperature_celsius 39\ngpu_power_watts 8\ngpu_power_limit_watts 260
          gpu_sm_clock_hertz 26e6\ngpu_memory_clock_hertz 167e6\ngpu_pcie_replays_total 0
          gpu_memory_used_ratio 0.002\ngpu_up 1"),
        ("phoenix", "GPU-n1-0000:64:00.0", "AMD 1002:15BF",
         "gpu_kernel_active_ratio 0\ngpu_memory_used_bytes 1272893440\ngpu_memory_total_bytes 4294967296
          gpu_memory_free_bytes 3022073856\ngpu_temperature_celsius 25\ngpu_power_watts 3.103
          gpu_sm_clock_hertz 8e8\ngpu_memory_used_ratio 0.296\ngpu_up 1"),
    ] {
        let agent = agent(&captures.join(card));
        agent.shows("gpu_info", "gpu gpu_uuid model vendor", &[&format!("0 {uuid} {model} amd 1")]);
        let mut found = BTreeMap::new();
        for (mut labels, value) in agent.current("gpu=0") {
            labels.retain(|key, _| key == "__name__");
            if labels["__name__"] != "gpu_info" {
                found.insert(labels, (value * 1e3).round() / 1e3);
            }
        }
        assert_eq!(table("", readings), found);
    }
}

/// Atomically replaces a file under `sysfs`, creating its folder if needed.
fn write(sysfs: &Path, name: &str, bytes: impl AsRef<[u8]>) {
    let path = sysfs.join(name);
    let temporary = sysfs.join("temporary");
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&temporary, bytes).unwrap();
    std::fs::rename(temporary, path).unwrap();
}

/// Writes the sysfs files of one card. `uevent` is written last, since it makes the card visible to
/// the receiver.
fn add_card(sysfs: &Path, number: u32) {
    for (name, text) in [
        ("unique_id", &*format!("a{number}\n")),
        ("product_name", "MI300X\n"),
        ("gpu_busy_percent", "50\n"),
        ("hwmon/hwmon3/temp2_label", "junction\n"),
        ("hwmon/hwmon3/temp2_input", "71000\n"),
        ("ras/umc_err_count", "ue: 1\nce: 20\nde: 0\n"),
        ("ras/gfx_err_count", "ue: 2\nce: 3\n"),
        ("uevent", &format!("DRIVER=amdgpu\nPCI_SLOT_NAME=0000:{number:02}:00.0\n")),
    ] {
        write(sysfs, &format!("card{number}/device/{name}"), text);
    }
}

#[test]
fn ecc_and_xgmi_are_summed_and_a_broken_block_lowers_nothing() {
    let sysfs = tempfile::tempdir().unwrap();
    add_card(sysfs.path(), 1);
    let metrics = |kib: u64| {
        let mut bytes = [&[104, 1, 1, 5][..], &[0xff; 356]].concat();
        bytes[176..184].copy_from_slice(&kib.to_le_bytes());
        bytes[240..248].copy_from_slice(&(2 * kib).to_le_bytes());
        write(sysfs.path(), "card1/device/gpu_metrics", bytes);
    };
    metrics(1000);
    let agent = agent(sysfs.path());
    agent.shows("gpu_ecc_errors_total", "type", &["correctable 23", "uncorrectable 3"]);
    agent.shows("gpu_temperature_celsius", "", &["71"]);
    agent.shows("gpu_link_bytes_per_second", "", &["0"]);
    metrics(2000);
    let rates = eventually(|| {
        let rates = ["_receive", "_transmit", ""].map(|direction| {
            agent.backend.samples().sum(&format!("gpu_link{direction}_bytes_per_second"))
        });
        if rates.contains(&0.0) { Err(rates) } else { Ok(rates) }
    });
    assert_eq!(rates.map(|rate| (rate / rates[0]).round()), [1.0, 2.0, 3.0]);

    write(sysfs.path(), "card1/device/ras/gfx_err_count", "garbage");
    becomes(|| agent.history("gpu_ecc_errors_total type=correctable"), "23 stale");
}

#[test]
fn cards_that_come_sleep_hang_and_go_are_followed() {
    let folder = tempfile::tempdir().unwrap();
    let sysfs = folder.path();
    let keys = "gpu gpu_uuid";
    write(sysfs, "card0/device/uevent", "DRIVER=i915\nPCI_SLOT_NAME=0000:00:02.0\n");
    let agent = agent(sysfs);
    agent.gpupipe.process.logged("there is no AMD GPU in");
    for number in 1..=3 {
        add_card(sysfs, number);
    }
    agent.shows("gpu_up", keys, &["0 GPU-a1 1", "1 GPU-a2 1", "2 GPU-a3 1"]);

    write(sysfs, "card3/device/current_compute_partition", "CPX\n");
    agent.shows("gpu_info gpu=2", "compute_partition", &["CPX 1"]);

    std::fs::rename(sysfs.join("card1"), sysfs.join("gone")).unwrap();
    agent.shows("gpu_up", keys, &["0 GPU-a1 0", "1 GPU-a2 1", "2 GPU-a3 1"]);
    write(sysfs, "card2/device/power/runtime_status", "suspended\n");
    agent.shows("gpu_kernel_active_ratio", "gpu", &["2 0.5"]);

    // Simulate a hung driver: opening a pipe with no writer blocks.
    let pipe = sysfs.join("card3/device/gpu_metrics");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RUSR).unwrap();
    agent.shows("gpu_up", keys, &["0 GPU-a1 0", "1 GPU-a2 1", "2 GPU-a3 0"]);
    agent.wait_for_more_points("gpu_up gpu=1", 3);
}
