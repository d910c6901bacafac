//! HA pairs. Replica `a` scrapes at multiples of 15 s, and `b` 5 s later.

use gpupipe_model::store::SeriesKey;
use gpupipe_model::{Kind, Labels, Origin, Point, Resource, Temporality};

use super::{Config, Run};
use crate::testing::{STALE, at};

const PAGE: [(&str, f64); 2] = [("x", 1.0), ("y", 1.0)];
const MARKERS: [(&str, f64); 2] = [("x", STALE), ("y", STALE)];

/// A pair that has scraped `page` twice, last at 15 s and 20 s.
fn pair(page: &[(&str, f64)]) -> Run {
    let mut run = Run::new();
    for (replica, time) in [("a", 0), ("b", 5), ("a", 15), ("b", 20)] {
        run.scrape(replica, time, page);
    }
    run
}

#[test]
fn one_copy_is_forwarded_at_once() {
    let mut run = pair(&PAGE);
    assert_eq!(run.send(30, "a", 30, &PAGE), ["x @30 1", "y @30 1"]);
    assert!(run.send(35, "b", 35, &PAGE).is_empty());
    assert!(run.harness.tick(100).is_empty() && run.harness.flush(100).is_empty());
    assert_eq!(run.harness.dropped("replica"), 6.0);
}

#[test]
fn a_silent_leader_is_replaced_and_its_backlog_is_dropped() {
    let mut run = pair(&PAGE);
    run.scrape("b", 35, &PAGE[..1]);
    run.tick(41);
    assert_eq!(run.times("y"), [0, 15, 20]);
    run.late(41, "b", 35, &PAGE[1..]);
    run.scrape("b", 50, &PAGE);
    for time in [30, 45, 60] {
        run.late(60, "a", time, &PAGE);
    }
    run.scrape("b", 65, &PAGE);
    assert_eq!(run.times("x"), [0, 15, 20, 35, 50, 65]);
    assert_eq!(run.times("y"), run.times("x"));
    assert_eq!(run.harness.metric("gpupipe_intake_failovers_total", "test"), 1.0);
}

#[test]
fn a_failed_scrape_of_one_replica_ends_nothing() {
    let page = [PAGE[0], PAGE[1], ("up", 1.0), ("duration", 1.0)];
    let failed = [MARKERS[0], MARKERS[1], ("up", 0.0), ("duration", 9.0)];
    let mut run = pair(&page);
    run.scrape("a", 30, &failed);
    run.scrape("b", 35, &page);
    assert_eq!(run.backend.history("y"), "1@0 1@15 1@20 1@35");
    run.scrape("a", 45, &failed[2..]);
    run.scrape("b", 50, &failed);
    assert_eq!(run.backend.history("y"), "1@0 1@15 1@20 1@35 stale@50");
    assert_eq!(run.backend.history("up"), "1@0 1@15 1@35 0@50");
}

#[test]
fn a_series_ends_when_every_live_replica_has_ended_it() {
    let mut run = pair(&PAGE);
    run.scrape("a", 30, &MARKERS);
    run.scrape("b", 35, &MARKERS[..1]);
    assert_eq!(run.backend.history("x"), "1@0 1@15 stale@30");
    run.tick(89);
    assert_eq!(run.backend.history("y"), "1@0 1@15");
    run.tick(90);
    assert_eq!(run.backend.history("y"), "1@0 1@15 stale@30");
}

#[test]
fn what_only_one_replica_has_is_kept() {
    let mut run = Run::new();
    for time in (0..100).step_by(15) {
        run.scrape("a", time, &[("x", 1.0), ("only_a", 1.0)]);
        run.scrape("b", time + 5, &[("x", 1.0), ("only_b", 1.0), ("z instance=other", 1.0)]);
    }
    assert_eq!(run.times("only_a"), [0, 15, 30, 45, 60, 75, 90]);
    assert_eq!(run.times("only_b"), [5, 20, 35, 50, 65, 80, 95]);
    assert_eq!(run.times("z"), run.times("only_b"));
    assert_eq!(run.times("x").len(), 8);
}

