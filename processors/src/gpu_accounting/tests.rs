//! Tests of accounting for one card, from series in the portable schema.

use std::ops::RangeInclusive;

use super::Config;
use crate::testing::{FakeBackend, Harness, STALE};

const CARD: &str = "gpu=0 gpu_uuid=U model=H100 node=n";

/// An accounting processor for one card, and the counters that it has published.
struct Billing {
    harness: Harness,
    out: FakeBackend,
}

impl Billing {
    fn new(config: &str) -> Self {
        Self { harness: Harness::new::<Config>(config), out: FakeBackend::default() }
    }

    /// Sends samples of the card that have the timestamp `time` and arrive at `now`.
    fn send(&mut self, now: i64, time: i64, samples: &[(&str, f64)]) {
        let sample = |&(series, value): &(&str, f64)| {
            let (name, labels) = series.split_once(' ').unwrap_or((series, "gpu=0"));
            (format!("{name} {CARD} {labels}"), time, value)
        };
        let samples: Vec<_> = samples.iter().map(sample).collect();
        assert_eq!(
            self.harness.submit(now, false, &samples).len(),
            samples.len(),
            "the input goes on"
        );
    }

    /// Sends the same samples on time every ten seconds, with an energy counter that increases at
    /// 400 W.
    fn run(&mut self, times: RangeInclusive<i64>, samples: &[(&str, f64)]) {
        for time in times.step_by(10) {
            self.send(
                time,
                time,
                &[samples, &[("gpu_energy_joules_total", 9e9 + 400.0 * time as f64)]].concat(),
            );
            self.out.add(self.harness.tick(time));
            self.harness.sweep();
        }
    }

    fn flush(&mut self, now: i64) -> &Self {
        self.out.add(self.harness.flush(now));
        self
    }

    fn seconds(&self) -> Vec<String> {
        self.out.live("gpu_usage_seconds_total", "namespace state")
    }

    fn energy(&self) -> Vec<String> {
        self.out.live("gpu_usage_energy_joules_total", "namespace")
    }

    fn active(&self) -> Vec<String> {
        self.out.live("gpu_usage_active_seconds_total", "namespace signal")
    }
}

const A: &str = "gpu_allocation_ratio namespace=a pod=p sharing=exclusive";
const B: &str = "gpu_allocation_ratio namespace=b pod=q sharing=exclusive";
const BUSY: (&str, f64) = ("gpu_sm_active_ratio", 0.5);

#[test]
fn four_quarter_card_pods_make_one_gpu_hour() {
    let pods = ["a", "b", "c", "d"]
        .map(|tenant| format!("gpu_allocation_ratio namespace={tenant} sharing=time_sliced"));
    let samples: Vec<_> = pods.iter().map(|pod| (&**pod, 0.25)).chain([BUSY]).collect();
    let mut billing = Billing::new("");
    billing.run(0..=3600, &samples);
    assert_eq!(
        billing.flush(3601).seconds(),
        ["a busy 900", "b busy 900", "c busy 900", "d busy 900"]
    );
    assert_eq!(billing.out.sum("gpu_usage_energy_joules_total") / 3600.0, 400.0);
    assert!(
        billing
            .out
            .0
            .contains_key("gpu_usage_seconds_total model=H100 namespace=a node=n state=busy")
    );
    assert!(billing.out.0.values().all(|points| points[0].1 == Some(0.0)), "each begins at 0");
}

#[test]
fn a_holder_is_idle_by_the_best_signal_that_there_is() {
    let [kernel, engine, sm] =
        ["gpu_kernel_active_ratio", "gpu_engine_active_ratio", "gpu_sm_active_ratio"];
    for (signals, state) in [
        (&[(kernel, 0.0)][..], "idle"),
        (&[(kernel, 0.05)], "busy"),
        (&[(kernel, 1.0), (engine, 0.01)], "idle"),
        (&[(kernel, 1.0), (engine, 1.0), (sm, 0.01)], "idle"),
        (&[(kernel, 1.0), (sm, 0.07)], "idle"),
        (&[(kernel, 0.5), (sm, 0.07)], "busy"),
        // The profiling metrics read 0 although kernels run, so they are ignored and the card
        // counts as busy.
        (&[(kernel, 1.0), (engine, 0.0), (sm, 0.0)], "busy"),
        (&[(kernel, f64::NAN)], "unknown"),
        (&[], "unknown"),
    ] {
        let mut billing = Billing::new("");
        billing.run(0..=100, &[signals, &[(A, 1.0)]].concat());
        assert_eq!(billing.flush(101).seconds(), [format!("a {state} 100")], "{signals:?}");
    }
}

