//! Tests that run exporters' pages through `gpu_normalize` and accounting, labelled as real
//! scrapers and exporters label them. The pages under `pages/` have the shapes of public reports,
//! with made-up names and values.

use proptest::prelude::*;

use super::Config;
use crate::gpu_normalize;
use crate::testing::{FakeBackend, Harness};

/// One sample for a test: the series in the notation of [`Harness`], and its value.
type Line = (String, f64);

/// `gpu_normalize` followed by accounting, and the output of each.
struct Pipeline {
    normalize: Harness,
    accounting: Harness,
    normalized: FakeBackend,
    usage: FakeBackend,
}

impl Pipeline {
    fn new() -> Self {
        Self {
            normalize: Harness::new::<gpu_normalize::Config>(""),
            accounting: Harness::new::<Config>(""),
            normalized: FakeBackend::default(),
            usage: FakeBackend::default(),
        }
    }

    fn scrape(&mut self, time: i64, page: &[Line]) {
        let samples: Vec<_> = page.iter().map(|(series, value)| (series, time, *value)).collect();
        let lines = self.normalize.submit(time, true, &samples);
        let samples = lines.iter().map(|line| {
            let (series, point) = line.rsplit_once(" @").unwrap();
            (series, time, point.split_once(' ').unwrap().1.parse().unwrap())
        });
        self.accounting.submit(time, true, &samples.collect::<Vec<_>>());
        self.usage.add(self.accounting.tick(time));
        self.normalized.add(lines);
    }

    /// Scrapes a saved page 41 times, 15 s apart.
    fn of_page(text: &str) -> Self {
        let page: Vec<_> = text.lines().map(parse).collect();
        let mut pipeline = Self::new();
        for time in (0..=600).step_by(15) {
            pipeline.scrape(time, &page);
        }
        pipeline.finish();
        pipeline
    }

    fn finish(&mut self) {
        self.usage.add(self.accounting.flush(1000));
    }

    /// The total of the counters that have every word of `selector`.
    fn total(&self, selector: &str) -> f64 {
        (self.usage.sum(selector) * 1e3).round() / 1e3
    }

    fn seconds(&self) -> Vec<String> {
        self.usage.live("gpu_usage_seconds_total", "namespace state")
    }
}

/// Converts a line of a Prometheus page to the test harness's notation.
fn parse(line: &str) -> Line {
    let (name, rest) = line.split_once('{').unwrap();
    let (labels, value) = rest.split_once("} ").unwrap();
    let labels = labels.replace(' ', "-").replace('"', "").replace(',', " ");
    (format!("{name} {labels}"), value.parse().unwrap())
}

#[test]
fn each_page_gives_its_tenants_the_right_time() {
    for (page, seconds) in [
        (include_str!("pages/uuid-dropped.prom"), &["blue busy 600", "red busy 1200"][..]),
        (include_str!("pages/gpu-uuid-copied.prom"), &["red busy 600", "unallocated 600"]),
        (
            include_str!("pages/amd-zero-uuid.prom"),
            &["blue busy 600", "green busy 600", "red busy 600"],
        ),
        (
            include_str!("pages/amd-partition-busy-instantaneous.prom"),
            &["blue busy 300", "red idle 300"],
        ),
        (include_str!("pages/amd-mi308x-partition-share.prom"), &["red busy 600"]),
        (include_str!("pages/job-zero-page.prom"), &["busy 600", "unallocated 600"]),
    ] {
        assert_eq!(Pipeline::of_page(page).seconds(), seconds, "{page}");
    }
}

#[test]
fn a_dead_energy_counter_gives_way_to_power() {
    let pipeline = Pipeline::of_page(include_str!("pages/energy-always-zero.prom"));
    assert_eq!(pipeline.total("gpu_usage_energy_joules_total"), 120_000.0);
}

#[test]
fn a_links_line_gets_its_cards_labels() {
    let pipeline = Pipeline::of_page(include_str!("pages/gpu-uuid-on-link-lines.prom"));
    let links = pipeline.normalized.live("DCGM_FI_DEV_NVLINK_COUNT_TX_BYTES", "node model nvlink");
    assert_eq!(links, ["node-a NVIDIA-GB200 0 4096", "node-a NVIDIA-GB200 1 4096"]);
    assert_eq!(pipeline.normalized.select("gpu_up").count(), 1);
    assert_eq!(pipeline.seconds(), ["unallocated 600"]);
}

