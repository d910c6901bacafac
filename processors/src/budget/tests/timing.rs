//! Tests that folded series are dated by their samples, whenever those arrive.

use gpupipe_model::store::Store;

use crate::budget::Config;
use crate::testing::{FakeBackend, Harness, STALE};

const CONFIG: &str = "max_series = 4\nfold_reserve = 0.75\nfold_interval = '15s'";
const OUTAGE: std::ops::Range<i64> = 100..3700;
const END: i64 = 3900;

/// The samples of a node at `time`. Node 0 has only the slot until it gets a pod during the outage,
/// and node 2 loses its pod then. Node 1 has a failed scrape now and then.
fn scrape(node: i64, time: i64) -> Vec<(String, i64, f64)> {
    let mut samples = vec![("first instance=0".into(), time, 1.0)];
    samples.retain(|_| node == 0);
    let pod_life = [1000..END, 0..END, 0..2010][node as usize].clone();
    if pod_life.contains(&time) {
        let value = if time + 10 >= pod_life.end || time % 500 == 401 {
            STALE
        } else {
            (time * (node + 1)) as f64
        };
        samples
            .extend(["w", "e_total"].map(|name| (format!("{name} instance={node}"), time, value)));
    }
    samples
}

/// Runs three nodes that scrape every ten seconds. `backlog` is the order in which the scrapes of the
/// outage arrive after it, as nodes and times. With none, there is no outage.
fn run(harness: &mut Harness, backlog: &[(i64, i64)]) -> FakeBackend {
    let mut out = FakeBackend::default();
    for now in 0..END {
        if !backlog.is_empty() && OUTAGE.contains(&now) {
            continue;
        }
        if !backlog.is_empty() && now == OUTAGE.end {
            harness.pause((OUTAGE.end - OUTAGE.start) as u64);
            for &(node, time) in backlog {
                out.add(harness.tick(now));
                harness.submit(now, false, &scrape(node, time));
            }
        }
        if now % 10 < 3 {
            harness.submit(now, false, &scrape(now % 10, now));
        }
        out.add(harness.tick(now));
    }
    out
}

fn one_node_after_another() -> Vec<(i64, i64)> {
    [1, 2, 0]
        .into_iter()
        .flat_map(|node| OUTAGE.step_by(10).map(move |time| (node, time + node)))
        .collect()
}

#[test]
fn an_hours_backlog_gives_the_points_of_an_undisturbed_run() {
    let expected = run(&mut Harness::new::<Config>(CONFIG), &[]);
    assert!(expected.history("e_total").starts_with("0@1 50@15 100@30 200@45 "));
    let mut backlog = one_node_after_another();
    assert_eq!(run(&mut Harness::new::<Config>(CONFIG), &backlog).0, expected.0);
    // One of node 1's queues delivers three scrapes after all of the others.
    backlog[20..360].rotate_left(3);
    assert_eq!(run(&mut Harness::new::<Config>(CONFIG), &backlog).0, expected.0);
}

#[test]
fn a_series_that_begins_in_a_backlog_may_arrive_out_of_order() {
    let expected = run(&mut Harness::new::<Config>(CONFIG), &[]);
    let mut backlog = one_node_after_another();
    let first = backlog.iter().position(|&scrape| scrape == (0, 1000)).unwrap();
    backlog[first..first + 3].reverse();
    assert_eq!(run(&mut Harness::new::<Config>(CONFIG), &backlog).0, expected.0);
}

#[test]
fn with_little_memory_a_backlog_has_fewer_points_and_none_is_wrong() {
    let expected = run(&mut Harness::new::<Config>(CONFIG), &[]);
    let mut harness = Harness::new::<Config>(CONFIG);
    harness.store = Store::new(64 << 10);
    let out = run(&mut harness, &one_node_after_another());
    for (series, points) in &out.0 {
        assert!(points.iter().all(|point| expected.0[series].contains(point)));
        assert!(points.len() < 150 && points.last() == expected.0[series].last());
    }
    assert!(harness.metric("gpupipe_budget_skipped_points_total", "test") > 200.0);
}

#[test]
fn a_member_that_stops_with_no_marker_counts_until_its_next_sample_was_due() {
    for (instance, sent_at) in [("a", 41), ("b", 272)] {
        let mut harness = Harness::new::<Config>("max_series = 1\nfold_interval = '10s'");
        let mut out = FakeBackend::default();
        for now in 0..=sent_at {
            if now % 10 == 1 {
                harness.send(now, &[("w instance=a pod=1", 1.0)]);
            }
            if now % 10 == 1 && now <= 21 {
                harness.send(now, &[(&format!("w instance={instance} pod=2"), 2.0)]);
            }
            assert!(!out.history("w").contains("@40"));
            out.add(harness.tick(now));
        }
        assert!(out.history("w").starts_with("3@10 3@20 3@30 1@40"), "{}", out.history("w"));
    }
}