#[test]
fn a_holder_is_charged_only_for_the_energy_drawn_while_it_held_the_card() {
    let mut billing = Billing::new("");
    billing.run(0..=90, &[BUSY]);
    billing.run(100..=120, &[BUSY, (A, 1.0)]);
    // The card changes hands between two readings of the energy counter.
    billing.send(125, 125, &[(A, STALE), (B, 1.0)]);
    billing.run(130..=130, &[BUSY, (B, STALE)]);
    billing.run(140..=200, &[BUSY]);
    assert_eq!(billing.flush(201).seconds(), ["a busy 25", "b busy 5", "unallocated 170"]);
    assert_eq!(billing.energy(), ["68000", "a 10000", "b 2000"]);
    assert_eq!(billing.active(), ["a sm 12.5", "b sm 2.5", "sm 85"]);
}

#[test]
fn mig_instances_are_weighted_by_size_and_the_cards_zero_is_ignored() {
    let [big, small, free] =
        ["1 mig_profile=3g.40gb", "9 mig_profile=1g.10gb", "10 mig_profile=1g.10gb"]
            .map(|labels| format!("gpu_instance={labels}"));
    let samples = [
        ("gpu_kernel_active_ratio".into(), 0.0),
        (format!("gpu_engine_active_ratio {big}"), 1.0),
        (format!("gpu_engine_active_ratio {small}"), 0.0),
        (format!("gpu_engine_active_ratio {free}"), 0.5),
        (format!("gpu_allocation_ratio namespace=a {big}"), 3.0 / 7.0),
        (format!("gpu_allocation_ratio namespace=b {small}"), 1.0 / 7.0),
    ];
    let mut billing = Billing::new("");
    billing.run(0..=70, &samples.each_ref().map(|(series, value)| (&**series, *value)));
    assert_eq!(billing.flush(71).seconds(), ["a busy 30", "b idle 10", "unallocated 30"]);
    assert_eq!(billing.active(), ["a kernel 30", "b kernel 0", "kernel 5"]);
    assert_eq!(billing.energy(), ["12000", "a 12000", "b 4000"]);
}

#[test]
fn what_is_not_known_is_neither_free_nor_anyones() {
    let mut billing = Billing::new("");
    billing.run(0..=10, &[BUSY, (A, 1.0)]);
    // The card's holder is unknown for three reasons in turn: gpupipe on the node is down, then the
    // kubelet is down, and then the card is lost.
    billing.run(610..=620, &[BUSY, ("gpu_allocation_ratio sharing=unknown namespace=mon", 1.0)]);
    billing.run(
        630..=630,
        &[("gpu_allocation_ratio sharing=unknown namespace=mon", STALE), ("gpu_up", 0.0)],
    );
    billing.run(640..=640, &[("gpu_up", 0.0)]);
    assert_eq!(billing.flush(641).seconds(), ["a busy 10", "unknown 630"]);
    assert_eq!(billing.energy(), ["252000", "a 4000"]);
}

#[test]
fn a_holder_that_got_no_marker_ends_when_its_successor_begins() {
    let mut billing = Billing::new("");
    billing.run(0..=20, &[BUSY, (A, 1.0)]);
    billing.run(30..=40, &[BUSY, (B, 1.0)]);
    billing.run(50..=60, &[BUSY, (B, STALE)]);
    assert_eq!(billing.flush(61).seconds(), ["a busy 30", "b busy 20", "unallocated 10"]);
}

