//! Tests that usage is dated by its samples, whenever and in whatever order they arrive.

use proptest::prelude::*;

use super::Config;
use crate::testing::{FakeBackend, Harness, STALE};

type Sample = (String, i64, f64);

/// A node's scrape at `time`. Its card draws 400 W, and changes its tenant every 100 s.
fn scrape(node: i64, time: i64, every: i64, sender: &str) -> Vec<Sample> {
    let card = format!("gpu=0 gpu_uuid=U{node} model=H100 node=n{node}{sender}");
    let holder = |time: i64| {
        let tenant = ["a", "b"][(time / 100 % 2) as usize];
        format!("gpu_allocation_ratio {card} namespace={tenant} pod=p{}", time / 100)
    };
    let mut samples = vec![
        (format!("gpu_sm_active_ratio {card}"), time, 0.5),
        (format!("gpu_energy_joules_total {card}"), time, 9e9 + 400.0 * time as f64),
        (holder(time), time, 0.5),
    ];
    if time >= every && holder(time - every) != holder(time) {
        samples.push((holder(time - every), time, STALE));
    }
    samples
}

/// Requests for accounting, each with the second at which it arrives.
#[derive(Default)]
struct Traffic {
    requests: Vec<(i64, Vec<Sample>)>,
    /// gpupipe is down during these seconds.
    outage: std::ops::Range<i64>,
}

impl Traffic {
    /// Two nodes that are scraped 3 s apart until `end`. `arrival` is given the node and the time.
    fn fleet(end: i64, every: i64, arrival: impl Fn(i64, i64) -> i64) -> Self {
        let mut requests = Vec::new();
        for node in 0..2 {
            for time in (3 * node..=end).step_by(every as usize) {
                requests.push((arrival(node, time), scrape(node, time, every, "")));
            }
        }
        Self { requests, ..Self::default() }
    }

    /// Delivers the requests with a tick each second, and calls `between` after each tick.
    fn run_with(
        mut self,
        config: &str,
        mut between: impl FnMut(&mut Harness, &mut FakeBackend, i64),
    ) -> FakeBackend {
        self.requests.sort_by_key(|request| request.0);
        let (first, last) = (self.requests[0].0, self.requests.last().unwrap().0);
        let (mut harness, mut out) = (Harness::new::<Config>(config), FakeBackend::default());
        let mut requests = self.requests.iter().peekable();
        for now in (first..=last + 100).filter(|now| !self.outage.contains(now)) {
            if now == self.outage.end {
                harness.pause((self.outage.end - self.outage.start) as u64);
            }
            while let Some((_, samples)) = requests.next_if(|request| request.0 <= now) {
                harness.submit(now, false, samples);
            }
            out.add(harness.tick(now));
            between(&mut harness, &mut out, now);
        }
        out.add(harness.flush(last + 101));
        out
    }

    fn run(self, config: &str) -> FakeBackend {
        self.run_with(config, |_, _, _| {})
    }
}

/// Every point, rounded.
fn points(out: &FakeBackend) -> Vec<String> {
    let line = |(series, points): (&String, &Vec<(f64, Option<f64>)>)| {
        let points = points.iter().map(|(time, value)| format!(" {value:.5?}@{time}"));
        series.clone() + &points.collect::<String>()
    };
    out.0.iter().map(line).collect()
}

/// The sum of the matching series' last values at `time`.
fn sum_at(out: &FakeBackend, selector: &str, time: i64) -> f64 {
    let last = |(_, points): (_, &Vec<(f64, Option<f64>)>)| {
        points.iter().rfind(|point| point.0 <= time as f64)?.1
    };
    (out.select(selector).filter_map(last).sum::<f64>() * 1e6).round() / 1e6
}

const SECONDS: &str = "gpu_usage_seconds_total";
const ENERGY: &str = "gpu_usage_energy_joules_total";
const SHARED: &str = "by = ['model']";

#[test]
fn a_point_holds_the_usage_up_to_its_time_and_follows_the_next_scrape() {
    for every in [10, 15, 30, 60] {
        let out = Traffic::fleet(600, every, |_, time| time).run_with(SHARED, |_, out, now| {
            let newest = out.0.values().map(|points| points.last().unwrap().0).fold(0.0, f64::max);
            assert!(now > 600 || now - (newest as i64) <= 15 + every + 12, "{newest} at {now}");
        });
        for time in (15..=540).step_by(15) {
            let seconds = (2 * time - 3) as f64;
            assert_eq!(sum_at(&out, SECONDS, time), seconds, "{every} {time}");
            assert_eq!(sum_at(&out, ENERGY, time), 400.0 * seconds, "{every} {time}");
        }
    }
}