#[test]
fn a_source_whose_clock_is_far_behind_still_counts() {
    let mut harness =
        Harness::new::<Config>("max_series = 2\nfold_reserve = 1.0\nfold_interval = '10s'");
    let mut out = FakeBackend::default();
    for now in (1..600).step_by(10) {
        harness.send_at(now, now - 3000, &[("w pod=1", 2.0), ("e_total pod=1", now as f64)]);
        out.add(harness.tick(now + 9));
    }
    assert_eq!((out.sum("w"), out.increase("e_total")), (2.0, 590.0));
}

#[test]
fn a_card_counts_once_while_its_senders_come_and_go() {
    for phase in [0, 3] {
        let mut harness =
            Harness::new::<Config>("max_series = 3\nfold_reserve = 1.0\nfold_interval = '10s'");
        let mut out = FakeBackend::default();
        for now in 0..=200 {
            for (sender, first, last) in [("a", 1, 61), ("b", 21 + phase, 191 + phase)] {
                if !(first..=last).contains(&now) || (now - first) % 10 != 0 {
                    continue;
                }
                for card in ["gpu_uuid=GPU-1", "node=n gpu=2"] {
                    let series = |name| format!("{name} {card} job={sender}");
                    harness.send(now, &[(&series("gpu_power_watts"), 500.0)]);
                    harness.send(now, &[(&series("gpu_energy_joules_total"), (now * now) as f64)]);
                    harness.send(
                        now,
                        &[(&series("gpu_throttle_seconds_total reason=power"), now as f64)],
                    );
                    harness.send(
                        now,
                        &[(&series("gpu_throttle_seconds_total reason=thermal"), now as f64)],
                    );
                }
            }
            out.add(harness.tick(now));
        }
        let expected: Vec<_> = (1..=20).map(|step| format!("1000@{step}0")).collect();
        assert_eq!(out.history("gpu_power_watts"), expected.join(" "));
        let last = (191 + phase) as f64;
        assert_eq!(out.increase("gpu_energy_joules_total"), 2.0 * (last * last - 1.0));
        assert_eq!(out.increase("gpu_throttle_seconds_total"), 4.0 * (last - 1.0));
    }
}

#[test]
fn a_card_that_changes_pods_with_no_marker_counts_with_its_newest_value() {
    let mut harness = Harness::new::<Config>("max_series = 1\nfold_interval = '10s'");
    harness.send(1, &[("gpu_power_watts gpu_uuid=GPU-1 pod=old", 100.0)]);
    harness.send(5, &[("gpu_power_watts gpu_uuid=GPU-1 pod=new", 500.0)]);
    assert_eq!(harness.tick(10), ["gpu_power_watts otel_metric_overflow=true @10 500"]);
}

#[test]
fn a_new_series_in_a_backlog_is_put_in_order_in_a_new_fold() {
    let mut harness = Harness::new::<Config>(&format!("{CONFIG}\nshed = ['container', 'pod']"));
    let mut out = FakeBackend::default();
    for now in [1, 11, 21] {
        harness.send(now, &[("first", 1.0), ("e_total pod=old container=c", 0.0)]);
        out.add(harness.tick(now));
    }
    harness.pause(70);
    // The counter is reset, so its samples must count in order.
    for (time, value) in [(61, 5.0), (71, 6.0), (31, 0.0), (41, 20.0), (51, 1.0)] {
        harness.send_at(91, time, &[("e_total pod=new container=c", value)]);
    }
    for now in 91..500 {
        out.add(harness.tick(now));
    }
    assert_eq!(out.increase("e_total"), 26.0);
}

#[test]
fn a_counter_of_a_new_source_counts_from_its_earliest_sample_and_once() {
    let mut harness = Harness::new::<Config>(CONFIG);
    let mut out = FakeBackend::default();
    harness.send(1, &[("first", 1.0)]);
    for time in [61, 71, 31, 41, 11, 21, 51, 11, 31] {
        harness.send_at(75, time, &[("e_total instance=new", time as f64)]);
        harness.recover();
    }
    for now in 75..500 {
        out.add(harness.tick(now));
    }
    assert_eq!(out.increase("e_total"), 60.0);
}

#[test]
fn a_total_that_was_sent_at_a_stop_is_not_sent_again_by_a_coarser_fold() {
    let mut harness = Harness::new::<Config>(&format!("{CONFIG}\nshed = ['container', 'pod']"));
    let mut out = FakeBackend::default();
    for now in [1, 11, 21] {
        harness.send(now, &[("first", 1.0), ("e_total pod=0 container=c", now as f64)]);
        out.add(harness.tick(now));
    }
    out.add(harness.suspend(22));
    assert_eq!(out.increase("e_total pod=0"), 20.0);
    for pod in 1..5 {
        harness.send(23, &[(&format!("e_total pod={pod} container=c"), 0.0)]);
    }
    for now in 23..400 {
        out.add(harness.tick(now));
    }
    assert_eq!(out.increase("e_total"), 20.0);
}