#[test]
fn a_backlog_counts_by_its_own_time_in_whatever_order_its_series_come() {
    let mut billing = Billing::new("");
    for (series, from, to) in [(BUSY.0, 0, 3000), (B, 1000, 3000), (A, 0, 990), (A, 0, 990)] {
        for time in (from..=to).step_by(10) {
            billing.send(5000, time, &[(series, 1.0)]);
        }
        billing.out.add(billing.harness.tick(5000));
    }
    for now in 5001..5100 {
        billing.out.add(billing.harness.tick(now));
    }
    assert_eq!(billing.seconds(), ["a busy 1000", "b busy 2000"]);
}

#[test]
fn only_a_real_reset_of_the_energy_counter_is_taken_for_one() {
    for (readings, increase) in [
        (&[9e9, 9e9 + 100.0, 50.0, 150.0][..], 250.0),
        (&[9e9, 9e9 + 100.0, 9e9 + 90.0, 9e9 + 300.0], 300.0),
        (&[3e5, 3e5 - 100.0, 3e5 + 200.0, 3e5 + 100.0, 3e5 + 400.0], 400.0),
        (&[9e9, 0.0, 0.0, 9e9 + 200.0, 9e9 + 300.0], 300.0),
        (&[9e9, 7.0, 9e9 + 200.0], 200.0),
        (&[0.0, 9e9, 9e9 + 100.0], 100.0),
        (&[9e9, 4e9, 9e9 + 100.0], 100.0),
        (&[9e9, 9e10, 9e9 + 100.0], 100.0),
        (&[9e9, 5e9, 5e9 + 100.0, f64::INFINITY], 100.0),
    ] {
        let mut billing = Billing::new("");
        for (time, joules) in (0..).step_by(10).zip(readings.iter().copied()) {
            billing.send(
                time,
                time,
                &[(A, 1.0), ("gpu_energy_joules_total", joules), ("gpu_power_watts", 9.0)],
            );
        }
        assert_eq!(billing.flush(50).energy(), [format!("a {increase}")], "{readings:?}");
    }
    let mut billing = Billing::new("");
    for time in [0, 10] {
        billing.send(time, time, &[(A, 1.0), ("gpu_power_watts", 400.0)]);
    }
    assert_eq!(billing.flush(11).energy(), ["a 4000"], "with no counter, its power is used");

    let mut billing = Billing::new("");
    billing.run(0..=10, &[(A, 1.0)]);
    for time in (20..=1000).step_by(10) {
        billing.send(time, time, &[(A, 1.0), ("gpu_power_watts", 400.0)]);
    }
    billing.run(1010..=1020, &[(A, 1.0)]);
    assert_eq!(billing.flush(1021).energy(), ["a 408000"], "and likewise while it is away");
}

#[test]
fn a_stuck_energy_counter_gives_way_to_power_and_its_catching_up_is_not_counted() {
    let mut billing = Billing::new("");
    for time in (0..=900).step_by(10) {
        let counted_until = if (100..600).contains(&time) { 100 } else { time };
        let energy = ("gpu_energy_joules_total", 9e9 + 400.0 * counted_until as f64);
        billing.send(time, time, &[(A, 1.0), ("gpu_power_watts", 400.0), energy]);
    }
    assert_eq!(billing.flush(901).energy(), ["a 360000"]);
}

#[test]
fn a_counter_that_is_stuck_below_its_highest_value_gives_way_to_power() {
    let mut billing = Billing::new("");
    for time in (0..=900).step_by(10) {
        billing.send(time, time, &[(A, 1.0), ("gpu_power_watts", 400.0)]);
        // The working source goes away, and leaves a source whose value never changes.
        if time <= 100 {
            billing.send(time, time, &[("gpu_energy_joules_total", 9e9 + 400.0 * time as f64)]);
        }
        if time < 900 {
            billing.send(time + 5, time + 5, &[("gpu_energy_joules_total job=dcgm", 9e9)]);
        }
    }
    assert_eq!(billing.flush(901).energy(), ["a 360000"]);
}

