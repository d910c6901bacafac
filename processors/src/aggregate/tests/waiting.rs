//! Tests that windows wait for their sources, and so do not depend on when samples arrive.

use proptest::prelude::*;

use super::{Config, Line, RATIO, line, output, results, run, sample_count};
use crate::testing::{FakeBackend, Harness};

const CONFIG: &str = "rules = [{ match = 'w', by = ['t'], outputs = ['sum', 'max', 'count', 'samples', 'p50', 'last'] }, \
    { match = 'e_total', by = ['t'], outputs = ['total', 'rate'] }]";

/// What a node measures at `time`. Each of four nodes is scraped every 10 s, at its own phase.
fn scrape(node: i64, time: i64) -> Vec<Line> {
    if time % 10 != node + 1 {
        return Vec::new();
    }
    let labels = format!("t=a node={node}");
    vec![
        line(&format!("w {labels}"), time, (time * 7 % 100) as f64),
        line(&format!("e_total {labels}"), time, (time * time) as f64),
    ]
}

fn scrapes(node: i64, times: std::ops::RangeInclusive<i64>) -> Vec<Line> {
    times.flat_map(|time| scrape(node, time)).collect()
}

fn fleet(now: i64) -> Vec<Line> {
    (0..4).flat_map(|node| scrape(node, now)).collect()
}

#[track_caller]
fn assert_undisturbed(out: &FakeBackend, last: i64) {
    let expected = output(CONFIG, last, fleet);
    assert_eq!(Vec::from_iter(out.0.keys()), Vec::from_iter(expected.0.keys()));
    for series in expected.0.keys() {
        for (found, expected) in out.0[series].iter().zip(&expected.0[series]) {
            let is_close = (found.1.unwrap() - expected.1.unwrap()).abs() < 1e-9;
            assert!(found.0 == expected.0 && is_close, "{series}: {found:?}, not {expected:?}");
        }
        assert_eq!(out.0[series].len(), expected.0[series].len(), "{series}");
    }
}

#[test]
fn results_come_after_grace_whatever_the_interval() {
    for (interval, phase) in [(10, 0), (30, 1), (30, 29), (60, 2), (60, 15), (60, 0), (120, 20)] {
        let mut harness = Harness::new::<Config>(CONFIG);
        for now in 1..=500 {
            if now % interval == phase {
                harness.send(now, &[("w t=a", 1.0)]);
            }
            let has_results = !harness.tick(now).is_empty();
            assert!(now < 180 || has_results == (now % 60 == 10), "{interval} {phase} {now}");
        }
    }
}

#[test]
fn an_outage_of_an_hour_changes_nothing_when_one_source_replays_after_another() {
    for down_at in [0, 95] {
        let mut harness = Harness::new::<Config>(CONFIG);
        let out = run(&mut harness, FakeBackend::default(), 1..=down_at, fleet);
        if down_at > 0 {
            harness.pause(3500);
        }
        let out = run(&mut harness, out, down_at + 3500..=3900, |now| {
            let sent = |node| match now - (down_at + 3505 + node * 40) {
                ..0 => Vec::new(),
                0 => scrapes(node, down_at + 1..=now),
                _ => scrape(node, now),
            };
            (0..4).flat_map(sent).collect()
        });
        assert_undisturbed(&out, 3900);
    }
}

#[test]
fn after_a_year_down_the_total_goes_on_and_the_empty_windows_are_skipped() {
    const YEAR: i64 = 365 * 86_400;
    for flushes in [false, true] {
        let mut harness = Harness::new::<Config>(CONFIG);
        let counter = |now: i64| match now % 10 {
            0 => vec![line("e_total t=a", now, (now % YEAR + now / YEAR * 1000) as f64)],
            _ => Vec::new(),
        };
        let out = run(&mut harness, FakeBackend::default(), 1..=100, counter);
        harness.pause(YEAR as u64 - 100);
        let last = YEAR + if flushes { 20 } else { 320 };
        let mut out = run(&mut harness, out, YEAR..=last, counter);
        if flushes {
            out.add(harness.flush(last));
        }
        assert_eq!(out.increase("e:sum_total"), if flushes { 1010.0 } else { 1290.0 });
        assert!(out.0.values().all(|points| points.len() < 100));
    }
}

#[test]
fn a_series_that_began_in_an_outage_on_another_node_is_not_late() {
    let mut harness = Harness::new::<Config>(CONFIG);
    let samples = |series, first: i64, last: i64| {
        Vec::from_iter(
            (first..=last).filter(|time| time % 10 == 0).map(|time| line(series, time, 1.0)),
        )
    };
    let out = run(&mut harness, FakeBackend::default(), 1..=50, |now| {
        [samples("w t=a node=1", now, now), samples("w t=b node=2", now, now)].concat()
    });
    harness.pause(200);
    let out = run(&mut harness, out, 250..=340, |now| match now {
        250 => samples("w t=a node=1", 51, now),
        280 => [samples("w t=b node=2", 51, now), samples("w t=a node=2", 120, now)].concat(),
        _ => Vec::new(),
    });
    assert_eq!(out.history("w:sum t=a"), "1@60 1@120 2@180 2@240");
}

