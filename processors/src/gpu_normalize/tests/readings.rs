//! Tests of how `gpu_normalize` converts readings, counts XIDs and follows cards over time.

use super::scraper::{CARD, NONE, Scraper, shared};
use crate::gpu_normalize::Config;
use crate::testing::{FakeBackend, Harness};

#[test]
fn every_exporter_version_gives_the_same_series() {
    let outputs = [
        ("gpu=0 UUID=U Hostname=n namespace=ml pod=a", "DEV_GPU_UTIL 57\nDEV_FB_USED 2\nDEV_TOTAL_ENERGY_CONSUMPTION 1500\nDEV_SM_CLOCK 1980\nDEV_XID_ERRORS 48\nDEV_CLOCK_THROTTLE_REASONS 4"),
        ("gpu=0 UUID=U hostname=n namespace=ml pod=a", "DEV_GPU_UTIL_RATIO 0.57\nDEV_FB_USED_BYTES 2097152\nDEV_GPU_ENERGY_JOULES_TOTAL 1.5\nDEV_SM_CLOCK_HERTZ 1980000000\nDEV_XID_ERROR err_code=48 err_msg=x 48\nDEV_CLOCKS_EVENT_REASONS 4"),
        ("gpu=0 uuid=U node=n pod_namespace=ml pod_name=a pod=own", "dcgm_gpu_utilization 57\ndcgm_fb_used 2\ndcgm_total_energy_consumption_total 1500\ndcgm_sm_clock 1980\ndcgm_xid_errors 48\nDEV_CLOCK_THROTTLE_REASONS 4"),
    ]
    .map(|(labels, text)| Scraper::new().scrape(labels, text).0.clone());
    assert_eq!(outputs[0], outputs[1]);
    assert_eq!(outputs[0], outputs[2]);
    assert_eq!(outputs[0]["gpu_energy_joules_total gpu=0 gpu_uuid=U node=n"], [(10.0, Some(1.5))]);
    assert_eq!(outputs[0]["gpu_throttle_reasons gpu=0 gpu_uuid=U node=n"], [(10.0, Some(4.0))]);
}

#[test]
fn blanks_and_impossible_values_end_a_series() {
    let mut page = Scraper::new();
    page.scrape(CARD, "DEV_GPU_TEMP 50\nDEV_POWER_VIOLATION 281474976710656");
    let out = page.scrape(
        CARD,
        "DEV_GPU_TEMP 2147483634\nDEV_POWER_VIOLATION 9223372036854775794\nDEV_POWER_USAGE 140737488355330\n\
         DEV_MEMORY_TEMP 0\nDEV_GPU_UTIL 250\nDEV_SM_CLOCK NaN\nDEV_PCIE_LINK_GEN 2147483632\nPROF_SM_ACTIVE 1.004",
    );
    assert_eq!(out.history("gpu_temperature_celsius"), "50@10 stale@20");
    assert_eq!(out.history("gpu_throttle_seconds_total"), "281474.976710656@10 stale@20");
    let names = out.0.keys().map(|series| series.split(' ').next().unwrap());
    assert_eq!(names.filter(|name| *name != "gpu_xid_errors_total").count(), 6, "{:#?}", out.0);
    assert_eq!(out.history("gpu_sm_active_ratio"), "1@20");
    assert_eq!(page.harness.dropped("blank"), 7.0);
}

#[test]
fn a_copy_that_was_read_earlier_is_no_reset() {
    let (mut harness, mut out) = (Harness::new::<Config>(""), FakeBackend::default());
    for (time, pod, millijoules) in [(10, "a", 9000.0), (20, "b", 8000.0), (30, "c", 1000.0)] {
        let line = format!("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION {CARD} pod={pod}");
        out.add(harness.submit(time, true, &[(line, time, millijoules)]));
    }
    assert_eq!(out.history("gpu_energy_joules_total"), "9@10 9@20 1@30");
}