#[test]
fn a_new_line_that_the_follower_sees_first_comes_with_the_leaders_page() {
    let mut run = pair(&PAGE[..1]);
    run.scrape("a", 30, &PAGE[..1]);
    run.scrape("b", 35, &PAGE);
    run.scrape("a", 45, &PAGE);
    assert_eq!(run.times("y"), [45]);
}

#[test]
fn a_gap_in_the_first_backlog_is_filled_from_the_second() {
    // Either gpupipe was down, or the network was.
    for (paused, back) in [(3000, 3030), (0, 400)] {
        let mut run = pair(&PAGE);
        run.scrape("a", 30, &PAGE);
        run.harness.pause(paused);
        run.late(back, "a", 45, &MARKERS);
        for time in [90, 105] {
            run.late(back, "a", time, &PAGE);
        }
        for time in [35, 50, 65, 80, 95, 110] {
            run.late(back + 70, "b", time, &PAGE);
        }
        assert_eq!(run.times("x"), [0, 15, 30, 35, 50, 65, 80, 95, 110]);
        assert_eq!(run.times("y"), run.times("x"));
    }
}

#[test]
fn a_gap_in_the_followers_backlog_is_filled_from_the_leaders() {
    let mut run = pair(&PAGE);
    run.harness.pause(100);
    for time in [35, 80, 95] {
        run.late(130, "b", time, &PAGE);
    }
    for time in [30, 45, 60, 75, 90] {
        run.late(140, "a", time, &PAGE);
    }
    run.tick(150);
    assert_eq!(run.times("x")[..7], [0, 15, 20, 35, 45, 60, 80]);
}

#[test]
fn a_series_that_begins_in_a_gap_of_the_first_backlog_is_whole() {
    let page = [("new", 1.0), ("x", 1.0)];
    let mut run = pair(&page[1..]);
    run.harness.pause(100);
    run.late(130, "a", 75, &page);
    run.late(140, "b", 35, &page[1..]);
    for time in [50, 65, 80] {
        run.late(140, "b", time, &page);
    }
    run.tick(150);
    assert_eq!(run.times("new"), [50, 65, 80]);
}

#[test]
fn a_gap_after_the_first_point_of_a_series_is_filled() {
    let page = [("new", 1.0), ("x", 1.0)];
    let mut run = pair(&page[1..]);
    run.harness.pause(100);
    for time in [30, 75] {
        run.late(130, "a", time, &page);
    }
    for time in [35, 50, 65, 80] {
        run.late(140, "b", time, &page);
    }
    assert_eq!(run.times("new"), [30, 35, 50, 65, 80]);
}

#[test]
fn scrapes_out_of_order_are_passed_on_once() {
    let mut run = pair(&PAGE[..1]);
    let mut output = Vec::new();
    for (replica, times) in [("a", [75, 90]), ("b", [80, 95]), ("b", [35, 50]), ("a", [30, 45])] {
        output.extend(times.iter().flat_map(|&time| run.send(100, replica, time, &PAGE[..1])));
    }
    output.extend(run.send(100, "a", 60, &PAGE[..1]));
    output.extend(run.send(100, "b", 65, &PAGE[..1]));
    assert_eq!(output, ["x @75 1", "x @90 1", "x @35 1", "x @50 1", "x @60 1"]);
}

#[test]
fn a_counter_does_not_fall_at_a_failover_unless_it_was_reset() {
    for name in ["x_total", "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"] {
        let mut run = Run::new();
        let values = [("a", 0, 100.0), ("b", 5, 95.0), ("a", 15, 115.0), ("b", 20, 110.0)];
        for (replica, time, value) in values.into_iter().chain([("b", 35, 125.0), ("b", 50, 3.0)]) {
            run.scrape(replica, time, &[(name, value)]);
        }
        assert_eq!(run.backend.history(name), "100@0 115@15 115@20 125@35 3@50");
    }
}

