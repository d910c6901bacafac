//! Tests that crashes, reloads, outages and repeats do not change what `relabel` gives.

use proptest::prelude::*;

use super::Config;
use super::tests::without_pod;
use crate::testing::{FakeBackend, Harness, STALE};

/// The counter of one of two pods at `time`.
fn sample(pod: i64, time: i64) -> (String, i64, f64) {
    (format!("e_total pod={pod}"), time, (pod * time) as f64)
}

/// Sends both pods' samples on time, and calls `between` before each scrape.
fn run(
    harness: &mut Harness,
    until: i64,
    mut between: impl FnMut(&mut Harness, i64),
) -> FakeBackend {
    let mut out = FakeBackend::default();
    for time in (10..until).step_by(10) {
        between(harness, time);
        out.add(harness.submit(time, true, &[sample(1, time), sample(2, time)]));
        out.add(harness.tick(time));
    }
    out
}

#[test]
fn a_backlog_that_comes_series_by_series_and_twice_gives_the_same_points() {
    let undisturbed = run(&mut without_pod("sum"), 3700, |_, _| {});
    let mut harness = without_pod("sum");
    let mut out = run(&mut harness, 100, |_, _| {});
    harness.recover();
    harness.pause(3600);
    for (pod, times) in [(1, 2000..3700), (2, 50..3700), (2, 50..3700), (1, 50..2000)] {
        let backlog: Vec<_> = times.step_by(10).map(|time| sample(pod, time)).collect();
        out.add(harness.submit(3700, false, &backlog));
        out.add(harness.tick(3700));
    }
    assert_eq!(out.0, undisturbed.0);
}

#[test]
fn a_reload_of_the_rules_or_of_the_method_keeps_the_total() {
    let undisturbed = run(&mut without_pod("sum"), 200, |_, _| {});
    let reloaded = run(&mut without_pod("sum"), 200, |harness, time| {
        for method in ["max", "sum"] {
            let rules = format!("rules = [{{ action = 'labeldrop', regex = 'pod|x{time}' }}]");
            let config = format!("on_collision = '{method}'\n{rules}");
            assert!(harness.reload::<Config>(&config, time).is_empty());
        }
    });
    assert_eq!(reloaded.0, undisturbed.0);
}

#[test]
fn a_series_that_new_rules_drop_leaves_its_merge_at_once() {
    let mut harness = without_pod("sum");
    harness.submit(10, true, &[("w pod=a", 10, 1.0), ("w pod=b", 10, 2.0)]);
    let rules = "rules = [{ action = 'drop', source_labels = ['pod'], regex = 'a' }, \
                 { action = 'labeldrop', regex = 'pod' }]";
    harness.reload::<Config>(&format!("on_collision = 'sum'\n{rules}"), 15);
    assert_eq!(
        harness.submit(20, true, &[("w pod=a", 20, 1.0), ("w pod=b", 20, 2.0)]),
        ["w @20 2"]
    );
}

#[test]
fn the_last_owners_late_points_pass() {
    let mut harness = without_pod("refuse");
    harness.submit(10, false, &[("w pod=old", 10, 1.0)]);
    harness.submit(40, false, &[("w pod=new", 30, 2.0)]);
    let late = [("w pod=old", 20, 1.0), ("w pod=old", 30, STALE)];
    assert_eq!(harness.submit(40, false, &late), ["w @20 1"]);
}

#[test]
fn a_collision_is_found_after_the_store_has_evicted_its_series() {
    let mut harness = without_pod("refuse");
    harness.submit(10, false, &[("w pod=a", 10, 1.0)]);
    harness.sweep();
    assert_eq!(harness.store.interned_series(), 0);
    assert!(harness.submit(10, false, &[("w pod=b", 10, 2.0)]).is_empty());
}

#[test]
fn outputs_past_the_limit_pass_unchecked_until_others_expire() {
    let mut harness = without_pod("refuse");
    harness.store.set_max_bytes(256);
    let colliding = |time| [("w pod=a", time, 1.0), ("w pod=b", time, 2.0)];
    harness.submit(0, false, &[("v", 0, 1.0)]);
    assert_eq!(harness.submit(0, false, &colliding(0)).len(), 2);
    assert_eq!(harness.metric("gpupipe_relabel_unchecked_points_total", "test"), 2.0);
    for minute in 0..8 {
        harness.tick(60 * minute);
    }
    assert_eq!(harness.submit(500, false, &colliding(500)).len(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn a_recovery_changes_no_output(
        on_collision in prop::sample::select(vec!["refuse", "sum", "avg"]),
        steps in prop::collection::vec(
            (prop::collection::vec((0..2u8, 0..4u8, -15..5i64, 0..9u8), 0..6), 0..70i64, any::<bool>()),
            1..30,
        ),
    ) {
        let [mut steady, mut crashing] = [(); 2].map(|()| without_pod(on_collision));
        let mut now = 100;
        for (request, elapsed, crashes) in steps {
            now += elapsed;
            let sample = |&(gpu, pod, offset, value): &(u8, u8, i64, u8)| {
                let value = if value == 0 { STALE } else { f64::from(value) / 7.0 };
                (format!("e_total gpu={gpu} pod={pod}"), now + offset, value)
            };
            let samples: Vec<_> = request.iter().map(sample).collect();
            if crashes {
                crashing.recover();
            }
            prop_assert_eq!(steady.submit(now, false, &samples), crashing.submit(now, false, &samples));
            prop_assert_eq!(steady.tick(now), crashing.tick(now));
        }
    }
}
