//! Tests of `gpu_normalize`, which feed it exporters' pages and check what a backend would store.

use proptest::prelude::*;

use super::Config;
use crate::testing::{Rig, STALE, Stored};

const CARD: &str = "gpu=0 UUID=U modelName=H100 Hostname=n";
const NONE: [&str; 0] = [];

/// The processor between a scraper and a backend. Like Prometheus, the scraper sends a stale marker
/// for each line that has left the page.
struct Scraper {
    rig: Rig,
    out: Stored,
    last: Vec<String>,
    time: i64,
}

impl Scraper {
    fn new() -> Self {
        Self::with("")
    }

    fn with(config: &str) -> Self {
        Self { rig: Rig::new::<Config>(config), out: Stored::default(), last: Vec::new(), time: 0 }
    }

    /// The samples of the next scrape, 10 s after the last. Each line of `page` is
    /// `name key=value… number`, and gets the `common` labels. Names that begin with `DEV_` or `PROF_`
    /// get the prefix `DCGM_FI_`.
    fn samples(&mut self, common: &str, page: &str) -> Vec<(String, i64, f64)> {
        self.time += 10;
        let sample = |line: &str| {
            let (series, value) = line.trim().rsplit_once(' ')?;
            let (name, labels) = series.split_once(' ').unwrap_or((series, ""));
            let prefix =
                if name.starts_with("DEV_") || name.starts_with("PROF_") { "DCGM_FI_" } else { "" };
            let words: Vec<_> =
                [common, labels].into_iter().flat_map(str::split_whitespace).collect();
            Some((
                format!("{prefix}{name} {}", words.join(" ")).trim().to_owned(),
                self.time,
                value.parse().unwrap(),
            ))
        };
        let values: Vec<_> = page.lines().filter_map(sample).collect();
        let last = std::mem::replace(
            &mut self.last,
            values.iter().map(|(series, ..)| series.clone()).collect(),
        );
        let ended = last.into_iter().filter(|series| !self.last.contains(series));
        ended.map(|series| (series, self.time, STALE)).chain(values).collect()
    }

    fn scrape(&mut self, common: &str, page: &str) -> &Stored {
        let samples = self.samples(common, page);
        self.out.add(self.rig.submit(self.time, true, &samples));
        // The store is swept after every third scrape, so the next scrape's series are planned again.
        if self.time % 30 == 20 {
            self.rig.sweep();
        }
        &self.out
    }

    fn holders(&self) -> Vec<String> {
        self.out.live(
            "gpu_allocation_ratio",
            "gpu gpu_instance namespace pod container hpc_job app sharing",
        )
    }
}

/// The lines of a card that these pods share by time-slicing.
fn shared(pods: &[&str]) -> String {
    let lines = |(nth, pod): (usize, &&str)| {
        let owner = format!("namespace=t{nth} pod={pod} container=c vgpu={nth}");
        format!("DEV_POWER_USAGE {owner} 400\nDEV_GPU_UTIL {owner} 80\nDEV_GPU_TEMP {owner} 60\n")
    };
    pods.iter().enumerate().map(lines).collect()
}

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
    assert_eq!(page.rig.dropped("repeated"), 9.0);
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
    let (mut rig, mut out) = (Rig::new::<Config>(""), Stored::default());
    let line =
        |pod: &str, time| (format!("DCGM_FI_DEV_POWER_USAGE {CARD} pod={pod}"), time, time as f64);
    out.add(rig.submit(100, false, &[line("b", 30), line("b", 40), line("a", 10), line("a", 20)]));
    out.add([rig.tick(106), rig.tick(107)].concat());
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
    assert_eq!(page.rig.dropped("blank"), 7.0);
}

#[test]
fn a_copy_that_was_read_earlier_is_no_reset() {
    let (mut rig, mut out) = (Rig::new::<Config>(""), Stored::default());
    for (time, pod, millijoules) in [(10, "a", 9000.0), (20, "b", 8000.0), (30, "c", 1000.0)] {
        let line = format!("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION {CARD} pod={pod}");
        out.add(rig.submit(time, true, &[(line, time, millijoules)]));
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
        assert_eq!(page.rig.tick(page.time), NONE);
        page.rig.sweep();
        let devices =
            page.out.0.keys().filter(|series| !series.starts_with("gpu_allocation_ratio"));
        sizes.push((devices.count(), page.rig.store.interned_series()));
        assert_eq!(page.holders().len(), 4);
    }
    assert_eq!(sizes[100].0, sizes[0].0);
    assert!(sizes.iter().all(|size| size.1 <= sizes[0].1 + 4 * 6), "{sizes:?}");
    page.rig.tick(page.time + 1000);
    page.rig.sweep();
    assert_eq!(page.rig.store.interned_series(), 0);
}