/// The values of one XID code's counter, after scraping pages that have these XID lines. The page
/// `down` is a failed scrape.
fn xid_counts(code: u32, pages: &[&str]) -> String {
    let mut page = Scraper::new();
    for lines in pages {
        let text =
            if *lines == "down" { String::new() } else { format!("DEV_GPU_TEMP 50\n{lines}") };
        page.scrape(CARD, &text);
    }
    let history = page.out.history(&format!("gpu_xid_errors_total xid={code}"));
    history.split(' ').map(|point| point.split('@').next().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_xid_gauge_becomes_a_counter() {
    let [none, x79, x13] = ["DEV_XID_ERRORS 0", "DEV_XID_ERRORS 79", "DEV_XID_ERRORS 13"];
    assert_eq!(xid_counts(79, &[none, x79, x79, x79]), "0 1 1 1");
    assert_eq!(xid_counts(79, &["", x79, x13, x79]), "0 1 1 2");
    assert_eq!(xid_counts(13, &["", x13, x13]), "0 1 1", "with a leading 0");
    assert_eq!(xid_counts(13, &[x13, x13]), "1 1", "an old one raises no alarm");
    assert_eq!(xid_counts(79, &[x79, "down", x79]), "1 stale 1");
    assert_eq!(xid_counts(79, &[x79, "", x79, none, x79]), "1 1 2 2 3", "the exporter restarted");
    let copies =
        "DEV_XID_ERRORS GPU_I_ID=1 79\nDEV_XID_ERRORS GPU_I_ID=2 79\nDEV_XID_ERRORS GPU_I_ID=3 0";
    assert_eq!(xid_counts(79, &[none, copies, copies]), "0 1 1");
    assert_eq!(xid_counts(79, &["DEV_XID_ERRORS pod=a 79", "DEV_XID_ERRORS pod=b 79"]), "1 1");
}

#[test]
fn the_exporters_own_counts_show_the_same_xid_twice() {
    for name in ["DCGM_EXP_XID_ERRORS_TOTAL", "DCGM_EXP_XID_ERRORS_COUNT window_size_in_ms=300000"]
    {
        let [once, twice] = [1, 2].map(|count| format!("DEV_XID_ERRORS 79\n{name} xid=79 {count}"));
        let pages = ["", &once, &twice, "down", &twice, "DEV_XID_ERRORS 79", &once];
        assert_eq!(xid_counts(79, &pages), "0 1 2 stale 2 2 3", "{name}");
    }
}

#[test]
fn a_card_that_leaves_a_page_is_lost_and_a_page_that_fails_loses_none() {
    let (both, one) = (
        "DEV_GPU_TEMP gpu=0 UUID=U 50\nDEV_GPU_TEMP gpu=1 UUID=V 50",
        "DEV_GPU_TEMP gpu=0 UUID=U 50",
    );
    let mut page = Scraper::new();
    for text in [both, "", both, one, one, one, "", both] {
        page.scrape("instance=i", text);
    }
    assert_eq!(
        page.out.history("gpu_up gpu=1"),
        "1@10 stale@20 1@30 stale@40 0@50 0@60 stale@70 1@80"
    );
    assert_eq!(page.out.history("gpu_up gpu=0"), "1@10 stale@20 1@30 1@40 1@50 1@60 stale@70 1@80");
    assert!(page.out.history("gpu=1 xid=79").contains("0@50 0@60"), "a lost card keeps its XIDs");

    let mut page = Scraper::new();
    page.scrape(CARD, "DEV_GPU_TEMP 50");
    assert_eq!(page.scrape(CARD, "DEV_XID_ERRORS 79").history("gpu_up"), "1@10 0@20");
}

#[test]
fn the_zeros_of_silent_profiling_are_withheld() {
    let mut page = Scraper::new();
    for sm in [0.5, 0.0, 0.0, 0.0, 0.25] {
        page.scrape(CARD, &format!("PROF_SM_ACTIVE {sm}\nPROF_DRAM_ACTIVE {sm}\nDEV_GPU_UTIL 100"));
    }
    assert_eq!(page.out.history("gpu_dram_active_ratio"), "0.5@10 stale@20 0.25@50");
    assert_eq!(page.out.history("gpu_profiling_up reason=silent"), "0@40 stale@50");
    assert_eq!(
        page.scrape(CARD, "PROF_SM_ACTIVE 0\nDEV_GPU_UTIL 0").live("gpu_sm_active_ratio", ""),
        ["0"]
    );
}

#[test]
fn details_go_to_gpu_info_and_what_is_unknown_passes() {
    let mut page = Scraper::new();
    let labels = format!(
        "{CARD} device=nvidia0 pci_bus_id=P DCGM_FI_DRIVER_VERSION=580 rack=r pod=a pod_uid=1"
    );
    let text = "DEV_GPU_TEMP 50\nDEV_PCIE_LINK_GEN 5\nDCGM_EXP_GPU_HEALTH_STATUS health_watch=PCIE health_error_code=DCGM_FR_OK 10\nhttp_requests_total 3";
    let out = page.scrape(&labels, text);
    let device = "gpu=0 gpu_uuid=U model=H100 node=n";
    for series in [
        format!("gpu_info driver_version=580 {device} pci_bus_id=P rack=r vendor=nvidia"),
        format!("DCGM_FI_DEV_PCIE_LINK_GEN {device} rack=r"),
        format!("gpu_health_status {device} rack=r watch=pcie"),
    ] {
        assert!(out.0.contains_key(&series), "{series} is not in {:#?}", out.0.keys());
    }
    assert_eq!(out.live("http_requests_total", "UUID pod"), ["U a 3"]);
}

#[test]
fn amds_exporter_and_its_partitions() {
    let card = "hostname=n serial_number=69 card_model=MI300X gpu_compute_partition_type=qpx";
    let [first, second] =
        ["gpu_id=4 gpu_partition_id=0 namespace=ml pod=a", "gpu_id=5 gpu_partition_id=1 job_id=7"];
    let mut page = Scraper::new();
    let out = page.scrape(
        card,
        &format!(
            "amd_gpu_package_power {first} 510\namd_gpu_power_usage {second} 0\namd_gpu_power_usage {first} 500\n\
             amd_gpu_energy_consumed {first} 2500000\namd_gpu_gfx_activity {second} 0\namd_gpu_gfx_activity {first} 90\n\
             amd_gpu_junction_temperature {first} 70\namd_gpu_edge_temperature {first} 0\n\
             amd_gpu_used_vram {first} 1\namd_gpu_used_vram {second} 2\namd_gpu_health {first} 0\n\
             amd_gpu_clock {first} clock_type=system clock_index=0 2100\namd_gpu_clock {first} clock_type=memory clock_index=8 65535"
        ),
    );
    for (name, expected) in [
        ("gpu_power_watts", &["4 GPU-69 500"][..]),
        ("gpu_energy_joules_total", &["4 GPU-69 2.5"]),
        ("gpu_kernel_active_ratio", &["4 GPU-69 0.9"]),
        ("gpu_temperature_celsius", &["4 GPU-69 70"]),
        ("gpu_sm_clock_hertz", &["4 GPU-69 2100000000"]),
        ("gpu_memory_clock_hertz", &[]),
        ("gpu_health_status", &["4 GPU-69 2"]),
        ("gpu_memory_used_bytes", &["4 GPU-69 0 1048576", "4 GPU-69 1 2097152"]),
        ("gpu_xid_errors_total", &[]),
    ] {
        assert_eq!(out.live(name, "gpu gpu_uuid gpu_instance"), expected, "{name}");
    }
    assert_eq!(page.holders(), ["4 0 ml a mig 0.25", "4 1 7 mig 0.25"]);
}

#[test]
fn replacing_every_pod_a_hundred_times_adds_no_device_series_and_no_memory() {
    let mut page = Scraper::new();
    let mut sizes = Vec::new();
    for generation in 0..=100 {
        let pods = ["a", "b", "c", "d"].map(|pod| format!("{pod}{generation}"));
        page.scrape(CARD, &shared(&pods.each_ref().map(String::as_str)));
        assert_eq!(page.harness.tick(page.time), NONE);
        page.harness.sweep();
        let devices =
            page.out.0.keys().filter(|series| !series.starts_with("gpu_allocation_ratio"));
        sizes.push((devices.count(), page.harness.store.interned_series()));
        assert_eq!(page.holders().len(), 4);
    }
    assert_eq!(sizes[100].0, sizes[0].0);
    assert!(sizes.iter().all(|size| size.1 <= sizes[0].1 + 4 * 4 * 6), "{sizes:?}");
    page.harness.tick(page.time + 1000);
    page.harness.sweep();
    assert_eq!(page.harness.store.interned_series(), 0);
}

#[test]
fn a_sample_from_next_week_does_not_block_later_samples() {
    let (mut harness, line) = (Harness::new::<Config>(""), format!("DCGM_FI_DEV_GPU_TEMP {CARD}"));
    let mut out = FakeBackend::default();
    out.add(harness.submit(10, true, &[(&line, 700_000, 1.0)]));
    out.add(harness.submit(20, true, &[(&line, 20, 2.0)]));
    assert_eq!(
        (out.history("gpu_temperature_celsius"), harness.dropped("too_far_ahead")),
        ("2@20".into(), 1.0)
    );
}
