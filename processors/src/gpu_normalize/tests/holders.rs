//! Tests of how `gpu_normalize` separates a card's holders from the card's readings.

use super::scraper::{CARD, Scraper, shared};
use crate::gpu_normalize::Config;
use crate::testing::{FakeBackend, Harness};

#[test]
fn a_card_that_four_pods_share_is_counted_once() {
    let mut page = Scraper::new();
    let out = page.scrape(CARD, &shared(&["a", "b", "c", "d"]));
    assert_eq!(out.history("gpu_power_watts"), "400@10");
    assert!(out.0.contains_key("gpu_power_watts gpu=0 gpu_uuid=U model=H100 node=n"));
    assert_eq!(out.history("gpu_kernel_active_ratio"), "0.8@10");
    assert_eq!(
        page.holders(),
        ["t0 a", "t1 b", "t2 c", "t3 d"].map(|holder| format!("0 {holder} c time_sliced 0.25"))
    );
    assert_eq!(page.harness.dropped("repeated"), 9.0);
}

#[test]
fn the_device_line_is_the_device_and_the_pods_lines_are_their_usage() {
    let pods = "DEV_GPU_UTIL pod=a vgpu=0 50\nDEV_GPU_UTIL pod=b vgpu=1 20\nDEV_GPU_UTIL pod=c vgpu=2 0\n\
                DEV_GPU_UTIL pod=d vgpu=3 10\nDEV_FB_USED pod=a vgpu=0 1\n";
    let device = "DEV_GPU_UTIL 80\nDEV_FB_USED 3\n";
    for text in [[pods, device].concat(), [device, pods].concat()] {
        let mut page = Scraper::new();
        let out = page.scrape(CARD, &text);
        assert_eq!(out.history("gpu_kernel_active_ratio"), "0.8@10");
        assert_eq!(out.history("gpu_memory_used_bytes"), "3145728@10");
        assert_eq!(
            out.live("gpu_allocation_kernel_active_ratio", "pod"),
            ["a 0.5", "b 0.2", "c 0", "d 0.1"]
        );
        assert_eq!(out.live("gpu_allocation_memory_bytes", "pod"), ["a 1048576"]);
    }
}

#[test]
fn mig_instances_give_the_cards_readings_once_and_count_by_their_slices() {
    let lines = |instance: &str, sm| {
        format!(
            "DEV_POWER_USAGE {instance} 300\nDEV_SM_CLOCK {instance} 1410\nDEV_GPU_UTIL {instance} 0\nPROF_SM_ACTIVE {instance} {sm}\n"
        )
    };
    let text = lines("GPU_I_ID=1 GPU_I_PROFILE=3g.40gb pod=a", 0.9)
        + &lines("GPU_I_ID=9 GPU_I_PROFILE=1g.10gb", 0.0);
    let mut page = Scraper::new();
    let out = page.scrape(CARD, &(text + "PROF_SM_ACTIVE 0.4\nDEV_FB_USED 1"));
    assert_eq!(out.history("gpu_power_watts"), "300@10");
    assert_eq!(out.history("gpu_sm_clock_hertz"), "1410000000@10");
    assert_eq!(out.history("gpu_kernel_active_ratio"), "");
    assert_eq!(
        out.live("gpu_sm_active_ratio", "gpu_instance mig_profile"),
        ["1 3g.40gb 0.9", "9 1g.10gb 0"]
    );
    assert_eq!(out.live("gpu_memory_used_bytes", "gpu_instance"), ["1048576"]);
    assert_eq!(page.holders(), ["0 1 a mig 0.428571"]);
}

#[test]
fn a_change_of_holder_ends_one_allocation_as_the_next_begins_and_no_device_series() {
    let mut page = Scraper::new();
    for owner in ["", "pod=a", "pod=b", ""] {
        page.scrape(CARD, &format!("DEV_POWER_USAGE {owner} 400\nDEV_GPU_UTIL {owner} 50"));
    }
    assert_eq!(page.out.history("gpu_power_watts"), "400@10 400@20 400@30 400@40");
    assert_eq!(page.out.history("gpu_kernel_active_ratio"), "0.5@10 0.5@20 0.5@30 0.5@40");
    assert_eq!(page.out.history("pod=a"), "1@20 stale@30");
    assert_eq!(page.out.history("pod=b"), "1@30 stale@40");

    let ended = page.scrape(CARD, "");
    assert!(ended.0.values().all(|points| points.last().unwrap().1.is_none()), "{:#?}", ended.0);
}

#[test]
fn a_sender_with_no_markers_and_a_backlog_gives_the_same() {
    let (mut harness, mut out) = (Harness::new::<Config>(""), FakeBackend::default());
    let line =
        |pod: &str, time| (format!("DCGM_FI_DEV_POWER_USAGE {CARD} pod={pod}"), time, time as f64);
    out.add(harness.submit(
        100,
        false,
        &[line("b", 30), line("b", 40), line("a", 10), line("a", 20)],
    ));
    out.add([harness.tick(106), harness.tick(107)].concat());
    assert_eq!(out.history("gpu_power_watts"), "10@10 20@20 30@30 40@40");
    assert_eq!(out.history("pod=a"), "1@10 1@20 stale@30");
    assert_eq!(out.history("pod=b"), "1@30 1@40");
}