#[test]
fn sources_that_are_cut_off_or_behind_within_max_wait_change_nothing() {
    let out = output(CONFIG, 700, |now| {
        let mut lines = [scrape(0, now), scrape(1, now)].concat();
        lines.extend(match now {
            100..330 => Vec::new(),
            330 => scrapes(2, 100..=now),
            _ => scrape(2, now),
        });
        lines.extend(match now {
            200..400 => Vec::new(),
            400..600 => scrape(3, now - 200),
            600 => scrapes(3, 400..=now),
            _ => scrape(3, now),
        });
        lines
    });
    assert_undisturbed(&out, 700);
}

#[test]
fn a_scrape_that_an_outage_cuts_in_two_is_waited_for() {
    let out = output(CONFIG, 300, |now| match now {
        111 => scrape(0, now)[..1].into(),
        112..250 => (1..4).flat_map(|node| scrape(node, now)).collect(),
        250 => scrapes(0, 111..=now),
        _ => fleet(now),
    });
    assert_undisturbed(&out, 300);
}

#[test]
fn parallel_queues_that_deliver_a_backlog_out_of_order_change_nothing() {
    let out = output(CONFIG, 300, |now| match now {
        21..100 => Vec::new(),
        100 => (61..=now).flat_map(fleet).collect(),
        150 => (21..=60).flat_map(fleet).collect(),
        _ => fleet(now),
    });
    assert_undisturbed(&out, 300);
}

#[test]
fn a_source_that_has_used_up_max_wait_holds_up_only_its_own_group_and_only_once() {
    let mut harness =
        Harness::new::<Config>("rules = [{ match = 'w', by = ['t'], outputs = ['sum'] }]");
    let mut arrivals = Vec::new();
    for now in (10..=440).step_by(10) {
        harness.send(now, &[("w t=a node=1", 1.0), ("w t=b node=1", 1.0)]);
        if now <= 110 {
            harness.send(now, &[("w t=a node=2", 6.0)]);
        }
        let lines = results(harness.tick(now));
        arrivals.extend(
            lines
                .iter()
                .filter(|line| line.contains("t=a"))
                .map(|line| format!("{now}:{}", &line[10..])),
        );
        assert_eq!(lines.iter().any(|line| line.contains("t=b")), now > 10 && now % 60 == 10);
    }
    assert_eq!(
        arrivals,
        [
            "70:@60 7",
            "370:@120 7",
            "370:@180 1",
            "370:@240 1",
            "370:@300 1",
            "370:@360 1",
            "430:@420 1"
        ]
    );
}

#[test]
fn a_negligible_share_of_a_group_is_not_waited_for_and_the_window_says_so() {
    for (silent, is_sent) in [(1, true), (2, false)] {
        let mut harness = Harness::new::<Config>(CONFIG);
        for time in [10, 30, 50] {
            let first = if time == 50 { silent } else { 0 };
            let lines: Vec<_> =
                (first..1000).map(|node| line(&format!("w node={node}"), time, 1.0)).collect();
            harness.submit(time, false, &lines);
        }
        let mut out = FakeBackend::default();
        out.add(harness.tick(70));
        assert_eq!(out.history(RATIO), if is_sent { "0.9995@60" } else { "" });
        assert_eq!(out.history("w:count").is_empty(), !is_sent);
    }
}

#[test]
fn a_backlog_with_no_room_to_be_held_still_counts_in_order() {
    let mut harness = Harness::new::<Config>(CONFIG);
    harness.store = gpupipe_model::store::Store::new(1 << 20);
    for node in 0..30 {
        let series = format!("w node={node}");
        harness.submit(3600, false, &Vec::from_iter((1..=360).map(|n| line(&series, n * 10, 1.0))));
    }
    let mut out = FakeBackend::default();
    out.add(harness.tick(3660));
    assert!(harness.metric("gpupipe_aggregate_overflows_total", "held_sample") > 0.0);
    assert_eq!(out.history("w:sum").matches("30@").count(), 60);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    /// The samples of some time are kept back, and then arrive in any order, each of them twice.
    #[test]
    fn the_order_of_a_backlog_does_not_matter(
        first in 15..100i64,
        order in Just((0..120i64).chain(0..120).collect::<Vec<_>>()).prop_shuffle(),
    ) {
        let mut harness = Harness::new::<Config>(CONFIG);
        let out = run(&mut harness, FakeBackend::default(), 1..=320, |now| match now - first {
            0..130 => Vec::new(),
            130 => order.iter().copied().chain(120..=130).flat_map(|offset| fleet(first + offset)).collect(),
            _ => fleet(now),
        });
        assert_undisturbed(&out, 320);
        prop_assert_eq!(sample_count(&harness, "late"), 0.0);
    }
}
