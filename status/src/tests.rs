//! Sends series through a tap, and checks the cards and states that the views then show.

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Labels, Metric, Point, Timestamp};
use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::metrics::Registry;
use serde_json::{Value, json};

use crate::{ComponentOutline, ConfigOutline, Fleet, FleetState, PipelineOutline, clock, views};

/// The `memory_limit` of the tests, which gives the fleet state 1 MiB.
const MEMORY_LIMIT: usize = 16 << 20;

/// Installs a config whose one pipeline has these `gpu_accounting` and `gpu_diagnose` tables, and
/// returns the pipeline's tap.
fn configure(fleet_state: &FleetState, accounting: &str, diagnose: &str) -> Box<dyn Processor> {
    let part = |kind: &'static str, table| ComponentOutline {
        name: kind.into(),
        kind,
        limits: toml::from_str(table).unwrap(),
    };
    let outline = PipelineOutline {
        name: "main".into(),
        receivers: Vec::new(),
        processors: vec![part("gpu_diagnose", diagnose), part("gpu_accounting", accounting)],
        exporters: Vec::new(),
    };
    let mut config_outline = ConfigOutline::default();
    let config =
        config_outline.add(outline, fleet_state, &Registry::default(), MEMORY_LIMIT).unwrap();
    fleet_state.set_layout(config_outline);
    config.tap()
}

struct Harness {
    fleet_state: FleetState,
    tap: Box<dyn Processor>,
    store: Store,
    /// The timestamp of every point.
    time: Timestamp,
}

impl Harness {
    fn new(accounting: &str) -> Self {
        let fleet_state = FleetState::default();
        let tap = configure(&fleet_state, accounting, "");
        Self { fleet_state, tap, store: Store::new(1 << 30), time: Timestamp::now() }
    }

    /// Sends a point of a series that is written as `name key=value …`. `None` is a stale marker.
    fn send(&mut self, series: &str, value: Option<f64>) {
        let (name, labels) = series.split_once(' ').unwrap();
        let labels = Labels::from_pairs(labels.split(' ').filter_map(|pair| pair.split_once('=')));
        let key = self.store.plain_key(Metric { name: name.into(), ..Metric::default() }, labels);
        let series = self.store.series(key);
        let mut batch = Batch::default();
        batch.push(match value {
            Some(value) => Point::sample(series, self.time, value),
            None => Point::stale(series, self.time),
        });
        self.tap.process(&mut batch, &mut self.store, self.time);
    }

    fn fleet(&self) -> Value {
        serde_json::to_value(Fleet::of(&self.fleet_state)).unwrap()
    }

    /// The value of `key` for each GPU of the fleet view.
    fn column(&self, key: &str) -> Value {
        self.fleet()["gpus"].as_array().unwrap().iter().map(|gpu| gpu[key].clone()).collect()
    }
}

#[test]
fn states_follow_the_configured_thresholds_and_a_reload() {
    let mut harness = Harness::new("idle_below = 0.2");
    harness.send("gpu_sm_active_ratio gpu_uuid=A", Some(0.1));
    harness.send("gpu_kernel_active_ratio gpu_uuid=A", Some(0.5));
    harness.send("gpu_allocation_ratio gpu_uuid=A namespace=team sharing=exclusive", Some(1.0));
    assert_eq!(harness.column("state"), json!(["idle"]));
    assert_eq!(harness.fleet()["idle_below"], 0.2);

    for (accounting, diagnose, state) in [
        ("", "", "working"),
        ("", "idle_below = 0.2", "idle"),
        ("idle_below = 0.1", "idle_below = 0.2", "working"),
        ("kernel_busy_above = 0.5", "sm_idle_below = 0.2", "looks_busy"),
    ] {
        configure(&harness.fleet_state, accounting, diagnose);
        assert_eq!(harness.column("state"), json!([state]), "{accounting}, {diagnose}");
        assert_eq!(views::gpu::of(&harness.fleet_state, "A").unwrap()["state"], state);
    }
}

#[test]
fn the_kernel_activity_of_a_mig_instance_is_ignored() {
    let mut harness = Harness::new("");
    let instance = "gpu_uuid=A gpu_instance=1 mig_profile=7g.80gb";
    harness.send(&format!("gpu_kernel_active_ratio {instance}"), Some(0.0));
    assert_eq!(harness.column("state"), json!(["unknown"]));
    harness.send(&format!("gpu_engine_active_ratio {instance}"), Some(1.0));
    harness.send(&format!("gpu_sm_active_ratio {instance}"), Some(0.02));
    assert_eq!(harness.column("state"), json!(["looks_busy"]));
}

#[test]
fn each_card_has_a_unique_id_whatever_its_uuid() {
    let mut harness = Harness::new("");
    for labels in [
        "gpu=3",
        "node=a gpu=0 gpu_uuid=SHARED",
        "node=a gpu=1 gpu_uuid=SHARED",
        "node=b gpu=0 gpu_uuid=0000",
        "node=c gpu=0 gpu_uuid=REAL",
        "node=c gpu=0",
        "node=no-card",
    ] {
        harness.send(&format!("gpu_up {labels}"), Some(1.0));
    }
    let ids = ["GPU--3", "SHARED", "SHARED@GPU-a-1", "GPU-b-0", "REAL"];
    assert_eq!(harness.column("uuid"), json!(ids));
    for id in ids {
        assert_eq!(views::gpu::of(&harness.fleet_state, id).unwrap()["uuid"], id);
    }
}

#[test]
fn a_stale_marker_alone_creates_no_card() {
    let mut harness = Harness::new("");
    harness.send("gpu_up node=a gpu=0 gpu_uuid=A", Some(1.0));
    harness.send("gpu_up node=a gpu=0 gpu_uuid=B", None);
    harness.send("gpu_up node=a gpu=1 gpu_uuid=C", None);
    assert_eq!(harness.column("uuid"), json!(["A"]));
    assert_eq!(harness.fleet()["partial"], false);
    harness.send("gpu_up node=a gpu=1 gpu_uuid=C", Some(1.0));
    assert_eq!(harness.column("uuid"), json!(["A", "C"]));
}

#[test]
fn long_labels_and_many_locations_stay_within_the_memory_limit() {
    let mut harness = Harness::new("");
    harness.send(&format!("gpu_up gpu_uuid={}", "x".repeat(5000)), Some(1.0));
    assert_eq!(harness.column("uuid"), json!(["x".repeat(256)]));

    let cluster = "c".repeat(300);
    for job in 0..8 {
        for card in 0..500 {
            let labels = format!("gpu_uuid=U{card} node=n{card} gpu=0 job={job} cluster={cluster}");
            harness.send(&format!("gpu_up {labels}"), Some(1.0));
        }
    }
    assert_eq!(harness.fleet()["partial"], true);
    // Asking for the contents a minute later makes the fleet state remove expired data, and count
    // the memory that it really holds.
    let contents = harness.fleet_state.contents(clock::now() + 60);
    assert!(contents.cards.len() > 100);
    assert!(contents.card_memory.bytes <= MEMORY_LIMIT / 16 / 4 * 3);
}

#[test]
fn amd_partitions_of_an_unknown_model_share_the_whole_card() {
    let mut harness = Harness::new("");
    for instance in 0..6 {
        let labels = format!("gpu_uuid=A model=102-G30 gpu_instance={instance} mig_profile=cpx");
        harness.send(&format!("gpu_sm_active_ratio {labels}"), Some(0.5));
    }
    assert_eq!(harness.column("activity"), json!([0.5]));
    assert_eq!(harness.fleet()["totals"]["free"], 0.0);
}