#[test]
fn a_free_gpu_is_never_credited_to_the_exporters_pod() {
    let held = "DEV_GPU_TEMP gpu=1 UUID=V exported_namespace=ml exported_pod=train exported_container=main 50";
    for (target, more, expected) in [
        // The exporter's pod is recognised from another line, from `up`, by its name, or by `Hostname`.
        ("namespace=mon pod=x1 container=e", held, &["1 ml train main exclusive 1"][..]),
        (
            "namespace=mon",
            "DEV_GPU_TEMP gpu=1 UUID=V exported_namespace=ml pod=train 50",
            &["1 ml train exclusive 1"],
        ),
        (
            "namespace=mon pod=x1",
            "up 1\nDEV_GPU_TEMP gpu=1 UUID=V namespace=ml pod=train 50",
            &["1 ml train exclusive 1"],
        ),
        (
            "namespace=mon pod=x1",
            "up 1\nDEV_GPU_TEMP gpu=1 UUID=V hpc_job=7 50",
            &["1 7 exclusive 1"],
        ),
        ("namespace=gpu-operator pod=nvidia-dcgm-exporter-tl46n", "", &[]),
        ("namespace=mon pod=x1 Hostname=x1", "", &[]),
        ("namespace=mon", "", &[]),
    ] {
        let mut page = Scraper::new();
        let out = page.scrape(
            &format!("job=j instance=i {target}"),
            &format!("DEV_GPU_TEMP gpu=0 UUID=U 30\n{more}"),
        );
        assert_eq!(
            out.live("gpu_temperature_celsius gpu=0", "job namespace pod container"),
            ["j 30"]
        );
        assert_eq!(page.holders(), expected, "{target}");
    }
}

#[test]
fn a_gpupipes_own_page_gets_its_holders_back_and_nothing_twice() {
    let mut page = Scraper::new();
    let device = "gpu=0 gpu_uuid=U model=H100 node=n";
    let out = page.scrape(
        "job=j instance=i namespace=mon pod=gpupipe-x",
        &format!(
            "DEV_POWER_USAGE {CARD} exported_namespace=ml exported_pod=a 400\ngpu_up {device} 1\ngpu_info {device} vendor=nvidia 1\n\
             gpu_allocation_ratio {device} exported_namespace=ml exported_pod=a sharing=exclusive 1\n\
             gpu_allocation_ratio gpu=1 gpu_uuid=V sharing=unknown 1\n\
             gpu_allocation_ratio gpu=2 gpu_uuid=W hpc_job=7 sharing=exclusive 1\n\
             gpu_usage_energy_joules_total exported_namespace=ml 5\ngpu_usage_energy_joules_total 6"
        ),
    );
    assert_eq!((out.history("gpu_up"), out.history("gpu_info")), ("1@10".into(), "1@10".into()));
    assert_eq!(out.live("gpu_usage_energy_joules_total", "namespace pod"), ["6", "ml 5"]);
    assert_eq!(page.holders(), ["0 ml a exclusive 1", "1 unknown 1", "2 7 exclusive 1"]);
}

#[test]
fn another_programs_series_of_a_portable_name_are_left_alone() {
    let text =
        "gpu_memory_used_bytes namespace=a pod=p 1\ngpu_memory_used_bytes namespace=b pod=q 5";
    let mut page = Scraper::new();
    assert_eq!(
        page.scrape("instance=i gpu_uuid=U", text).live("gpu_memory_used_bytes", "pod"),
        ["p 1", "q 5"]
    );
}

#[test]
fn pods_own_labels_go_with_their_holders() {
    let [a, b] = ["pod=a app=x", "pod=b app=y"]
        .map(|holder| format!("DEV_POWER_USAGE {holder} 400\nDEV_GPU_TEMP {holder} 50\n"));
    let (both, free) = (a.clone() + &b, "DEV_POWER_USAGE 400");
    for pages in [&[&*both][..], &[&a, &both], &[&b, &a, &both], &[free, &a, &both]] {
        let mut page = Scraper::new();
        for text in pages {
            page.scrape(&format!("{CARD} cluster=c"), text);
        }
        assert_eq!(page.out.live("gpu_power_watts", "cluster app"), ["c 400"], "{pages:?}");
        assert_eq!(page.holders(), ["0 a x time_sliced 0.5", "0 b y time_sliced 0.5"]);
    }
    let mut page = Scraper::with("owner_labels = ['app']");
    assert_eq!(page.scrape(CARD, &a).live("gpu_power_watts", "app"), ["400"]);
    assert_eq!(page.holders(), ["0 a x exclusive 1"]);
}

#[test]
fn a_scrapers_label_is_not_taken_for_a_pods() {
    let mut page = Scraper::new();
    let others =
        "DEV_POWER_USAGE UUID=V pod=a replica=1 1\nDEV_POWER_USAGE UUID=V pod=a replica=2 2";
    for labels in ["replica=1", "replica=pods-own pod=b", "replica=1"] {
        page.scrape("instance=i", &format!("DEV_POWER_USAGE UUID=U {labels} 3\n{others}"));
    }
    assert_eq!(page.out.live("gpu_power_watts", "gpu_uuid replica"), ["U 1 3", "V 1 1", "V 2 2"]);
}
