//! Tests that crashes, reloads, outages, repeats and second senders change no count and no holder.

use std::collections::BTreeSet;
use std::ops::Range;

use proptest::prelude::*;

use super::Config;
use crate::testing::{Harness, STALE};

type Sample = (String, i64, f64);

const DCGM: &str = "to = 'dcgm'";
const CARD: &str = "gpu=0 gpu_uuid=U node=n";

/// The scrapes of a card that has an XID every 100 s, meets its power cap in every other reading, and
/// goes from one pod to another at 200 s.
fn scrapes(times: Range<i64>) -> Vec<Sample> {
    let mut samples = Vec::new();
    for time in times.step_by(10) {
        let pod = if time < 200 { "a" } else { "b" };
        for (series, value) in [
            ("gpu_info pci_bus_id=P", 1),
            (&format!("gpu_allocation_ratio pod={pod} sharing=exclusive"), 1),
            ("gpu_xid_errors_total xid=79", time / 100),
            ("gpu_throttle_reasons", time / 10 % 2 * 4),
        ] {
            samples.push((format!("{series} {CARD}"), time, value as f64));
        }
    }
    samples
}

fn live(harness: &mut Harness, times: Range<i64>) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for time in times.step_by(10) {
        lines.extend(harness.submit(time, false, &scrapes(time..time + 1)));
        lines.extend(harness.tick(time));
    }
    lines
}

/// The last word of each of dcgm-exporter's computed series among `lines`, but for the XID total.
fn counts(lines: BTreeSet<String>) -> Vec<String> {
    let is_count = |line: &String| line.contains("_COUNT") || line.contains("EVENTS_TOTAL");
    let value = |line: String| line.rsplit_once(' ').unwrap().1.to_owned();
    lines.into_iter().filter(is_count).map(value).collect()
}

fn undisturbed_counts(time: i64) -> Vec<String> {
    let mut harness = Harness::new::<Config>(DCGM);
    live(&mut harness, 0..time);
    counts(live(&mut harness, time..time + 1))
}

#[test]
fn an_outage_with_a_repeated_backlog_changes_no_point() {
    let mut harness = Harness::new::<Config>(DCGM);
    let mut lines = live(&mut harness, 0..150);
    harness.recover();
    harness.pause(3600);
    harness.tick(3750);
    let mut backlog = scrapes(120..1000);
    backlog.sort_by(|a, b| a.0.cmp(&b.0));
    for _ in 0..2 {
        lines.extend(harness.submit(3750, false, &backlog));
    }
    assert_eq!(lines, live(&mut Harness::new::<Config>(DCGM), 0..1000));
}

#[test]
fn swapped_scrapes_change_no_count() {
    let mut harness = Harness::new::<Config>(DCGM);
    live(&mut harness, 0..10);
    for time in (10..250).step_by(20) {
        live(&mut harness, time + 10..time + 11);
        live(&mut harness, time..time + 1);
    }
    assert_eq!(counts(live(&mut harness, 250..251)), ["13", "13", "2"]);
}

#[test]
fn a_second_sender_changes_no_count_even_when_the_first_is_lost() {
    let mut harness = Harness::new::<Config>(DCGM);
    let mut lines = Vec::new();
    for time in (0..=250).step_by(10) {
        let mut samples = if time < 160 { scrapes(time..time + 1) } else { Vec::new() };
        let copy = |(series, time, value): Sample| (format!("{series} job=other"), time, value);
        samples.extend(scrapes(time..time + 1).into_iter().map(copy));
        lines = harness.submit(time, false, &samples);
    }
    assert_eq!(counts(lines.into_iter().collect()), undisturbed_counts(250));
}

#[test]
fn a_reload_keeps_the_counts_and_ends_the_series_that_it_renames() {
    let mut harness = Harness::new::<Config>(DCGM);
    live(&mut harness, 0..240);
    assert!(harness.reload::<Config>("to = 'dcgm-4.9'", 235).is_empty());
    for line in live(&mut harness, 240..241).iter().filter(|line| line.starts_with("DCGM")) {
        assert_eq!(line.contains("Hostname"), line.ends_with("stale"), "{line}");
    }
    assert_eq!(counts(live(&mut harness, 250..251)), undisturbed_counts(250));
    let ended = harness.reload::<Config>("to = 'otel'", 255);
    assert_eq!(ended.iter().filter(|line| line.ends_with("@250.001 stale")).count(), 5);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn a_recovery_changes_no_output(
        steps in prop::collection::vec(
            (prop::collection::vec((0..7usize, 0..2usize, -25..5i64, 0..6u8), 0..8), 0..150i64, any::<bool>()),
            1..30,
        ),
    ) {
        let series = [
            "gpu_info driver_version=1",
            "gpu_info driver_version=2",
            "gpu_xid_errors_total xid=79",
            "gpu_throttle_reasons",
            "gpu_last_xid",
            "gpu_allocation_ratio pod=a sharing=exclusive",
            "gpu_allocation_ratio pod=b",
        ];
        let senders = [CARD, "gpu=0 gpu_uuid=U node=m"];
        let [mut steady, mut crashing] = [(); 2].map(|()| Harness::new::<Config>(DCGM));
        let mut now = 100;
        for (request, elapsed, crashes) in steps {
            now += elapsed;
            let sample = |&(nth, sender, offset, value): &(usize, usize, i64, u8)| {
                let value = if value == 5 { STALE } else { f64::from(value) };
                (format!("{} {}", series[nth], senders[sender]), now + offset, value)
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