#[test]
fn a_partitions_activity_is_the_mean_of_its_dies() {
    let page = include_str!("pages/amd-partition-busy-instantaneous.prom");
    let pipeline = Pipeline::of_page(&page.replace("\"3\"} 100", "\"3\"} 20"));
    assert_eq!(
        pipeline.normalized.live("gpu_kernel_active_ratio", "gpu_instance"),
        ["0 0", "0.5", "1 0.8"]
    );
    assert_eq!(pipeline.normalized.select("gpu_gfx_busy_instantaneous").count(), 8);
}

#[test]
fn any_number_of_partitions_makes_one_card() {
    for count in 1..=8 {
        let line = |id| {
            format!(
                "gpu_used_vram{{card_model=\"102-G\",gpu_compute_partition_type=\"cpx\",gpu_id=\"{id}\",\
                 gpu_partition_id=\"{id}\",hostname=\"a\",namespace=\"red\",pod=\"p\"}} 1\n"
            )
        };
        let page: String = (0..count).map(line).collect();
        assert_eq!(Pipeline::of_page(&page).seconds(), ["red unknown 600"], "{count}");
    }
}

#[test]
fn machines_of_one_name_in_two_clusters_are_two_machines() {
    let page = r#"DCGM_FI_DEV_GPU_UTIL{gpu="0",Hostname="a",cluster="x",namespace="red",pod="p"} 80
DCGM_FI_DEV_GPU_UTIL{gpu="0",Hostname="a",cluster="y",namespace="blue",pod="p"} 80"#;
    assert_eq!(Pipeline::of_page(page).seconds(), ["blue busy 600", "red busy 600"]);
}

#[test]
fn partitions_whose_mode_is_dropped_are_still_one_card() {
    let page = include_str!("pages/amd-mi308x-partition-share.prom");
    let pipeline = Pipeline::of_page(&page.replace("gpu_compute_partition_type=\"cpx\",", ""));
    assert_eq!(pipeline.seconds(), ["red busy 600"]);
    assert_eq!(pipeline.normalized.select("gpu_memory_used_bytes").count(), 4);
}

#[test]
fn series_that_name_no_card_are_counted_with_the_reason() {
    let metric = "gpupipe_gpu_unplaced_points_total";
    let no_card = Pipeline::of_page("DCGM_FI_DEV_GPU_UTIL{Hostname=\"a\"} 80");
    assert_eq!(no_card.normalize.metric(metric, "no_card_label"), 41.0);
    let amd = Pipeline::of_page("gpu_gfx_activity{gpu_id=\"0\",card_model=\"x\"} 80");
    assert_eq!(amd.normalize.metric(metric, "no_node_label"), 41.0);
    let no_node = Pipeline::of_page("DCGM_FI_DEV_GPU_UTIL{gpu=\"0\"} 80");
    assert_eq!(no_node.normalize.metric(metric, "no_node_label"), 41.0);
    assert!(no_node.accounting.metric(metric, "no_node_label") >= 41.0);
}