#[test]
fn a_counter_that_pauses_and_does_not_catch_up_gives_way_to_power() {
    let mut billing = Billing::new("");
    for time in (0..=300).step_by(10) {
        let counted = time - (time - 100).clamp(0, 70);
        let energy = ("gpu_energy_joules_total", 9e9 + 400.0 * counted as f64);
        billing.send(time, time, &[(A, 1.0), ("gpu_power_watts", 400.0), energy]);
    }
    assert_eq!(billing.flush(301).energy(), ["a 120000"]);
}

#[test]
fn a_source_that_counts_from_another_moment_adds_no_energy() {
    let mut billing = Billing::new("");
    for time in (0..=600).step_by(10) {
        let joules = 1e5 + 300.0 * time as f64;
        billing.send(time, time, &[(A, 1.0), ("gpu_energy_joules_total", joules)]);
        if time >= 300 {
            billing.send(time, time, &[("gpu_energy_joules_total job=dcgm", joules + 2e5)]);
        }
    }
    assert_eq!(billing.flush(601).energy(), ["a 180000"]);
}

#[test]
fn energy_goes_on_from_a_lower_source_when_the_leader_is_lost() {
    let mut billing = Billing::new("");
    for time in (0..=600).step_by(10) {
        let joules = 1e5 + 300.0 * time as f64;
        if time <= 300 {
            billing.send(time, time, &[("gpu_energy_joules_total job=dcgm", joules + 2e5)]);
        }
        billing.send(time, time, &[(A, 1.0), ("gpu_energy_joules_total", joules)]);
    }
    assert_eq!(billing.flush(601).energy(), ["a 180000"]);
}

#[test]
fn a_first_reading_that_lags_adds_no_energy_from_before_it() {
    let mut billing = Billing::new("");
    for time in 20..=300 {
        if time % 15 == 5 {
            let cached = 9e9 + 700.0 * ((time - 20) / 30 * 30) as f64;
            billing.send(time, time, &[(A, 1.0), ("gpu_energy_joules_total job=dcgm", cached)]);
        }
        if time % 10 == 0 && time > 20 {
            let fresh = 9e9 + 700.0 * time as f64;
            billing.send(time, time, &[(A, 1.0), ("gpu_energy_joules_total", fresh)]);
        }
    }
    assert_eq!(billing.flush(301).energy(), [format!("a {}", 700 * 280)]);
}

#[test]
fn a_counter_counts_from_zero_and_beside_a_dead_one() {
    let mut billing = Billing::new("");
    for time in (0..=100).step_by(10) {
        let live = ("gpu_energy_joules_total", 400.0 * time as f64);
        billing.send(time, time, &[(A, 1.0), ("gpu_energy_joules_total job=dead", 0.0), live]);
    }
    assert_eq!(billing.flush(101).energy(), ["a 40000"]);
}

#[test]
fn a_second_source_that_lags_never_adds_energy() {
    // Two series report an energy counter that began at second 0 and restarts from 0 at second
    // `reset`. The second series lags, because its exporter caches the value for 30 s.
    for second in ["gpu_energy_joules_total job=dcgm", "gpu_energy_joules_total"] {
        for reset in [1000, 155] {
            if reset < 300 && !second.contains("job") {
                continue;
            }
            let joules =
                |time: i64| 700.0 * (if time < reset { time } else { time - reset }) as f64;
            let mut billing = Billing::new("");
            for time in 10..=300 {
                if time % 10 == 0 {
                    billing.send(
                        time,
                        time,
                        &[(A, 1.0), ("gpu_energy_joules_total", joules(time))],
                    );
                } else if time % 15 == 14 {
                    billing.send(time, time, &[(second, joules((time - 1) / 30 * 30 + 1))]);
                }
            }
            // The energy that was drawn between the last reading and a reset appears in no reading,
            // so less energy is expected when the counter is reset.
            let seconds = if reset < 300 { 285 } else { 290 };
            assert_eq!(
                billing.flush(301).energy(),
                [format!("a {}", 700 * seconds)],
                "{second} {reset}"
            );
        }
    }
}

