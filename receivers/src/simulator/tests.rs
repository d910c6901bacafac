//! Tests that the simulated fleet is repeatable, follows the schema, and shows every kind of event.

use std::collections::{BTreeMap, BTreeSet};

use super::*;

#[derive(Clone, PartialEq)]
struct Sample {
    name: String,
    labels: BTreeMap<String, String>,
    value: f64,
}

fn history(seed: u64, readings: usize) -> Vec<Vec<Sample>> {
    let config =
        Config { seed, nodes: 2, fault_interval: Period::seconds(60), ..Config::default() };
    let mut fleet = Fleet::new(&config, Span::none());
    let mut store = Store::new(usize::MAX / 2);
    let reading = |_| {
        let mut batch = Batch::default();
        fleet.step();
        report(&mut fleet.cards, Timestamp(1), &mut batch, &mut store);
        let sample = |point: gpupipe_model::Point<'_>| {
            let series = store.view(point.series);
            let labels = series.labels().map(|l| (l.key.into(), l.value.into())).collect();
            Sample { name: series.metric.name.clone(), labels, value: point.number().unwrap() }
        };
        batch.iter().map(sample).collect()
    };
    (0..readings).map(reading).collect()
}

fn named<'a>(samples: &'a [Sample], name: &'a str) -> impl Iterator<Item = &'a Sample> {
    samples.iter().filter(move |sample| sample.name == name)
}

#[test]
fn the_seed_decides_everything() {
    assert!(history(7, 20) == history(7, 20));
    assert!(history(7, 20) != history(8, 20));
}

#[test]
fn every_reading_follows_the_schema() {
    for reading in history(1, 150) {
        let distinct: BTreeSet<_> =
            reading.iter().map(|sample| (&sample.name, &sample.labels)).collect();
        assert_eq!(distinct.len(), reading.len());
        let mut shares = BTreeMap::new();
        for Sample { name, labels, value } in &reading {
            assert_eq!(labels["simulated"], "true");
            assert_eq!(labels.contains_key("pod"), name == "gpu_allocation_ratio");
            if name == "gpu_allocation_ratio" {
                *shares.entry(&labels["gpu_uuid"]).or_insert(0.0) += value;
            }
        }
        assert!(shares.values().all(|&total| total <= 1.0 + 1e-12));
        let up: f64 = named(&reading, "gpu_up").map(|sample| sample.value).sum();
        assert_eq!(named(&reading, "gpu_power_watts").count() as f64, up);
    }
}

#[test]
fn the_fleet_has_every_kind_of_holder_and_fault() {
    let readings = history(1, 150);
    let all = readings.concat();
    let values = |samples, label: &str| -> BTreeSet<String> {
        named(samples, "gpu_allocation_ratio").map(|sample| sample.labels[label].clone()).collect()
    };
    assert_eq!(values(&all, "namespace").len(), 4);
    assert!(values(&all, "sharing").iter().eq(["exclusive", "mig", "time_sliced"]));
    assert!(values(&all, "container").iter().eq([
        "data-loader",
        "llm-server",
        "notebook",
        "trainer"
    ]));
    assert!(values(&all, "pod").len() > 2 * values(&readings[0], "pod").len());

    let increased = |name, label: &str, value: &str| {
        named(&all, name).any(|s| s.labels[label] == value && s.value > 0.0)
    };
    assert!(
        increased("gpu_xid_errors_total", "xid", "79")
            && increased("gpu_xid_errors_total", "xid", "48")
    );
    assert!(increased("gpu_ecc_errors_total", "type", "correctable"));
    assert!(increased("gpu_throttle_seconds_total", "reason", "thermal"));
    assert!(named(&all, "gpu_up").any(|sample| sample.value == 0.0));
    assert!(named(&all, "gpu_dram_active_ratio").any(|sample| sample.value > 0.85));
}