#[test]
fn a_follower_whose_clock_is_ahead_does_not_take_over() {
    let mut run = Run::new();
    for time in (0..600).step_by(15) {
        run.scrape("a", time, &PAGE);
        run.late(time + 5, "b", time + 125, &PAGE);
    }
    assert_eq!(run.times("x"), (0..600).step_by(15).collect::<Vec<_>>());
}

#[test]
fn deltas_under_a_resource_label_count_once_across_a_failover() {
    let mut run = Run::new();
    let kind = Kind::Sum { temporality: Temporality::DELTA, monotonic: true };
    let mut spans = Vec::new();
    for (replica, time) in [("a", 15), ("b", 20), ("a", 30), ("b", 35), ("b", 50), ("b", 65)] {
        let plain = run.harness.series_of("tokens", kind);
        let attributes = Labels::from_pairs([("prometheus_replica", replica), ("host", "h")]);
        let resource = Some(Resource { attributes, ..Resource::default() });
        let store = &mut run.harness.store;
        let origin = store.origins.intern(Origin { resource, ..Origin::default() });
        let series = store.series(SeriesKey { origin, ..store.key(plain) });
        let delta = Point { start: at(time - 15), ..Point::sample(series, at(time), 15.0) };
        let batch = run.harness.process(time, [delta]);
        spans.extend(batch.iter().map(|point| point.time.since(point.start).as_secs()));
        run.backend.add(run.harness.lines(&batch));
    }
    assert_eq!(run.backend.history("tokens host=h"), "15@15 15@30 5@35 15@50 15@65");
    assert_eq!(spans, [15, 15, 5, 15, 15]);
}

#[test]
fn a_reload_keeps_the_leader_and_an_empty_list_merges_nothing() {
    let mut run = pair(&PAGE[..1]);
    run.harness.reload::<Config>("replica_labels = ['__replica__', 'other']", 21);
    assert!(run.send(35, "b", 35, &PAGE[..1]).is_empty());
    assert_eq!(run.send(35, "a", 30, &PAGE[..1]), ["x @30 1"]);
    run.harness.reload::<Config>("replica_labels = []", 36);
    assert_eq!(run.send(50, "b", 50, &PAGE[..1]), ["x __replica__=b @50 1"]);
}

#[test]
fn series_with_no_room_follow_their_target_and_idle_series_expire() {
    let mut run = Run::new();
    run.harness.store.set_max_bytes(6000);
    let names: Vec<_> = (0..30).map(|n| format!("x n={n}")).collect();
    let page: Vec<_> = names.iter().map(|name| (name.as_str(), 1.0)).collect();
    for (replica, time) in [("a", 0), ("b", 5), ("a", 15), ("b", 20), ("b", 35), ("b", 50)] {
        run.scrape(replica, time, &page);
    }
    assert_eq!(run.times("n=29"), [0, 15, 50]);
    assert_eq!(run.harness.metric("gpupipe_intake_merged_series", "test"), 10.0);
    run.tick(1000);
    assert_eq!(run.harness.metric("gpupipe_intake_merged_series", "test"), 0.0);
}

#[test]
fn a_series_that_ends_in_a_gap_has_the_scrape_that_the_leader_missed() {
    let (old, new) = ([("old", 1.0)], [("new", 1.0)]);
    let mut run = Run::new();
    for (replica, time) in [("a", 0), ("b", 12), ("a", 15), ("b", 27)] {
        run.scrape(replica, time, &old);
    }
    run.scrape("a", 45, &new);
    run.scrape("b", 57, &new);
    run.tick(58);
    assert_eq!(run.times("old"), [0, 15, 27]);
}