/// What a scraper or an exporter does to the `UUID` label.
#[derive(Clone, Copy, Debug)]
enum Uuid {
    Kept,
    Dropped,
    Renamed(&'static str),
    Copied(&'static str),
    Constant(&'static str),
    SharedInMachine,
}

/// One way in which a fleet's series may be labelled and scraped.
#[derive(Clone, Debug)]
struct Relabelling {
    uuid: Uuid,
    /// The label that names the machine. It can be missing if the UUIDs or the scrape targets tell
    /// cards apart.
    machine: Option<&'static str>,
    has_target: bool,
    /// The seconds between two machines' scrapes.
    stagger: i64,
}

impl Relabelling {
    fn labels(&self, node: usize, index: usize) -> String {
        let uuid = |index| format!("GPU-1234567{node}-0000-4000-8000-00000000000{index}");
        let mut labels = match self.uuid {
            Uuid::Kept => format!("UUID={}", uuid(index)),
            Uuid::Dropped => "UUID=".into(),
            Uuid::Renamed(key) => format!("{key}={}", uuid(index)),
            Uuid::Copied(key) => format!("UUID={0} {key}={0}", uuid(index)),
            Uuid::Constant(value) => format!("UUID={value}"),
            Uuid::SharedInMachine => format!("UUID={}", uuid(0)),
        };
        labels += &format!(" gpu={index} device=nvidia{index} modelName=H200");
        if let Some(key) = self.machine {
            labels += &format!(" {key}=node-{node}");
        }
        if self.has_target {
            labels += &format!(" job=dcgm instance=10.0.0.{node}:9400");
        }
        labels
    }
}

fn relabelling() -> impl Strategy<Value = Relabelling> {
    let names = || prop::sample::select(&["gpu_uuid", "uuid", "device_uuid"][..]);
    let constants = [
        "GPU-00000000-0000-0000-0000-000000000000",
        "GPU-aaaaaaaa-0000-4000-8000-000000000000",
        "N/A",
        "redacted",
    ];
    let uuid = prop_oneof![
        Just(Uuid::Kept),
        Just(Uuid::Dropped),
        Just(Uuid::SharedInMachine),
        names().prop_map(Uuid::Renamed),
        names().prop_map(Uuid::Copied),
        prop::sample::select(constants.to_vec()).prop_map(Uuid::Constant),
    ];
    let machine = prop::sample::select(&["Hostname", "hostname", "node", "kubernetes_node"][..]);
    (uuid, prop::option::of(machine), any::<bool>(), 0..5i64).prop_map(
        |(uuid, machine, has_target, stagger)| {
            let is_unique = matches!(uuid, Uuid::Kept | Uuid::Renamed(_) | Uuid::Copied(_));
            // Cards that share a real-looking UUID are always given a machine label. Their scrape
            // addresses cannot tell them apart, because two addresses may reach the same exporter.
            let is_real_and_shared =
                matches!(uuid, Uuid::Constant(value) if value.contains("-4000-"));
            let machine = machine.or(is_real_and_shared.then_some("Hostname"));
            let has_target = has_target || machine.is_none() && !is_unique;
            // A fleet with no scrape target stands for pages that were saved to files. Such pages
            // all get the same timestamps, so their scrapes are not staggered.
            Relabelling { uuid, machine, has_target, stagger: if has_target { stagger } else { 0 } }
        },
    )
}

/// A card's tenant (3 for none), utilisation in percent, and watts.
type CardLoad = (usize, u8, u16);

/// Every tenant's seconds in each state, and its joules.
fn totals(machines: &[Vec<CardLoad>], relabelling: &Relabelling) -> Vec<(String, f64)> {
    let mut pipeline = Pipeline::new();
    for scrape in 0..12 {
        for (node, cards) in machines.iter().enumerate() {
            let mut page = Vec::new();
            for (index, &(tenant, utilisation, watts)) in cards.iter().enumerate() {
                let mut labels = relabelling.labels(node, index);
                if tenant < 3 {
                    labels += &format!(" namespace=t{tenant} pod=p{tenant}");
                }
                let joules =
                    1e6 * (node + index + 1) as f64 + f64::from(watts) * 15.0 * scrape as f64;
                page.push((format!("DCGM_FI_DEV_GPU_UTIL {labels}"), utilisation.into()));
                page.push((format!("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION {labels}"), joules * 1e3));
            }
            pipeline.scrape(15 * scrape + relabelling.stagger * node as i64, &page);
        }
    }
    pipeline.finish();
    let mut selectors = vec!["gpu_usage_energy_joules_total".into(), "state=unallocated".into()];
    for tenant in 0..3 {
        for what in ["state=busy", "state=idle", "state=unknown", "gpu_usage_energy_joules_total"] {
            selectors.push(format!("namespace=t{tenant} {what}"));
        }
    }
    selectors.into_iter().map(|selector| (selector.clone(), pipeline.total(&selector))).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn totals_are_the_same_under_any_relabelling_that_tells_the_cards_apart(
        machines in prop::collection::vec(prop::collection::vec((0..4usize, 0..20u8, 50..700u16), 1..4), 1..4),
        relabelling in relabelling(),
    ) {
        let plain = Relabelling { uuid: Uuid::Kept, machine: Some("Hostname"), has_target: true, stagger: 0 };
        let expected = totals(&machines, &plain);
        let watts: f64 = machines.iter().flatten().map(|card| f64::from(card.2)).sum();
        prop_assert_eq!(expected[0].1, watts * 165.0);
        prop_assert_eq!(totals(&machines, &relabelling), expected);
    }
}

#[test]
fn an_exporter_that_names_its_pod_can_restart_without_a_gap() {
    let mut pipeline = Pipeline::new();
    for time in (0..=600).step_by(15).filter(|&time| time != 300) {
        let pod =
            if time < 300 { "Hostname=gpu-x7 instance=a" } else { "Hostname=gpu-k2 instance=b" };
        let labels = format!("UUID=U gpu=0 job=dcgm {pod} namespace=red pod=p");
        let energy =
            (format!("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION {labels}"), 9e9 + 4e5 * time as f64);
        pipeline.scrape(time, &[(format!("DCGM_FI_DEV_GPU_UTIL {labels}"), 80.0), energy]);
    }
    pipeline.finish();
    assert_eq!(pipeline.total("gpu_usage_seconds_total"), 600.0);
    assert_eq!(pipeline.total("namespace=red state=busy"), 600.0);
    assert_eq!(pipeline.total("gpu_usage_energy_joules_total"), 240_000.0);
}