#[test]
fn energy_from_a_cached_counter_rises_evenly() {
    let mut traffic = Traffic::fleet(600, 10, |_, time| time);
    for (time, samples) in &mut traffic.requests {
        samples[1].2 = 9e9 + 400.0 * (*time / 60 * 60) as f64;
    }
    let out = traffic.run(SHARED);
    for time in (15..=540).step_by(15) {
        assert_eq!(sum_at(&out, ENERGY, time), 400.0 * (2 * time - 3) as f64, "{time}");
    }
}

#[test]
fn late_arrival_changes_no_point() {
    type Arrival = fn(i64, i64) -> i64;
    let cases: [(&str, Arrival); 5] = [
        ("cut off", |node, time| if node == 1 && time > 150 { time.max(380) } else { time }),
        ("behind", |node, time| if node == 1 && time > 50 { time + 200 } else { time }),
        ("first start", |node, time| 2000 + 60 * node + time / 20),
        ("out of order", |_, time| match time {
            120..160 => 270,
            160..200 => 200,
            _ => time,
        }),
        ("first scrapes last", |_, time| if time < 40 { 160 } else { time.max(100) }),
    ];
    for config in ["", SHARED] {
        let expected = points(&Traffic::fleet(600, 10, |_, time| time).run(config));
        for (name, arrival) in cases {
            assert_eq!(points(&Traffic::fleet(600, 10, arrival).run(config)), expected, "{name}");
        }
        // Allocations come in requests of their own, whose queue stalls for a minute.
        let mut split = Traffic::default();
        for (time, mut samples) in Traffic::fleet(600, 10, |_, time| time).requests {
            let delayed = if (170..230).contains(&time) { 230 } else { time + 1 };
            split.requests.extend([(delayed, samples.split_off(2)), (time, samples)]);
        }
        assert_eq!(points(&split.run(config)), expected, "split");
    }
}

#[test]
fn an_outage_of_an_hour_changes_no_point() {
    let expected = Traffic::fleet(3900, 30, |_, time| time).run(SHARED);
    let arrival = |node, time: i64| if time < 100 { time } else { time.max(3700 + 100 * node) };
    let traffic = Traffic { outage: 100..3700, ..Traffic::fleet(3900, 30, arrival) };
    assert_eq!(points(&traffic.run(SHARED)), points(&expected));
}

#[test]
fn an_outage_with_no_backlog_is_unknown_time_however_long_it_is() {
    let mut traffic = Traffic { outage: 100..9000, ..Traffic::fleet(9100, 10, |_, time| time) };
    traffic.requests.retain(|request| !(100..9000).contains(&request.0));
    let out = traffic.run("");
    assert_eq!(out.increase("state=unknown"), 2.0 * 8910.0);
    assert_eq!(out.increase(ENERGY).round(), 400.0 * (9100.0 + 9090.0));
}

#[test]
fn usage_that_comes_after_its_wait_is_added_at_the_next_point() {
    let arrival = |node, time: i64| if node == 1 && time > 100 { time.max(800) } else { time };
    let out = Traffic::fleet(900, 10, arrival).run(SHARED);
    assert_eq!(sum_at(&out, SECONDS, 600), 600.0 + 90.0);
    assert_eq!(sum_at(&out, SECONDS, 840), 840.0 + 837.0);
}

#[test]
fn a_clock_that_is_ahead_or_behind_moves_no_other() {
    for (skew, config) in [(500, ""), (500, SHARED), (-900, "")] {
        let mut traffic = Traffic::default();
        for now in (1000..=2000).step_by(10) {
            traffic.requests.push((now, scrape(1, now + skew, 10, "")));
            traffic.requests.push((now, scrape(0, now, 10, "")));
        }
        let out = traffic.run(config);
        for time in (1005..=1995).step_by(15) {
            let seconds = time - 1000 + (time - 1000 - skew).clamp(0, 1000);
            assert_eq!(sum_at(&out, SECONDS, time), seconds as f64, "{skew} {config} {time}");
        }
        assert_eq!(out.increase(SECONDS).round(), 2000.0);
    }
}

#[test]
fn a_second_sender_and_its_loss_change_no_point() {
    let sender = |label: &str, end: i64| -> Vec<_> {
        (0..=end).step_by(10).map(|time| (time, scrape(0, time, 10, label))).collect()
    };
    let expected = points(&Traffic { requests: sender("", 600), ..Traffic::default() }.run(""));
    for label in [" copy=b", " instance=b"] {
        for has_markers in [false, true] {
            let mut requests = [sender("", 600), sender(label, 250)].concat();
            if has_markers {
                let markers = scrape(0, 255, 10, label).into_iter();
                requests
                    .push((255, markers.map(|(series, time, _)| (series, time, STALE)).collect()));
            }
            let out = Traffic { requests, ..Traffic::default() }.run_with("", |_, out, now| {
                assert!(now != 330 || out.sum(SECONDS) >= 300.0, "the points go on");
            });
            assert_eq!(points(&out), expected, "{label} {has_markers}");
        }
    }
}

