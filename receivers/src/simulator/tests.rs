use std::collections::{BTreeMap, BTreeSet};

use super::*;

type Sample = (String, BTreeMap<String, String>, f64);

fn history(seed: u64, rounds: usize) -> Vec<Vec<Sample>> {
    let config =
        Config { seed, nodes: 2, fault_interval: Period::seconds(60), ..Config::default() };
    let (mut fleet, mut store) = (Fleet::new(&config), Store::new(usize::MAX / 2));
    let round = |_| {
        let mut batch = Batch::default();
        fleet.step();
        report(&mut fleet.cards, Timestamp(1), &mut batch, &mut store);
        let sample = |point: gpupipe_model::Point<'_>| {
            let series = store.view(point.series);
            let labels = series.labels().map(|l| (l.key.into(), l.value.into())).collect();
            (series.metric.name.clone(), labels, point.number().unwrap())
        };
        batch.iter().map(sample).collect()
    };
    (0..rounds).map(round).collect()
}

fn named<'a>(samples: &'a [Sample], name: &'a str) -> impl Iterator<Item = &'a Sample> {
    samples.iter().filter(move |sample| sample.0 == name)
}

#[test]
fn the_seed_decides_everything() {
    assert!(history(7, 20) == history(7, 20));
    assert!(history(7, 20) != history(8, 20));
}

#[test]
fn every_round_keeps_the_schemas_promises() {
    for round in history(1, 150) {
        let distinct: BTreeSet<_> = round.iter().map(|(name, labels, _)| (name, labels)).collect();
        assert_eq!(distinct.len(), round.len());
        let mut shares = BTreeMap::new();
        for (name, labels, value) in &round {
            assert_eq!(labels["simulated"], "true");
            assert_eq!(labels.contains_key("pod"), name == "gpu_allocation_ratio");
            if name == "gpu_allocation_ratio" {
                *shares.entry(&labels["gpu_uuid"]).or_insert(0.0) += value;
            }
        }
        assert!(shares.values().all(|&total| total <= 1.0 + 1e-12));
        let up: f64 = named(&round, "gpu_up").map(|sample| sample.2).sum();
        assert_eq!(named(&round, "gpu_power_watts").count() as f64, up);
    }
}

#[test]
fn the_fleet_has_every_kind_of_holder_and_fault() {
    let rounds = history(1, 150);
    let all = rounds.concat();
    let values = |samples, label: &str| -> BTreeSet<String> {
        named(samples, "gpu_allocation_ratio").map(|sample| sample.1[label].clone()).collect()
    };
    assert_eq!(values(&all, "namespace").len(), 4);
    assert!(values(&all, "sharing").iter().eq(["exclusive", "mig", "time_sliced"]));
    assert!(values(&all, "container").iter().eq([
        "data-loader",
        "llm-server",
        "notebook",
        "trainer"
    ]));
    assert!(values(&all, "pod").len() > 2 * values(&rounds[0], "pod").len());

    let rose = |name, label: &str, value: &str| {
        named(&all, name).any(|s| s.1[label] == value && s.2 > 0.0)
    };
    assert!(rose("gpu_xid_errors_total", "xid", "79") && rose("gpu_xid_errors_total", "xid", "48"));
    assert!(rose("gpu_ecc_errors_total", "type", "correctable"));
    assert!(rose("gpu_throttle_seconds_total", "reason", "thermal"));
    assert!(named(&all, "gpu_up").any(|sample| sample.2 == 0.0));
    assert!(named(&all, "gpu_dram_active_ratio").any(|sample| sample.2 > 0.85));
}