#[test]
fn the_tenant_can_be_any_label_and_is_never_the_exporters() {
    let mut billing = Billing::new("tenant_label = 'team'\nby = ['cluster', 'pod']");
    let common = "cluster=c team=monitoring pod=exporter simulated=true";
    billing.run(
        0..=10,
        &[
            (&format!("gpu_sm_active_ratio {common}"), 1.0),
            ("gpu_allocation_ratio team=ml pod=p", 0.5),
        ],
    );
    let names: Vec<_> =
        billing.flush(11).out.select("gpu_usage_seconds_total").map(|(series, _)| series).collect();
    assert_eq!(
        names,
        [
            "gpu_usage_seconds_total cluster=c pod=p simulated=true state=busy team=ml",
            "gpu_usage_seconds_total cluster=c simulated=true state=unallocated",
        ]
    );
}

#[test]
fn what_has_gone_ends_and_is_forgotten() {
    let mut billing = Billing::new("expire_after = '280s'");
    billing.run(0..=100, &[BUSY, (A, 1.0)]);
    billing.send(100, 900_000, &[BUSY]);
    for now in 101..500 {
        billing.out.add(billing.harness.tick(now));
    }
    assert!(billing.out.history("state=busy").contains(" 100@"));
    assert!(billing.out.0.values().all(|points| points.last().unwrap().1.is_none()));
    billing.harness.sweep();
    assert_eq!(billing.harness.store.interned_series(), 0);
    assert_eq!(billing.harness.metric("gpupipe_accounting_samples_total", "too_far_ahead"), 1.0);
}

/// The payload of a checkpoint of version 1, with a 700 W card of which `ml` holds 3/7. The card has
/// been counted for 70 s, and the samples of another 70 s wait.
fn checkpoint_v1() -> &'static [u8] {
    &include_bytes!("../../../tests/samples/accounting-v1")[5..]
}

/// The second of the first sample in [`checkpoint_v1`].
const CHECKPOINT_START: i64 = -10_000_000;

#[test]
fn a_checkpoint_of_version_1_opens_whole() {
    let (mut harness, mut out) = (Harness::new::<Config>(""), FakeBackend::default());
    harness.import(checkpoint_v1(), CHECKPOINT_START + 150).unwrap();
    harness.recover();
    for now in 150..210 {
        out.add(harness.tick(CHECKPOINT_START + now));
    }
    assert_eq!(
        out.live("gpu_usage_seconds_total", "namespace state"),
        ["ml busy 60", "unallocated 80"]
    );

    let card = "gpu_uuid=U node=n model=H100";
    let instance = "gpu_instance=1 mig_profile=3g.40gb";
    let allocation =
        format!("gpu_allocation_ratio {card} {instance} namespace=ml pod=p sharing=mig");
    let energy = format!("gpu_energy_joules_total {card}");
    harness
        .send(CHECKPOINT_START + 210, &[(&allocation, 3.0 / 7.0), (&energy, 9e9 + 700.0 * 210.0)]);
    out.add(harness.flush(CHECKPOINT_START + 211));
    assert_eq!(
        out.live("gpu_usage_seconds_total", "namespace state"),
        ["ml busy 90", "unallocated 120"]
    );
    assert_eq!(out.live("gpu_usage_energy_joules_total", "namespace"), ["84000", "ml 63000"]);
    assert!(out.0.values().flatten().all(|&(time, _)| time > (CHECKPOINT_START + 150) as f64));
}

#[test]
fn a_damaged_checkpoint_is_refused_or_does_no_harm() {
    let state = checkpoint_v1();
    for at in 0..state.len() {
        let mut damaged = state.to_vec();
        damaged[at] ^= 0x15;
        let mut next = Billing::new("");
        if next.harness.import(&damaged, 200).is_ok() {
            next.send(200, 200, &[BUSY, (A, 1.0)]);
            next.harness.flush(201);
        }
    }
    assert!(Billing::new("").harness.import(&state[..state.len() - 1], 200).is_err());
}