#[test]
fn a_replica_that_was_down_before_an_outage_may_fill_a_gap_after_it() {
    let mut run = pair(&PAGE);
    for time in (30..=150).step_by(15) {
        run.scrape("a", time, &PAGE);
    }
    run.harness.pause(100);
    for time in [165, 210] {
        run.late(250, "a", time, &PAGE);
    }
    for time in [170, 185, 200, 215] {
        run.late(255, "b", time, &PAGE);
    }
    assert_eq!(run.times("x")[10..], [150, 165, 170, 185, 200, 215]);
}

#[test]
fn a_backlog_out_of_order_does_not_lengthen_the_interval() {
    let mut run = pair(&PAGE[..1]);
    run.harness.pause(80);
    let mut output = Vec::new();
    for (replica, time) in [("a", 45), ("a", 30), ("a", 90), ("a", 60), ("b", 35), ("b", 80)] {
        output.extend(run.send(100, replica, time, &PAGE[..1]));
    }
    // The gap that `a` has at 75 s is seen, and filled.
    assert!(output.contains(&"x @80 1".to_owned()), "{output:?}");
}

#[test]
fn a_line_that_returns_comes_with_the_leaders_page() {
    let mut run = pair(&PAGE);
    for time in (30..=75).step_by(15) {
        run.scrape("a", time, &PAGE[..1]);
        run.scrape("b", time + 5, &PAGE[..1]);
    }
    run.scrape("a", 90, &PAGE[..1]);
    run.scrape("b", 103, &PAGE);
    run.scrape("a", 105, &PAGE);
    assert_eq!(run.times("y"), [0, 15, 105]);
}

#[test]
fn a_failover_sends_no_copy_of_a_series_that_stopped_long_ago() {
    let mut run = pair(&PAGE);
    for time in (30..=210).step_by(15) {
        if time < 150 {
            run.scrape("a", time, &PAGE[..1]);
        }
        run.scrape("b", time + 5, &PAGE[..1]);
    }
    assert_eq!(run.times("x").last(), Some(&215));
    assert_eq!(run.times("y"), [0, 15]);
}

#[test]
fn a_gap_before_a_marker_is_filled() {
    let mut run = pair(&PAGE[..1]);
    run.harness.pause(100);
    for (time, value) in [(30, 1.0), (60, STALE)] {
        run.late(130, "a", time, &[("new", value)]);
    }
    for (time, value) in [(28, 1.0), (43, 1.0), (58, STALE)] {
        run.late(135, "b", time, &[("new", value)]);
    }
    run.tick(140);
    assert_eq!(run.backend.history("new"), "1@30 1@43 stale@58");
}

#[test]
fn a_gap_waits_for_the_shard_in_which_another_replica_has_a_new_series() {
    let mut run = pair(&PAGE[..1]);
    run.harness.pause(100);
    for time in [35, 50, 65, 80] {
        run.late(130, "b", time, &PAGE[..1]);
    }
    for time in [30, 75] {
        run.late(131, "a", time, &[("new", 1.0)]);
    }
    for time in [35, 50, 65, 80] {
        run.late(132, "b", time, &[("new", 1.0)]);
    }
    run.tick(170);
    assert!(run.times("new").contains(&50), "{:?}", run.times("new"));
}

#[test]
fn a_series_ends_with_the_page_on_which_its_successor_begins() {
    let mut run = Run::new();
    for (replica, time) in [("a", 0), ("b", 5), ("a", 15)] {
        run.scrape(replica, time, &PAGE[..1]);
    }
    run.harness.pause(100);
    run.late(130, "a", 45, &[("new", 1.0)]);
    for time in [35, 50] {
        run.late(131, "b", time, &[("new", 1.0)]);
    }
    run.late(132, "a", 45, &MARKERS[..1]);
    run.late(132, "b", 35, &MARKERS[..1]);
    run.tick(170);
    assert_eq!(run.times("new")[0], 35);
    assert!(run.backend.history("x").ends_with("stale@35"), "{}", run.backend.history("x"));
}