#[test]
fn a_holder_with_no_marker_counts_until_its_next_sample_was_due() {
    let mut traffic = Traffic::fleet(90, 10, |_, time| time);
    for (time, samples) in &mut traffic.requests {
        if *time / 10 == 3 || *time >= 60 {
            samples.truncate(2);
        }
    }
    assert_eq!(traffic.run(SHARED).sum("state=busy"), 60.0);
}

#[test]
fn a_holder_with_one_sample_and_no_marker_counts_for_one_scrape() {
    let mut traffic = Traffic::fleet(90, 10, |_, time| time);
    for (_, samples) in traffic.requests.iter_mut().filter(|(time, _)| time / 10 != 2) {
        samples.truncate(2);
    }
    assert_eq!(traffic.run(SHARED).sum("state=busy"), 10.0);
}

#[test]
fn a_stop_publishes_all_that_has_arrived() {
    let mut traffic = Traffic::fleet(80, 10, |_, time| time);
    traffic.requests.retain(|request| request.0 != 40);
    traffic.run_with("", |harness, out, now| {
        if now == 80 {
            out.add(harness.suspend(now));
            assert_eq!((out.sum(SECONDS), out.sum(ENERGY).round()), (150.0, 60_000.0));
        }
    });
}

#[test]
fn a_stop_publishes_no_regular_point_without_a_card_that_is_behind() {
    let late = |node, time: i64| if node == 1 && time > 20 { time.max(100) } else { time };
    let stopped = Traffic::fleet(200, 10, late).run_with(SHARED, |harness, out, now| {
        if now == 80 {
            out.add(harness.suspend(now));
        }
    });
    assert_eq!(points(&stopped), points(&Traffic::fleet(200, 10, late).run(SHARED)));
}

#[test]
fn waiting_usage_is_bounded_and_none_is_lost() {
    let arrival = |node, time: i64| if node == 1 && time > 20 { time.max(240) } else { time };
    let mut postponed = 0.0;
    let config = "by = ['model']\ninterval = '100ms'";
    let out = Traffic::fleet(250, 10, arrival).run_with(config, |harness, _, now| {
        if now == 20 {
            harness.store.set_max_bytes(1 << 20);
        }
        postponed = harness.metric("gpupipe_accounting_postponed_total", "test");
    });
    assert!(postponed > 0.0);
    assert_eq!(out.increase(SECONDS).round(), 490.0);
}

/// Configs that differ in every key.
const CONFIGS: [&str; 6] = [
    "",
    "tenant_label = 'pod'",
    "by = ['model']\nidle_below = 0.9",
    "interval = '7s'\nmax_gap = '100s'\nby = ['gpu_uuid']",
    "partial = true",
    "expire_after = '150s'\ninterval = '1m'",
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, ..ProptestConfig::default() })]

    #[test]
    fn a_backlog_in_any_order_changes_no_point(
        every in prop::sample::select(vec![10, 15, 30, 60]),
        outage in 30..400i64,
        delays in prop::collection::vec(0..70i64, 128),
    ) {
        let expected = points(&Traffic::fleet(600, every, |_, time| time).run(SHARED));
        let outage = 130..130 + outage;
        let arrival = |node, time| match outage.contains(&time) {
            true => outage.end + delays[(64 * node + time / 10) as usize],
            false => time,
        };
        let traffic = Traffic { outage: outage.clone(), ..Traffic::fleet(600, every, arrival) };
        let found = points(&traffic.run(SHARED));
        for (found, expected) in found.iter().zip(&expected) {
            prop_assert_eq!(found, expected);
        }
        prop_assert_eq!(found.len(), expected.len());
    }

    #[test]
    fn reloads_and_stops_change_no_total_and_recovery_changes_no_point(
        delays in prop::collection::vec(prop_oneof![8 => Just(0), 1 => 0..70i64], 31),
        changes in prop::collection::btree_map(20..350i64, 0..=CONFIGS.len(), 0..8),
        crashes in prop::collection::btree_set(0..400i64, 1..8),
    ) {
        let run = |has_crashes: bool| {
            let arrival = |_, time| if time < 20 { time } else { time + delays[time as usize / 10] };
            let mut traffic = Traffic::fleet(300, 10, arrival);
            let repeats: Vec<_> = traffic.requests.iter().step_by(7).cloned().collect();
            traffic.requests.extend(repeats.into_iter().map(|(now, samples)| (now + 20, samples)));
            traffic.run_with("", |harness, out, now| {
                match changes.get(&now).map(|&change| CONFIGS.get(change)) {
                    Some(Some(config)) => out.add(harness.reload::<Config>(config, now)),
                    Some(None) => out.add(harness.suspend(now)),
                    None => {}
                }
                if has_crashes && crashes.contains(&now) {
                    harness.recover();
                }
            })
        };
        let out = run(false);
        prop_assert_eq!(out.increase(SECONDS).round(), 590.0);
        prop_assert_eq!(out.increase(ENERGY).round(), 400.0 * 590.0);
        prop_assert_eq!(run(true).0, out.0);
    }
}
