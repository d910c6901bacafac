//! Tests that a window that is short says so, and that no other does.

use super::{Line, RATIO, config, line, output};
use crate::testing::STALE;

/// Whether each window up to `last` is whole. Node 1 is scraped every 10 s and is well, and
/// `second_node` gives the other series of each scrape.
fn whole_windows(last: i64, second_node: impl Fn(i64) -> Vec<Line>) -> Vec<bool> {
    let out = output(&config("w", "'sum'"), last, |now| match now % 10 {
        5 => [vec![line("w t=a instance=1", now, 1.0)], second_node(now)].concat(),
        _ => Vec::new(),
    });
    out.select(RATIO).flat_map(|(_, points)| points).map(|point| point.1 == Some(1.0)).collect()
}

#[test]
fn a_source_that_is_given_up_makes_its_windows_short_until_it_returns() {
    let whole = whole_windows(800, |now| match now {
        100..600 => Vec::new(),
        _ => vec![line("w t=a instance=2", now, 1.0)],
    });
    assert_eq!(whole, [&[true][..], &[false; 9], &[true; 3]].concat());
}

#[test]
fn a_series_that_returns_after_its_marker_was_missing() {
    for (failed, expected) in [(85, [true, false, true]), (115, [true, false, false])] {
        let value = |now| if now == failed { STALE } else { 1.0 };
        assert_eq!(
            whole_windows(190, |now| vec![line("w t=a instance=2", now, value(now))]),
            expected
        );
    }
}

#[test]
fn the_series_of_a_target_or_a_card_that_is_down_are_missing() {
    for (signal, sends_marker) in
        [("up", true), ("up", false), ("gpu_up gpu=0", true), ("gpu_source_up", true)]
    {
        let whole = whole_windows(1400, |now| {
            let is_down = (115..1200).contains(&now);
            let mut lines = vec![line(&format!("{signal} instance=2"), now, f64::from(!is_down))];
            if !is_down || now == 115 && sends_marker {
                lines.push(line("w t=a gpu=0 instance=2", now, if is_down { STALE } else { 1.0 }));
            }
            lines
        });
        assert_eq!(whole, [&[true][..], &[false; 20], &[true; 2]].concat(), "{signal}");
    }
}

#[test]
fn a_pod_that_ends_makes_nothing_short() {
    for sends_marker in [true, false] {
        let whole = whole_windows(250, |now| {
            let mut lines = vec![line("up instance=2", now, 1.0), line("up instance=3", now, 0.0)];
            if now < 95 || now == 95 && sends_marker {
                lines.push(line("w t=a instance=2", now, if now < 95 { 1.0 } else { STALE }));
            }
            lines
        });
        assert_eq!(whole, [true; 4]);
    }
}

#[test]
fn a_lost_sample_makes_only_its_own_window_short() {
    for lost in [85, 115] {
        let kept = |now| (now != lost).then(|| line("w t=a instance=2", now, 1.0));
        assert_eq!(whole_windows(250, |now| Vec::from_iter(kept(now))), [true, false, true, true]);
    }
}

#[test]
fn a_first_window_that_some_nodes_report_too_late_for_is_short() {
    let out = output(&config("w", "'sum'"), 130, |now| {
        Vec::from_iter((now >= 55).then(|| line(&format!("w t=a node={}", now % 10), now, 1.0)))
    });
    assert_eq!(out.history(RATIO), "0.6@60 1@120");
}

#[test]
fn a_series_that_is_behind_its_own_source_is_missing() {
    let whole = whole_windows(310, |now| {
        Vec::from_iter((now > 100).then(|| line("w t=a instance=1 shard=2", now - 100, 1.0)))
    });
    assert_eq!(whole[1..], [false; 4]);
}

#[test]
fn a_failover_just_after_a_series_first_sample_makes_nothing_short() {
    for (first, second) in [(95, 99), (105, 109), (115, 119)] {
        let whole = whole_windows(250, |now| {
            let times = [first].into_iter().chain((second..).step_by(10).take(20));
            let due = times.filter(|time| (now - 9..=now).contains(time));
            due.map(|time| line("w t=a pod=new instance=1", time, 1.0)).collect()
        });
        assert_eq!(whole, [true; 4], "{first}");
    }
}

#[test]
fn a_card_whose_new_series_arrives_after_the_old_ones_marker_is_not_missing() {
    let series = |pod| format!("gpu_power_watts t=a gpu_uuid=GPU-a pod={pod}");
    let out = output(&config("gpu_power_watts", "'sum'"), 190, |now| match now {
        ..85 if now % 10 == 5 => vec![line(&series("old"), now, 1.0)],
        85 => vec![line(&series("old"), now, STALE)],
        86 => vec![line(&series("new"), 83, 1.0)],
        87.. if now % 10 == 3 => vec![line(&series("new"), now, 1.0)],
        _ => Vec::new(),
    });
    assert_eq!(out.history(RATIO), "1@60 1@120 1@180");
}