#[test]
fn a_sample_from_next_week_does_not_block_later_samples() {
    let (mut rig, line) = (Rig::new::<Config>(""), format!("DCGM_FI_DEV_GPU_TEMP {CARD}"));
    let mut out = Stored::default();
    out.add(rig.submit(10, true, &[(&line, 700_000, 1.0)]));
    out.add(rig.submit(20, true, &[(&line, 20, 2.0)]));
    assert_eq!(
        (out.history("gpu_temperature_celsius"), rig.dropped("too_far_ahead")),
        ("2@20".into(), 1.0)
    );
}

proptest! {
    /// With a backlog, each of Prometheus's shards goes at its own pace.
    #[test]
    fn shards_that_lag_take_no_holder_away(seed: u64, lags in prop::array::uniform4(0..5usize)) {
        let mut page = Scraper::new();
        let instance = |id, pod| format!("DEV_POWER_USAGE UUID=V GPU_I_ID={id} GPU_I_PROFILE=3g.40gb pod={pod} 300\n");
        let usage = "DEV_FB_USED 9\nDEV_FB_USED namespace=t0 pod=a container=c vgpu=0 1\n";
        let text = shared(&["a", "b", "c", "d"]) + usage + &instance(1, "e") + &instance(2, "f");
        let scrapes: Vec<_> = (0..40).map(|_| page.samples(CARD, &text)).collect();
        let hasher = ahash::RandomState::with_seeds(seed, 0, 0, 0);
        for step in 0..45usize {
            for (shard, lag) in lags.into_iter().enumerate() {
                let scrape = step.checked_sub(lag).and_then(|nth| scrapes.get(nth)).into_iter().flatten();
                let request: Vec<_> = scrape.filter(|sample| hasher.hash_one(&sample.0) as usize % 4 == shard).cloned().collect();
                page.out.add(page.rig.submit(500 + step as i64, false, &request));
            }
            page.out.add(page.rig.tick(500 + step as i64));
        }
        page.out.add(page.rig.flush(600));
        let from = |selector: &str| -> Vec<_> {
            let points = page.out.select(selector).flat_map(|(_, points)| points);
            points.map(|(_, value)| value.map(|value| (value * 1e3).round() / 1e3)).collect()
        };
        for (selector, value) in [("pod=a", 0.25), ("pod=b", 0.25), ("pod=d", 0.25), ("pod=e", 0.429), ("pod=f", 0.429)] {
            prop_assert_eq!(from(&format!("gpu_allocation_ratio {selector}")), [Some(value); 40], "{}", selector);
        }
        prop_assert_eq!(from("gpu_memory_used_bytes"), [Some(9437184.0); 40]);
    }

    /// Prometheus spreads a page's lines over requests, in no order.
    #[test]
    fn how_a_page_is_split_changes_nothing(
        has_usage_lines: bool,
        scrapes in prop::collection::vec((0..16u8, any::<u64>(), 1..6usize), 1..8),
    ) {
        let (mut whole, mut split) = (Scraper::new(), Scraper::new());
        for (pods, seed, requests) in scrapes {
            let pods: Vec<_> = ["a", "b", "c", "d"].into_iter().enumerate().filter(|(bit, _)| pods >> bit & 1 == 1).collect();
            let lines = |(nth, pod): &(usize, &str)| {
                let util = if has_usage_lines { 10 * nth } else { 80 };
                format!("DEV_POWER_USAGE pod={pod} vgpu={nth} 400\nDEV_GPU_UTIL pod={pod} vgpu={nth} {util}\nPROF_SM_ACTIVE pod={pod} vgpu={nth} 0.5\n")
            };
            let free = if pods.is_empty() { "DEV_POWER_USAGE 400\nPROF_SM_ACTIVE 0.5\n" } else { "" };
            let device = if has_usage_lines || pods.is_empty() { "DEV_GPU_UTIL 80\n" } else { "" };
            let text = pods.iter().map(lines).collect::<String>() + free + device;
            whole.scrape(CARD, &text);

            let mut samples = split.samples(CARD, &text);
            let hasher = ahash::RandomState::with_seeds(seed, 0, 0, 0);
            samples.sort_by_key(|sample| hasher.hash_one(&sample.0));
            for request in samples.chunks(samples.len().div_ceil(requests)) {
                split.out.add(split.rig.submit(split.time, false, request));
            }
            split.out.add(split.rig.tick(split.time + 9));
            for name in ["gpu_power_watts", "gpu_kernel_active_ratio", "gpu_sm_active_ratio"] {
                prop_assert_eq!(split.out.history(name), whole.out.history(name));
            }
            prop_assert_eq!(whole.out.live("gpu_kernel_active_ratio", ""), ["0.8"]);
            prop_assert_eq!(whole.holders().len(), pods.len());
            prop_assert_eq!(split.holders(), whole.holders());
            let usage = |out: &Stored| out.live("gpu_allocation_kernel_active_ratio", "pod");
            prop_assert_eq!(usage(&whole.out).len(), if has_usage_lines { pods.len() } else { 0 });
            prop_assert_eq!(usage(&split.out), usage(&whole.out));
        }
    }
}
