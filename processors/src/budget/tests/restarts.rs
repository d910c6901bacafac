//! Tests of what the budget keeps across a restart or a crash.

use super::short;
use crate::budget::Config;
use crate::testing::{FakeBackend, Harness};

#[test]
fn a_restart_keeps_each_series_where_it_was_unless_the_limit_is_raised() {
    let config = |limit| format!("max_series = {limit}\nfold_interval = '10s'");
    let mut harness = Harness::new::<Config>(&config(2));
    let mut out = FakeBackend::default();
    let mut scrape = |harness: &mut Harness, time, pods: [i32; 2]| {
        out.add(harness.tick(time));
        out.add(harness.submit(
            time,
            false,
            &pods.map(|pod| (format!("w pod={pod}"), time, f64::from(pod))),
        ));
        out.live("w", "pod")
    };
    scrape(&mut harness, 1, [1, 2]);
    assert_eq!(scrape(&mut harness, 10, [1, 2]), ["1 1", "2"]);
    harness.restart::<Config>(&config(2), 11);
    scrape(&mut harness, 12, [2, 1]);
    assert_eq!(scrape(&mut harness, 20, [2, 1]), ["1 1", "2"]);
    harness.restart::<Config>(&config(10), 21);
    assert_eq!(scrape(&mut harness, 22, [2, 1]), ["1 1", "2 2"]);
}

#[test]
fn after_a_crash_slots_keep_their_series_and_no_counter_counts_twice() {
    let config = "max_series = 2\nfold_interval = '10s'";
    let mut harness = Harness::new::<Config>(config);
    let mut out = FakeBackend::default();
    harness.attach();
    let mut scrape = |harness: &mut Harness, time: i64, pods: [i64; 2]| {
        out.add(harness.tick(time));
        let samples = pods.map(|pod| (format!("w_total pod={pod}"), time, (pod * time) as f64));
        out.add(harness.submit(time, false, &samples));
        harness.checkpoint()
    };
    let stored = [1, 2, 10, 11].map(|time| scrape(&mut harness, time, [1, 2]));
    assert_eq!(stored.each_ref().map(Option::is_some), [true, true, false, false]);
    scrape(&mut harness, 20, [1, 2]);

    // The next process crashes too, before any series has arrived.
    harness = Harness::new::<Config>(config);
    harness.attach();
    harness.restore(stored[1].as_ref().unwrap(), 21).unwrap();
    harness.checkpoint();
    let ended = harness.tick(21);
    let again = harness.checkpoint().unwrap();
    assert!(matches!(&ended[..], [line] if line.ends_with("stale")));
    harness = Harness::new::<Config>(config);
    harness.restore(&again, 25).unwrap();
    for time in [25, 26, 30, 39, 40] {
        scrape(&mut harness, time, [2, 1]);
    }
    assert_eq!(out.history("pod=2"), "");
    assert_eq!(out.live("pod=1", "pod"), ["1 40"]);
    // The fold has the increases from second 1 to 11, and from 25 to 39. The increase that was
    // still pending at the crash is lost.
    assert_eq!(out.increase("otel_metric_overflow=true"), 2.0 * (10.0 + 14.0));
}

#[test]
fn no_change_of_config_at_a_restart_counts_a_series_twice() {
    let configs = [
        "max_series = 50",
        "max_series = 10",
        "max_series = 10\noverflow = 'report'",
        "max_series = 20\ntenant_label = 't'\nshed = ['pod']",
        "max_series = 1000",
    ];
    for (before, after) in configs.iter().flat_map(|before| configs.map(|after| (before, after))) {
        let mut harness = Harness::new::<Config>(before);
        let mut out = FakeBackend::default();
        for time in [1, 16, 31, 46] {
            let mut samples: Vec<_> =
                (0..60).map(|pod| (format!("w t=a pod={pod}"), time, 1.0)).collect();
            // An upstream budget's fold gets a slot here, and later collides with this budget's
            // fold.
            samples.insert(0, ("w otel_metric_overflow=true".into(), time, 100.0));
            samples.rotate_left(time as usize - 1);
            out.add(harness.submit(time, false, &samples));
            out.add(harness.tick(time + 14));
            if time == 16 {
                out.add(harness.restart::<Config>(after, time + 14));
            }
        }
        assert_eq!(out.sum("w"), 160.0, "{before} to {after}");
    }
}

const SAMPLE_CONFIG: &str = "tenant_label = 't'\nmax_series_per_tenant = 4\nfold_reserve = 0.75\n\
                             max_new_per_hour = 8\nshed = ['pod']\nfold_interval = '10s'";

/// The stored checkpoint was written at second 21. Pod 1 had the slot, the gauges of pods 2 and 3
/// were folded at 2 and 4, and the folded counter had gone from 100 to 105.
#[test]
fn a_checkpoint_of_version_1_opens() {
    let mut harness = Harness::new::<Config>(SAMPLE_CONFIG);
    harness.restore(&include_bytes!("../../../../tests/samples/budget-v1")[5..], 22).unwrap();
    harness.checkpoint();
    let samples = [("w t=a pod=2", 8.0), ("e_total t=a pod=2", 107.0), ("w t=a pod=1", 1.0)];
    assert_eq!(harness.send(23, &samples), ["w pod=1 t=a"]);
    assert_eq!(short(harness.tick(30)), ["e_total* t=a @30 7", "w* t=a @30 12"]);
    assert_eq!(harness.metric("gpupipe_budget_series", "health_reserve"), 1.0);
}

/// The stored checkpoint was left by a process that was killed a few seconds before `NOW`. Pod 1
/// had the slot.
#[test]
fn an_interim_checkpoint_of_version_1_opens() {
    const NOW: i64 = -1_769_300;
    let mut harness = Harness::new::<Config>("max_series = 2\nfold_interval = '10s'");
    harness
        .restore(&include_bytes!("../../../../tests/samples/budget-v1-interim")[5..], NOW)
        .unwrap();
    let out = harness.send(NOW, &[("w pod=2", 2.0), ("w pod=1", 1.0)]);
    assert_eq!(short(out), ["w pod=1", "w*"]);
}
